"""An output head as `scale * (hidden @ W.T + bias)`, whose rows can be read in bands."""

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from onnxtrain.graph.dims import dims_of, known
from onnxtrain.graph.expression import Builder, Node, Tensor
from onnxtrain.graph.walk import downstream, free_values, nodes_for
from onnxtrain.ops import quantized
from onnxtrain.ops.cross_entropy import HeadMatrix
from onnxtrain.ops.registry import view_of

_FLOAT = ir.DataType.FLOAT


@dataclass(frozen=True)
class LinearHead:
    matmul: ir.Node
    matrix: ir.Value
    by_columns: bool
    """Whether the stored matrix has a column for each token, rather than a row."""
    bias: ir.Value | None
    scale: float
    classes: int
    width: int

    def weights(self, builder: Builder) -> HeadMatrix:
        if self.matmul.op_type == "MatMulNBits":
            node = Node(builder, self.matmul)
            return HeadMatrix(quantized.Quantized.of(node, node.optional(4)), by_columns=False)
        return HeadMatrix(Tensor(builder, self.matrix), self.by_columns)


def linear_head(
    hidden: ir.Value, logits: ir.Value, parameters: Collection[str]
) -> LinearHead | None:
    """None if the head does more than this, such as capping its logits.

    Its matrix may be among the `parameters`, and then its bias may too.
    """
    nodes = nodes_for([logits], {hidden})
    if logits.dtype != _FLOAT:
        return None
    changing = downstream(nodes, [hidden])
    matmul, *tail = (node for node in nodes if node.outputs[0] in changing)
    found = _stored_matrix(matmul) if matmul.inputs[0] is hidden else None
    if found is None:
        return None
    bias = matmul.inputs[5] if len(matmul.inputs) > 5 else None
    scale, last = matmul.attributes.get_float("alpha", 1.0), matmul.outputs[0]
    for node in tail:
        others = [value for value in node.inputs if value is not last]
        other = others[0] if len(others) == 1 and others[0] not in changing else None
        number = known(other)
        if not others and node.op_type in ("Identity", "Cast") and node.outputs[0].dtype == _FLOAT:
            pass
        elif node.op_type == "Add" and other is not None and bias is None and scale == 1:
            if dims_of(other) != (dims_of(logits) or ())[-1:]:
                return None
            bias = other
        elif node.op_type == "Mul" and number is not None and number.size == 1:
            scale *= number.item()
        elif node.op_type == "Div" and node.inputs[0] is last and number is not None:
            if number.size != 1:
                return None
            scale /= number.item()
        else:
            return None
        last = node.outputs[0]
    variables = {value for value in free_values(nodes) if value.name in parameters}
    if variables:
        matrix, is_plain = found[0], bias is None or bias.producer() is None
        if matrix not in variables or matrix.dtype != _FLOAT or not is_plain:
            return None
    sizes = (int((dims_of(value) or ())[-1]) for value in (logits, hidden))
    return (
        LinearHead(matmul, *found, bias, scale, *sizes) if variables <= {found[0], bias} else None
    )


def _stored_matrix(matmul: ir.Node) -> tuple[ir.Value, bool] | None:
    matrix = matmul.inputs[1] if len(matmul.inputs) > 1 else None
    if matrix is None:
        return None
    if matmul.op_type == "MatMulNBits":
        return None if quantized.obstacle(view_of(matmul)) else (matrix, False)
    if matmul.op_type not in ("MatMul", "FusedMatMul") or matmul.attributes.get_int("transA"):
        return None
    by_columns = not matmul.attributes.get_int("transB")
    while (view := matrix.producer()) and view.op_type in ("Identity", "Cast", "Transpose"):
        assert view.inputs[0] is not None
        if view.op_type == "Cast" and matrix.dtype != _FLOAT:
            return None
        by_columns ^= view.op_type == "Transpose" and view.attributes.get_ints("perm", [1])[0] == 1
        matrix = view.inputs[0]
    is_stored = matrix.producer() is None and len(dims_of(matrix) or ()) == 2
    return (matrix, by_columns) if is_stored else None
