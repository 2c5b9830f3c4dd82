# Sourced by the scripts in this folder: moves to the checkout, and makes and activates .venv there.
set -euo pipefail

cd "$(dirname "${BASH_SOURCE[0]}")/.."
[ -x .venv/bin/pip ] || "${PYTHON:-$(command -v "python$(< .python-version)" || echo python3)}" -m venv .venv
export PATH=$PWD/.venv/bin:$PATH
# Most installed modules are never imported, so each is compiled on first use instead.
unset PYTHONDONTWRITEBYTECODE
# Mirrors of the Hub ask for a timeout of decades, on which huggingface_hub 2 overflows as it connects.
[ "${HF_HUB_ETAG_TIMEOUT:-0}" -le 86400 ] || export HF_HUB_ETAG_TIMEOUT=86400

install() {
  echo "Installing $*"
  # PyPI's PyTorch brings several GB of CUDA libraries, which uv fetches and unpacks in parallel.
  [ -x .venv/bin/uv ] || python -m pip install --quiet uv
  uv pip install --quiet --python .venv --constraints scripts/constraints.txt "$@"
}
