"""A weight's name as its author knew it, from whatever the exporter kept."""

import re

import onnx_ir as ir

from onnxtrain.graph.storage import name_of
from onnxtrain.weights import exporter_metadata
from onnxtrain.weights.exporter_metadata import PARAMETER, Source, scope_of

HEADS = frozenset({"lm_head", "embed_out"})
"""What language models call the layer that gives the logits."""

NAME = "onnxtrain.name"
"""The metadata in which `split` leaves a weight's name, or marks a constant with an empty one."""

_SPELLINGS = [
    # The genai builder.
    (r"\.(MatMul|Add)\.(weight|bias).*$", r".\2"),
    (r"\.weight_(Q\d|DQ_).*$", ".weight"),
    (r"(\.layers\.\d+)\.attn\.(?=\w+_proj|[qk]_norm)", r"\1.self_attn."),
    (r"(\.experts\.\w+)\.qweight$", r"\1.weight"),
    (r"_norm\.layernorm\.", "_norm."),
    (r"\.layers\.\d+\.final_norm_layernorm\.", ".norm."),
    # The runtime's quantizers.
    (r"\.(weight|bias)_(quantized|Bnb4).*$", r".\1"),
]
_TENSORFLOW_VARIABLE = re.compile(r"([\w./]+?/[a-z_]*[a-z])(?:/read)?:0")
_TENSORFLOW_FOLDED = ("mul", "sub", "x", "y", "resource", "truediv_recip")


def readable_name(value: ir.Value, uses: list[tuple[ir.Node, int]]) -> str:
    """`uses` are the inputs that the value reaches, in the graph's order."""
    if given := value.metadata_props.get(NAME):
        return given
    assert value.graph is not None
    name, sources = name_of(value), exporter_metadata.sources_of(value.graph)
    node, index = uses[0]
    heads = [scope for user, _ in uses if (scope := scope_of(user)).split(".")[-1] in HEADS]
    if heads and node.op_type == "Gather":
        return f"{heads[0]}.weight"  # A tied embedding is a linear layer only as the head.
    variable = _TENSORFLOW_VARIABLE.fullmatch(name)
    if variable and variable[1].rpartition("/")[2] not in _TENSORFLOW_FOLDED:
        return variable[1].replace("/", ".")
    if len(folded := exporter_metadata.folded_parameters(value, sources)) == 1:
        return folded[0]
    if exporter_metadata.is_generated(value):
        return _from_place(node, index) or name
    if node.op_type == "Gather" and not heads:
        # The dynamo exporter names an embedding after the head that was tied to it.
        table = Source(PARAMETER, f"{scope_of(node)}.weight")
        if table in sources.values():
            return table.name
    for spelling, replacement in _SPELLINGS:
        name = re.sub(spelling, replacement, name)
    return name


def _from_place(node: ir.Node, index: int) -> str | None:
    while node.op_type in ("QuantizeLinear", "DequantizeLinear") and node.outputs[0].uses():
        node, index = next(iter(node.outputs[0].uses()))
    scope, role = scope_of(node), exporter_metadata.role(node, index)
    bias = _bias_beside(node) if role == "weight" else None
    # A scope lacks the modules that were passed over without a call.
    if bias is not None and (not scope or f".{scope}." in f".{bias}"):
        return bias.removesuffix("bias") + "weight"
    return f"{scope}.{role}" if scope else None


def _bias_beside(node: ir.Node) -> str | None:
    """The name of the bias that a matmul takes, or that is added to it after any rescaling."""
    for _ in range(4):
        for value in node.inputs[0 if node.op_type == "Add" else 2 :]:
            if value is not None and (value.name or "").endswith((".bias", "_bias")):
                return name_of(value)
        following = node.successors()
        if node.op_type == "Add" or len(following) != 1:
            return None
        node = following[0]
        if node.op_type not in ("Add", "Cast", "Mul"):
            return None
    return None
