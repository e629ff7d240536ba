"""Types and shapes, one node at a time: from ONNX for its operators, else from the runtime."""

import copy
import functools
from collections.abc import Callable, Container, Iterable, Sequence

import onnx
import onnx_ir as ir
import onnxruntime

from onnxtrain import versions
from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.graph.control import State, Steps, steps_of
from onnxtrain.graph.dims import Dim, Dims, dims_of, follow_sizes, fresh_symbol, known
from onnxtrain.graph.libraries import session_options
from onnxtrain.graph.walk import DETACH, INTERNAL, bodies, label_of, operator_of, reads

IR_VERSION = 11
SHAPE_FUNCTIONS: dict[str, Callable[[ir.Node], Sequence[tuple[ir.DataType, Dims | None]]]] = {}
"""For our named operators: each output's type and dimensions."""
_Inferred = tuple[ir.TypeProtocol | None, Sequence[Dim | None] | None]


def annotate(nodes: Iterable[ir.Node], opset: int) -> None:
    """Replace what a file declares about these nodes' outputs with what can be proved."""
    for node in nodes:
        infer(node, opset)


def infer(node: ir.Node, opset: int) -> None:
    (_infer_control_flow if bodies(node) else _infer_plain)(node, opset)
    # The runtime needs the rank of each result of a Scan's body, so there the file's word stands.
    if (graph := node.graph) is not None and "declared" in graph.meta:
        for value, dims in zip(graph.outputs, graph.meta["declared"], strict=True):
            if value.shape is None and value.producer() is node:
                _declare(value, None, dims)


def _infer_plain(node: ir.Node, opset: int) -> None:
    if operator_of(node) == DETACH and (source := node.inputs[0]) is not None:
        node.outputs[0].type, node.outputs[0].shape = copy.deepcopy(source.type), source.shape
        return
    if shapes := SHAPE_FUNCTIONS.get(operator_of(node)):
        for output, (dtype, sizes) in zip(node.outputs, shapes(node), strict=False):
            _declare(output, ir.TensorType(dtype), sizes)
        return
    symbols: dict[str, str] = {}
    results = _infer_alone(_alone(node, opset, symbols))
    actual = {alias: symbol for symbol, alias in symbols.items()}
    node.meta["unknown_to_runtime"] = results is None and node.domain != INTERNAL
    for index, output in enumerate(node.outputs):
        type_, dims = (results or {}).get(f"y{index}", (None, None))
        if type_ is not None:
            output.type = copy.deepcopy(type_)  # Setting a value's dtype edits its type.
        elif output.type is None and node.inputs and node.inputs[0] is not None:
            output.type = node.inputs[0].type
        output.shape = None
        if not isinstance(output.type, ir.TensorType):
            # What the tensors inside a sequence have in common.
            output.meta["elements"] = dims and [
                d if isinstance(d, int) else actual.get(d or "") for d in dims
            ]
        elif dims is not None:
            dims = [None if _is_guess(node, index, d) else d for d in dims]
            output.shape = ir.Shape(
                [d if isinstance(d, int) else actual.get(d or "") or fresh_symbol() for d in dims]
            )
    follow_sizes(node)


def forget() -> None:
    """Call this when the runtime has learned new operators."""
    _infer_alone.cache_clear()


def is_unknown_to_runtime(node: ir.Node) -> bool:
    return bool(node.meta.get("unknown_to_runtime"))


