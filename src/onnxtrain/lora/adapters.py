"""LoRA: a trainable low-rank branch beside a frozen matmul."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxtrain.arguments import explained
from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph.editing import add_weight
from onnxtrain.graph.storage import Array, name_of, tensor_of
from onnxtrain.lora.linears import Linear, Part, linears_of, routers_of
from onnxtrain.weights.selection import is_head, matching


@explained
@dataclass(frozen=True, kw_only=True)
class LoRA:
    """Adds `alpha / rank * B @ A` to each target layer's weight, which stays as it is stored.

    `targets` are layer names or patterns, such as `"q_proj"`. The default is every linear layer
    but a language model's head and the routers of experts.
    """

    rank: int = 16
    alpha: float = 32
    targets: str | Sequence[str] | None = None

    def __post_init__(self) -> None:
        if self.rank < 1 or not 0 < self.alpha < math.inf:
            raise OnnxTrainError(
                f"LoRA's rank and alpha must be positive, not {self.rank} and {self.alpha}."
            )


@dataclass(frozen=True, kw_only=True)
class RunLoRA(LoRA):
    """With what only `finetune` offers."""

    dropout: float = 0.0
    given: Callable[[Sequence[Linear]], dict[str, "Adapter"]] | None = None
    """The adapters to go on from, in place of new ones on the targets."""


@dataclass(frozen=True)
class Adapter:
    """One layer's pair of matrices, in PEFT's names and shapes: A `[r, K]` and B `[N, r]`."""

    part: Part
    inputs: int
    rank: int
    scale: float
    start: tuple[Array, Array] | None = field(default=None, compare=False)
    """A and B, if it has been trained before."""

    @property
    def a(self) -> str:
        return f"{self.part.name}.lora_A.weight"

    @property
    def b(self) -> str:
        return f"{self.part.name}.lora_B.weight"

    def initial(self, seed: int) -> dict[str, Array]:
        """Follows from the layer's name, so that a part of a model starts as the whole would."""
        if self.start:
            return dict(zip((self.a, self.b), self.start, strict=True))
        random = np.random.default_rng([seed, *self.part.name.encode()])
        bound = 1 / math.sqrt(self.inputs)
        return {
            self.a: random.uniform(-bound, bound, (self.rank, self.inputs)).astype(np.float32),
            self.b: np.zeros((self.part.end - self.part.start, self.rank), np.float32),
        }

    def deployed(self, parameters: Mapping[str, Array]) -> dict[str, Array]:
        """As the runtime's adapters have them: `[K, r]`, and `[r, N]` with the scale folded in."""
        return {
            self.a: np.ascontiguousarray(parameters[self.a].T),
            self.b: np.ascontiguousarray(parameters[self.b].T * np.float32(self.scale)),
        }


def layer_aliases(linears: Sequence[Linear]) -> dict[str, list[str]]:
    """The names that each layer answers to."""
    return {part.name: [part.name, linear.name] for linear in linears for part in linear.parts}


def choose_adapters(
    graph: ir.Graph, lora: LoRA, whole: Mapping[str, Sequence[str]] | None = None
) -> dict[str, Adapter]:
    """An adapter for each targeted layer, by the layer's name.

    In a stage, targets are matched against the aliases of the `whole` model's layers.
    """
    linears = linears_of(graph)
    if any(linear.name.endswith(".lora_A") for linear in linears):
        raise OnnxTrainError(
            "The model already has LoRA branches. To go on training them, train the pattern "
            "'lora_?' instead of adding more; or start from a merged export."
        )
    if isinstance(lora, RunLoRA) and lora.given:
        return lora.given(linears)
    parts = {part.name: (linear, part) for linear in linears for part in linear.parts}
    aliases = whole or layer_aliases(linears)
    chosen = {name for name in aliases if not is_head(name)} - routers_of(graph, linears)
    if lora.targets is not None:
        targets = [lora.targets] if isinstance(lora.targets, str) else lora.targets
        chosen = {name for target in targets for name in matching(target, aliases, "linear layer")}
    if not chosen:
        raise OnnxTrainError(
            "The model has no linear layer for LoRA. Name weights to train instead."
        )
    return {
        name: Adapter(part, linear.inputs, lora.rank, lora.alpha / lora.rank)
        for name, (linear, part) in parts.items()
        if name in chosen
    }


