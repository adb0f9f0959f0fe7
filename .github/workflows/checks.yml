name: checks

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  # Tests that need reference values from outside the repository are skipped here.
  checks:
    strategy:
      fail-fast: false
      matrix:
        target: [lint, test, test-lowest]
    name: make ${{ matrix.target }}
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Install KataGo's engine
        if: matrix.target == 'test'
        run: |
          "$CONDA/bin/conda" create --yes --quiet --prefix "$RUNNER_TEMP/katago" --override-channels --channel conda-forge 'katago=*=cpu*'
          mkdir "$RUNNER_TEMP/bin"
          ln -s "$RUNNER_TEMP/katago/bin/katago" "$RUNNER_TEMP/bin"
          echo "$RUNNER_TEMP/bin" >> "$GITHUB_PATH"
      - run: make ${{ matrix.target }}
