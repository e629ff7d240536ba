# Builds every wheel on Linux, and tries each on its own system.
name: Platforms

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  wheels:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install hatchling "ziglang>=0.17,<0.18"
      - run: make wheels BUILDER=python
      - name: Record the losses that the other systems must match
        run: |
          python -m pip install dist/*manylinux_2_28_x86_64.whl
          python tests/platforms/trial.py dist
          rm -r dist/essai*
      - uses: actions/upload-artifact@v4
        with:
          name: wheels
          path: dist

  trial:
    needs: wheels
    strategy:
      fail-fast: false
      matrix:
        include:
          - { system: ubuntu-24.04-arm, tag: aarch64 }
          - { system: windows-latest, tag: win_amd64 }
          - { system: macos-latest, tag: arm64 }
    runs-on: ${{ matrix.system }}
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/download-artifact@v4
        with:
          name: wheels
          path: dist
      - run: python -m pip install dist/*${{ matrix.tag }}.whl hypothesis pytest pytest-xdist
      - run: python tests/platforms/trial.py dist
      - run: >-
          python -m pytest -q --numprocesses auto
          tests/autodiff/test_rules.py tests/runtime/test_module.py tests/jobs/test_stored_formats.py
        env:
          CORE_ONLY: "1"
