#!/usr/bin/env bash
# Run the CPU tests in fresh environments. Usage: ci/matrix.sh [PYTHON:VERSIONS...]    (by default, all cells)
#   lowest   each lower bound in pyproject.toml, extras included
#   usual    conda-forge's CPU build of PyTorch, and the newest of the rest with peft
#   newest   the newest of everything on PyPI, extras included
#   ahead    the same, for a Python that Ray, ONNX Runtime and ALE have no build for yet, so without their extras
source "$(dirname "$0")/common.sh"

cells=${*:-$(supported_pythons | sed -n '1s/$/:lowest/p;s/:lowest//;s/$/:usual/p;$s/:usual/:newest/p') 3.15:ahead}
cd "$ROOT"
export EVERY_SCENARIO=1
for cell in $cells; do
  prefix=$SCRATCH/${cell/:/-}
  packages=(uv "python=${cell%:*}")
  requirements=(--editable ".[peft,quantization,liger,deepspeed,skills,games,tracking,studio]" triton)
  case ${cell#*:} in
    lowest)
      python3 ci/lowest.py > "$SCRATCH/pins.txt"
      packages+=("pytorch=$(sed -n 's/^torch==//p' "$SCRATCH/pins.txt")=cpu*")
      echo "gitpython<3.3" >> "$SCRATCH/pins.txt"  # an old wandb uses it, and later ones refuse any Git before 2.52
      grep '^aiohttp=' "$SCRATCH/pins.txt" > "$SCRATCH/overrides.txt"  # nicegui asks for a newer one
      requirements+=(--constraints "$SCRATCH/pins.txt" --overrides "$SCRATCH/overrides.txt") ;;
    usual)
      packages+=("pytorch=*=cpu*")
      requirements=(--editable ".[peft,skills,studio]") ;;
    newest) ;;
    ahead) requirements=(--editable ".[peft,quantization,liger,control,tracking,studio]") ;;
    *) echo "Unknown cell $cell." >&2; exit 2 ;;
  esac
  conda_create "$prefix" "${packages[@]}"
  "$prefix/bin/uv" pip install --quiet --python "$prefix" --group test "${requirements[@]}"
  echo "== $cell: $("$prefix/bin/uv" pip list --quiet --python "$prefix" --format freeze |
    grep -E '^(torch|transformers|accelerate|datasets|peft|deepspeed|bitsandbytes|liger-kernel|trl)=' | xargs)"
  "$prefix/bin/python" -m pytest --quiet --numprocesses auto --dist loadfile -m "not gpu and not download" || failed+=" $cell"
  rm -rf "$prefix"
done
[ -z "${failed:-}" ] || { echo "Failed:$failed" >&2; exit 1; }
