"""Matmuls and determinants."""

import numpy as np

from onnxtrain.autodiff.broadcasting import sum_to
from onnxtrain.autodiff.registry import Gradients, UnsupportedError, gradient
from onnxtrain.graph.expression import Node, Tensor, matmul
from onnxtrain.graph.traits import AFFINE, MATMUL, Trait
from onnxtrain.graph.walk import MICROSOFT

_SMALL_MATRIX = 8
"""Cofactors are exact for a singular matrix too, but their cost grows with the fifth power."""

_LAYER = MATMUL | Trait.BILINEAR | Trait.LAYER


@gradient("Gemm", traits=MATMUL | Trait.BILINEAR, roles=AFFINE)
@gradient("MatMul", f"{MICROSOFT}.FusedMatMul", traits=_LAYER, roles=("weight", "weight"))
def matmul_gradient(node: Node, dy: Tensor) -> Gradients:
    if node.attribute("transBatchA") or node.attribute("transBatchB"):
        raise UnsupportedError("has no gradient rule for transBatchA or transBatchB")
    a, b = node.input(0), node.input(1)
    flip_a, flip_b = bool(node.attribute("transA")), bool(node.attribute("transB"))
    left, right = _as_matrices(a, row=True), _as_matrices(b, row=False)
    if left is not a or right is not b:
        stacked = left.shape.op("Shape").op("Max", right.shape.op("Shape")) - 2
        rows, columns = left.size(-1 if flip_a else -2), right.size(-2 if flip_b else -1)
        dy = dy.reshape(dy.shape.slice(0, 0, stacked), rows, columns)
    da, db = _pull_back(left, right, dy, flip_a, flip_b, node.attribute("alpha", 1.0))
    c = node.optional(2)
    dc = sum_to(dy, c) * node.attribute("beta", 1.0) if c else None
    return sum_to(da, left).reshape_like(a), sum_to(db, right).reshape_like(b), dc


@gradient("Det")
def determinant(node: Node, dy: Tensor) -> Gradients:
    a = node.input(0)
    n = a.size(-1)
    if isinstance(n, int) and n <= _SMALL_MATRIX:
        # Cofactor (i, j) is the determinant with the jth unit vector as row i.
        eye = node.builder.constant(np.eye(n), a.dtype)
        row = eye.reshape(n, 1, n, 1)
        replaced = a.unsqueeze(-4, -3) * (1 - row) + row * eye.reshape(n, 1, n)
        return dy.unsqueeze(-2, -1) * replaced.op("Det")
    inverse = a.op(f"{MICROSOFT}.Inverse").op("Einsum", equation="...ij->...ji")
    return (dy * node.output).unsqueeze(-2, -1) * inverse


def _pull_back(
    a: Tensor, b: Tensor, dy: Tensor, flip_a: bool, flip_b: bool, scale: float
) -> tuple[Tensor, Tensor]:
    if flip_a:
        da = matmul(b, dy, flip_a=flip_b, flip_b=True, scale=scale)
    else:
        da = matmul(dy, b, flip_b=not flip_b, scale=scale)
        if b.rank == 2 and a.rank != 2:
            # One matmul over all rows, rather than a weight-sized one for each batch entry.
            a, dy = a.rows(), dy.rows()
    if flip_b:
        return da, matmul(dy, a, flip_a=True, flip_b=flip_a, scale=scale)
    return da, matmul(a, dy, flip_a=not flip_a, scale=scale)


def _as_matrices(x: Tensor, *, row: bool) -> Tensor:
    """A vector becomes a row or a column, as in `MatMul`, even if only the run shows its rank."""
    if x.rank is not None:
        return x if x.rank > 1 else x.unsqueeze(0 if row else 1)
    sizes = x.builder.sizes
    rank = x.shape.op("Shape").op("Max", sizes(2))
    if row:
        return x.reshape(sizes(1, x.shape).slice(0, -rank))
    return x.reshape(sizes(x.shape, 1).slice(0, 0, rank))
