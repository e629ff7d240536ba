"""Computing each distinct token once.

Only attention, or what a hybrid has in its place, looks across tokens. All else runs on a flat list
of distinct real tokens, `[1, tokens, ...]`, with an index map on each side of attention.
"""

import functools
from collections.abc import Collection, Container, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxtrain.autodiff.registry import Gradients, formula, gradient
from onnxtrain.autodiff.rules.integers import DYNAMIC_MATMUL
from onnxtrain.graph import editing
from onnxtrain.graph.dims import Dims, dims_of, fresh_symbol, known
from onnxtrain.graph.expression import END, INT64, Builder, Node, Tensor
from onnxtrain.graph.inference import annotate, infer
from onnxtrain.graph.storage import Array
from onnxtrain.graph.traits import MOVE, Trait, axis_of, description_of, has, per_call
from onnxtrain.graph.walk import INTERNAL, label_of, made_by, nodes_for, operator_of, reads
from onnxtrain.ops.token_maps import placed

_SPREAD, COLLECT = f"{INTERNAL}.Spread", f"{INTERNAL}.Collect"
_MAPS = ("unpadding/slots", "unpadding/owners", "unpadding/repeat_slots", "unpadding/repeat_tokens")


@dataclass(frozen=True)
class TokenMap:
    """Which flat token stands at each place of a batch of right-padded rows."""

    tokens: Array
    """`[rows, length]` indices into the flat list. Padding points at token 0."""
    feeds: dict[str, Array]


def map_tokens(rows: Sequence[Array], *, share_prefixes: bool) -> TokenMap:
    """With `share_prefixes`, rows that begin alike point at the same tokens."""
    tokens = np.zeros((len(rows), max(map(len, rows))), np.int64)
    owners: list[tuple[int, int]] = []
    repeats: list[tuple[int, int]] = []
    following: dict[tuple[int, int], int] = {}
    for row, ids in enumerate(rows):
        token = -1 if share_prefixes else -1 - row
        for position, token_id in enumerate(ids.tolist()):
            token = following.setdefault((token, token_id), len(owners))
            (owners if token == len(owners) else repeats).append((row, position))
            tokens[row, position] = token
    repeat_slots = np.array(repeats, np.int64).reshape(-1, 2)
    maps = (
        np.stack([np.zeros_like(tokens), tokens], -1),
        np.array([owners], np.int64),
        repeat_slots,
        tokens[tuple(repeat_slots.T)],
    )
    return TokenMap(tokens, dict(zip(_MAPS, maps, strict=True)))


def map_real_tokens(mask: Array) -> dict[str, Array]:
    """The feeds that `drop_padding` asks for, given a `[rows, length]` mask."""
    owners = np.argwhere(mask).astype(np.int64)
    slots = np.zeros((*mask.shape, 2), np.int64)
    slots[mask != 0, 1] = np.arange(len(owners))
    return dict(zip(_MAPS, (slots, owners[None]), strict=False))


def obstacle(
    nodes: Sequence[ir.Node], tokens: ir.Value, inputs: Collection[ir.Value], *, exact: bool = True
) -> str | None:
    """Why the nodes cannot run on a flat list of `tokens`, or None if that is proved safe.

    Dynamic quantization rounds to a grid that all tokens set, which is safe unless `exact`.
    """
    changing, carrying = per_call(nodes, inputs), {tokens}
    batch = (dims_of(tokens) or ())[:2]
    for node in nodes:
        if carrying.isdisjoint(reads(node)) or node.op_type == "Shape":
            continue
        others = changing.intersection(reads(node)) - carrying
        is_flat = not others and _runs_flat(node, changing, batch)
        if (exact and operator_of(node) == DYNAMIC_MATMUL) or not (
            is_flat or _is_causal(node, changing)
        ):
            return f"{node.op_type} ({label_of(node)}) may look across tokens"
        carrying.update(node.outputs)
    return None


