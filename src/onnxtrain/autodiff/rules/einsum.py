"""Einstein summation. An operand's gradient is the sum with it and the output changing places."""

from onnxtrain.autodiff.broadcasting import sum_to
from onnxtrain.autodiff.registry import Gradients, gradient
from onnxtrain.autodiff.rules.indexing import moved_back
from onnxtrain.graph.expression import Node, Tensor
from onnxtrain.graph.traits import MATMUL

Labelled = tuple[str, Tensor]


@gradient("Einsum", traits=MATMUL, roles=("weight", "weight"))
def einsum(node: Node, dy: Tensor) -> Gradients:
    terms, result = _parse(node.attribute("equation"))
    operands = list(zip(terms, node.inputs, strict=True))
    return [
        _pull(operand, [(result, dy), *operands[:index], *operands[index + 1 :]])
        for index, operand in enumerate(operands)
    ]


def _parse(equation: str) -> tuple[list[str], str]:
    left, arrow, result = equation.replace(" ", "").partition("->")
    if not arrow:
        once = sorted(label for label in _labels(left) if left.count(label) == 1)
        result = _ellipsis(left) + "".join(once)
    return left.split(","), result


def _pull(operand: Labelled, others: list[Labelled]) -> Tensor:
    term, x = operand
    plain = _ellipsis(term) + _labels(term)
    if term != plain:
        # Taking a diagonal and moving the ellipsis to the front only copy elements.
        def view(tensor: Tensor) -> Tensor:
            return tensor.op("Einsum", equation=f"{term}->{plain}")

        return moved_back(x, _pull((plain, view(x)), others), view)
    terms, (first, *rest) = ",".join(term for term, _ in others), [other for _, other in others]
    labels = _labels(term)
    shared = "".join(label for label in labels if label in terms)
    dx = first.op("Einsum", *rest, equation=f"{terms}->{_ellipsis(terms)}{shared}")
    dx.value.shape = None  # ONNX infers it as if no axis were broadcast.
    if summed := [axis for axis, label in enumerate(labels, -len(labels)) if label not in shared]:
        dx = dx.unsqueeze(*summed)
    return sum_to(dx.expand(x.shape), x)


def _labels(term: str) -> str:
    return "".join(dict.fromkeys(filter(str.isalpha, term)))


def _ellipsis(term: str) -> str:
    return "..." if "..." in term else ""
