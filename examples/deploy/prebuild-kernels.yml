# Copy to .github/workflows/. It builds a shapes file on runners with no GPU, proves the result with no
# compiler, and uploads one bundle.
name: Prebuild kernels

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

env:
  # Set this repository variable to what pip should install, such as a git URL pinned to a commit. It must
  # be the jitattn that you serve with.
  JITATTN_PACKAGE: ${{ vars.JITATTN_PACKAGE }}
  JITATTN_CACHE_DIR: kernel-cache
  SHAPES: shapes.yaml

jobs:
  build:
    runs-on: ubuntu-latest
    strategy:
      fail-fast: false
      matrix:
        shard: [1, 2]
    env:
      SHARD: ${{ matrix.shard }}/${{ strategy.job-total }}
      BUNDLE: shard-${{ matrix.shard }}.tar
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install jitattn and the compiler, without torch
        run: |
          pip install --no-deps "$JITATTN_PACKAGE"
          pip install 'nvidia-cutlass-dsl[cu13]==4.9.1' 'apache-tvm-ffi>=0.1.11,<0.2' 'filelock>=3.32' platformdirs PyYAML typer
      # Entries are named by their content, so restoring an older cache is always safe.
      - uses: actions/cache@v5
        with:
          path: kernel-cache
          key: kernels-${{ matrix.shard }}-${{ github.run_id }}
          restore-keys: kernels-${{ matrix.shard }}-
      - name: Build this shard
        run: |
          jitattn warmup --shapes "$SHAPES" --shard "$SHARD"
          jitattn cache export "$BUNDLE" --shapes "$SHAPES" --shard "$SHARD"
          jitattn cache gc --max-age 14d --keep "$SHAPES"
      - uses: actions/upload-artifact@v7
        with:
          name: shard-${{ matrix.shard }}
          path: shard-${{ matrix.shard }}.tar

  check:
    needs: build
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v6
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - name: Install jitattn alone
        run: |
          pip install --no-deps "$JITATTN_PACKAGE"
          pip install 'filelock>=3.32' platformdirs PyYAML typer
      - uses: actions/download-artifact@v8
        with:
          pattern: shard-*
          merge-multiple: true
      - name: Merge the shards and prove that nothing can miss
        run: |
          jitattn cache import shard-*.tar
          jitattn check --shapes "$SHAPES"
          jitattn cache export kernels.tar --shapes "$SHAPES"
      - uses: actions/upload-artifact@v7
        with:
          name: kernels
          path: kernels.tar
