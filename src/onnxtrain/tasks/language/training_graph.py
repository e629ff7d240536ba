"""A decoder's graph rebuilt for training: no caches, flat tokens, and the loss in the graph."""

from dataclasses import dataclass

import onnx_ir as ir

from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph import editing
from onnxtrain.graph.dims import dims_of, fresh_symbol, known
from onnxtrain.graph.expression import INT64, Builder, Node, Tensor
from onnxtrain.graph.inference import annotate, require_known_operators
from onnxtrain.graph.walk import MICROSOFT, before_copies, free_values, nodes_for, per_call
from onnxtrain.tasks.language import branches
from onnxtrain.tasks.language.decoder import IDS, LOGITS, MASK, POSITIONS
from onnxtrain.transforms import packing
from onnxtrain.transforms.losses import cross_entropy
from onnxtrain.transforms.prepare import prepare

LABELS, SMOOTHING = "loss/labels", "loss/smoothing"


@dataclass(frozen=True)
class TrainingGraph:
    """The body maps `inputs` to `hidden`. The head maps any selection of its tokens to `losses`."""

    model: ir.Model
    inputs: list[ir.Value]
    hidden: ir.Value
    head_inputs: list[ir.Value]
    logits: ir.Value
    losses: ir.Value
    vocabulary: int
    padded_because: str | None

    @property
    def width(self) -> int:
        return int((dims_of(self.hidden) or ())[-1])


def build(model: ir.Model, parameters: set[str], *, pack: bool = True) -> TrainingGraph:
    origin = model.meta["origin"]
    branches.keep_prompt_branch(model.graph)
    _keep_only_logits(model.graph)
    batch = [fresh_symbol(), fresh_symbol()]
    model = prepare(model, parameters, dict.fromkeys((IDS, MASK, POSITIONS), batch))
    graph = model.graph
    ids = next(value for value in graph.inputs if value.name == IDS)
    _unflatten_head(model, ids, [value for value in graph.inputs if value.name not in parameters])
    logits, nodes = graph.outputs[0], list(graph)
    require_known_operators(nodes, origin)
    used = set(free_values(nodes))
    inputs = [v for v in graph.inputs if v.name not in parameters and v in used]
    if (hidden := head_input(model, logits, inputs, batch)) is None:
        raise OnnxTrainError(
            f"{origin}: {LOGITS} does not come from a linear head that treats each token alike. "
            "Train this model from Python, with onnxtrain.Module."
        )
    because = packing.obstacle(nodes, ids, inputs) if pack else "packing is turned off"
    inputs += packing.pack(model, hidden if because else ids, logits, inputs)
    hidden = _head_input(list(graph), logits, inputs)
    assert hidden is not None
    built = with_losses(model, inputs, hidden, logits, because)
    editing.set_outputs(graph, [built.losses])
    return built


def head_input(
    model: ir.Model, logits: ir.Value, inputs: list[ir.Value], batch: list[str]
) -> ir.Value | None:
    """What the head reads, if it treats each token alike. `batch` names the rows and the length."""
    hidden = _head_input(list(model.graph), logits, inputs)
    if hidden is None or not isinstance((dims_of(logits) or (None,))[-1], int):
        return None
    head = nodes_for([logits], {hidden})
    if len(dims := dims_of(hidden) or ()) == 3:
        # Whatever the reshapes before it hide, the head reads one vector for each token.
        hidden.shape = ir.Shape([*batch, dims[2]])
        annotate(head, editing.opset_of(model))
    return None if packing.obstacle(head, hidden, [hidden], exact=False) else hidden


def with_losses(
    model: ir.Model, inputs: list[ir.Value], hidden: ir.Value, logits: ir.Value, because: str | None
) -> TrainingGraph:
    graph, vocabulary = model.graph, int((dims_of(logits) or ())[-1])
    labels = ir.val(LABELS, INT64, (dims_of(hidden) or ())[:2])
    smoothing = ir.val(SMOOTHING, logits.dtype, ())
    builder = Builder(editing.opset_of(model))
    losses = cross_entropy(*(Tensor(builder, value) for value in (logits, labels, smoothing)))
    graph.inputs.extend([labels, smoothing])
    editing.insert(builder.nodes, graph)
    head_inputs = [hidden, labels, smoothing]
    return TrainingGraph(
        model, inputs, hidden, head_inputs, logits, losses.value, vocabulary, because
    )


