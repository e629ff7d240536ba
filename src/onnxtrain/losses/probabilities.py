"""Many classifiers end in probabilities, which a loss must not take for logits."""

import onnx_ir as ir

from onnxtrain.autodiff.rules.classical import ML
from onnxtrain.autodiff.rules.integers import FAKE_QUANTIZE
from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph.expression import Tensor
from onnxtrain.graph.traits import Trait, has
from onnxtrain.graph.walk import operator_of, reads

_COPIES = {"Identity", "Cast", "Dropout", FAKE_QUANTIZE, "QuantizeLinear", "DequantizeLinear"}
_AVERAGES = {"Clip", "Gather", "ReduceMean", "ReduceMax", "Resize", f"{ML}.Normalizer"}
_AVERAGES |= {"AveragePool", "GlobalAveragePool", "MaxPool", "GlobalMaxPool"}
_LEAST = 1e-30


def logits_of(output: Tensor, activation: str, axis: int | None = None) -> Tensor:
    """What `activation`, "Softmax" along `axis` or "Sigmoid", would turn into the output.

    An output that does not come from one is taken to hold logits already.
    """
    if not _holds_probabilities(output.value, activation):
        return output
    if logits := _before(output, activation, axis):
        return logits
    logits = output.op("Max", _LEAST).op("Log")
    return logits - (1 - output).op("Max", _LEAST).op("Log") if axis is None else logits


def _before(output: Tensor, activation: str, axis: int | None) -> Tensor | None:
    """The activation's own input in the output's layout, which loses nothing to rounding."""
    layouts: list[ir.Node] = []
    node = output.value.producer()
    while node and (operator_of(node) in _COPIES or has(node, Trait.RELAYOUT)):
        layouts += [] if operator_of(node) in _COPIES else [node]
        node = reads(node)[0].producer()
    if node is None or operator_of(node) != activation:
        return None
    logits = Tensor(output.builder, reads(node)[0])
    own = node.attributes.get_int("axis", -1)
    if axis is not None and not layouts and abs(own - axis) not in (0, output.rank):
        raise OnnxTrainError(f"The model ends in a Softmax on axis {own}. Give the loss that axis.")
    for layout in reversed(layouts):
        others = (Tensor(output.builder, value) for value in reads(layout)[1:])
        attributes = {name: each.value for name, each in layout.attributes.items()}
        logits = logits.op(layout.op_type, *others, **attributes)
    return logits.cast(output.dtype)


def _holds_probabilities(value: ir.Value, activation: str) -> bool:
    if (node := value.producer()) is None:
        return False
    operator, inputs = operator_of(node), reads(node)
    if operator == activation:
        return True
    if operator == f"{ML}.LinearClassifier":
        return node.attributes.get_string("post_transform") in ("SOFTMAX", "LOGISTIC")
    if operator == "Concat" and len(inputs) == 2 and (rest := inputs[0].producer()):
        is_pair = rest.op_type == "Sub" and rest.inputs[1] is inputs[1]  # As `1 - p` and `p`.
        if is_pair and _holds_probabilities(inputs[1], "Sigmoid"):
            return True
    # A softmax takes no notice of a common factor, so sums and multiples will do for it.
    is_softmax = activation == "Softmax"
    if operator in ("Concat", "Mean") or (is_softmax and operator in ("Add", "Sum")):
        sources = inputs
    elif is_softmax and operator in ("Mul", "Div"):
        sources = [each for each in inputs if not each.is_initializer()]
    else:
        passes_on = operator in _COPIES | _AVERAGES or has(node, Trait.MOVES)
        sources = inputs[:1] if passes_on else []
    return bool(sources) and all(_holds_probabilities(each, activation) for each in sources)
