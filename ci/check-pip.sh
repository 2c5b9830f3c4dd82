#!/usr/bin/env bash
# Build the wheel and the sdist into DIST_DIR. Install each, and the last commit by its git URL, and train.
# Usage: ci/check-pip.sh [DIST_DIR]
source "$(dirname "$0")/common.sh"

mkdir -p "${1:-$SCRATCH/dist}"
dist=$(cd "${1:-$SCRATCH/dist}" && pwd)
cd "$SCRATCH"
python3 -m venv tools
tools/bin/pip install --quiet build
tools/bin/python -m build --outdir "$dist" "$ROOT"

python3 -m venv clean
clean/bin/pip install --quiet "$(grep '^torch' "$ROOT/scripts/constraints.txt")"
for source in "$dist"/*.whl "$dist"/*.tar.gz "git+file://$ROOT"; do
  clean/bin/pip install --quiet "$source"
  if clean/bin/pip list | grep -E '^(peft|bitsandbytes|liger.kernel|deepspeed|vllm|trl) '; then
    echo "The core install pulled in an extra." >&2
    exit 1
  fi
  clean/bin/python "$ROOT/recipe/run_test.py"
  clean/bin/pip uninstall --quiet --yes burnish
done