def _keep_only_logits(graph: ir.Graph) -> None:
    editing.set_outputs(graph, [value for value in graph.outputs if value.name == LOGITS])
    for node in graph:
        if node.op_type == "GroupQueryAttention":
            node.replace_input_with(3, None)
            node.replace_input_with(4, None)
        elif node.op_type == "Unsqueeze" and (whole := _before_pruning(node)) is not None:
            node.outputs[0].replace_all_uses_with(whole)
    editing.prune(graph)


def _before_pruning(unsqueeze: ir.Node) -> ir.Value | None:
    """`prune_lm_head` keeps only the last token, and training needs them all."""
    gather = unsqueeze.inputs[0].producer() if unsqueeze.inputs[0] is not None else None
    if gather is None or gather.op_type != "Gather" or gather.attributes.get_int("axis") != 1:
        return None
    index = known(gather.inputs[1])
    feeds_head = any(node.op_type.startswith("MatMul") for node in unsqueeze.outputs[0].consumers())
    return gather.inputs[0] if feeds_head and index is not None and index.tolist() == -1 else None


def _unflatten_head(model: ir.Model, ids: ir.Value, inputs: list[ir.Value]) -> None:
    """A `Gemm` head reads `[tokens, width]`, and its result is reshaped. Give it rows instead."""
    graph, opset = model.graph, editing.opset_of(model)
    logits = before_copies(graph.outputs[0])
    last = logits.producer() if logits else None
    flat = last.inputs[0] if last is not None and last.op_type == "Reshape" else None
    if flat is None or len(dims_of(flat) or ()) != 2:
        return
    hidden = _head_input(list(graph), flat, inputs)
    if hidden is None or len(dims := dims_of(hidden) or ()) != 2:
        return
    head = nodes_for([flat], {hidden})
    for node in head:
        if node.op_type == "Gemm" and not node.attributes.get_int("transA"):
            editing.rewrite(node, _as_matmul, opset)
    assert last is not None and last.inputs[0] is not None
    editing.set_outputs(graph, [last.inputs[0]])
    head = nodes_for(graph.outputs, {hidden}, pace=graph)
    builder = Builder(opset)
    rows = Tensor(builder, hidden).reshape(Tensor(builder, ids).shape, -1)
    readers = [node for node in head if hidden in node.inputs]
    editing.insert(builder.nodes, graph, before=readers[0])
    rows.value.shape = ir.Shape([*(dims_of(ids) or ()), dims[1]])
    for node, index in list(hidden.uses()):
        if node in readers:
            node.replace_input_with(index, rows.value)
    annotate(head, opset)
    editing.prune(graph)


def _as_matmul(gemm: Node) -> list[Tensor]:
    x, weight = gemm.input(0), gemm.input(1)
    y = x.op(f"{MICROSOFT}.FusedMatMul", weight, transB=gemm.attribute("transB", 0))
    if (alpha := gemm.attribute("alpha", 1.0)) != 1:
        y = y * alpha
    bias = gemm.optional(2)
    return [y if bias is None else y + bias * gemm.attribute("beta", 1.0)]


def _head_input(nodes: list[ir.Node], logits: ir.Value, inputs: list[ir.Value]) -> ir.Value | None:
    """The last value before a matrix product through which everything reaches the logits."""
    changing = per_call(nodes, inputs)
    frontier, multiplied = {logits}, False
    for node in reversed(nodes):
        if frontier.isdisjoint(node.outputs):
            continue
        multiplied |= node.op_type in ("Gemm", *packing.PRODUCTS)
        frontier = frontier.difference(node.outputs) | changing.intersection(node.inputs)
        if multiplied and len(frontier) == 1:
            return frontier.pop()
    return None
