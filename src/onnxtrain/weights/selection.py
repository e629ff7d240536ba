"""A model's weights: which tensors they are, what people call them, and choosing among them."""

import fnmatch
import itertools
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxtrain.autodiff.driver import is_float
from onnxtrain.autodiff.registry import is_flat
from onnxtrain.errors import OnnxTrainError, suggestion
from onnxtrain.graph.editing import prune
from onnxtrain.graph.normalise import lift_constants
from onnxtrain.graph.storage import name_of, tensor_of
from onnxtrain.graph.traits import Trait, description_of, has
from onnxtrain.weights.constants import Use, may_be_fixed, why_constant
from onnxtrain.weights.duplicates import separate_duplicates
from onnxtrain.weights.exporter_metadata import scope_of
from onnxtrain.weights.naming import HEADS, NAME, readable_name

_LAYER = re.compile(r"(?:^|\.)(?:layers?\d*|h|(?:res)?blocks?)[._]+\d+\.")


@dataclass(frozen=True)
class Weight:
    value: ir.Value
    name: str
    """As in Transformers, where the file gives enough to tell."""
    is_quantized: bool
    users: tuple[ir.Node, ...]

    @property
    def aliases(self) -> list[str]:
        """A tied weight also answers to the name of each layer that uses it."""
        scopes = [f"{scope}.weight" for node in self.users if (scope := scope_of(node))]
        return [self.name, name_of(self.value), *(scopes if len(self.users) > 1 else [])]


def expose_weights(model: ir.Model) -> None:
    """Make each weight in use an initializer of its own. The model computes what it did."""
    lift_constants(model)
    prune(model.graph)
    separate_duplicates(model.graph)


def weights_of(graph: ir.Graph) -> list[Weight]:
    """Every weight in order of first use. Masks, tables and statistics are not weights."""
    found = [(value, uses) for value, uses, reason in _stored(graph) if reason is None]
    names = [readable_name(value, uses) for value, uses in found]
    taken = {name for name, (value, _) in zip(names, found, strict=True) if name == value.name}
    return [
        Weight(
            value,
            name if name == value.name else _unused(name, taken),
            not is_float(value),
            tuple(node for node, _ in uses),
        )
        for name, (value, uses) in zip(names, found, strict=True)
    ]


def constants_of(graph: ir.Graph) -> dict[Weight, str]:
    """The float tensors that are not weights, each with what it is instead."""
    return {
        Weight(value, name_of(value), False, tuple(node for node, _ in uses)): reason
        for value, uses, reason in _stored(graph)
        if reason is not None
    }


def doubtful(weights: Iterable[Weight]) -> list[Weight]:
    """Those that the file gives no good reason to take for weights."""
    return [
        weight
        for weight in weights
        if not weight.is_quantized and NAME not in weight.value.metadata_props
        if may_be_fixed(weight.value, list(_real_uses(weight.value)))
    ]


def choose(
    graph: ir.Graph,
    weights: Sequence[Weight],
    patterns: Sequence[str],
    whole: Mapping[str, Sequence[str]] | None = None,
) -> list[Weight]:
    """The weights named by `all`, `last:N` or patterns, each of which must match something.

    `!PATTERN` takes back what came before it. A constant of the graph is chosen only by its exact
    name. In a stage, patterns are matched against the aliases of the `whole` model's weights.
    """
    names = dict(whole or {})
    names |= {name_of(w.value): w.aliases for w in weights if w.value.name not in names}
    others = set(patterns) & (graph.initializers.keys() - names)
    constants = {constant.name: constant for constant in constants_of(graph)} if others else {}
    chosen: set[str] = set()
    for pattern in patterns:
        if pattern == "all":
            chosen.update(names)
        elif pattern.startswith("last:"):
            chosen.update(_last_layers({key: each[0] for key, each in names.items()}, pattern))
        elif pattern in constants:
            chosen.add(pattern)
        elif pattern.startswith("!"):
            if chosen.isdisjoint(unwanted := matching(pattern[1:], names, "weight")):
                raise OnnxTrainError(
                    f'"{pattern}" leaves out nothing that is chosen before it. Put "all" or '
                    "another pattern first."
                )
            chosen.difference_update(unwanted)
        else:
            chosen.update(matching(pattern, names, "weight"))
    return [weight for weight in (*weights, *constants.values()) if weight.value.name in chosen]


