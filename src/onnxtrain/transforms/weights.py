"""A model's weights: which tensors they are, what people call them, and choosing among them."""

import fnmatch
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxtrain.autodiff.driver import is_float
from onnxtrain.autodiff.registry import PIECEWISE_CONSTANT, rule_for
from onnxtrain.errors import OnnxTrainError, suggestion
from onnxtrain.graph.storage import name_of, tensor_of

VIEWS = ("Identity", "Reshape", "Transpose", "Cast", "Squeeze", "Unsqueeze")
_PACKED_INPUT = {
    "MatMulNBits": 1,
    "GatherBlockQuantized": 0,
    "DequantizeLinear": 0,
    "MatMulInteger": 1,
    "ConvInteger": 1,
    "DynamicQuantizeMatMul": 1,
    "MatMulIntegerToFloat": 1,
    "MatMulBnb4": 1,
    "QAttention": 1,
}
_SETTINGS = {
    "DequantizeLinear": (1, 2),
    "QuantizeLinear": (1, 2),
    "MatMulIntegerToFloat": (2, 3),
    "QAttention": (3, 4),
}
_LAYER = re.compile(r"(?:^|\.)(?:layers?|h|blocks?)\.(\d+)\.")
_MEANINGLESS = re.compile(r"onnx::|val_\d|\d+$|/")
_BUILDER_SPELLINGS = [
    (r"\.(MatMul|Add)\.(weight|bias).*$", r".\2"),
    (r"\.weight_(Q\d|DQ_).*$", ".weight"),
    (r"(\.layers\.\d+)\.attn\.", r"\1.self_attn."),
    (r"_norm\.layernorm\.", "_norm."),
    (r"\.layers\.\d+\.final_norm_layernorm\.", ".norm."),
]


@dataclass(frozen=True)
class Weight:
    value: ir.Value
    name: str
    """As in Transformers, where the file gives enough to tell."""
    packed: bool
    users: tuple[ir.Node, ...]

    @property
    def aliases(self) -> list[str]:
        """A tied weight also answers to the name of each layer that uses it."""
        scopes = [f"{scope}.weight" for node in self.users if (scope := _scope(node))]
        return [self.name, name_of(self.value), *(scopes if len(self.users) > 1 else [])]


def weights_of(graph: ir.Graph) -> list[Weight]:
    """Every weight in order of first use. Scalars, scales and tables are constants, not weights."""
    order = {node: index for index, node in enumerate(graph.all_nodes())}
    weights = []
    for value in graph.initializers.values():
        uses = sorted(_real_uses(value), key=lambda use: order.get(use[0], 0))
        packed = not is_float(value)
        users = tuple(
            node
            for node, index in uses
            if (_PACKED_INPUT.get(node.op_type) == index if packed else _is_operand(node, index))
        )
        if users and len(tensor_of(value).shape):
            weights.append(Weight(value, _readable(name_of(value), users[0]), packed, users))
    return sorted(weights, key=lambda weight: order.get(weight.users[0], 0))


def choose(weights: Sequence[Weight], patterns: Sequence[str]) -> list[Weight]:
    """The weights named by `all`, `last:N` or patterns, each of which must match something."""
    names = {name_of(weight.value): weight.aliases for weight in weights}
    chosen: set[str] = set()
    for pattern in patterns:
        if pattern == "all":
            chosen.update(names)
        elif pattern.startswith("last:"):
            chosen.update(name_of(weight.value) for weight in _last_layers(weights, pattern))
        else:
            chosen.update(matching(pattern, names, "weight"))
    return [weight for weight in weights if weight.value.name in chosen]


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


def _last_layers(weights: Sequence[Weight], pattern: str) -> list[Weight]:
    """The last N blocks and what follows them, but for a language model's head."""
    numbers = [int(m[1]) if (m := _LAYER.search(weight.name)) else None for weight in weights]
    layers = list(dict.fromkeys(number for number in numbers if number is not None))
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
    following = weights[numbers.index(layers[-int(count)]) :]
    return [weight for weight in following if not is_head(weight.name)]


def is_head(name: str) -> bool:
    return "lm_head" in name.split(".")


def _real_uses(value: ir.Value) -> Iterator[tuple[ir.Node, int]]:
    for node, index in value.uses():
        if node.graph is None:
            continue
        if node.op_type in VIEWS and index == 0 and not node.outputs[0].is_graph_output():
            yield from _real_uses(node.outputs[0])
        else:
            yield node, index


def _is_operand(node: ir.Node, index: int) -> bool:
    rule = rule_for(node)
    settings = rule.settings if rule else _SETTINGS.get(node.op_type, ())
    return node.op_type not in PIECEWISE_CONSTANT and index not in settings


def _readable(name: str, user: ir.Node) -> str:
    if _MEANINGLESS.match(name) and (scope := _scope(user)):
        return f"{scope}.{'bias' if user.op_type == 'Add' else 'weight'}"
    for spelling, replacement in _BUILDER_SPELLINGS:
        name = re.sub(spelling, replacement, name)
    return name


def _scope(node: ir.Node) -> str:
    """`/model/embed_tokens/Gather` belongs to `model.embed_tokens`."""
    return ".".join((node.name or "").strip("/").split("/")[:-1])
