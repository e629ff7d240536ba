"""Joining nodes into named operators, for a model that will run on the native kernels."""

import functools
import math
from collections.abc import Callable, Collection, Container

import onnx_ir as ir

from onnxtrain.autodiff.driver import varying
from onnxtrain.graph import editing
from onnxtrain.graph.expression import Node, Tensor
from onnxtrain.graph.libraries import RULED
from onnxtrain.graph.walk import MICROSOFT, operator_of
from onnxtrain.ops import activation
from onnxtrain.ops.attention import ATTENTION
from onnxtrain.ops.registry import is_plain, view_of
from onnxtrain.passes import unpadding
from onnxtrain.passes.written_out_attention import written_out_attention

_SINKS = 11


def fuse_for_kernels(model: ir.Model, wrt: Collection[ir.Value]) -> None:
    graph, opset = model.graph, editing.opset_of(model)
    live = {value.name for value in varying(graph, wrt)}
    fusions: dict[str, Callable[[Node], editing.Rewrite | None]] = {
        "Mul": _gated_activation,
        "Transpose": functools.partial(written_out_attention, live),
        unpadding.COLLECT: functools.partial(_unpadded_attention, live),
    }
    for node in list(graph):
        fusion = fusions.get(operator_of(node))
        if fusion and not _has_users_rule(node) and (build := fusion(view_of(node))):
            editing.rewrite(node, build, opset)
    editing.prune(graph)


def _has_users_rule(node: ir.Node) -> bool:
    """Fusing the node with one before it would pass over that rule."""
    return not RULED.isdisjoint(map(operator_of, [node, *node.predecessors()]))


def _gated_activation(product: Node) -> editing.Rewrite | None:
    for curved, factor in (product.inputs, product.inputs[::-1]):
        curve = curved.value.producer()
        if curve is None or operator_of(curve) not in activation.CURVES:
            continue
        alone = len(curved.value.uses()) == 1 and not curved.value.is_graph_output()
        if alone and is_plain(curved) and curved.dims == factor.dims:
            return functools.partial(_gated, curve, factor.value)
    return None


def _gated(curve: ir.Node, factor: ir.Value, view: Node) -> list[Tensor]:
    stock = Node(view.builder, curve)
    attributes = activation.attributes_for(stock)
    return [stock.input(0).op(activation.ACTIVATION, Tensor(view.builder, factor), **attributes)]


def _unpadded_attention(live: Container[str | None], collect: Node) -> editing.Rewrite | None:
    """Attention whose result goes back to flat tokens need never see padded rows."""
    source = collect.input(0).value.producer()
    if source is None or operator_of(source) != f"{MICROSOFT}.GroupQueryAttention":
        return None
    node = view_of(source)
    # A cache, positions, a bias, and whatever later runtimes add.
    if any(map(node.optional, (3, 4, 9, 10, *range(_SINKS + 1, len(source.inputs))))):
        return None
    if (sinks := node.optional(_SINKS)) and sinks.value.name in live:
        return None
    unusual = node.attribute("softcap") or node.attribute("smooth_softmax") == 1
    if unusual or not node.attribute("causal", 1) or not is_plain(node.input(0)):
        return None
    sized = [node.input(0), *([node.input(7)] if node.attribute("do_rotary") else [])]
    if not all(x.dims and isinstance(x.dims[-1], int) for x in sized):
        return None
    return functools.partial(_attend, source)


def _attend(source: ir.Node, collect: Node) -> list[Tensor]:
    assert source.graph is not None
    node = Node(collect.builder, source)
    heads, shared = node.attribute("num_heads"), node.attribute("kv_num_heads")
    width = int((node.input(0).dims or ())[-1])
    width //= heads if node.optional(1) else heads + 2 * shared
    slots, owners = (Tensor(node.builder, value) for value in unpadding.maps_of(source.graph))
    given = [x and unpadding.as_flat(x, owners) for x in map(node.optional, range(3))]
    tables = [node.input(7), node.input(8)] if node.attribute("do_rotary") else [None, None]
    return node.builder.emit(
        ATTENTION,
        [*given, slots, owners, *tables, node.optional(_SINKS)],
        num_heads=heads,
        kv_num_heads=shared,
        scale=node.attribute("scale") or 1 / math.sqrt(width),
        window=max(node.attribute("local_window_size", -1), 0),
        interleaved=node.attribute("rotary_interleaved", 0),
    )
