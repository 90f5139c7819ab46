name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    name: CUDA ${{ matrix.cuda }} for ${{ matrix.architectures }} on ${{ matrix.runner }}
    runs-on: ${{ matrix.runner }}
    strategy:
      fail-fast: false
      matrix:
        # cibuildwheel builds for the runner's CPU: x86_64 and aarch64.
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
        cuda: ["12.8", "13.0"]
        # Code for 8.0 also runs on 8.6 and 8.9.
        architectures: ["8.0", "9.0", "10.0", "12.0+PTX"]
    steps:
      - uses: actions/checkout@v7
      - run: pipx run cibuildwheel==4.4.0 --output-dir dist
        env:
          CUDA_VERSION: ${{ matrix.cuda }}
          TORCH_CUDA_ARCH_LIST: ${{ matrix.architectures }}
      - uses: actions/upload-artifact@v7
        with:
          name: wheels-${{ strategy.job-index }}
          path: dist/*.whl

  # The source distribution, and the pure-Python wheel, which has only the Triton kernels.
  source:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v7
      - run: pipx run build
        env:
          SUBLAYERS_SKIP_CUDA_BUILD: "1"
      - uses: actions/upload-artifact@v7
        with:
          name: source
          path: dist/*

  publish:
    if: github.ref_type == 'tag'
    needs: [wheels, source]
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          path: dist
          merge-multiple: true
      # PyPI refuses versions that name their build, so the files go on the release's page.
      - run: gh release create "$GITHUB_REF_NAME" dist/* --repo "$GITHUB_REPOSITORY" --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
