"""What is known about each operator's derivative."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import onnx_ir as ir

from onnxtrain import versions
from onnxtrain.graph import functions
from onnxtrain.graph.editing import Rewrite
from onnxtrain.graph.expression import Node, Tensor
from onnxtrain.graph.libraries import RULED
from onnxtrain.graph.traits import declare
from onnxtrain.graph.walk import DETACH, MICROSOFT, operator_of

Gradients = Tensor | Sequence[Tensor | None]
"""A gradient for each input, in order. A lone tensor is the first input's."""

GradientFunction = TypeVar("GradientFunction", bound=Callable[..., Gradients])


class UnsupportedError(Exception):
    """Raised by a rule for a form of its operator that it does not handle."""


@dataclass
class Rule:
    gradient: Callable[..., Gradients] | None = None
    formula: Rewrite | None = None
    keep_kernel: bool = False
    broadcasts: bool = False
    all_outputs: bool = False


RULES: dict[str, Rule] = {}

PIECEWISE_CONSTANT = frozenset(
    {
        *("Shape", "Size", "NonZero", "ArgMax", "ArgMin", "IsInf", "IsNaN", "EyeLike"),
        *("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"),
        *("Floor", "Ceil", "Round", "Sign", "Hardmax", "MelWeightMatrix", "ai.onnx.ml.Binarizer"),
        *("RandomNormalLike", "RandomUniformLike", DETACH),
    }
)
"""Operators whose derivative is zero, as opposed to not implemented."""

_NOT_EXPANDED = {
    *("Bernoulli", "DynamicQuantizeLinear"),  # Their bodies would pass for a gradient of zero.
    *("BlackmanWindow", "HammingWindow", "HannWindow"),  # They read only integers.
}


def rule_for(node: ir.Node) -> Rule | None:
    operator = operator_of(node)
    return RULES.get(operator) or _expansions().get(operator)


def is_flat(node: ir.Node) -> bool:
    """Whether its derivative is zero. A user's rule may say otherwise."""
    return (operator := operator_of(node)) in PIECEWISE_CONSTANT and operator not in RULED


def has_replaced_rule(nodes: Iterable[ir.Node]) -> bool:
    """Whether a user's rule stands for one of ours, which fusing its node would pass over."""
    return any(node.domain in ("", MICROSOFT) and operator_of(node) in RULED for node in nodes)


def expanded_operators() -> list[str]:
    """The operators that have no rule, and are differentiated through their function bodies."""
    return sorted(_expansions().keys() - RULES.keys())


def function_body(node: Node) -> list[Tensor | None]:
    """The formula that the standard gives for the node's operator."""
    outputs = functions.expand(node)
    if outputs is None:
        raise UnsupportedError("has no gradient rule, and no function body in this form")
    return outputs


@functools.cache
def _expansions() -> dict[str, Rule]:
    operators = functions.operators_with_bodies() - _NOT_EXPANDED - PIECEWISE_CONSTANT
    return dict.fromkeys(operators, Rule(formula=function_body))


def gradient(
    *operators: str, broadcasts: bool = False, all_outputs: bool = False, **facts: Any
) -> Callable[[GradientFunction], GradientFunction]:
    """Register `rule(node, dy)`. Gradients that nobody needs are pruned afterwards.

    With `broadcasts`, each gradient is summed back to its input's shape. With `all_outputs`,
    `dy` is a list, with None for an output that has no gradient. The other keywords are the
    fields of the operator's `Description`.
    """

    def register(function: GradientFunction) -> GradientFunction:
        for operator in operators:
            rule = RULES.setdefault(operator, Rule())
            rule.gradient, rule.broadcasts, rule.all_outputs = function, broadcasts, all_outputs
        declare(*operators, **facts)
        return function

    return register


def formula(
    *operators: str, keep_kernel: bool = False, **facts: Any
) -> Callable[[Rewrite], Rewrite]:
    """Register an operator's outputs in terms of simpler ones, whose rules then apply.

    The formula replaces the node, unless `keep_kernel`: then the forward pass runs the operator,
    and the backward pass recomputes the parts of the formula that it needs.
    """

    def register(function: Rewrite) -> Rewrite:
        for operator in operators:
            rule = RULES.setdefault(operator, Rule())
            rule.formula, rule.keep_kernel = function, keep_kernel
        declare(*operators, **facts)
        return function

    return register


def require_tested_runtime() -> None:
    """For a form whose older kernel computes something else than its rule differentiates."""
    if versions.has_older_runtime():
        raise UnsupportedError(f"has a gradient only from onnxruntime {versions.TESTED_RUNTIME} on")
