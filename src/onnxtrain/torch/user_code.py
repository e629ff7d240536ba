"""Telling the user's code from a library's, and what that code can reach by name."""

import dis
import functools
import site
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from types import CodeType

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    *site.getsitepackages(),
    site.getusersitepackages(),
    str(Path(__file__).parents[1]),
    "<frozen",
)


@dataclass(frozen=True)
class Names:
    attributes: frozenset[str]
    """With its strings, which may be given to `getattr`."""
    globals: frozenset[str]


def is_users_code(code: CodeType) -> bool:
    return not code.co_filename.startswith(_LIBRARIES)


@functools.cache
def is_users_module(name: str) -> bool:
    """A notebook's has no file."""
    file = getattr(sys.modules.get(name), "__file__", None)
    is_standard = name.partition(".")[0] in sys.stdlib_module_names
    return not file.startswith(_LIBRARIES) if file else not is_standard and "._C" not in name


@functools.lru_cache(4096)
def names_in(code: CodeType) -> Names:
    inner = [names_in(each) for each in code.co_consts if isinstance(each, CodeType)]
    strings = (each for each in code.co_consts if isinstance(each, str))
    outer = (each.argval for each in dis.get_instructions(code) if "GLOBAL" in each.opname)
    return Names(
        frozenset([*code.co_names, *strings]).union(*(each.attributes for each in inner)),
        frozenset(outer).union(*(each.globals for each in inner)),
    )
