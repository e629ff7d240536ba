"""Elementwise arithmetic."""

from onnxtrain.autodiff.registry import Gradients, UnsupportedError, formula, gradient
from onnxtrain.graph.expression import Node, Tensor
from onnxtrain.graph.traits import ARITHMETIC, POINTWISE, Trait, declare

declare("IsNaN", traits=Trait.ELEMENTWISE | Trait.TOLERANT)


@gradient("Add", "Sum", broadcasts=True, traits=ARITHMETIC | Trait.LINEAR)
def add(node: Node, dy: Tensor) -> Gradients:
    return [dy for _ in node.inputs]


@gradient("Sub", broadcasts=True, traits=ARITHMETIC | Trait.LINEAR)
def sub(node: Node, dy: Tensor) -> Gradients:
    return dy, -dy


@gradient("Mul", broadcasts=True, traits=ARITHMETIC | Trait.LINEAR)
def mul(node: Node, dy: Tensor) -> Gradients:
    a, b = node.inputs
    return dy * b, dy * a


@gradient("Div", broadcasts=True, traits=ARITHMETIC)
def div(node: Node, dy: Tensor) -> Gradients:
    _, b = node.inputs
    return dy / b, -(dy / b) * node.output


@gradient("Neg", traits=ARITHMETIC | Trait.LINEAR)
def neg(node: Node, dy: Tensor) -> Gradients:
    return -dy


@gradient("Pow", broadcasts=True, settings=[1], traits=POINTWISE)
def power(node: Node, dy: Tensor) -> Gradients:
    x, exponent = node.inputs
    n = exponent.cast(x.dtype)
    # Both derivatives are zero where their formulas would multiply zero by infinity.
    dx = dy * n * x.op("Pow", n.equals(0).where(1, n - 1))
    dn = dy * node.output * x.equals(0).where(1, x).op("Log")
    return dx, dn.cast(exponent.dtype)


@gradient("Sqrt", traits=POINTWISE)
def sqrt(node: Node, dy: Tensor) -> Gradients:
    return 0.5 * dy / node.output


@gradient("Reciprocal", traits=POINTWISE)
def reciprocal(node: Node, dy: Tensor) -> Gradients:
    return -dy * node.output * node.output


@gradient("Exp", traits=POINTWISE)
def exp(node: Node, dy: Tensor) -> Gradients:
    return dy * node.output


@gradient("Log", traits=POINTWISE)
def log(node: Node, dy: Tensor) -> Gradients:
    return dy / node.input(0)


@gradient("Abs", traits=ARITHMETIC)
def absolute(node: Node, dy: Tensor) -> Gradients:
    return dy * node.input(0).op("Sign")


@gradient("Where", broadcasts=True, traits=ARITHMETIC)
def where(node: Node, dy: Tensor) -> Gradients:
    condition = node.input(0)
    return None, condition.where(dy, 0), condition.where(0, dy)


@gradient("Cast", traits=ARITHMETIC | Trait.RELAYOUT)
def cast(node: Node, dy: Tensor) -> Gradients:
    x = node.input(0)
    return dy.cast(x.dtype) if x.dtype.is_floating_point() else dy


@formula("CastLike", settings=[1])
def cast_like(node: Node) -> list[Tensor]:
    x, like = node.inputs
    if like.value.dtype is None:
        raise UnsupportedError("casts to a type that the model does not declare")
    return [x.op("Cast", to=int(like.dtype), **node.attributes)]


@gradient("Mean", broadcasts=True, traits=ARITHMETIC)
def mean(node: Node, dy: Tensor) -> Gradients:
    return [dy / len(node.inputs) for _ in node.inputs]


@gradient("Min", "Max", broadcasts=True, traits=ARITHMETIC)
def extremum(node: Node, dy: Tensor) -> Gradients:
    """Inputs that tie share the gradient equally."""
    won = [x.equals(node.output).cast(dy.dtype) for x in node.inputs]
    split = dy / sum(won[1:], won[0])
    return [split * each for each in won]


@gradient("Clip", settings=[1, 2], traits=ARITHMETIC)
def clip(node: Node, dy: Tensor) -> Gradients:
    x, low, high, y = node.input(0), node.optional(1), node.optional(2), node.output
    # Where the bounds cross, the upper one wins.
    lowered = high and (x.op("Max", low) if low else x) > high
    raised = low and (x < low) & y.equals(low)
    if lowered and raised:
        raised = raised & ~lowered
    dlow = low and raised and raised.where(dy, 0).total().reshape_like(low)
    dhigh = high and lowered and lowered.where(dy, 0).total().reshape_like(high)
    clipped = raised | lowered if raised and lowered else raised or lowered
    return clipped.where(0, dy) if clipped else dy, dlow, dhigh


@gradient("Mod", broadcasts=True, settings=[1])
def remainder(node: Node, dy: Tensor) -> Gradients:
    a, b = node.inputs
    return dy, dy * ((node.output - a) / b).op("Round")


@gradient("Range", settings=[0, 1, 2])
def range_(node: Node, dy: Tensor) -> Gradients:
    start, limit, step = node.inputs
    steps = node.builder.arange(dy.shape).cast(dy.dtype)
    dstart, dstep = dy.total(), (dy * steps).total()
    return dstart.reshape_like(start), limit.zeros_like(), dstep.reshape_like(step)
