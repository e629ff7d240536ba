"""What a model holds, what of it can be trained, and what stands in the way."""

from typing import Any

import onnx_ir as ir

from onnxtrain.arguments import explained
from onnxtrain.autodiff.driver import Blocker, backpropagate, is_float
from onnxtrain.autodiff.registry import is_flat, rule_for
from onnxtrain.files import StrPath
from onnxtrain.graph import storage
from onnxtrain.graph.editing import opset_of
from onnxtrain.graph.expression import Builder, Tensor
from onnxtrain.graph.inference import is_unknown_to_runtime
from onnxtrain.graph.storage import name_of, tensor_of
from onnxtrain.graph.walk import free_values, label_of, made_by, nodes_for, operator_of, reads
from onnxtrain.jobs.progress import Progress
from onnxtrain.lora.adapters import LoRA
from onnxtrain.lora.linears import linears_of
from onnxtrain.lora.tuning import Tuning
from onnxtrain.models.folder import ModelFolder
from onnxtrain.models.hub import located
from onnxtrain.passes import merged_decoder, modes
from onnxtrain.passes.prepare import prepare
from onnxtrain.quantization import qoperators
from onnxtrain.quantization.integers import layer_weights
from onnxtrain.weights.selection import Weight, constants_of, expose_weights


@explained
def inspect(model: StrPath, *, subfolder: str | None = None) -> dict[str, Any]:
    """List a model's weights, what can be trained, and every operator in the way."""
    with Progress() as observer, located(model, subfolder, observer) as folder:
        return _inspect(folder)


def _inspect(folder: ModelFolder) -> dict[str, Any]:
    model = storage.load(folder.graph)
    graph = model.graph
    opsets = {domain or "ai.onnx": version for domain, version in model.opset_imports.items()}
    merged_decoder.lift(graph)
    expose_weights(model)
    modes.for_inference(graph)
    weights = layer_weights(graph)
    linears = {linear.weight: linear for linear in linears_of(graph)}
    blockers, stopped = trace(model)
    groups: dict[tuple[str, str], list[str]] = {}
    for blocker in blockers:
        groups.setdefault((operator_of(blocker.node), blocker.reason), []).append(
            label_of(blocker.node)
        )

    def describe(weight: Weight) -> dict[str, Any]:
        tensor, linear = tensor_of(weight.value), linears.get(weight.value)
        is_matrix = weight.is_quantized and weight.users[0].op_type != qoperators.CONV
        quantized_shape = linear and is_matrix and [linear.outputs, linear.inputs]
        return {
            "name": weight.name,
            "onnx_name": weight.value.name,
            "shape": quantized_shape or list(tensor.shape.numpy()),
            "stored_as": "packed" if weight.is_quantized else tensor.dtype.numpy().name,
            "operator": weight.users[0].op_type,
            "bytes": tensor.nbytes,
            "trainable": weight.value.name not in stopped,
            "lora": linear is not None and weight.value.name not in stopped,
        }

    return {
        "model": str(folder.graph),
        "opsets": opsets,
        "inputs": {v.name: _signature(v) for v in graph.inputs if not v.is_initializer()},
        "outputs": {value.name: _signature(value) for value in graph.outputs},
        "weights": list(map(describe, weights)),
        "constants": {
            constant.name: reason
            for constant, reason in constants_of(graph).items()
            if reason not in ("a setting", "a literal") and tensor_of(constant.value).shape.numpy()
        },
        "blockers": [
            {"operator": operator, "reason": reason, "nodes": nodes}
            for (operator, reason), nodes in groups.items()
        ],
    }


def trace(model: ir.Model) -> tuple[list[Blocker], set[str | None]]:
    """Every blocker, and the names of the weights whose gradients would not get through."""
    linears = linears_of((model := model.clone()).graph)
    floats = [
        name_of(weight.value) for weight in layer_weights(model.graph) if not weight.is_quantized
    ]
    # An adapter on each linear layer stands for its weight, which may be quantized.
    layers = [linear.name for linear in linears]
    adapted = any(name.endswith(".lora_A") for name in layers)
    tuning = Tuning(model, floats, LoRA(rank=1, targets=layers) if layers and not adapted else None)
    parameters = tuning.initial_parameters(0)
    prepared = prepare(tuning.training_model(parameters), parameters)
    graph, builder = prepared.graph, Builder(opset_of(prepared))
    wrt = [value for value in graph.inputs if value.name in parameters]
    seeds = [(value, Tensor(builder, value)) for value in graph.outputs if is_float(value)]
    nodes = list(graph)
    gradients, blockers = backpropagate(builder, nodes, seeds, wrt)
    met = {blocker.holder or blocker.node for blocker in blockers}
    unknown = [node for node in nodes if is_unknown_to_runtime(node) and node not in met]
    blockers += [Blocker(node, "is unknown to onnxruntime") for node in unknown]
    blockers += [
        Blocker(node, "has no gradient rule")
        for node in nodes
        if node not in met and node not in unknown and _hides_weights(node)
    ]
    before = free_values(nodes if unknown else nodes_for(made_by(met)))
    before += [value for blocker in blockers for value in reads(blocker.node)]
    stopped = {value.name for value in [*before, *(v for v in wrt if v not in gradients)]}
    cut = {name for name, adapter in tuning.adapters.items() if adapter.b in stopped}
    live = {each.weight for each in linears if any(part.name not in cut for part in each.parts)}
    quantized = {each.weight.name for each in linears if each.weight not in live} - set(floats)
    return blockers, stopped | quantized


def _hides_weights(node: ir.Node) -> bool:
    """Whether it has no rule, and holds numbers that would be trained if it had."""
    if rule_for(node) or is_flat(node) or all(v.is_initializer() for v in reads(node)):
        return False
    stored = [value.const_value for value in reads(node) if value.const_value is not None]
    matrices = (t for t in stored if len(t.shape) > 1 and t.dtype != ir.DataType.INT64)
    in_attributes = (a for a in node.attributes.values() if a.type == ir.AttributeType.FLOATS)
    return bool([*matrices, *in_attributes])


def _signature(value: ir.Value) -> str:
    return f"{str(value.dtype or 'unknown').lower()}{'' if value.shape is None else value.shape}"
