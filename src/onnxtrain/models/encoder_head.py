"""Giving an encoder a classification head. The nodes are valid at any opset."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.graph import editing
from onnxtrain.graph.dims import dims_of
from onnxtrain.graph.normalise import normalise
from onnxtrain.graph.storage import name_of
from onnxtrain.lora.linears import linears_of
from onnxtrain.models.encoder import IDS, MASK

LOGITS = "logits"
_PREFERRED = ("last_hidden_state", "token_embeddings", LOGITS)


def classes_of_head(graph: ir.Graph) -> int | None:
    """How many classes the model's own head tells apart, if it has one."""
    shapes = [value.shape for value in graph.outputs if value.name == LOGITS and value.shape]
    return (
        size if shapes and len(shapes[0]) == 2 and isinstance(size := shapes[0][1], int) else None
    )


def add_head(model: ir.Model, classes: int, seed: int) -> list[str]:
    """Make a new linear layer the only output, in place of any head. Returns its weights' names.

    Tokens are pooled by their mean, which needs no pretrained pooler.
    """
    graph = model.graph
    features = _features(model)
    dtype, dims = features.dtype, dims_of(features)
    if dims is None or not isinstance(dims[-1], int):
        inferred = ir.convenience.create_value_mapping(normalise(model).graph)[name_of(features)]
        dtype, dims = inferred.dtype, dims_of(inferred)
    if dtype is None or dims is None or len(dims) not in (2, 3) or not isinstance(dims[-1], int):
        raise OnnxTrainError(
            f'{model.meta["origin"]}: "{features.name}" is not a vector of a known width for each '
            "token or row. Export the encoder with its hidden states as the first output."
        )
    editing.set_outputs(graph, [features])
    editing.prune(graph)
    if features.name == LOGITS:
        features.name = "hidden_states"
    taken = ir.convenience.create_value_mapping(graph)
    scope = "classifier"
    while any(name.lstrip("/").startswith(scope) for name in taken):
        scope = f"new_{scope}"

    def add(op_type: str, *inputs: ir.Value, **attributes: int | list[int]) -> ir.Value:
        name = f"/{scope}/{op_type}_{len(graph)}"
        output = ir.Value(name=f"{name}_output")
        graph.append(ir.node(op_type, inputs, attributes, outputs=[output], name=name))
        return output

    if len(dims) == 3:
        features = add("Flatten", _mean_of_tokens(graph, features, dtype, scope, add))
    initial = np.random.default_rng([seed, classes]).normal(0, 0.02, (classes, dims[-1]))
    weight = editing.add_weight(graph, f"{scope}.weight", initial.astype(dtype.numpy()))
    bias = editing.add_weight(graph, f"{scope}.bias", np.zeros(classes, dtype.numpy()))
    logits = add("Gemm", features, weight, bias, transB=1)
    declared = next(value.shape for value in graph.inputs if value.name == IDS)
    logits.name, logits.type = LOGITS, ir.TensorType(dtype)
    logits.shape = ir.Shape([declared[0] if declared else None, classes])
    editing.set_outputs(graph, [logits])
    return [name_of(weight), name_of(bias)]


def _mean_of_tokens(
    graph: ir.Graph, tokens: ir.Value, dtype: ir.DataType, scope: str, add: Callable[..., ir.Value]
) -> ir.Value:
    mask = next((value for value in graph.inputs if value.name == MASK), None)
    if mask is None:
        return add("GlobalAveragePool", add("Transpose", tokens, perm=[0, 2, 1]))
    shape = editing.add_weight(graph, f"/{scope}/row_shape", np.array([0, 1, -1], np.int64))
    row = add("Reshape", add("Cast", mask, to=int(dtype)), shape)
    count = add("MatMul", row, add("Transpose", row, perm=[0, 2, 1]))
    return add("MatMul", add("Div", row, count), tokens)


def _features(model: ir.Model) -> ir.Value:
    outputs = {name_of(value): value for value in model.graph.outputs}
    name = next((name for name in _PREFERRED if name in outputs), next(iter(outputs)))
    if name != LOGITS:
        return outputs[name]
    last = linears_of(model.graph)[-1:]
    if not last or (features := last[0].exposed().x) is None:
        raise OnnxTrainError(
            f"{model.meta['origin']} gives {listing(outputs)}, from a head that cannot be taken "
            "off. Export the encoder without it."
        )
    return features
