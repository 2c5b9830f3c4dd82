#!/usr/bin/env bash
# Run the GPU tests, then benchmarks/gpu.py beside TRL, within ten minutes. Uses no network.
# Usage: ci/gpu.sh [EXTRA...]    (peft, quantization, liger, deepspeed, vllm, control)
#
# It runs in the current Python, which needs Burnish's dependencies, the named extras and the `test` group.
# What is missing can come from a directory of wheels, named by WHEELS. BENCHMARK_OPTIONS go to the benchmark.
source "$(dirname "$0")/common.sh"

cd "$ROOT"
export HF_HUB_OFFLINE=1
python=${PYTHON:-python3}
"$python" -c 'import sys, torch; torch.cuda.is_available() or sys.exit("There is no CUDA device.")'

if [ -n "${WHEELS:-}" ]; then
  "$python" -m venv --system-site-packages "$SCRATCH/venv"
  # Also when the current Python is itself in a virtual environment.
  "$python" -c 'import site; print(*site.getsitepackages(), sep="\n")' \
    > "$(echo "$SCRATCH"/venv/lib/python*/site-packages)/outer.pth"
  python=$SCRATCH/venv/bin/python
  "$python" -m pip install --quiet --no-index --find-links "$WHEELS" ".[$(IFS=,; echo "$*")]" \
    pytest pytest-xdist hypothesis trl ninja
fi
"$python" ci/require_extras.py "$@"

tests=(tests/gpu)
if [[ " $* " =~ " quantization "|" liger " ]]; then tests+=(tests/trainers/test_extras.py); fi
gpu_count=$("$python" -c 'import torch; print(torch.cuda.device_count())')
if [ "$gpu_count" -gt 1 ] && [[ " $* " == *" deepspeed "* ]]; then
  EVERY_SCENARIO=1 timeout 280 "$python" -m pytest --quiet tests/distributed -k "not ddp and not launch"
fi

# Each remaining process must see one GPU. vLLM takes a fixed share of it, so its tests run alone.
visible=${CUDA_VISIBLE_DEVICES:-0}
export CUDA_VISIBLE_DEVICES=${visible%%,*}
workers=$([[ " $* " == *" vllm "* ]] && echo 0 || echo 8)
read -ra benchmark_options <<< "${BENCHMARK_OPTIONS:-}"
# Compiling mostly needs CPU cores, so the benchmark's kernels are built during the tests.
[ "$workers" = 0 ] || "$python" benchmarks/gpu.py --fill-cache "${benchmark_options[@]}" > /dev/null &
# A failing test must not cost the measurements.
exit_code=0
OMP_NUM_THREADS=1 timeout 240 "$python" -m pytest --quiet --numprocesses "$workers" "${tests[@]}" || exit_code=$?
wait
"$python" -m burnish env
"$python" benchmarks/gpu.py --timeout $((580 - SECONDS)) "${benchmark_options[@]}"
exit "$exit_code"
