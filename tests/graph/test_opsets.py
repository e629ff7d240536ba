"""Operators in the forms that older opsets gave them."""

import graphs
import numpy as np
import onnx
import pytest
from graphs import MICROSOFT
from rule_cases.case import Case, Const, apart, ints, normal, off_zero, positive

import onnxtrain
from tests.autodiff.test_rules import TOLERANCE, differences


def floats(*values):
    return Const(np.array(values, np.float32))


def at(opsets, operator, inputs, outputs="y", **attributes):
    return [Case(operator, inputs, attributes, outputs, opset=opset) for opset in opsets]


IMAGE = normal(1, 2, 3, 4)
STATISTICS = [normal(2), normal(2), Const(normal(2)), Const(positive(2))]
ELEMENTWISE_STATISTICS = [normal(2, 3), normal(2, 3), Const(normal(2, 3)), Const(positive(2, 3))]
STEPS = {
    "num_scan_inputs": 1,
    "body": onnx.parser.parse_graph(
        """step (float[3] before, float[3] x) => (float[3] after, float[3] part) {
            sum = Add(before, x)
            after = Tanh(sum)
            part = Mul(after, x)
        }"""
    ),
}
CASES = [
    *at([7, 8], "Upsample", [IMAGE], scales=[1.0, 1.0, 2.0, 1.5]),
    *at([7], "Upsample", [IMAGE], scales=[1.0, 1.0, 2.0, 1.5], mode="linear"),
    *at([9], "Upsample", [IMAGE, floats(1, 1, 2, 1.7)]),
    *at([9], "Upsample", [IMAGE, floats(1, 1, 2, 2)], mode="linear"),
    *at([10], "Resize", [IMAGE, floats(1, 1, 2, 1.7)]),
    *at([10], "Resize", [IMAGE, floats(1, 1, 0.7, 0.6)], mode="nearest"),
    *at([10], "Resize", [normal(1, 1, 5, 4), floats(1, 1, 0.7, 1.7)], mode="nearest"),
    *at([10], "Resize", [IMAGE, floats(1, 1, 2, 0.6)], mode="linear"),
    *at([11, 13, 18], "Resize", [IMAGE, floats(), floats(1, 1, 2, 1.5)], mode="linear"),
    *at([11], "Resize", [IMAGE, floats(), floats(), Const(ints(1, 2, 5, 3))]),
    *at(
        [11],
        "Resize",
        [IMAGE, floats(), floats(1, 1, 1.7, 0.6)],
        coordinate_transformation_mode="tf_half_pixel_for_nn",
    ),
    *at([9, 10], "Scatter", [normal(2, 3), ints([2, 0]), normal(1, 2)], axis=1),
    *at([11, 13, 16], "ScatterND", [normal(3, 2), ints([1]), normal(1, 2)]),
    *at([7, 8, 9, 14, 15], "BatchNormalization", [IMAGE, *STATISTICS]),
    *at([7], "BatchNormalization", [IMAGE, *STATISTICS], spatial=1, momentum=0.5),
    *at([7], "BatchNormalization", [normal(2, 2, 3), *ELEMENTWISE_STATISTICS], spatial=0),
    *at([7, 10], "Dropout", [normal(2, 3)], ratio=0.3),
    *at([7, 10, 12], "Dropout", [normal(2, 3)], "y,mask"),
    *at([7, 11, 12], "Softmax", [normal(2, 3, 2)]),
    *at([7, 11], "Softmax", [normal(2, 3, 2)], axis=2),
    *at([7, 11], "LogSoftmax", [normal(2, 3, 2)], axis=0),
    *at([11], "LogSoftmax", [normal(2, 3, 2)], axis=-2),
    *at([18], "GroupNormalization", [normal(2, 4, 3), normal(2), normal(2)], num_groups=2),
    *at([7, 10], "Clip", [apart(2, 4)], min=-0.5, max=0.5),
    *at([7], "Clip", [apart(2, 4)], min=-0.5),
    *at([7, 10], "Pad", [normal(2, 3)], pads=[0, 1, 1, 2], value=1.5),
    *at([7], "Pad", [normal(2, 3).astype(float)], pads=[0, 1, 1, 0]),
    *at([7], "Pad", [normal(2, 3)], pads=[0, 1, 1, 2], mode="reflect"),
    *at([7, 9], "Slice", [normal(3, 4)], starts=[1], ends=[3], axes=[1]),
    *at([7, 11], "Split", [normal(2, 5)], "a,b", axis=1, split=[2, 3]),
    *at([7, 13], "Split", [normal(4, 2)], "a,b"),
    *at([7, 11], "Squeeze", [normal(2, 1, 3)], axes=[1]),
    *at([7], "Squeeze", [normal(2, 1, 3)]),
    *at([7, 9], "TopK", [apart(2, 4)], "y,where", k=2),
    *at([7, 11], "ReduceSum", [normal(2, 3)], axes=[1]),
    *at([7, 13], "ReduceL2", [off_zero(2, 3)], axes=[0], keepdims=0),
    *at([7, 12], "ReduceMax", [apart(2, 3)]),
    *at([7, 9], "Gemm", [normal(2, 3), normal(3, 4), normal(4)]),
    *at([7, 8], "Sum", [normal(2, 3), normal(2, 3)]),
    *at([7], "Max", [floats(0, 0, 0), off_zero(3)]),
    *at([7, 9], "PRelu", [off_zero(2, 3), normal(3)]),
    *at([7, 9], "Flatten", [normal(2, 3, 2)], axis=2),
    *at([7, 11], "Conv", [IMAGE, normal(2, 2, 2, 2), normal(2)], pads=[1, 0, 1, 0]),
    *at([7], "ConvTranspose", [IMAGE, normal(2, 1, 2, 2)], strides=[2, 2]),
    *at([7, 8, 10], "MaxPool", [apart(1, 1, 4, 4)], kernel_shape=[2, 2]),
    *at([7, 10], "AveragePool", [IMAGE], kernel_shape=[2, 2], pads=[1, 1, 0, 0]),
    *at([7], "LpPool", [positive(1, 1, 3, 3)], kernel_shape=[2, 2]),
    *at([7], "InstanceNormalization", [IMAGE, normal(2), normal(2)]),
    *at([7], "LRN", [IMAGE], size=3),
    *at([7], "DepthToSpace", [normal(1, 4, 2, 2)], blocksize=2),
    *at([9], "MeanVarianceNormalization", [normal(3, 2, 2, 2)]),
    *at([9], "OneHot", [ints(0, 2), Const(np.array(3)), normal(2)]),
    *at([12], "NegativeLogLikelihoodLoss", [normal(2, 3), ints(2, 0)]),
    *at([16], "GridSample", [IMAGE, Const(off_zero(1, 2, 2, 2) / 2)], mode="bilinear"),
    *at([10, 16], "RoiAlign", [IMAGE, floats([0, 0, 2, 2]), ints(0)], sampling_ratio=2),
    *at([17], "DFT", [normal(1, 4, 3, 2)], axis=2),
    *at([7, 11], f"{MICROSOFT}.Gelu", [normal(2, 3)]),
    *at([7, 11], "ai.onnx.ml.Scaler", [normal(2, 2)], offset=[1.0, 0.0], scale=[2.0, 3.0]),
    *at([11], "LayerNormalization", [normal(2, 8), normal(8), normal(8)]),
    *at([7], "Affine", [normal(2, 3)], alpha=2.0, beta=1.0),
    *at([7], "ImageScaler", [IMAGE], scale=2.0, bias=[1.0, 2.0]),
    *at([7], "Crop", [IMAGE], border=[1, 0, 0, 1]),
    *at([9], "Crop", [IMAGE], border=[2, 1, 0, 0], scale=[2, 1]),
    *at([7], "ScaledTanh", [normal(2, 3)], alpha=2.0, beta=0.5),
    *at([7], "ParametricSoftplus", [normal(2, 3)], alpha=2.0, beta=0.5),
    *at([10, 13], "Slice", [normal(3, 4), *(Const(np.int32([n])) for n in (-3, 3, -1))]),
    *at([13], "Slice", [normal(3, 4), *(Const(np.int32([n])) for n in (1, 3))]),
    *at([7], "ThresholdedRelu", [apart(2, 3)], alpha=0.0),
    *at([7], "MeanVarianceNormalization", [normal(2, 2, 2, 3)]),
    *at([7], "MeanVarianceNormalization", [normal(2, 2, 2, 3)], across_channels=1),
    *at([7], "MeanVarianceNormalization", [normal(2, 2, 2, 3)], normalize_variance=0),
    *at([8], "Scan", [None, normal(2, 3), normal(2, 4, 3)], "a,b", **STEPS),
    *at([8], "Scan", [None, normal(2, 3), normal(2, 4, 3)], "a,b", **STEPS, directions=[1]),
    *at([9, 11], "Scan", [normal(3), normal(4, 3)], "a,b", **STEPS),
]


@pytest.mark.slow
@pytest.mark.parametrize("shapes", ["static", "dynamic", "unknown"])
@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case.operator} at {case.opset}")
def test_an_old_form_keeps_its_values_and_has_their_gradient(case, shapes):
    model, random = case.model(shapes), np.random.default_rng(0)
    expected = graphs.run(model, case.feeds)
    dys = {name: random.normal(size=y.shape) for name, y in expected.items() if name in "yab"}
    outputs, pullback = onnxtrain.vjp(model, case.feeds, case.wrt)
    gradients = pullback(dys)
    for name in dys:
        assert graphs.relative_error(outputs[name], expected[name]) < 1e-5
    for name, gradient in differences(case, dys).items():
        assert graphs.relative_error(gradients[name], gradient) < TOLERANCE
