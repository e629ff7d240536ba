"""Programs from conda-forge, which `make tools` installs."""

import os
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def installed(pattern):
    """A file among the tools. Without it the test is skipped, except in CI."""
    prefix = Path(os.environ.get("TOOLS") or ROOT / ".tools").absolute()
    if found := sorted(prefix.glob(pattern)):
        return prefix, found[0]
    return lacking(f"{prefix} has no {pattern}. Run `make tools`.")


def lacking(reason):
    """Skip the test, except in CI, which must have all that the tests need."""
    return pytest.fail(reason) if os.environ.get("CI") else pytest.skip(reason)
