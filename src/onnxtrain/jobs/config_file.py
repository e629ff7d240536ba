"""The options of `finetune` in a TOML file."""

import tomllib
import typing
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import tomli_w

from onnxtrain.choices import Parallel, ReportTo
from onnxtrain.data.encodings import text_in_file
from onnxtrain.errors import OnnxTrainError, suggestion
from onnxtrain.files import new_file
from onnxtrain.jobs.settings import Settings, as_flag

_SWITCHES = ("no_shuffle", "profile", "resume", "overwrite", "dry_run")
_TYPES: dict[str, Any] = {
    **typing.get_type_hints(Settings, include_extras=True),
    **{"output": str, "parallel": Parallel, "report_to": ReportTo},
    **dict.fromkeys(_SWITCHES, bool),
}
_RIVALS = {
    "steps": ["epochs"],
    "epochs": ["steps"],
    "resume": ["overwrite"],
    "overwrite": ["resume"],
    "model": ["revision"],
}
"""A flag also overrules these keys of the file, which cannot stand beside it."""


def combined(path: Path, flags: Mapping[str, Any]) -> dict[str, Any]:
    """The file's options, and over them those that were given directly."""
    stored = _read(path)
    changed = [name for name, value in flags.items() if as_flag(name, value) != stored.get(name)]
    overruled = {rival for name in changed if flags[name] for rival in _RIVALS.get(name, ())}
    if "model" not in stored:
        overruled.discard("revision")
    return {name: value for name, value in stored.items() if name not in overruled} | dict(flags)


def write_config(path: Path, settings: Mapping[str, Any]) -> None:
    options = {key.replace("_", "-"): each for key, each in settings.items() if each is not None}
    heading = "# To repeat this run: onnxtrain finetune --config THIS_FILE --output FOLDER\n"
    with new_file(path) as file:
        file.write((heading + tomli_w.dumps(options)).encode(errors="backslashreplace"))


def _read(path: Path) -> dict[str, Any]:
    try:
        stored = tomllib.loads(text_in_file(path))
    except tomllib.TOMLDecodeError as error:
        raise OnnxTrainError(
            f"{path} is not valid TOML: {error}. Write each option like `batch-size = 8`, with "
            "texts in quotes, and Windows paths in single ones."
        ) from None
    options: dict[str, Any] = {}
    for key, value in stored.items():
        if (name := key.replace("-", "_")) not in _TYPES:
            known = _TYPES if "_" in key else [each.replace("_", "-") for each in _TYPES]
            is_table = isinstance(value, dict)
            remedy = "Options stand in no section." if is_table else suggestion(key, known)
            raise OnnxTrainError(f'{path}: there is no option "{key}". {remedy}')
        try:
            value = msgspec.convert(as_flag(name, value), _TYPES[name])
        except (msgspec.ValidationError, OnnxTrainError) as error:
            cause = str(error).rstrip(".")
            raise OnnxTrainError(f'{path}: "{key}" has a wrong value: {cause}.') from None
        name, value = ("shuffle", not value) if name == "no_shuffle" else (name, value)
        if name in options:
            raise OnnxTrainError(f'{path}: "{key}" is set twice, in two spellings. Keep one.')
        options[name] = value
    return options
