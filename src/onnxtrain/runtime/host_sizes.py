"""Keeping arithmetic on sizes on the host. A size that a GPU computes makes the host wait for it.

The runtime leaves a node to the host if it follows from `Shape` or `Size`. So arithmetic on
constants or inputs alone is made to follow from one, by adding the size of an empty tensor.
Naming the nodes in `session.layer_assignment_settings` would be plainer, but crashes the runtime.
"""

import onnx
from onnx import TensorProto, helper

from onnxtrain.graph.expression import new_name

_SIZE_INPUTS = {
    **dict.fromkeys(("ConstantOfShape", "If", "Loop"), slice(0, 1)),
    **dict.fromkeys(("Expand", "Reshape", "Split", "Squeeze", "Tile", "Unsqueeze"), slice(1, 2)),
    **dict.fromkeys(("CumSum", "OneHot", "TopK", "Trilu"), slice(1, 2)),
    **dict.fromkeys(("Pad", "Slice"), slice(1, None)),
    "Range": slice(None),
}


def keep_sizes_on_host(graph: onnx.GraphProto, outer: frozenset[str] = frozenset()) -> None:
    """`outer` names the integer constants of the graphs around this one."""
    constants = outer | {t.name for t in graph.initializer if t.data_type == TensorProto.INT64}
    given = constants | {v.name for v in graph.input if _is_integer(v)}
    wanted, nodes = {v.name for v in graph.output if _is_size(v)}, []
    for node in reversed(graph.node):
        for attribute in node.attribute:
            if attribute.HasField("g"):
                keep_sizes_on_host(attribute.g, constants)
        is_arithmetic = node.op_type not in ("Shape", "Size") and wanted.intersection(node.output)
        places = (
            slice(1, 2) if node.op_type.startswith("Reduce") else _SIZE_INPUTS.get(node.op_type)
        )
        wanted.update(node.input if is_arithmetic else node.input[places] if places else ())
        nodes.append(node)
        if is_arithmetic and node.input and given.issuperset(filter(None, node.input)):
            nodes += reversed(_anchored(node))
    ordered = [onnx.NodeProto.FromString(node.SerializeToString()) for node in reversed(nodes)]
    del graph.node[:]
    graph.node.extend(ordered)


def _anchored(node: onnx.NodeProto) -> list[onnx.NodeProto]:
    """The nodes that now make this one's first input."""
    empty, zero, total = (new_name("host") for _ in range(3))
    nothing = helper.make_tensor(empty, TensorProto.INT64, [0], [])
    first, node.input[0] = node.input[0], total
    return [
        helper.make_node("Constant", [], [empty], value=nothing),
        helper.make_node("Size", [empty], [zero]),
        helper.make_node("Add", [first, zero], [total]),
    ]


def _is_integer(value: onnx.ValueInfoProto) -> bool:
    return value.type.tensor_type.elem_type == TensorProto.INT64


def _is_size(value: onnx.ValueInfoProto) -> bool:
    """A later pass may take it for one."""
    dims = value.type.tensor_type.shape.dim
    return _is_integer(value) and len(dims) < 2 and all(dim.HasField("dim_value") for dim in dims)
