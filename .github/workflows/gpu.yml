name: GPU

# Not on pull requests, which would run strangers' code on these machines.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  tests:
    runs-on: [self-hosted, linux, gpu]
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        python: ["3.10", "3.11", "3.12", "3.13", "3.14"]
        extra: [peft, liger, deepspeed, vllm]
        exclude:
          - python: "3.10"
            extra: vllm
    steps:
      - uses: actions/checkout@v4
      - uses: astral-sh/setup-uv@v6
        with:
          python-version: ${{ matrix.python }}
          activate-environment: true
      - run: uv pip install --editable ".[peft,${{ matrix.extra }}]" --group test
      - run: ci/gpu.sh ${{ matrix.extra }}
