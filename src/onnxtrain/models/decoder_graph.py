"""A decoder's graph rebuilt for training: no caches, unpadded tokens, and a loss."""

from collections.abc import Mapping

import onnx_ir as ir

from onnxtrain.autodiff.rules.hybrids import CONV_WITH_STATE, LINEAR_ATTENTION, PAST
from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph import editing
from onnxtrain.graph.dims import dims_of, fresh_symbol, known
from onnxtrain.graph.expression import INT64, Builder, Node, Tensor
from onnxtrain.graph.inference import annotate, require_known_operators
from onnxtrain.graph.storage import Array, name_of
from onnxtrain.graph.traits import Trait, has
from onnxtrain.graph.walk import MICROSOFT, before_copies, nodes_for, operator_of
from onnxtrain.losses.cross_entropy import attach_cross_entropy
from onnxtrain.losses.heads import head_input, tokenwise_head_input
from onnxtrain.models.decoder import IDS, LOGITS, MASK, POSITIONS
from onnxtrain.passes import merged_decoder, unpadding
from onnxtrain.passes.prepare import prepare

PLACES = "loss/places"
"""For each label, the unpadded token that predicts it."""


class DecoderGraph:
    """A `Build` for `Network`. What it has found out stays in its attributes."""

    vocabulary: int
    padded_because: str | None

    def __call__(self, model: ir.Model, state: Mapping[str, Array]) -> ir.Model:
        origin = model.meta["origin"]
        merged_decoder.keep_prompt_branch(model.graph)
        _keep_only_logits(model.graph)
        batch = fresh_symbol(), fresh_symbol()
        shapes = {
            name_of(value): (*(dims_of(value) or ())[:-2], *batch)  # Positions may have three axes.
            for value in model.graph.inputs
            if value.name in (IDS, MASK, POSITIONS)
        }
        model = prepare(model, state, shapes)
        graph = model.graph
        ids = next(value for value in graph.inputs if value.name == IDS)
        _unflatten_head(model, ids, [value for value in graph.inputs if value.name not in state])
        logits, nodes = graph.outputs[0], list(graph)
        require_known_operators(nodes, origin)
        for unused in [v for v in graph.inputs if v.name not in state and not v.uses()]:
            graph.inputs.remove(unused)
        inputs = [value for value in graph.inputs if value.name not in state]
        if (hidden := tokenwise_head_input(model, logits, inputs, batch)) is None:
            raise OnnxTrainError(
                f"{origin}: {LOGITS} does not come from a linear head that treats each token "
                "alike. Train this model from Python, with onnxtrain.Module."
            )
        self.vocabulary = int((dims_of(logits) or ())[-1])
        self.padded_because = unpadding.obstacle(nodes, ids, inputs)
        inputs += unpadding.unpad(model, hidden if self.padded_because else ids, logits, inputs)
        _only_supervised(model, logits, inputs)
        attach_cross_entropy(model, logits)
        editing.set_outputs(graph, graph.outputs[:1])
        return model


def _only_supervised(model: ir.Model, logits: ir.Value, inputs: list[ir.Value]) -> None:
    """Give the head the tokens at `PLACES`, and no others."""
    graph, builder = model.graph, Builder(editing.opset_of(model))
    hidden = head_input(list(graph), logits, inputs)
    assert hidden is not None
    places = builder.input(PLACES, INT64, fresh_symbol())
    graph.inputs.append(places.value)
    _give_head(model, logits, hidden, Tensor(builder, hidden).op("Gather", places, axis=1))


def _give_head(model: ir.Model, logits: ir.Value, old: ir.Value, new: Tensor) -> None:
    head = nodes_for([logits], {old}, pace=model.graph)
    uses = [(node, index) for node, index in old.uses() if node in head]
    editing.insert(new.builder.nodes, model.graph, before=next(n for n in head if old in n.inputs))
    for node, index in uses:
        node.replace_input_with(index, new.value)
    annotate(head, new.builder.opset)


def _keep_only_logits(graph: ir.Graph) -> None:
    editing.set_outputs(graph, [value for value in graph.outputs if value.name == LOGITS])
    for node in graph:
        if node.op_type == "GroupQueryAttention":
            node.replace_input_with(3, None)
            node.replace_input_with(4, None)
        elif operator_of(node) in (CONV_WITH_STATE, LINEAR_ATTENTION):
            if any(value and value.is_graph_input() for value in node.inputs[PAST : PAST + 1]):
                node.replace_input_with(PAST, None)
        elif node.op_type == "Unsqueeze" and (whole := _before_pruning(node)) is not None:
            node.outputs[0].replace_all_uses_with(whole)
    editing.prune(graph)


def _before_pruning(unsqueeze: ir.Node) -> ir.Value | None:
    """`prune_lm_head` keeps only the last token, and training needs them all."""
    gather = unsqueeze.inputs[0].producer() if unsqueeze.inputs[0] is not None else None
    if gather is None or gather.op_type != "Gather" or gather.attributes.get_int("axis") != 1:
        return None
    index = known(gather.inputs[1])
    feeds_head = any(has(node, Trait.LAYER) for node in unsqueeze.outputs[0].consumers())
    return gather.inputs[0] if feeds_head and index is not None and index.tolist() == -1 else None


def _unflatten_head(model: ir.Model, ids: ir.Value, inputs: list[ir.Value]) -> None:
    """A `Gemm` head reads `[tokens, width]`, and its result is reshaped. Give it rows instead."""
    graph, opset = model.graph, editing.opset_of(model)
    logits = before_copies(graph.outputs[0])
    last = logits.producer() if logits else None
    flat = last.inputs[0] if last is not None and last.op_type == "Reshape" else None
    if flat is None or len(dims_of(flat) or ()) != 2:
        return
    hidden = head_input(list(graph), flat, inputs)
    if hidden is None or len(dims := dims_of(hidden) or ()) != 2:
        return
    head = nodes_for([flat], {hidden})
    for node in head:
        if node.op_type == "Gemm" and not node.attributes.get_int("transA"):
            editing.rewrite(node, _as_matmul, opset)
    assert last is not None and last.inputs[0] is not None
    editing.set_outputs(graph, [last.inputs[0]])
    builder = Builder(opset)
    rows = Tensor(builder, hidden).reshape(Tensor(builder, ids).shape, -1)
    rows.value.shape = ir.Shape([*(dims_of(ids) or ()), dims[1]])
    _give_head(model, graph.outputs[0], hidden, rows)
    editing.prune(graph)


def _as_matmul(gemm: Node) -> list[Tensor]:
    x, weight = gemm.input(0), gemm.input(1)
    y = x.op(f"{MICROSOFT}.FusedMatMul", weight, transB=gemm.attribute("transB", 0))
    if (alpha := gemm.attribute("alpha", 1.0)) != 1:
        y = y * alpha
    bias = gemm.optional(2)
    return [y if bias is None else y + bias * gemm.attribute("beta", 1.0)]