def unpad(
    model: ir.Model, start: ir.Value, result: ir.Value, inputs: Collection[ir.Value]
) -> list[ir.Value]:
    """Run the tokenwise nodes between `start` and `result` flat, if `obstacle` found nothing.

    Returns the graph's new inputs, which `map_tokens` feeds.
    """
    batch = (dims_of(start) or ())[:2]
    maps = _add_maps(model.graph, batch, share_prefixes=True)
    nodes = nodes_for([result], {*inputs, start}, pace=model.graph)
    changing = per_call(nodes, {*inputs, start})
    carrying, tokenwise = {start}, set()
    for node in nodes:
        if not carrying.isdisjoint(reads(node)) and node.op_type != "Shape":
            carrying.update(node.outputs)
            if _runs_flat(node, changing, batch):
                tokenwise.add(node)
    _run_flat(model, nodes, tokenwise, carrying, maps)
    return maps


def drop_padding(
    model: ir.Model, tokenwise: Collection[ir.Node], inputs: Collection[ir.Value]
) -> None:
    """Run these nodes flat, in a graph whose `[rows, length]` inputs share no tokens.

    The caller has shown that padded positions cannot reach the outputs.
    """
    graph, opset = model.graph, editing.opset_of(model)
    batch = (fresh_symbol(), fresh_symbol())
    for value in inputs:
        value.shape = ir.Shape(batch)
    maps = _add_maps(graph, batch, share_prefixes=False)
    flat = set(made_by(tokenwise))
    for node in list(graph):
        if node.op_type == "Shape" and node.inputs[0] in flat:
            editing.rewrite(node, functools.partial(_shape_as_rows, slots=maps[0]), opset)
    nodes = [node for node in graph if node.op_type != "Shape"]
    moving = per_call(list(graph), inputs)
    annotate(graph, opset)
    _run_flat(model, nodes, tokenwise, moving, maps)
    # Each spread value has the batch's own sizes, which spares backward from undoing broadcasts.
    annotate((node for node in graph if node.domain != INTERNAL), opset)


def acts_on_features(node: ir.Node, changing: Container[ir.Value]) -> bool:
    """Whether the node treats tokens alone and alike, if what changes is `[rows, length, n]`."""
    return operator_of(node) not in ("Reshape", DYNAMIC_MATMUL) and _keeps_to_token(
        node, changing, 3
    )


def maps_of(graph: ir.Graph) -> list[ir.Value]:
    """An unpadded graph's slots and owners."""
    inputs = {value.name: value for value in graph.inputs}
    return [inputs[name] for name in _MAPS[:2]]


def as_flat(rows: Tensor, owners: Tensor) -> Tensor:
    """The flat tokens that these rows were spread from, or else those collected from them."""
    if (spread := rows.value.producer()) and operator_of(spread) == _SPREAD:
        return Node(rows.builder, spread).input(0)
    return _move(rows, [owners.value] * 2, to_rows=False)


def _add_maps(graph: ir.Graph, batch: Dims, *, share_prefixes: bool) -> list[ir.Value]:
    repeats, count = fresh_symbol(), fresh_symbol()
    shapes = [(*batch, 2), (1, count, 2), *([(repeats, 2), (repeats,)] if share_prefixes else [])]
    maps = [ir.val(name, INT64, shape) for name, shape in zip(_MAPS, shapes, strict=False)]
    graph.inputs.extend(maps)
    return maps


def _run_flat(
    model: ir.Model,
    nodes: Sequence[ir.Node],
    tokenwise: Collection[ir.Node],
    carrying: Container[ir.Value],
    maps: Sequence[ir.Value],
) -> None:
    graph, opset = model.graph, editing.opset_of(model)
    flat = {value for node in tokenwise for value in node.outputs}
    other_layout: dict[ir.Value, ir.Value] = {}
    for node in nodes:
        for index, value in enumerate(node.inputs):
            if value is not None and value in carrying and (value in flat) != (node in tokenwise):
                if value not in other_layout:
                    builder = Builder(opset)
                    moved = _move(Tensor(builder, value), maps, to_rows=value in flat)
                    editing.insert(builder.nodes, graph, before=node)
                    other_layout[value] = moved.value
                node.replace_input_with(index, other_layout[value])
        if node in tokenwise:
            if (first := description_of(node).maps) is not None:
                node.resize_inputs(first + 2)
                for index, value in enumerate(maps[:2], first):
                    node.replace_input_with(index, value)
            infer(node, opset)


def _shape_as_rows(node: Node, slots: ir.Value) -> list[Tensor]:
    """The shape that a flat value would have in rows, without spreading it to find out."""
    batch = Tensor(node.builder, slots).op("Shape", end=2)
    whole = node.builder.sizes(batch, node.input(0).size(2))
    return [whole.slice(0, node.attribute("start", 0), node.attribute("end", END))]


