"""A program's stages as graphs for a small driver, with those that score and update around them."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from onnxtrain.autodiff.derivative import Pass
from onnxtrain.errors import OnnxTrainError
from onnxtrain.export.stage_graphs import Graph, Roles
from onnxtrain.graph import editing
from onnxtrain.graph.dims import fresh_symbol, known
from onnxtrain.graph.expression import INT64, Builder, Tensor
from onnxtrain.graph.normalise import OPSET
from onnxtrain.graph.serialise import to_proto
from onnxtrain.graph.storage import name_of, tensor_of
from onnxtrain.graph.walk import MICROSOFT, free_values, nodes_for
from onnxtrain.losses.cross_entropy import LOSS
from onnxtrain.models.decoder import LOGITS, Decoder
from onnxtrain.ops.cross_entropy import linear_cross_entropy
from onnxtrain.ops.registry import FLOAT
from onnxtrain.passes.inner_norms import take_out_norms
from onnxtrain.runtime.loss_stage import LossStage
from onnxtrain.runtime.lowering import lowered
from onnxtrain.runtime.network import Network
from onnxtrain.runtime.session import Session
from onnxtrain.runtime.stage import Stage
from onnxtrain.runtime.standalone import standalone
from onnxtrain.runtime.template import Backward, Template
from onnxtrain.training.step import MAX_GRAD_NORM
from onnxtrain.training.update_graphs import update_graph

_OPSETS = {"": OPSET, MICROSOFT: 1}
_TYPES = ("FLOAT", "FLOAT16", "INT64", "INT32", "INT8", "UINT8", "BOOL", "INT4", "UINT4")
"""Those that onnxruntime-web can be fed."""


class Scheduled:
    """The `schedule` lists the stages. Like ones share `graphs`, and are fed their `weights`."""

    def __init__(self, network: Network) -> None:
        self.graphs: dict[str, Graph] = {}
        self.weights: dict[str, ir.TensorProtocol] = {}
        self._parameters, self._numbers = network.parameters, dict[Hashable, int]()
        self._arriving = {LOSS}
        """The values that get a gradient. A classifier's logits are an output, and get none."""
        stages = network.program(training=False).stages
        self.schedule = list(map(self._entry, reversed(stages)))[::-1]
        self.graphs |= _updating()

    def _entry(self, stage: Stage) -> dict[str, Any]:
        template = stage.template
        seeded = [v for v in template.derivative.seeds if stage.own[v].name in self._arriving]
        backward = template.backward(seeded) if seeded else None
        self._arriving |= {name_of(stage.own[v]) for v in (backward.reached if backward else ())}
        is_new = (key := (template, frozenset(seeded))) not in self._numbers
        number = self._numbers.setdefault(key, len(self._numbers))
        passes = {
            kind: f"{kind}-{number}" for kind in ("forward", "backward")[: 1 + bool(backward)]
        }
        if isinstance(stage, LossStage) and (graphs := self._banded(stage)):
            self.graphs |= zip(passes.values(), graphs, strict=False)
            return passes | {"names": {}}
        if is_new:
            self.graphs |= zip(passes.values(), self._passes(template, backward), strict=True)
        self._note_weights([stage.own[value] for value in template.fed])
        names = {name_of(value): name_of(stage.own[value]) for value in template.fed}
        names |= zip(template.forward.session.output_names, stage.output_names, strict=False)
        return passes | {"names": {their: our for their, our in names.items() if their != our}}

    def _passes(self, template: Template, backward: Backward | None) -> list[Graph]:
        session = template.forward.session
        outputs = dict(zip(template.graph.outputs, session.output_names, strict=False))
        taken = self._roles(template.fed)
        made: dict[str, tuple[str, str | None]] = dict.fromkeys(
            session.output_names, ("saved", None)
        )
        made |= dict.fromkeys(outputs.values(), ("output", None))
        graphs = [Graph(_model_of(session), taken, made)]
        if backward:
            taken = taken | {name_of(value): ("saved", None) for value in template.saved}
            seeds = template.derivative.seeds.items()
            taken |= {name_of(seed): ("output_gradient", outputs[value]) for value, seed in seeds}
            made = {
                name: ("input_gradient" if v in template.graph.inputs else "gradient", v.name)
                for name, v in zip(
                    backward.loaded.session.output_names, backward.reached, strict=True
                )
            }
            graphs.append(Graph(_model_of(backward.loaded.session), taken, made))
        return graphs

    def _banded(self, stage: LossStage) -> list[Graph]:
        """A frozen linear head finds its gradient with its loss, and never holds all the logits."""
        if not (head := stage.linear) or stage.parameter_names:
            return []
        builder, count, name = Builder(OPSET), fresh_symbol(), name_of(stage.hidden)
        hidden = builder.input(name, FLOAT, 1, count, head.width)
        labels, weights = (
            builder.input(name_of(value), dtype, count)
            for value, dtype in ((stage.labels, INT64), (stage.weighing, FLOAT))
        )
        bias = Tensor(builder, head.bias) * head.scale if head.bias else None
        operands = hidden.rows() * head.scale, head.weights(builder), bias, labels
        losses, gradient = linear_cross_entropy(*operands, gradient=True)
        saved = (gradient * (weights * head.scale).unsqueeze(1)).unsqueeze(0)
        outputs = _named({LOSS: (losses * weights).total(), "saved": saved})
        fed = [value for value in free_values(nodes_for(outputs)) if known(value) is None]
        self._note_weights(fed)
        proto = to_proto(lowered(nodes_for(outputs), OPSET), fed, outputs, _OPSETS)
        made = {LOSS: ("output", None), "saved": ("saved", None)}
        backward = _graph(
            lambda saved, dy: {"gradient": saved * dy},
            {"saved": [1, "tokens", head.width], "dy": []},
            {"saved": ("saved", None), "dy": ("output_gradient", LOSS)}
            | {"gradient": ("input_gradient", name)},
        )
        return [Graph(ir.from_proto(proto), self._roles(fed), made), backward]

    def _roles(self, fed: Sequence[ir.Value]) -> dict[str, tuple[str, str | None]]:
        def role(value: ir.Value) -> str:
            is_trained = value.name in self._parameters
            return "weight" if value.const_value else "parameter" if is_trained else "input"

        return {name_of(value): (role(value), None) for value in fed}

    def _note_weights(self, fed: Sequence[ir.Value]) -> None:
        for value in (each for each in fed if each.const_value):
            if (dtype := tensor_of(value).dtype).name not in _TYPES:
                raise OnnxTrainError(
                    f"{value.name} is of the type {dtype.name.lower()}, which onnxruntime-web "
                    "lacks. Bundle a build of the model in fp32, fp16 or int4."
                )
            self.weights[name_of(value)] = tensor_of(value)