def require_known_operators(nodes: Iterable[ir.Node], origin: object) -> None:
    if unknown := list(filter(is_unknown_to_runtime, nodes)):
        found = listing(f"{operator_of(node)} ({label_of(node)})" for node in unknown)
        raise OnnxTrainError(
            f"{origin}: onnxruntime has no such operator: {found}. {versions.upgrade_advice()}"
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
        info.type.CopyFrom(_tensor_type(value.type.dtype, None if shape is None else tuple(shape)))
    elif isinstance(value.type, ir.SequenceType) and (elements := value.meta.get("elements")):
        sizes = [
            symbols.setdefault(d, f"n{len(symbols)}") if isinstance(d, str) else d for d in elements
        ]
        element = onnx.helper.make_tensor_type_proto(int(value.dtype or 0), sizes)
        info.type.CopyFrom(onnx.helper.make_sequence_type_proto(element))
    elif value.type is not None:
        ir.serde.serialize_type_into(info.type, value.type)
    return info


_tensor_type = functools.lru_cache(maxsize=4096)(onnx.helper.make_tensor_type_proto)


def _is_guess(node: ir.Node, output: int, dim: Dim | None) -> bool:
    """Whether ONNX infers this size without proof."""
    if node.op_type == "Einsum" and len(node.inputs) > 1:
        # A label gets the size of its first use, though a later operand may broadcast that.
        return isinstance(dim, str) or dim == 1
    # Attention's widths and lengths are computed as if each symbol were zero.
    return node.op_type == "Attention" and not node.domain and (output > 0 or dim == 0)


def _infer_control_flow(node: ir.Node, opset: int) -> None:
    if (steps := steps_of(node)) is not None:
        (_infer_loop if node.op_type == "Loop" else _infer_scan)(node, steps, opset)
        return
    for body in bodies(node):
        for value in body.inputs:
            _declare(value, value.type, _rank_only(value))
        annotate(body, opset)
    for output, *results in zip(node.outputs, *(b.outputs for b in bodies(node)), strict=False):
        type_ = results[0].type
        if node.op_type == "If":
            _declare(output, type_, _common(*map(dims_of, results)))
        else:
            is_map = node.op_type == "SequenceMap" and type_ is not None
            _declare(output, ir.SequenceType(type_) if type_ and is_map else None, None)


def _infer_loop(node: ir.Node, steps: Steps, opset: int) -> None:
    for value, dtype in zip(steps.body.inputs, (ir.DataType.INT64, ir.DataType.BOOL), strict=False):
        _declare(value, ir.TensorType(dtype), (1,) * len(value.shape or ()))
    for state in steps.states:
        # The runtime wraps a plain value for a body that takes an optional one.
        optional = isinstance(state.before.type, ir.OptionalType)
        _declare(state.before, None if optional else state.initial.type, dims_of(state.initial))
    opened: set[Dim] = set()
    annotate(steps.body, opset)
    # By induction: a size holds in every step if it holds at the start and a step keeps it.
    while sum(_loosen(state, opened) for state in steps.states):
        annotate(steps.body, opset)
    for state in steps.states:
        if state.final is not None:
            dims = _common(dims_of(state.initial), dims_of(state.before))
            _declare(state.final, state.after.type, dims)
    for stack in steps.written:
        # After no steps at all, the runtime gives every open size as 0.
        part = _keeping(dims_of(stack.part), ())
        _declare(stack.whole, stack.part.type, None if part is None else (fresh_symbol(), *part))


def _loosen(state: State, opened: set[Dim]) -> bool:
    """Forget the sizes that a step changes. `opened` has the symbols that stand for those."""
    before, after = dims_of(state.before), dims_of(state.after)
    dims = None
    if before is not None and after is not None and len(before) == len(after):
        pairs = zip(before, after, strict=True)
        dims = tuple(a if a == b or a in opened else fresh_symbol() for a, b in pairs)
        opened.update(set(dims).difference(before))
    _declare(state.before, None, dims)
    return dims != before


def _infer_scan(node: ir.Node, steps: Steps, opset: int) -> None:
    count: Dim = fresh_symbol()
    for state in steps.states:
        dims = dims_of(state.initial)
        _declare(
            state.before, state.initial.type, _rank_only(state.before) if dims is None else dims
        )
    for stack in reversed(steps.read):
        part = _rank_only(stack.part)
        if whole := list(dims_of(stack.whole) or ()):
            count = whole.pop(stack.axis)
            part = tuple(whole)
        _declare(stack.part, stack.whole.type, part)
    steps.body.meta["declared"] = list(map(_rank_only, steps.body.outputs))
    annotate(steps.body, opset)
    for state in steps.states:
        if state.final is not None:
            _declare(state.final, state.initial.type, dims_of(state.initial))
    outer = {dim for value in reads(node) for dim in dims_of(value) or ()}
    for stack in steps.written:
        if (dims := _keeping(dims_of(stack.part), outer)) is not None:
            axis = stack.axis % (len(dims) + 1)
            dims = (*dims[:axis], count, *dims[axis:])
        _declare(stack.whole, stack.part.type, dims)


def _declare(value: ir.Value, type_: ir.TypeProtocol | None, dims: Dims | None) -> None:
    value.type = type_ or value.type
    is_tensor = isinstance(value.type, ir.TensorType)
    value.shape = ir.Shape(dims) if dims is not None and is_tensor else None


def _rank_only(value: ir.Value) -> Dims | None:
    return None if value.shape is None else tuple(fresh_symbol() for _ in value.shape)


def _keeping(dims: Dims | None, symbols: Container[Dim]) -> Dims | None:
    return dims and tuple(d if isinstance(d, int) or d in symbols else fresh_symbol() for d in dims)


def _common(first: Dims | None, second: Dims | None) -> Dims | None:
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(a if a == b else fresh_symbol() for a, b in zip(first, second, strict=True))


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
        is_sequence = output.type.HasField("sequence_type")
        tensor = (output.type.sequence_type.elem_type if is_sequence else output.type).tensor_type
        typed = tensor.elem_type or output.type.HasField("optional_type")
        type_ = ir.serde.deserialize_type_proto_for_type(output.type) if typed else None
        dims = [d.dim_value if d.HasField("dim_value") else d.dim_param for d in tensor.shape.dim]
        results[output.name] = (type_, dims if tensor.HasField("shape") else None)
    return results


def _ask_runtime(serialized: bytes) -> dict[str, _Inferred] | None:
    options = session_options()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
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
        dtype = ir.DataType.__members__.get(name)
        results[output.name] = (ir.TensorType(dtype) if dtype else None, dims)
    return results
