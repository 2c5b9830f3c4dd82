#!/usr/bin/env bash
# Build and test the conda packages, and leave them in an indexed channel.
# Usage: ci/build-conda.sh CHANNEL_DIR [PYTHON...]    (by default, every supported Python)
# CONDA_BUILD_OPTIONS go to conda-build.
source "$(dirname "$0")/common.sh"

mkdir -p "${1:?Usage: ci/build-conda.sh CHANNEL_DIR [PYTHON...]}"/{linux-64,noarch}
channel=$(cd "$1" && pwd)
shift
pythons=${*:-$(supported_pythons)}
for python in $pythons; do
  supported_pythons | grep -qxF "$python" || { echo "Python $python is not in conda_build_config.yaml." >&2; exit 2; }
done

tools=$SCRATCH/tools
conda_create "$tools" python=3.12 "conda-build>=25" conda-index conda-package-handling packaging
export PATH=$tools/bin:$PATH
# Kept between runs, as PyTorch is large.
export CONDA_PKGS_DIRS=${CONDA_PKGS_DIRS:-${XDG_CACHE_HOME:-$HOME/.cache}/burnish/conda}

# shellcheck disable=SC2086
variants=$(printf '"%s",' $pythons)
conda-build "$ROOT/recipe" --variant-config-files "$ROOT/conda_build_config.yaml" --variants "{python: [$variants]}" \
  --override-channels --channel conda-forge --croot "$SCRATCH/build" --package-format conda --no-anaconda-upload --quiet \
  ${CONDA_BUILD_OPTIONS:-}

for package in "$SCRATCH"/build/linux-64/burnish-*.conda; do
  cp "$package" "$channel/linux-64/"
  cph transmute "$package" .tar.bz2 --out-folder "$channel/linux-64" --force
done
python -m conda_index "$channel"
# shellcheck disable=SC2086
python "$ROOT/ci/check_channel.py" "$channel" $pythons
