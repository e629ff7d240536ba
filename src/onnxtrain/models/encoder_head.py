"""Giving an encoder a new head. The nodes are valid at any opset."""

from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnxtrain.errors import OnnxTrainError, listing
from onnxtrain.graph import editing
from onnxtrain.graph.dims import dims_of
from onnxtrain.graph.normalise import normalise
from onnxtrain.graph.storage import name_of
from onnxtrain.lora.linears import linears_of
from onnxtrain.models.backbone import LOGITS
from onnxtrain.models.encoder import IDS, MASK

TOKEN_OUTPUTS = ("last_hidden_state", "token_embeddings")
_PREFERRED = (*TOKEN_OUTPUTS, LOGITS, "image_embeds", "pooler_output")


def add_head(
    model: ir.Model,
    size: int,
    seed: int,
    *,
    per_token: bool = False,
    mean: float = 0.0,
    spread: float = 1.0,
) -> list[str]:
    """Make a new linear layer the only output, in place of any head. Returns its weights' names.

    Tokens are pooled by their mean, which needs no pretrained pooler. The outputs start near
    `mean`, and on the scale of `spread`.
    """
    graph = model.graph
    features = _features(model)
    dtype, dims = features.dtype, dims_of(features)
    if dims is None or not isinstance(dims[1 if len(dims) == 4 else -1], int):
        inferred = ir.convenience.create_value_mapping(normalise(model).graph)[name_of(features)]
        dtype, dims = inferred.dtype, dims_of(inferred)
    dims = dims or ()
    width = (
        dims[1 if len(dims) == 4 else -1]
        if len(dims) in ((3,) if per_token else (2, 3, 4))
        else None
    )
    if dtype is None or not isinstance(width, int):
        raise OnnxTrainError(
            f'{model.meta["origin"]}: "{features.name}" is not a vector of a known width for each '
            f"token{'' if per_token else ' or row'}. Export the encoder with its hidden states as "
            "the first output."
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

    if len(dims) == 4:
        features = add("Flatten", add("GlobalAveragePool", features))
    elif len(dims) == 3 and not per_token:
        features = add("Flatten", _mean_of_tokens(graph, features, dtype, scope, add))
    initial = np.random.default_rng([seed, size]).normal(0, 0.02 * spread, (size, width))
    matrix = np.ascontiguousarray(initial.T if per_token else initial, dtype.numpy())
    weight = editing.add_weight(graph, f"{scope}.weight", matrix)
    bias = editing.add_weight(graph, f"{scope}.bias", np.full(size, mean, dtype.numpy()))
    if per_token:
        logits = add("Add", add("MatMul", features, weight), bias)
    else:
        logits = add("Gemm", features, weight, bias, transB=1)
    given = [value for value in graph.inputs if not value.is_initializer()]
    declared = next((value for value in given if value.name == IDS), given[0]).shape
    logits.name, logits.type = LOGITS, ir.TensorType(dtype)
    logits.shape = ir.Shape([*(declared or (None, None))[: 1 + per_token], size])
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
    last, dims = linears_of(model.graph)[-1:], dims_of(outputs[name]) or ()
    # An image classifier's output may have any name.
    is_text = any(value.name == IDS for value in model.graph.inputs)
    ends_in_layer = bool(last) and dims[1:] == (last[0].outputs,)
    if name != LOGITS and (is_text or name in _PREFERRED or not ends_in_layer):
        return outputs[name]
    if not last or (features := last[0].exposed().x) is None:
        raise OnnxTrainError(
            f"{model.meta['origin']} gives {listing(outputs)}, from a head that cannot be taken "
            "off. Export the encoder without it."
        )
    return features
