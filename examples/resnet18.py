"""ResNet-18 as an ONNX model, and the images that it takes. Shared by the examples here."""

import numpy as np
import onnx
from huggingface_hub import hf_hub_download
from onnx import helper, numpy_helper
from PIL import Image, ImageOps
from safetensors.numpy import load_file

MEAN = np.array([0.485, 0.456, 0.406], np.float32)
DEVIATION = np.array([0.229, 0.224, 0.225], np.float32)


def load(path=None):
    """The ONNX file at `path`, or else ResNet-18 with ImageNet weights from the Hub."""
    if path:
        return onnx.load(path)
    return build(load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors")))


def build(weights):
    """The graph for weights under timm's and torchvision's names."""
    nodes = []

    def add(operator, *inputs, **attributes):
        output = f"{operator}_{len(nodes)}"
        nodes.append(helper.make_node(operator, inputs, [output], output, **attributes))
        return output

    def conv_norm(x, conv, norm, stride=1):
        size = weights[f"{conv}.weight"].shape[-1]
        x = add("Conv", x, f"{conv}.weight", strides=[stride] * 2, pads=[size // 2] * 4)
        parts = ("weight", "bias", "running_mean", "running_var")
        return add("BatchNormalization", x, *(f"{norm}.{part}" for part in parts))

    x = add("Relu", conv_norm("image", "conv1", "bn1", 2))
    x = add("MaxPool", x, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
    for block in (f"layer{layer}.{index}" for layer in (1, 2, 3, 4) for index in (0, 1)):
        halves = f"{block}.downsample.0.weight" in weights
        y = add("Relu", conv_norm(x, f"{block}.conv1", f"{block}.bn1", 2 if halves else 1))
        y = conv_norm(y, f"{block}.conv2", f"{block}.bn2")
        if halves:
            x = conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
        x = add("Relu", add("Add", x, y))
    x = add("Flatten", add("GlobalAveragePool", x))
    nodes.append(helper.make_node("Gemm", [x, "fc.weight", "fc.bias"], ["logits"], transB=1))

    used = {name for node in nodes for name in node.input}
    float32 = onnx.TensorProto.FLOAT
    graph = helper.make_graph(
        nodes,
        "resnet18",
        [helper.make_tensor_value_info("image", float32, ["batch", 3, "height", "width"])],
        [helper.make_tensor_value_info("logits", float32, ["batch", len(weights["fc.bias"])])],
        [numpy_helper.from_array(array, name) for name, array in weights.items() if name in used],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def input_name(model):
    """Older files list their weights as inputs too."""
    weights = {tensor.name for tensor in model.graph.initializer}
    return next(value.name for value in model.graph.input if value.name not in weights)


def read_image(path, size):
    """The central square of an image, as a normalised `[3, size, size]` array."""
    with Image.open(path) as image:
        upright = ImageOps.exif_transpose(image).convert("RGB")
    pixels = np.asarray(ImageOps.fit(upright, (size, size)), np.float32) / 255
    return ((pixels - MEAN) / DEVIATION).transpose(2, 0, 1)
