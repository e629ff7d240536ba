"""An operator that declares no trait gets the safe answer, whatever its name is like."""

import onnx_ir as ir
import pytest

from onnxtrain.autodiff.saving import choose_saved
from onnxtrain.passes import unpadding
from onnxtrain.passes.mixed_precision import worth_narrowing

OPERATORS = [("", "Relu", True), ("com.example", "Relu", False), ("", "MyMatMulRelu", False)]


def chain(domain, op_type):
    """`x`, through a matmul and then the operator."""
    x, w = (ir.val(name, ir.DataType.FLOAT, s) for name, s in (("x", [2, 3, 4]), ("w", [4, 4])))
    h, y = (ir.val(name, x.dtype, x.shape) for name in "hy")
    nodes = [
        ir.node("MatMul", [x, w], outputs=[h]),
        ir.node(op_type, [h], domain=domain, outputs=[y]),
    ]
    return nodes, x, w, h, y


@pytest.mark.parametrize(("domain", "op_type", "is_known"), OPERATORS)
def test_only_a_known_operator_is_recomputed_rounded_or_unpadded(domain, op_type, is_known):
    nodes, x, w, h, y = chain(domain, op_type)
    assert choose_saved([h, y], nodes, [x, w], {x, h, y}) == ([h] if is_known else [h, y])
    assert worth_narrowing(nodes, [], [h, y]) == ([h, y] if is_known else [])
    assert (unpadding.obstacle(nodes, x, [x]) is None) == is_known
