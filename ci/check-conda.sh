#!/usr/bin/env bash
# Install from a channel into clean environments and train. Then see the solver enforce a constraint.
# Usage: ci/check-conda.sh CHANNEL_DIR [PYTHON...]
source "$(dirname "$0")/common.sh"

channel=file://$(cd "${1:?Usage: ci/check-conda.sh CHANNEL_DIR [PYTHON...]}" && pwd)
shift
pythons=${*:-$(supported_pythons)}
cd "$SCRATCH"
for python in $pythons; do
  conda_create "$SCRATCH/$python" --channel "$channel" "python=$python" burnish
  "$SCRATCH/$python/bin/python" "$ROOT/recipe/run_test.py"
  rm -rf "${SCRATCH:?}/$python"
done

solve() { conda_create "$SCRATCH/unused" --dry-run --channel "$channel" "python=$python" "$@" > solver.log 2>&1; }
solve burnish peft
solve "peft<0.18"
if solve burnish "peft<0.18"; then
  echo "The solver accepted a peft that Burnish rules out." >&2
  exit 1
fi
cat solver.log
echo "The solver takes burnish with peft, and an old peft alone, but refuses the two together."
