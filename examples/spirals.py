"""Write a small untrained classifier, and batches for it, to try split training on.

python examples/spirals.py FOLDER
"""

import sys
from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy
from onnx import helper, numpy_helper

WIDTHS = (2, 64, 64, 64, 64, 3)


def model(random):
    nodes, weights, current = [], [], "points"
    for layer in range(1, len(WIDTHS)):
        inputs, outputs = WIDTHS[layer - 1 : layer + 1]
        arrays = {"weight": random.normal(0, (2 / inputs) ** 0.5, (inputs, outputs))}
        arrays["bias"] = np.zeros(outputs)
        names = [f"fc{layer}.{kind}" for kind in arrays]
        weights += map(numpy_helper.from_array, map(np.float32, arrays.values()), names)
        product = "logits" if layer == len(WIDTHS) - 1 else f"sum{layer}"
        nodes.append(helper.make_node("Gemm", [current, *names], [product]))
        if product != "logits":
            nodes.append(helper.make_node("Relu", [product], [current := f"hidden{layer}"]))
    points, logits = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", width])
        for name, width in (("points", WIDTHS[0]), ("logits", WIDTHS[-1]))
    )
    graph = helper.make_graph(nodes, "spirals", [points], [logits], weights)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def batches(random, count=200, size=32):
    """Points on three interleaved spirals. The label is the arm."""
    labels, radius = random.integers(0, 3, (count, size)), random.uniform(0.1, 1, (count, size))
    angle = 2 * np.pi * labels / 3 + 5 * radius + random.normal(0, 0.1, radius.shape)
    points = radius[..., None] * np.stack([np.cos(angle), np.sin(angle)], -1)
    return {"points": points.astype(np.float32), "labels": labels}


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    folder, random = Path(sys.argv[1]), np.random.default_rng(0)
    folder.mkdir(parents=True, exist_ok=True)
    onnx.save(model(random), folder / "model.onnx")
    safetensors.numpy.save_file(batches(random), folder / "batches.safetensors")
