# Sourced by the scripts in this folder.
set -euo pipefail

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
SCRATCH=$(mktemp -d)
trap 'rm -rf "$SCRATCH"' EXIT

# conda_create PREFIX [OPTION | PACKAGE]...: an environment from conda-forge alone.
conda_create() {
  local tool
  tool=$(command -v micromamba || command -v mamba || command -v conda) || {
    echo "This needs micromamba, mamba or conda." >&2
    return 1
  }
  "$tool" create --yes --override-channels --prefix "$@" --channel conda-forge > "$SCRATCH/conda.log" 2>&1 || {
    cat "$SCRATCH/conda.log" >&2
    return 1
  }
}

supported_pythons() {
  grep -o '3\.[0-9]*' "$ROOT/conda_build_config.yaml"
}
