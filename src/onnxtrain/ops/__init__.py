"""Named operators. Each has an expansion in stock operators, and a native kernel."""

import importlib
import pkgutil

for _file in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_file.name}")
