"""Users' own gradient rules."""

import functools
import reprlib
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import onnx_ir as ir
import onnxruntime

from onnxtrain.arguments import explained
from onnxtrain.autodiff.registry import RULES, GradientFunction, Gradients, Rule
from onnxtrain.errors import GradientError, OnnxTrainError
from onnxtrain.files import StrPath
from onnxtrain.graph import inference, libraries
from onnxtrain.graph.editing import detach
from onnxtrain.graph.expression import Node, Tensor, new_name
from onnxtrain.graph.walk import DETACH, INTERNAL, label_of, operator_of


def load_library(library: StrPath) -> None:
    """Make a shared library's operators known to every later session."""
    if (path := Path(library).absolute()) not in libraries.LIBRARIES:
        try:
            onnxruntime.SessionOptions().register_custom_ops_library(str(path))
        except Exception as error:  # The runtime's errors share no narrower base.
            raise OnnxTrainError(f"{library} does not load: {error}\nCheck the path.") from error
        libraries.LIBRARIES.append(path)
        inference.forget()


@explained
def register_gradient(
    operator: str, *, library: StrPath | None = None
) -> Callable[[GradientFunction], GradientFunction]:
    """Decorate `rule(node, dy)`, which returns a gradient for each of the operator's inputs.

    `operator` is `"Type"` or `"domain.Type"`: one that the runtime has, a function of the model,
    or one from `library`, a shared library of custom operators. The rule replaces any that the
    operator has, for models that are loaded afterwards.
    """
    stand_in = _stand_in(operator)
    if library is not None:
        load_library(library)

    def register(function: GradientFunction) -> GradientFunction:
        if not callable(function):
            raise OnnxTrainError(f"The rule for {operator} is {function!r}. Give a function.")
        checked = functools.partial(_apply, function, operator)

        def for_inlined(node: Node, dy: Tensor) -> Gradients:
            _, *inputs = node.source.inputs
            call = ir.Node(INTERNAL, "Call", inputs, node.source.attributes.values())
            gradients = checked(_Call(node, call, node.input(0)), dy)
            detach([call])
            return [None, *gradients]

        RULES[operator] = Rule(gradient=checked, broadcasts=True)
        RULES[stand_in] = Rule(for_inlined, _first_input, True, broadcasts=True)
        libraries.RULED.add(operator)
        return function

    return register


def _apply(rule: Callable[..., Any], operator: str, node: Node, dy: Tensor) -> list[Tensor | None]:
    try:
        result = rule(node, dy)
    except (TypeError, ValueError, AttributeError, LookupError, NameError) as error:
        frames = traceback.extract_tb(error.__traceback__)[1:2]
        place = "".join(f" at {frame.filename}, line {frame.lineno}" for frame in frames)
        raise GradientError(
            f"The rule for {operator} failed{place}: {type(error).__name__}: {error}"
        ) from error
    gradients = list(result) if isinstance(result, list | tuple | Iterator) else [result]
    if result is None or not all(each is None or isinstance(each, Tensor) for each in gradients):
        raise GradientError(
            f"The rule for {operator} returned {reprlib.repr(result)}. Return a gradient for "
            "each input, made from `dy` and `node.inputs`, or None in place of one that has none."
        )
    return gradients


def with_rules_of_functions(model: ir.Model) -> ir.Model:
    """Let a rule for one of the model's functions outlive that function's inlining.

    The body computes the value and takes no gradient. A node after it carries the rule.
    """
    if not model.functions:
        return model
    origin, model = model.meta.get("origin"), model.clone()
    model.meta["origin"] = origin
    scopes: list[ir.Graph | ir.Function] = [*model.graphs(), *model.functions.values()]
    for scope in scopes:
        for node in list(scope):
            stand_in = _stand_in(operator_of(node))
            if node.op_identifier() not in model.functions or not RULES.get(stand_in):
                continue
            if len(node.outputs) > 1:
                raise OnnxTrainError(
                    f"{operator_of(node)} ({label_of(node)}) has several outputs, and a rule takes "
                    "the gradient of one. Drop the rule, to differentiate the function's body."
                )
            value = node.outputs[0]
            fixed, carried, shape, result = (ir.Value(name=new_name("call")) for _ in range(4))
            value.replace_all_uses_with(result, replace_graph_outputs=True)
            value.name, result.name = result.name, value.name
            result.type = value.type
            own, attributes = stand_in.rpartition(".")[2], node.attributes.values()
            added = [
                ir.Node(INTERNAL, DETACH.rpartition(".")[2], [value], outputs=[fixed]),
                ir.Node(INTERNAL, own, [fixed, *node.inputs], attributes, outputs=[carried]),
                # Nothing infers the shape of an operator of ours, so a reshape states it.
                ir.node("Shape", [value], outputs=[shape]),
                ir.node("Reshape", [carried, shape], outputs=[result]),
            ]
            scope.insert_after(node, added)
            model.opset_imports[INTERNAL] = scope.opset_imports[INTERNAL] = 1
    return model


class _Call(Node):
    """The call of a function as its rule expects it, rebuilt from the node that stands in."""

    def __init__(self, stand_in: Node, call: ir.Node, result: Tensor) -> None:
        super().__init__(stand_in.builder, call)
        self._result = result

    @property
    def outputs(self) -> list[Tensor]:
        return [self._result]


def _stand_in(operator: str) -> str:
    return f"{INTERNAL}.{operator.replace('.', '_')}"


def _first_input(node: Node) -> list[Tensor]:
    return [node.input(0)]