def _move(x: Tensor, maps: Sequence[ir.Value], *, to_rows: bool) -> Tensor:
    indices = [Tensor(x.builder, value) for value in maps]
    moved = x.op(_SPREAD, *indices) if to_rows else x.op(COLLECT, indices[1])
    leading = indices[0 if to_rows else 1].dims
    assert leading is not None and x.dims is not None
    moved.value.shape = ir.Shape([*leading[:2], *x.dims[2:]])
    return moved


def _is_causal(node: ir.Node, changing: set[ir.Value]) -> bool:
    """Whether each token's result depends only on its position and the tokens up to it."""
    source = node.inputs[0]
    if node.op_type == "GroupQueryAttention":
        biased = len(node.inputs) > 10 and node.inputs[10] is not None
        return bool(node.attributes.get_int("causal", 1)) and not biased
    if node.op_type in ("Gather", "GatherBlockQuantized"):
        return source not in changing
    if node.op_type == "Transpose" and source is not None and (lookup := source.producer()):
        # A tied embedding is looked up by columns, then transposed.
        by_columns = lookup.op_type == "Gather" and lookup.attributes.get_int("axis") == 1
        return by_columns and tuple(node.attributes.get_ints("perm", ())) == (1, 2, 0)
    return has(node, Trait.POSITIONAL)


def _runs_flat(node: ir.Node, changing: set[ir.Value], batch: Dims) -> bool:
    """Whether it treats each token of `[rows, length, ...]` alone and alike, or takes the maps."""
    moving = [dims_of(value) or () for value in reads(node) if value in changing]
    if any(len(dims) < 3 or dims[:2] != batch for dims in moving):
        return False
    if has(node, Trait.TOKENWISE) or description_of(node).maps is not None:
        return len(node.outputs) == 1
    rank = len(moving[0])
    return all(len(dims) == rank for dims in moving) and _keeps_to_token(node, changing, rank)


def _keeps_to_token(node: ir.Node, changing: Container[ir.Value], rank: int) -> bool:
    if node.op_type == "Dropout":
        return not any(value in changing for value in node.inputs[1:])
    fixed = [dims_of(value) for value in reads(node) if value not in changing]
    if (node.op_type == "Reshape" or has(node, Trait.LAYER)) and node.inputs[1] in changing:
        return False
    if has(node, Trait.LAYER) and has(node, Trait.BILINEAR):
        turned = any(map(node.attributes.get_int, ("transA", "transBatchA")))
        return len(fixed[0] or ()) == 2 and not turned
    if node.op_type == "Reshape":
        target = known(node.inputs[1])
        copies = not node.attributes.get_int("allowzero")
        return copies and target is not None and target[:2].tolist() == [0, 0] and len(target) > 2
    alike = all(dims is not None and set(dims[: -(rank - 2)]) <= {1} for dims in fixed)
    if has(node, Trait.ALONG_AXIS):
        return alike and (axis_of(node) or 0) % rank >= 2
    return has(node, Trait.LAYER) or (alike and has(node, Trait.ELEMENTWISE))


@formula(_SPREAD, COLLECT, keep_kernel=True)
def _gather(node: Node) -> list[Tensor]:
    return [node.input(0).op("GatherND", node.input(1))]


@gradient(COLLECT, traits=MOVE)
def _collect_gradient(node: Node, dy: Tensor) -> Gradients:
    rows, owners = node.inputs
    return placed(rows.zeros_like(), owners, dy)


@gradient(_SPREAD, traits=MOVE | Trait.REPEATS)
def _spread_gradient(node: Node, dy: Tensor) -> Gradients:
    # No real token attends to padding, so only owners and repeats have a gradient to give.
    _, _, owners, *repeats = node.inputs
    if not repeats:
        return dy.op("GatherND", owners)
    repeat_slots, repeat_tokens = repeats
    repeated = dy.op("GatherND", repeat_slots).unsqueeze(0)
    trailing = repeated.span(2, None) * 0 + 1
    targets = repeat_tokens.reshape(1, repeat_tokens.size(0), trailing).expand(repeated.shape)
    return dy.op("GatherND", owners).scatter(targets, repeated, axis=1)
