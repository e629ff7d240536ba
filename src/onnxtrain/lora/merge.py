"""Folding LoRA into the weights that it adapts."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph.storage import Array, set_contents, tensor_of
from onnxtrain.graph.walk import label_of
from onnxtrain.lora.adapters import Adapter
from onnxtrain.lora.linears import Linear, linears_of
from onnxtrain.quantization.integers import layer_weights


@dataclass
class Rounding:
    """What requantizing did to the updates of quantized weights, as sums over their elements."""

    update: float = 0.0
    surviving: float = 0.0
    error: float = 0.0

    def report(self) -> dict[str, float]:
        """The fraction of the update that is kept along its direction, and the error beside it."""
        if not self.update:
            return {}
        return {
            "update_kept": self.surviving / self.update,
            "rounding_error": math.sqrt(self.error / self.update),
        }


def merge(
    graph: ir.Graph, adapters: Mapping[str, Adapter], parameters: Mapping[str, Array]
) -> Rounding:
    """Quantized weights stay quantized, at the same bits and block size."""
    rounding, random = Rounding(), np.random.default_rng(0)
    users = {weight.value: weight.users for weight in layer_weights(graph)}
    for linear in linears_of(graph):
        own = [adapters[part.name] for part in linear.parts if part.name in adapters]
        if not own:
            continue
        _require_mergeable(linear, users[linear.weight])
        update = np.zeros((linear.outputs, linear.inputs), np.float32)
        for adapter in own:
            rows = slice(adapter.part.start, adapter.part.end)
            update[rows] = adapter.scale * parameters[adapter.b] @ parameters[adapter.a]
        if linear.node.op_type == "MatMulNBits":
            _requantize(linear.node, update, random, rounding)
        else:
            update /= linear.node.attributes.get_float("alpha", 1.0)
            stored = tensor_of(linear.weight).numpy()
            _replace(linear.weight, stored + (update if linear.stored_by_output else update.T))
    return rounding


def _require_mergeable(linear: Linear, users: tuple[ir.Node, ...]) -> None:
    node = linear.node
    if len(users) > 1:
        cause = "its weight is tied to another layer's, or used in two branches"
    elif node.op_type != "MatMulNBits" and not _is_float(linear.weight, users[0]):
        cause = "its weight is quantized, and not for MatMulNBits"
    elif node.op_type == "MatMulNBits" and len(node.inputs) > 4 and node.inputs[4] is not None:
        cause = "its groups are reordered (g_idx)"
    else:
        return
    raise OnnxTrainError(
        f"{linear.name} ({label_of(node)}) cannot be merged, because {cause}. "
        "Deploy the run's own model, whose LoRA is unmerged."
    )


def _is_float(weight: ir.Value, user: ir.Node) -> bool:
    return tensor_of(weight).dtype.is_floating_point() and user.op_type != "QuantizeLinear"


def _requantize(
    node: ir.Node, update: Array, random: np.random.Generator, rounding: Rounding
) -> None:
    """Round at random, up or down by how near each level is.

    An update is mostly far smaller than a level, so rounding to the nearest would undo it. This
    keeps it on average, and leaves a weight that has no update as it was.
    """
    rows, columns = update.shape
    bits, block = node.attributes.get_int("bits", 4), node.attributes["block_size"].as_int()
    _, codes, scale_value, zero_value, *_ = [*node.inputs, None]
    assert codes is not None and scale_value is not None
    stored_scales = tensor_of(scale_value).numpy()
    scales = stored_scales.astype(np.float32).reshape(rows, -1, 1)
    zeros = np.full_like(scales, 2 ** (bits - 1))
    if zero_value is not None:
        points = tensor_of(zero_value).numpy().reshape(rows, -1)
        points = _unpack(points, bits) if points.dtype == np.uint8 else points
        zeros[..., 0] = points[:, : scales.shape[1]]
    levels = _unpack(tensor_of(codes).numpy().reshape(rows, -1), bits).reshape(rows, -1, block)
    real = (np.arange(levels[0].size) < columns).reshape(-1, block)
    before = (levels - zeros) * scales * real
    wanted = np.pad(update, [(0, 0), (0, levels[0].size - columns)]).reshape(levels.shape)
    target, top = before + wanted, 2**bits - 1

    # A block whose update would overshoot its range by half a level gets a coarser scale.
    scales = np.where(scales == 0, np.abs(target).max(-1, keepdims=True) / (top // 2), scales)
    steps = np.divide(target, scales, out=np.zeros_like(target), where=scales != 0)
    stretch = np.maximum(steps / (top - zeros + 0.5), -steps / (zeros + 0.5)).max(-1, keepdims=True)
    scales = (scales * np.maximum(stretch, 1)).astype(stored_scales.dtype).astype(np.float32)
    exact = np.divide(target, scales, out=np.zeros_like(target), where=scales != 0) + zeros
    chosen = np.floor(exact.round(4) + random.random(exact.shape)).clip(0, top).astype(np.uint8)

    change = (chosen - zeros) * scales * real - before
    rounding.update += float(np.square(wanted).sum(dtype=np.float64))
    rounding.surviving += float((change * wanted).sum(dtype=np.float64))
    rounding.error += float(np.square(change - wanted).sum(dtype=np.float64))
    fields = chosen.reshape(-1, 8 // bits) << np.arange(0, 8, bits, dtype=np.uint8)
    _replace(codes, np.bitwise_or.reduce(fields, axis=1))
    _replace(scale_value, scales)


def _unpack(codes: Array, bits: int) -> Array:
    fields = (codes[..., None] >> np.arange(0, 8, bits, dtype=np.uint8)) & (2**bits - 1)
    return np.reshape(fields, (len(codes), -1))


def _replace(value: ir.Value, contents: Array) -> None:
    old = tensor_of(value)
    array = np.ascontiguousarray(contents, old.dtype.numpy()).reshape(old.shape.numpy())
    set_contents(value, ir.Tensor(array, name=value.name))
