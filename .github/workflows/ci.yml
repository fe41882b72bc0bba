name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  checks:
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      # On Linux, torch comes with several gigabytes of CUDA libraries, once as wheels and once unpacked.
      - name: Make room for torch
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet

      # Wheels are cached and .venv is not, so each run tests the newest releases that pyproject.toml allows.
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: |
            pyproject.toml
            constraints.txt

      - run: .ci/run