def matching(pattern: str, aliases: Mapping[str, Sequence[str]], kind: str) -> list[str]:
    """The keys with an alias that matches: exactly, else by whole dotted parts, else as a regex."""
    parts = re.compile(fnmatch.translate(f"*.{pattern}.*"))
    tests = [pattern.__eq__, lambda name: bool(parts.match(f".{name}."))]
    if re.search(r"[\\^$(|+]|\.\*", pattern):
        try:
            regex = re.compile(pattern)
        except re.error as error:
            raise OnnxTrainError(f'"{pattern}" is not a valid pattern: {error}.') from error
        tests.append(lambda name: bool(regex.search(name)))
    for test in tests:
        if found := [key for key, names in aliases.items() if any(map(test, names))]:
            return found
    layers = (names[0].removesuffix(".weight").removesuffix(".bias") for names in aliases.values())
    short = dict.fromkeys(name.rpartition(".")[2] for name in layers)
    known = [names[0] for names in aliases.values()] if "." in pattern else short
    raise OnnxTrainError(
        f'"{pattern}" matches no {kind} of the model. {suggestion(pattern, known)}'
    )


def _last_layers(names: Mapping[str, str], pattern: str) -> list[str]:
    """The last N blocks and what follows them, but for a language model's head."""
    blocks = [name[: m.end()] if (m := _LAYER.search(name)) else None for name in names.values()]
    layers = list(dict.fromkeys(block for block in blocks if block is not None))
    if not layers:
        raise OnnxTrainError(
            f'"{pattern}" needs weights whose names number the layers, and this model has none. '
            "Name the weights with a pattern instead."
        )
    count = pattern.removeprefix("last:")
    if not count.isdecimal() or not 1 <= int(count) <= len(layers):
        raise OnnxTrainError(
            f'"{pattern}": the model has {len(layers)} layers. Use last:1 to last:{len(layers)}.'
        )
    following = list(names)[blocks.index(layers[-int(count)]) :]
    return [key for key in following if not is_head(names[key])]


def is_head(name: str) -> bool:
    return not HEADS.isdisjoint(name.split("."))


def _stored(graph: ir.Graph) -> Iterator[tuple[ir.Value, list[Use], str | None]]:
    """Each float or quantized tensor in order of first use, its uses, and why it is no weight."""
    order = {node: index for index, node in enumerate(graph.all_nodes())}
    uses = {
        value: sorted(_real_uses(value), key=lambda use: order.get(use[0], 0))
        for value in graph.initializers.values()
    }
    for value in sorted(filter(uses.get, uses), key=lambda v: order.get(uses[v][0][0], 0)):
        if is_float(value):
            operands = [use for use in uses[value] if _is_operand(*use)]
            if NAME in value.metadata_props:  # A stage shows too little of the model to tell.
                reason = None if value.metadata_props[NAME] else "a constant of the whole model"
            else:
                reason = why_constant(value, operands) if operands else "a setting"
            yield value, operands or uses[value], reason
        elif len(tensor_of(value).shape) and (
            operands := [(n, i) for n, i in uses[value] if i in description_of(n).quantized]
        ):
            yield value, operands, None


def _real_uses(value: ir.Value) -> Iterator[Use]:
    for node, index in value.uses():
        if node.graph is None:
            continue
        if has(node, Trait.RELAYOUT) and index == 0 and not node.outputs[0].is_graph_output():
            yield from _real_uses(node.outputs[0])
        else:
            yield node, index


def _is_operand(node: ir.Node, index: int) -> bool:
    return not is_flat(node) and index not in description_of(node).settings


def _unused(name: str, taken: set[str]) -> str:
    """`attn.weight`, or else `attn_1.weight`, so that a layer's name stays unique too."""
    layer, dot, last = name.rpartition(".")
    variants = (f"{layer}_{n}.{last}" if dot else f"{name}_{n}" for n in itertools.count(1))
    name = next(each for each in itertools.chain([name], variants) if each not in taken)
    taken.add(name)
    return name
