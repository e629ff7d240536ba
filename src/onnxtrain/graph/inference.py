"""Types and shapes, one node at a time: from ONNX for its operators, else from the runtime."""

import functools
from collections.abc import Iterable, Sequence

import onnx
import onnx_ir as ir
import onnxruntime

from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.graph.dims import Dim, dims_of, follow_sizes, fresh_symbol, known
from onnxtrain.graph.walk import INTERNAL, bodies, label_of, operator_of

IR_VERSION = 11
_Inferred = tuple[int, Sequence[Dim | None] | None]


def annotate(nodes: Iterable[ir.Node], opset: int) -> None:
    """Replace what a file declares about these nodes' outputs with what can be proved."""
    for node in nodes:
        infer(node, opset)


def infer(node: ir.Node, opset: int) -> None:
    if bodies(node):
        _infer_control_flow(node, opset)
        return
    symbols: dict[str, str] = {}
    results = _infer_alone(_alone(node, opset, symbols))
    actual = {alias: symbol for symbol, alias in symbols.items()}
    node.meta["unknown_to_runtime"] = results is None and node.domain != INTERNAL
    for index, output in enumerate(node.outputs):
        dtype, dims = (results or {}).get(f"y{index}", (0, None))
        if dtype:
            output.type = ir.TensorType(ir.DataType(dtype))
        elif output.type is None and node.inputs and node.inputs[0] is not None:
            output.type = node.inputs[0].type
        output.shape = None
        if dims is not None:
            output.shape = ir.Shape(
                [d if isinstance(d, int) else actual.get(d or "") or fresh_symbol() for d in dims]
            )
    follow_sizes(node)


def is_unknown_to_runtime(node: ir.Node) -> bool:
    return bool(node.meta.get("unknown_to_runtime"))


def require_known_operators(nodes: Iterable[ir.Node], origin: object) -> None:
    if unknown := list(filter(is_unknown_to_runtime, nodes)):
        found = listing(f"{operator_of(node)} ({label_of(node)})" for node in unknown)
        raise OnnxTrainError(
            f"{origin}: onnxruntime has no such operator: {found}. "
            "Upgrade onnxruntime, or export the model without it."
        )


def value_info(value: ir.Value, name: str, symbols: dict[str, str]) -> onnx.ValueInfoProto:
    """Declare a value, numbering its symbols in order of appearance."""
    info = onnx.ValueInfoProto(name=name)
    if isinstance(value.type, ir.TensorType):
        dims = dims_of(value)
        shape = dims and [
            dim if isinstance(dim, int) else symbols.setdefault(dim, f"n{len(symbols)}")
            for dim in dims
        ]
        info.type.CopyFrom(onnx.helper.make_tensor_type_proto(value.type.dtype, shape))
    elif value.type is not None:
        ir.serde.serialize_type_into(info.type, value.type)
    return info


def _infer_control_flow(node: ir.Node, opset: int) -> None:
    for body in bodies(node):
        for value in body.inputs:
            if value.shape is not None:
                value.shape = ir.Shape([fresh_symbol() for _ in value.shape])
        annotate(body, opset)
    for output, *results in zip(
        reversed(node.outputs), *(reversed(body.outputs) for body in bodies(node)), strict=False
    ):
        output.type, output.shape = results[0].type or output.type, None
        shapes = [dims for dims in map(dims_of, results) if dims is not None]
        if node.op_type == "If" and len(shapes) == 2 and len(shapes[0]) == len(shapes[1]):
            pairs = zip(*shapes, strict=True)
            output.shape = ir.Shape([a if a == b else fresh_symbol() for a, b in pairs])


def _alone(node: ir.Node, opset: int, symbols: dict[str, str]) -> bytes:
    """A model of this node only, the same for every node that is like it."""
    model = onnx.ModelProto(ir_version=IR_VERSION)
    model.opset_import.add(domain="", version=opset)
    if node.domain:
        imports = node.graph.opset_imports if node.graph is not None else {}
        model.opset_import.add(domain=node.domain, version=imports.get(node.domain, 1))
    graph = model.graph
    graph.name = "probe"
    proto = graph.node.add(op_type=node.op_type, domain=node.domain)
    proto.attribute.extend(ir.serde.serialize_attribute(a) for a in node.attributes.values())
    for index, value in enumerate(node.inputs):
        proto.input.append("" if value is None else f"x{index}")
        # Only integers decide shapes, but for the scales of Resize and the bounds of Range.
        shapes = value is not None and (
            node.op_type in ("Resize", "Range") or value.dtype == ir.DataType.INT64
        )
        if shapes and (contents := known(value)) is not None:
            graph.initializer.append(onnx.numpy_helper.from_array(contents, f"x{index}"))
        elif value is not None:
            graph.input.append(value_info(value, f"x{index}", symbols))
    for index, output in enumerate(node.outputs):
        proto.output.append(f"y{index}" if output.name else "")
        if output.name:
            graph.output.add(name=f"y{index}")
    return bytes(model.SerializeToString())


@functools.lru_cache(maxsize=4096)
def _infer_alone(serialized: bytes) -> dict[str, _Inferred] | None:
    """Each output's type and dimensions, or None if the runtime has no such operator."""
    model = onnx.load_model_from_string(serialized)
    node = model.graph.node[0]
    if not onnx.defs.has(node.op_type, model.opset_import[-1].version, node.domain):
        return _ask_runtime(serialized)
    try:
        outputs = onnx.shape_inference.infer_shapes(model).graph.output
    except onnx.shape_inference.InferenceError:
        return {}
    results: dict[str, _Inferred] = {}
    for output in outputs:
        tensor = output.type.tensor_type
        dims = [d.dim_value if d.HasField("dim_value") else d.dim_param for d in tensor.shape.dim]
        results[output.name] = (tensor.elem_type, dims if tensor.HasField("shape") else None)
    return results


def _ask_runtime(serialized: bytes) -> dict[str, _Inferred] | None:
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    try:
        session = onnxruntime.InferenceSession(
            serialized, options, ["CPUExecutionProvider"], enable_fallback=False
        )
    except Exception as error:  # The runtime's errors share no narrower base.
        # Any other fault is reported, with the node's name, when its stage is loaded.
        return None if "registered" in str(error) else {}
    results: dict[str, _Inferred] = {}
    for output in session.get_outputs():
        name = output.type.removeprefix("tensor(").removesuffix(")").upper()
        # Fused operators guess at the shapes of their caches, so only the first output counts.
        dims = output.shape if output.name == "y0" and output.shape else None
        results[output.name] = (ir.DataType.__members__.get(name, 0), dims)
    return results
