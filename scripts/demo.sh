#!/usr/bin/env bash
# Install Burnish into .venv, and fine-tune a small model on the example data.
source "$(dirname "$0")/venv.sh"

install --editable .
python examples/quickstart.py
