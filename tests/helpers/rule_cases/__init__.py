"""The one table of operator cases, which feeds every generic test of the rules."""

import importlib
import pkgutil

from rule_cases import case


def _cases_of(name):
    case.reseed(name)
    return getattr(importlib.import_module(f"{__name__}.{name}"), "CASES", [])


CASES = [each for module in pkgutil.iter_modules(__path__) for each in _cases_of(module.name)]
