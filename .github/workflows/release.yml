name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  packages:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: ci/check-pip.sh dist/pip
      - run: ci/build-conda.sh dist/conda
      - run: ci/check-conda.sh dist/conda
      - uses: actions/upload-artifact@v4
        with:
          name: packages
          path: dist
