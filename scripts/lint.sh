#!/usr/bin/env bash
# Check style, types and the order of imports between packages.
source "$(dirname "$0")/venv.sh"

install --editable . --group lint
ruff check .
ruff format --check .
mypy
lint-imports
