# The engines move fast, so their tests run against each one's newest release, on the CPU.
name: Engines

on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        engine: [vllm, sglang]
    env:
      ENGINE: ${{ matrix.engine }}
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Make room for the engine's CUDA libraries
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      # The engine comes first and is then held, or pip would take an older one to suit our pins.
      - run: pip install --no-cache-dir "$ENGINE"
      - run: pip install --no-cache-dir "$(pip freeze | grep "^$ENGINE==")" pytest pytest-timeout hypothesis -e .
      - run: pytest --kernels-of native --configs unforced "tests/integrations/test_$ENGINE.py"
