"""The old forms of operators that ONNX's version converter refuses, or whose values it changes.

Each has its equivalent here, at a recent opset.
"""

import onnx_ir as ir

from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph.editing import Rewrite
from onnxtrain.graph.expression import END, INT64, Node, Tensor, new_name
from onnxtrain.graph.walk import label_of


def equivalent(node: ir.Node, opset: int) -> Rewrite | None:
    """What replaces the node if it comes from this opset, unless the converter can be trusted."""
    attributes = node.attributes
    match "" if node.domain else node.op_type:
        case "Resize" if opset == 10 and attributes.get_string("mode", "nearest") == "nearest":
            return _resize_nearest
        case "Resize" if attributes.get_string(_COORDINATES) == "tf_half_pixel_for_nn":
            return _unchanged  # The standard dropped this mode, but the runtime kept it.
        case "BatchNormalization" if not attributes.get_int("spatial", 1):
            return _normalise_each_element
        case "GroupNormalization":
            return _normalise_groups
        case "MeanVarianceNormalization" if opset < 9:
            return _normalise_images
        case "Pad" if opset < 11:
            return _pad
        case "Scan" if opset < 9:
            return _scan_each_row
        case "Affine":
            return _affine
        case "ImageScaler":
            return _scale_image
        case "Crop":
            return _crop
        case "ScaledTanh" | "ParametricSoftplus":
            return _scaled_activation
    return None


_COORDINATES = "coordinate_transformation_mode"


def _unchanged(node: Node) -> list[Tensor]:
    inputs = [node.optional(index) for index in range(len(node.source.inputs))]
    return node.builder.emit(node.source.op_type, inputs, **node.attributes)


def _resize_nearest(node: Node) -> list[Tensor]:
    """Positions round down along the axes that grow, and up along those that shrink."""
    x, scales = node.inputs
    passes = [("floor", scales.op("Max", 1)), ("ceil", scales.op("Min", 1))]
    if scales.known is not None and (scales.known >= 1).all():
        passes = [("floor", scales)]
    for rounding, part in passes:
        x = x.op("Resize", None, part, nearest_mode=rounding, **{_COORDINATES: "asymmetric"})
    return [x]


def _normalise_each_element(node: Node) -> list[Tensor]:
    x, *others = node.inputs
    flat = [other.flat() for other in others]
    options = {name: node.attribute(name) for name in ("epsilon", "momentum")}
    return [x.rows(1).op("BatchNormalization", *flat, **options).reshape(x.shape)]


def _normalise_groups(node: Node) -> list[Tensor]:
    """The scale and the bias were once given for each group, and are now for each channel."""
    x, *others = node.inputs
    width = x.size(1) // node.attribute("num_groups")
    spread = [other.unsqueeze(1).expand(1, width).flat() for other in others]
    return [x.op("GroupNormalization", *spread, **node.attributes)]


def _normalise_images(node: Node) -> list[Tensor]:
    x = node.input(0)
    axes = [0, 1, 2, 3] if node.attribute("across_channels") else [0, 2, 3]
    centred = x - x.mean(*axes)
    if not node.attribute("normalize_variance", 1):
        return [centred]
    return [centred / (centred * centred).mean(*axes).op("Sqrt")]


def _pad(node: Node) -> list[Tensor]:
    pads, fill = node.builder.constant(node.attribute("pads"), INT64), node.attribute("value")
    return [node.input(0).op("Pad", pads, fill, mode=node.attribute("mode"))]


def _scan_each_row(node: Node) -> list[Tensor]:
    """Scan once had a leading batch axis, which an outer scan now takes."""
    if node.optional(0):
        raise OnnxTrainError(
            f"Scan ({label_of(node.source)}) has sequence lengths, which only opset 8 knows. "
            "Export the model again at a newer opset."
        )
    inputs = [node.input(index) for index in range(1, len(node.source.inputs))]
    rows = [ir.val(new_name("row"), x.dtype, x.dims and x.dims[1:]) for x in inputs]
    options = node.attributes
    options["body"] = options["body"].clone(allow_outer_scope_values=True)
    if "directions" in options:
        options["scan_input_directions"] = options.pop("directions")
    results = [ir.Value(name=new_name("result")) for _ in node.outputs]
    inner = ir.node("Scan", rows, options, outputs=results)
    body = ir.Graph(rows, results, nodes=[inner], name=new_name("rows"))
    return node.builder.emit("Scan", inputs, len(results), body=body, num_scan_inputs=len(rows))


def _affine(node: Node) -> list[Tensor]:
    return [node.input(0) * node.attribute("alpha", 1.0) + node.attribute("beta", 0.0)]


def _scale_image(node: Node) -> list[Tensor]:
    x = node.input(0)
    bias = node.builder.constant([[[each]] for each in node.attribute("bias", [0])], x.dtype)
    return [x * node.attribute("scale", 1.0) + bias]


def _crop(node: Node) -> list[Tensor]:
    """`scale` is the height and the width to keep. Without it, all four borders count."""
    x, (left, top, right, bottom) = node.input(0), node.attribute("border")
    if kept := node.attribute("scale"):
        return [x.slice(2, top, top + kept[0]).slice(3, left, left + kept[1])]
    return [x.slice(2, top, -bottom or END).slice(3, left, -right or END)]


def _scaled_activation(node: Node) -> list[Tensor]:
    curve = "Tanh" if node.source.op_type == "ScaledTanh" else "Softplus"
    return [(node.input(0) * node.attribute("beta")).op(curve) * node.attribute("alpha")]