def answering() -> Graph:
    """A classifier's choice for each row, and its probability."""

    def answer(logits: Tensor) -> dict[str, Tensor]:
        scores = logits.op("Softmax", axis=1).reduce("ReduceMax", 1, keepdims=False)
        return {"classes": logits.op("ArgMax", axis=1, keepdims=0), "scores": scores}

    return _graph(answer, {LOGITS: ["rows", "classes"]})


def generating(network: Network, decoder: Decoder) -> Graph:
    """The model with its caches, fed the parameters. It gives the likeliest next token."""
    model = network.tuning.training_model(network.parameters)
    take_out_norms(model)
    graph = (model := decoder.shipped(model)).graph
    for name in network.parameters:
        value = graph.initializers.pop(name)
        value.const_value = None
        graph.inputs.extend([value] * (value not in graph.inputs))
    outputs = {name_of(value): value for value in graph.outputs}
    last = ir.val("last", INT64, [], const_value=ir.Tensor(np.array(-1), name="last"))
    graph.register_initializer(last)
    picked = ir.node("Gather", [outputs[LOGITS], last], {"axis": 1})
    token = ir.node("ArgMax", picked.outputs, {"axis": 1}, outputs=[ir.val("token", INT64, [1, 1])])
    graph.extend([picked, token])
    editing.set_outputs(graph, [*token.outputs, *map(outputs.__getitem__, decoder.caches.values())])
    for value in [each for each in graph.inputs if each.is_initializer()]:
        graph.inputs.remove(value)
    taken: dict[str, tuple[str, str | None]] = dict.fromkeys(decoder.inputs, ("input", None))
    taken |= dict.fromkeys(network.parameters, ("parameter", None))
    made: Roles = {present: ("next", past) for past, present in decoder.caches.items()}
    return Graph(model, taken, {"token": ("output", None), **made})


def _updating() -> dict[str, Graph]:
    """These take flat stretches of any length, so that one graph serves all the parameters."""

    def clip(squares: Tensor) -> dict[str, Tensor]:
        norm = squares.total() ** 0.5
        scale = (norm > MAX_GRAD_NORM).where(MAX_GRAD_NORM / (norm + 1e-6), 1)
        return {"norm": norm, "gradient_scale": scale}

    gradients = {ir.val("parameter", FLOAT, ["length"]): "gradient"}
    update = update_graph("adamw", gradients, doubles=False)  # The build for WebGPU has none.
    defaults = update.model.graph.initializers
    defaults["weight_decay"].const_value = ir.Tensor(np.zeros((), np.float32), name="weight_decay")
    defaults.pop("gradient_scale").const_value = None  # onnxruntime-web overrides no default.
    flat: list[int | str] = ["length"]
    return {
        "sum": _graph(lambda a, b: {"sum": a + b}, {"a": flat, "b": flat}),
        "squares": _graph(lambda x: {"squares": (x * x).total()}, {"x": flat}),
        "clip": _graph(clip, {"squares": flat}),
        "optimizer": Graph(update.model, update.roles, update.roles),
    }


def _graph(
    formula: Callable[..., dict[str, Tensor]],
    shapes: Mapping[str, Sequence[int | str]],
    roles: Roles | None = None,
) -> Graph:
    builder = Builder(OPSET)
    inputs = [builder.input(name, FLOAT, *shape) for name, shape in shapes.items()]
    outputs = _named(formula(*inputs))
    model = standalone(
        "graph", Pass(nodes_for(outputs), outputs), [x.value for x in inputs], {}, _OPSETS
    )
    made: Roles = {name_of(value): ("output", None) for value in outputs}
    return Graph(model, roles or dict.fromkeys(shapes, ("input", None)), roles or made)


def _named(results: Mapping[str, Tensor]) -> list[ir.Value]:
    for name, result in results.items():
        result.value.name = name
    return [result.value for result in results.values()]


def _model_of(session: Session) -> ir.Model:
    assert isinstance(session.source, bytes)
    return ir.from_proto(onnx.load_model_from_string(session.source))