def attach_trainable(
    graph: ir.Graph,
    adapters: Mapping[str, Adapter],
    parameters: Mapping[str, Array],
    dropout: float,
) -> None:
    def operands(branch: _Branch, adapter: Adapter) -> tuple[ir.Value, ir.Value]:
        a, b = (branch.weight(name, parameters[name]) for name in (adapter.a, adapter.b))
        scale = branch.constant(np.array(adapter.scale, parameters[adapter.b].dtype))
        return a, branch.add("Mul", b, scale)

    _attach(graph, adapters, operands, transposed=True, dropout=dropout)


def attach_deployed(
    graph: ir.Graph, adapters: Mapping[str, Adapter], matrices: Mapping[str, Array]
) -> None:
    """`matrices` are laid out as `Adapter.deployed` gives them."""

    def operands(branch: _Branch, adapter: Adapter) -> tuple[ir.Value, ir.Value]:
        a, b = (branch.weight(name, matrices[name]) for name in (adapter.a, adapter.b))
        return a, b

    _attach(graph, adapters, operands, transposed=False)


class _Branch:
    """The nodes added after one matmul. They are valid at any opset, and have plain names."""

    def __init__(self, graph: ir.Graph, linear: Linear) -> None:
        self._graph = graph
        self._stem = f"{name_of(linear.node.outputs[0])}/lora"
        self.nodes: list[ir.Node] = []

    def add(self, op_type: str, *inputs: ir.Value | None, **attributes: float) -> ir.Value:
        name = f"{self._stem}/{op_type}_{len(self.nodes)}"
        output = ir.Value(name=f"{name}/output_0")
        self.nodes.append(ir.node(op_type, inputs, attributes, outputs=[output], name=name))
        return output

    def weight(self, name: str, contents: Array) -> ir.Value:
        existing = self._graph.initializers.get(name)
        return add_weight(self._graph, name, contents) if existing is None else existing

    def constant(self, contents: Array) -> ir.Value:
        return self.weight(f"{self._stem}/constant_{len(self.nodes)}", contents)

    def dropout(self, x: ir.Value | None, ratio: float) -> ir.Value | None:
        if not ratio:
            return x
        if self._graph.opset_imports[""] < 12:
            return self.add("Dropout", x, ratio=ratio)
        return self.add("Dropout", x, self.constant(np.array(ratio, np.float32)))


def _attach(
    graph: ir.Graph,
    adapters: Mapping[str, Adapter],
    operands: Callable[[_Branch, Adapter], tuple[ir.Value, ir.Value]],
    *,
    transposed: bool,
    dropout: float = 0.0,
) -> None:
    """`transposed` operands are in PEFT's layout. They turn last, where a matmul can absorb it."""
    turn = -1 if transposed else 1
    for linear in linears_of(graph):
        branch = _Branch(graph, linear)
        downs, ups = [], []
        for part in linear.parts:
            if part.name in adapters:
                down, up = operands(branch, adapters[part.name])
                margins = [*[0, part.start][::turn], *[0, linear.outputs - part.end][::turn]]
                if any(margins):
                    up = branch.add("Pad", up, branch.constant(np.array(margins, np.int64)))
                downs.append(down)
                ups.append(up)
        if not downs:
            continue
        linear = linear.exposed()
        # The adapters of a fused projection share two matmuls, the second block-diagonal.
        down = (
            branch.add("Concat", *downs, axis=int(not transposed)) if len(downs) > 1 else downs[0]
        )
        up = branch.add("Concat", *ups, axis=int(transposed)) if len(ups) > 1 else ups[0]
        if transposed:
            down, up = branch.add("Transpose", down), branch.add("Transpose", up)
        if linear.inside_attention or linear.node.op_type == "Conv":
            if dropout:
                raise OnnxTrainError(
                    f"The adapter of {linear.name} is added to its weight, so it has no input of "
                    "its own to drop from. Drop --lora-dropout, or leave it out of --lora-targets."
                )
            update = branch.add("MatMul", down, up)
            if linear.node.op_type == "Conv":
                shape = branch.constant(np.array(tensor_of(linear.weight).shape.numpy(), np.int64))
                update = branch.add("Reshape", branch.add("Transpose", update), shape)
            adapted = branch.add("Add", linear.node.inputs[1], update)
            linear.node.replace_input_with(1, adapted)
            graph.insert_before(linear.node, branch.nodes)
            continue
        x = branch.dropout(linear.x, dropout)
        change = branch.add("MatMul", branch.add("MatMul", x, down), up)
        base = linear.node.outputs[0]
        total = branch.add("Add", None, change)
        total.type, total.shape = base.type, base.shape
        base.replace_all_uses_with(total, replace_graph_outputs=True)
        total.name, base.name = base.name, f"{base.name}/base"
        branch.nodes[-1].replace_input_with(0, base)
        graph.insert_after(linear.node, branch.nodes)
