"""A wide random int4 model from a narrow one that the genai builder made.

The builder needs all of a model's float weights in memory. This keeps its graph, multiplies the
widths and the heads, and writes new random weights a tensor at a time.
"""

import json
import shutil

import numpy as np
import onnx
from onnx import numpy_helper

_DEVIATION = 0.02
_LEVELS_DEVIATION = np.arange(16).std()
_ALIGNMENT = 65536


def widen(narrow, target, factor):
    shutil.copytree(narrow, target, dirs_exist_ok=True, ignore=shutil.ignore_patterns("*.onnx*"))
    config = json.loads((narrow / "genai_config.json").read_text())
    for key in ("hidden_size", "num_attention_heads", "num_key_value_heads"):
        config["model"]["decoder"][key] *= factor
    (target / "genai_config.json").write_text(json.dumps(config, indent=4))

    model = onnx.load(narrow / "model.onnx")
    shapes = _widen_graph(model.graph, factor, config["model"]["vocab_size"])
    random = np.random.default_rng(0)
    with (target / "model.onnx.data").open("wb") as file:
        for tensor in model.graph.initializer:
            array = numpy_helper.to_array(tensor)
            if tensor.name in shapes:
                array = _random(tensor.name, shapes[tensor.name], array.dtype, random)
            offset = file.seek(-file.tell() % _ALIGNMENT, 1)
            file.write(array.data)
            tensor.dims[:] = array.shape
            onnx.external_data_helper.set_external_data(
                tensor, "model.onnx.data", offset, array.nbytes
            )
            tensor.ClearField("raw_data")
    onnx.save(model, target / "model.onnx")


def _widen_graph(graph, factor, vocabulary):
    """Change the attributes and the declared shapes. Returns the weights' new shapes."""
    old = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    shapes, widths = {}, set()
    for node in graph.node:
        for attribute in node.attribute:
            if attribute.name in ("num_heads", "kv_num_heads"):
                attribute.i *= factor
            elif attribute.name in ("K", "N") and attribute.i != vocabulary:
                widths.add(attribute.i)
                attribute.i *= factor
        if node.op_type == "MatMulNBits":
            sizes = {attribute.name: attribute.i for attribute in node.attribute}
            blocks = [sizes["N"], sizes["K"] // sizes["block_size"]]
            packed, scales = node.input[1:3]
            shapes[packed] = [*blocks, old[packed][-1]]
            shapes[scales] = blocks if len(old[scales]) == 2 else [blocks[0] * blocks[1]]
    for name, shape in old.items():
        if name not in shapes and shape and shape[-1] in widths:
            shapes[name] = [*shape[:-1], shape[-1] * factor]
    for value in [*graph.input, *graph.output, *graph.value_info]:
        dims = value.type.tensor_type.shape.dim
        if value.name in shapes:
            for dim, size in zip(dims, shapes[value.name], strict=True):
                dim.dim_value = size
        elif value.name.startswith(("past_key_values.", "present.")):
            dims[1].dim_value *= factor
        elif dims and dims[-1].dim_value in widths:
            dims[-1].dim_value *= factor
    return shapes


def _random(name, shape, dtype, random):
    if dtype == np.uint8:
        return random.integers(256, size=shape, dtype=np.uint8)
    if "norm" in name:
        return np.ones(shape, dtype)
    array = random.standard_normal(shape, dtype)
    array *= _DEVIATION / _LEVELS_DEVIATION if name.endswith("scales") else _DEVIATION
    return array
