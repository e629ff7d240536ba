"""Finding the head before a cross-entropy, so that the two can run a few tokens at a time."""

from collections.abc import Collection, Container, Sequence

import onnx_ir as ir

from onnxtrain.graph import editing
from onnxtrain.graph.dims import Dims, dims_of, fresh_symbol
from onnxtrain.graph.expression import Builder, Tensor
from onnxtrain.graph.inference import annotate
from onnxtrain.graph.traits import Trait, has, per_call
from onnxtrain.graph.walk import OWN_STAGE, downstream, nodes_for, operator_of, reads
from onnxtrain.losses.cross_entropy import CROSS_ENTROPY
from onnxtrain.passes import unpadding

_MANY_CLASSES = 4096


def isolate_heads(model: ir.Model, inputs: Sequence[ir.Value]) -> list[str]:
    """Make a stage of each loss with its head, where nothing else reads the logits.

    Returns a notice for each large head that has to hold all its logits.
    """
    notices = []
    for loss in [node for node in model.graph if operator_of(node) == CROSS_ENTROPY]:
        logits = _before_reshapes(reads(loss)[0])
        dims = dims_of(logits) or ()
        if len(dims) != 3 or not isinstance(dims[2], int) or loss.attributes.get_int("axis") != -1:
            continue
        others = set(nodes_for([*model.graph.outputs, *reads(loss)[1:]], {loss.outputs[0]}))
        if logits.producer() in others:
            continue
        if (hidden := tokenwise_head_input(model, logits, inputs)) is not None:
            _isolate(model, hidden, logits, loss, others)
        elif dims[2] >= _MANY_CLASSES:
            notices.append("The head is not a plain linear one, so all its logits are held.")
    return notices


def head_input(
    nodes: Sequence[ir.Node], logits: ir.Value, inputs: Collection[ir.Value]
) -> ir.Value | None:
    """The last value before a matmul through which everything reaches the logits."""
    changing = per_call(nodes, inputs)
    frontier, multiplied = {logits}, False
    for node in reversed(nodes):
        if frontier.isdisjoint(node.outputs):
            continue
        multiplied |= has(node, Trait.LAYER) or node.op_type == "Gemm"
        frontier = frontier.difference(node.outputs) | changing.intersection(node.inputs)
        if multiplied and len(frontier) == 1:
            return frontier.pop()
    return None


def tokenwise_head_input(
    model: ir.Model, logits: ir.Value, inputs: Collection[ir.Value], batch: Dims | None = None
) -> ir.Value | None:
    """What the head reads, if it treats each token alike. `batch` names the rows and the length."""
    hidden = head_input(list(model.graph), logits, inputs)
    if hidden is None or not isinstance((dims_of(logits) or (None,))[-1], int):
        return None
    head = nodes_for([logits], {hidden})
    if len(dims := dims_of(hidden) or ()) == 3:
        # Whatever the reshapes before it hide, the head reads one vector for each token.
        hidden.shape = ir.Shape([*(batch or dims[:2]), dims[2]])
        annotate(head, editing.opset_of(model))
    return None if unpadding.obstacle(head, hidden, [hidden], exact=False) else hidden


def _before_reshapes(logits: ir.Value) -> ir.Value:
    while (node := logits.producer()) and node.op_type in ("Reshape", "Identity", "Cast"):
        before = reads(node)[0]
        widths = [(dims_of(value) or (None,))[-1] for value in (before, logits)]
        if before.dtype != logits.dtype or widths[0] is None or widths[0] != widths[1]:
            break
        logits = before
    return logits


def _isolate(
    model: ir.Model, hidden: ir.Value, logits: ir.Value, loss: ir.Node, others: Container[ir.Node]
) -> None:
    """The stage takes `[1, tokens, width]`, with a label and a weight for each token."""
    graph, builder = model.graph, Builder(editing.opset_of(model))
    after_hidden = downstream(graph, [hidden])
    head = [node for node in nodes_for([logits], {hidden}) if node.outputs[0] in after_hidden]
    if any(node in others for node in head):
        return
    tokens, width = fresh_symbol(), int((dims_of(hidden) or ())[-1])
    flat = Tensor(builder, hidden).reshape(1, -1, width).value
    flat.shape = ir.Shape([1, tokens, width])
    loss.replace_input_with(0, logits)
    for index in (1, 2):
        listed = Tensor(builder, reads(loss)[index]).reshape(-1).value
        listed.shape = ir.Shape([tokens])
        loss.replace_input_with(index, listed)
    for node, index in list(hidden.uses()):
        if node in head:
            node.replace_input_with(index, flat)
    graph.remove(head)
    editing.insert([*builder.nodes, *head], graph, before=loss)
    annotate(head, builder.opset)
    editing.prune(graph)
    for node in [*head, loss]:
        node.meta[OWN_STAGE] = flat
