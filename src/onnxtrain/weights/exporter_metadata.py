"""What exporters record about where a node or a stored tensor came from."""

import functools
import re
from typing import NamedTuple

import onnx_ir as ir

from onnxtrain.graph.storage import name_of
from onnxtrain.graph.traits import description_of

KIND = "pkg.torch.export.graph_signature.InputSpec.kind"
FOLDED_FROM = "pkg.onnxscript.optimizer.folded_from"
PARAMETER, HELPER = "PARAMETER", "CONSTANT_TENSOR"
_SIGNATURE = "pkg.torch.export.ExportedProgram.graph_signature"
_NAME_SCOPES, _FX_NODE = "pkg.torch.onnx.name_scopes", "pkg.torch.onnx.fx_node"
_GENERATED = re.compile(
    r"^(onnx::|val_\d|_v_\d|/|\d+(_quantized)?$|const_|lifted_tensor_|\w+cst\d*$)|:\d+|__\d+$"
)
_INSIDE_KERAS_LAYER = {"Tensordot", "batchnorm", "einsum", "StatefulPartitionedCall"}


class Source(NamedTuple):
    """A tensor of the PyTorch module that the dynamo exporter was given."""

    kind: str
    name: str


def layer_role(node: ir.Node, index: int) -> str:
    """What PyTorch calls this input of a layer, or nothing if the node is no layer."""
    roles = description_of(node).roles
    return roles[index] if index < len(roles) else ""


def role(node: ir.Node, index: int) -> str:
    added = node.op_type in ("Add", "Sub", "BiasGelu", "FastGelu")
    return layer_role(node, index) or ("bias" if added else "weight")


def is_generated(value: ir.Value) -> bool:
    """Whether a tool made up the value's name."""
    return FOLDED_FROM in value.metadata_props or bool(_GENERATED.search(name_of(value)))


def scope_of(node: ir.Node) -> str:
    """`/model/embed_tokens/Gather` belongs to `model.embed_tokens`."""
    if scopes := _quoted(node.metadata_props.get(_NAME_SCOPES, "")):
        return scopes[-2] if len(scopes) > 1 else ""
    parts: list[str] = []
    for part in (node.name or "").strip("/").split("/")[:-1]:
        # The members of a Sequential repeat its name: /layer1/layer1.0/conv1.
        if parts and part.startswith(f"{parts[-1]}."):
            parts.pop()
        if part not in _INSIDE_KERAS_LAYER:
            parts.append(part)
    return ".".join(parts)


def sources_of(graph: ir.Graph) -> dict[str, Source]:
    """The module's tensors by placeholder. Empty unless the dynamo exporter wrote the graph."""
    return _parse_signature(graph.metadata_props.get(_SIGNATURE, ""))


def arguments_of(node: ir.Node, sources: dict[str, Source]) -> list[Source]:
    """The module's tensors that were passed to the call that this node came from."""
    names = re.findall(r"%(\w+)", node.metadata_props.get(_FX_NODE, ""))
    return [sources[name] for name in names if name in sources]


def call_of(node: ir.Node) -> str:
    """The PyTorch function that this node came from, such as `group_norm`."""
    found = re.search(r"torch\.ops\.aten\.(\w+)", node.metadata_props.get(_FX_NODE, ""))
    return found[1] if found else ""


def folded_parameters(value: ir.Value, sources: dict[str, Source]) -> list[str]:
    """The parameters that the dynamo exporter's optimizer computed this value from."""
    names = _quoted(value.metadata_props.get(FOLDED_FROM, ""))
    return [name for name in names if Source(PARAMETER, name) in sources.values()]


def _quoted(text: str) -> list[str]:
    return re.findall(r"'([^']*)'", text)


@functools.lru_cache(maxsize=4)
def _parse_signature(text: str) -> dict[str, Source]:
    found = re.findall(r"^(\w+): (\w+) target='([^']*)'", text, re.MULTILINE)
    return {placeholder: Source(kind, name) for placeholder, kind, name in found}
