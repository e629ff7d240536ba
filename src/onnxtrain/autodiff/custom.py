"""Users' own gradient rules."""

from collections.abc import Callable

from onnxtrain.autodiff.registry import RULES, GradientFunction, gradient


def register_gradient(operator: str) -> Callable[[GradientFunction], GradientFunction]:
    """Decorate `rule(node, dy)`, which returns a gradient for each of the operator's inputs.

    `operator` is `"Type"` or `"domain.Type"`. The rule replaces any that the operator has, for
    models that are loaded afterwards. A gradient that is larger than its input, by broadcasting,
    is summed back.
    """

    def register(function: GradientFunction) -> GradientFunction:
        RULES.pop(operator, None)
        return gradient(operator, broadcasts=True)(function)

    return register
