#!/usr/bin/env bash
# Install Burnish with its test dependencies into .venv, and run the tests. Arguments go to pytest.
source "$(dirname "$0")/venv.sh"

if [ "$(uname)" = Linux ]; then
  install --editable ".[peft,quantization,liger]" --group test
  # DeepSpeed compiles its CPU communication on first use, and reasoning-gym a solver on installing.
  if command -v c++ > /dev/null; then install --editable ".[deepspeed]" reasoning-gym; fi
  # TextWorld and ALFWorld compile their engines, which takes too long. Their tests run where they are installed.
  if command -v java > /dev/null; then install --editable ".[scienceworld]"; fi
  # vLLM needs a GPU to run, but requests and calls can be checked against its source.
  export VLLM_SOURCE=$PWD/.venv/vllm-source
  vllm=$(sed -n 's/^vllm = \["\([^"]*\)".*/\1/p' pyproject.toml)
  [ -d "$VLLM_SOURCE" ] || install --no-deps --only-binary :all: --target "$VLLM_SOURCE" "$vllm" msgspec
else
  install --editable ".[peft]" --group test
fi
install --editable ".[skills,games,tracking,studio]"
# Only one release of TRL can be installed. The tests import the older one from here, under another name.
export OLD_TRL_SOURCE=$PWD/.venv/trl-source
old_trl=$(sed -n 's/^  "\(trl==[^;]*\); python_version <.*/\1/p' pyproject.toml)
[ -d "$OLD_TRL_SOURCE" ] || install --no-deps --target "$OLD_TRL_SOURCE" "$old_trl"
python -m pytest --quiet --numprocesses auto --dist loadfile --no-loadscope-reorder "$@"
