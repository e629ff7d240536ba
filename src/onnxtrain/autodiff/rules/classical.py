"""The differentiable operators of `ai.onnx.ml`, which scikit-learn's exporter writes."""

import numpy as np
import onnx_ir as ir

from onnxtrain.autodiff.registry import Gradients, UnsupportedError, formula, gradient
from onnxtrain.autodiff.rules.indexing import moved_back
from onnxtrain.graph.expression import Node, Tensor

ML = "ai.onnx.ml"
FLOAT = ir.DataType.FLOAT


@gradient(f"{ML}.Scaler")
def scaler(node: Node, dy: Tensor) -> Gradients:
    scale = node.builder.constant(node.attribute("scale"), FLOAT)
    return (dy * scale).cast(node.input(0).dtype)


@gradient(f"{ML}.Imputer")
def imputer(node: Node, dy: Tensor) -> Gradients:
    return node.input(0).equals(node.output).where(dy, 0)


@gradient(f"{ML}.ArrayFeatureExtractor")
def feature_extractor(node: Node, dy: Tensor) -> Gradients:
    x, columns = node.inputs
    return moved_back(x, dy, lambda numbers: numbers.op("Gather", columns.flat(), axis=-1))


@formula(f"{ML}.Normalizer", keep_kernel=True)
def normalizer(node: Node) -> list[Tensor]:
    x = node.input(0).cast(FLOAT)
    reduction = {"MAX": "ReduceMax", "L1": "ReduceL1", "L2": "ReduceL2"}
    norm = x.reduce(reduction[node.attribute("norm", "MAX")], -1)
    return [x / norm.equals(0).where(1, norm)]


@formula(f"{ML}.LinearRegressor", keep_kernel=True)
def linear_regressor(node: Node) -> list[Tensor]:
    if node.attribute("post_transform", "NONE") != "NONE":
        raise UnsupportedError("has no gradient rule with a post_transform")
    return [_linear_scores(node, node.attribute("targets", 1))]


@formula(f"{ML}.LinearClassifier", keep_kernel=True)
def linear_classifier(node: Node) -> list[Tensor | None]:
    classes, transform = len(node.attribute("intercepts", ())), node.attribute("post_transform")
    if classes < 2 or transform not in (None, "NONE", "SOFTMAX", "LOGISTIC"):
        raise UnsupportedError("needs a score for each class, and no transform but their usual one")
    scores = _linear_scores(node, classes)
    activation = {"SOFTMAX": "Softmax", "LOGISTIC": "Sigmoid"}.get(transform)
    return [None, scores.op(activation) if activation else scores]


def _linear_scores(node: Node, count: int) -> Tensor:
    coefficients = np.reshape(node.attribute("coefficients"), (count, -1))
    weight = node.builder.constant(coefficients.T, FLOAT)
    intercepts = node.builder.constant(node.attribute("intercepts", 0), FLOAT)
    return node.input(0).cast(FLOAT).rows() @ weight + intercepts
