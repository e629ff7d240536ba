"""The public signatures and flags, against the record of what was released."""

import enum
import importlib
import inspect

import typer
from tools import ROOT

from onnxtrain.cli.main import app
from tests.test_docs import MODULES

RECORD = ROOT / "tests/fixtures/interface.txt"
ONLY_RETURNED = ("CheckpointState", "Parameter")


def signature(function):
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature(
        [each.replace(annotation=each.empty) for each in parameters if each.name != "self"]
    )


def is_ours(thing):
    return getattr(thing, "__module__", "").startswith("onnxtrain")


def described(name, thing):
    if inspect.isfunction(thing) or inspect.ismethod(thing):
        yield f"{name}{signature(thing)}"
    elif not inspect.isclass(thing):
        yield name
    elif issubclass(thing, enum.Enum):
        yield f"{name}: {', '.join(f'{each.name}={each.value}' for each in thing)}"
    else:
        # Another library's constructor and members are that library's promise.
        ours = [each for each in thing.__mro__ if is_ours(each)]
        is_own = is_ours(thing.__init__) and not name.endswith(("Arguments", *ONLY_RETURNED))
        yield f"{name}{signature(thing.__init__) if is_own else ''}"
        for member in sorted({key for each in ours for key in vars(each) if key[0] != "_"}):
            yield from described(f"{name}.{member}", getattr(thing, member))


def interface():
    for module in ["onnxtrain", *dict(MODULES)]:
        for name in sorted((loaded := importlib.import_module(module)).__all__):
            yield from described(f"{module}.{name}", getattr(loaded, name))
    root = typer.main.get_command(app)
    for name, command in {"": root, **root.commands}.items():
        yield " ".join(["onnxtrain", *name.split(), *(each.opts[0] for each in command.params)])


def test_the_interface_is_the_recorded_one():
    """Record an addition. A call that a recorded line allows must keep working."""
    assert list(interface()) == RECORD.read_text().splitlines()
