"""Rewrites that keep a graph's values and make it cheaper to differentiate."""

import contextlib
from collections.abc import Callable, Collection, Mapping, Sequence

import onnx_ir as ir

from onnxtrain.autodiff.custom import with_rules_of_functions
from onnxtrain.autodiff.driver import is_float
from onnxtrain.autodiff.registry import UnsupportedError, function_body, has_replaced_rule, rule_for
from onnxtrain.graph import editing
from onnxtrain.graph.dims import Dim, dims_of, known
from onnxtrain.graph.expression import Node, Tensor
from onnxtrain.graph.inference import infer
from onnxtrain.graph.normalise import normalise
from onnxtrain.graph.walk import bodies
from onnxtrain.passes.fusion import fuse
from onnxtrain.passes.inner_norms import take_out_norms
from onnxtrain.passes.token_axes import without_detour
from onnxtrain.quantization.qoperators import in_floats
from onnxtrain.quantization.straight_through import straight_through

_Offer = Callable[[ir.Node], editing.Rewrite | None]


def prepare(
    model: ir.Model,
    variables: Collection[str] = (),
    shapes: Mapping[str, Sequence[Dim]] | None = None,
) -> ir.Model:
    """A normalised copy of the model, ready to be cut into stages."""
    model = normalise(with_rules_of_functions(model), variables, shapes)
    take_out_norms(model)
    _rewrite_all(model.graph, editing.opset_of(model))
    return model


def _rewrite_all(graph: ir.Graph, opset: int) -> None:
    pending = list(graph)[::-1]
    rewrites = [each for each in _REWRITES if each is not fuse or not has_replaced_rule(graph)]
    while pending:
        node = pending.pop()
        infer(node, opset)  # An earlier rewrite may have shown more of its inputs' shapes.
        added = None if has_replaced_rule([node]) else _rewrite(node, rewrites, opset)
        if added is not None:
            pending += added[::-1]
            continue
        for body in bodies(node):
            shapes = [value.shape for value in body.outputs]
            _rewrite_all(body, opset)
            for value, shape in zip(body.outputs, shapes, strict=True):
                if value.shape is None:  # Scan needs each result's rank, even if only declared.
                    value.shape = shape
    editing.prune(graph)


def _rewrite(node: ir.Node, rewrites: Sequence[_Offer], opset: int) -> list[ir.Node] | None:
    for choose in rewrites:
        if (build := choose(node)) is not None:
            with contextlib.suppress(UnsupportedError):  # Reported if a gradient reaches the node.
                return editing.rewrite(node, build, opset)
    return None


def _inline_formula(node: ir.Node) -> editing.Rewrite | None:
    rule = rule_for(node)
    return rule.formula if rule and not rule.keep_kernel else None


def _expand_for_later_outputs(node: ir.Node) -> editing.Rewrite | None:
    """A function body covers the outputs that a rule does not, such as a norm's statistics."""
    rule = rule_for(node)
    if rule is None or rule.gradient is None or rule.all_outputs:
        return None
    used = [value for value in node.outputs[1:] if value.uses() or value.is_graph_output()]
    return function_body if any(map(is_float, used)) else None


def _look_up_first(node: ir.Node) -> editing.Rewrite | None:
    """Pick an embedding's rows before transposing or casting, rather than after."""
    before = _producer(node, 0, "Transpose", "Cast") if node.op_type == "Gather" else None
    if before is None or (table := before.inputs[0]) is None or len(dims_of(table) or ()) != 2:
        return None
    axis = node.attributes.get_int("axis", 0) % 2
    flipped = before.op_type == "Transpose"
    if flipped and (axis or tuple(before.attributes.get_ints("perm", (1, 0))) != (1, 0)):
        return None

    def build(view: Node) -> list[Tensor]:
        indices = view.input(1)
        picked = Tensor(view.builder, table).op("Gather", indices, axis=1 if flipped else axis)
        if not flipped:
            return [picked.cast(view.output.dtype)]
        if indices.rank is None:
            raise UnsupportedError
        return [picked.transpose(*range(1, indices.rank + 1), 0)]

    return build


def _give_heads_an_axis(node: ir.Node) -> editing.Rewrite | None:
    """A norm over each head, without folding the heads into the token axis as the builder does."""
    norm = _producer(node, 0, "SimplifiedLayerNormalization") if node.op_type == "Reshape" else None
    first = norm and _producer(norm, 0, "Reshape")
    if norm is None or first is None or norm.attributes.get_int("axis", -1) != -1:
        return None
    x, scale = first.inputs[0], norm.inputs[1]
    inner, outer = known(first.inputs[1]), known(node.inputs[1])
    if x is None or scale is None or inner is None or outer is None:
        return None
    dims, width = dims_of(x) or (), int(inner[-1])
    if len(dims) != 3 or not isinstance(dims[2], int) or width <= 0 or dims[2] % width:
        return None
    if inner.tolist() != [0, -1, width] or outer.tolist() != [0, -1, dims[2]]:
        return None
    count = dims[2] // width

    def build(view: Node) -> list[Tensor]:
        sizes = view.builder.sizes
        heads = Tensor(view.builder, x).op("Reshape", sizes(0, 0, count, width))
        attributes = {name: attribute.value for name, attribute in norm.attributes.items()}
        normed = heads.op(norm.op_type, Tensor(view.builder, scale), **attributes)
        return [normed.op("Reshape", sizes(0, 0, count * width))]

    return build


def _producer(node: ir.Node, index: int, *op_types: str) -> ir.Node | None:
    value = node.inputs[index]
    producer = None if value is None else value.producer()
    return producer if producer is not None and producer.op_type in op_types else None


_REWRITES: list[_Offer] = [
    in_floats,
    straight_through,
    _inline_formula,
    _expand_for_later_outputs,
    fuse,
    _look_up_first,
    _give_heads_an_axis,
    without_detour,
]
"""The first that offers a rewrite for a node replaces it. The new nodes are offered in turn."""
