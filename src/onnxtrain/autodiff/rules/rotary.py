"""Rotary position embedding."""

from onnxtrain.autodiff.registry import Gradients, gradient
from onnxtrain.autodiff.rules.indexing import scatter_add
from onnxtrain.graph.expression import Node, Tensor
from onnxtrain.graph.traits import Trait
from onnxtrain.graph.walk import MICROSOFT, operator_of

_ROTATES = Trait.ACTIVATION | Trait.TOLERANT | Trait.POSITIONAL


def _rotate_back(node: Node, dy: Tensor, sine: int) -> Tensor:
    """The transpose of a rotation is the same rotation with the sine negated."""
    others = [-tensor if index == sine else tensor for index, tensor in enumerate(node.inputs)][1:]
    return dy.op(operator_of(node.source), *others, **node.attributes)


@gradient(f"{MICROSOFT}.RotaryEmbedding", settings=[2, 3], traits=_ROTATES)
@gradient(f"{MICROSOFT}.MRotaryEmbedding", settings=[2, 3], traits=_ROTATES)
def fused_rotary(node: Node, dy: Tensor) -> Gradients:
    return _rotate_back(node, dy, sine=3)


@gradient("RotaryEmbedding", settings=[1, 2], traits=_ROTATES)
def rotary(node: Node, dy: Tensor) -> Gradients:
    return _rotate_back(node, dy, sine=2), *_table_gradients(node, dy)


def _table_gradients(node: Node, dy: Tensor) -> list[Tensor]:
    x, cosine, positions = node.input(0), node.input(1), node.optional(3)
    if x.rank is None:
        return []
    half = cosine.size(-1)

    def pairs(tensor: Tensor) -> list[Tensor]:
        """The two coordinates that rotate together, as (batch, token, head, pair)."""
        if x.rank == 4:
            heads = tensor.transpose(0, 2, 1, 3)
        else:
            count = node.attribute("num_heads")
            heads = tensor.reshape(x.span(0, 2), count, x.size(2) // count)
        if not node.attribute("interleaved"):
            return [heads.slice(3, 0, half), heads.slice(3, half, 2 * half)]
        firsts = 2 * node.builder.arange(half)
        return [heads.op("Gather", firsts + offset, axis=3) for offset in (0, 1)]

    (a, b), (da, db) = pairs(x), pairs(dy)
    sums = [each.sum(2, keepdims=False) for each in (da * a + db * b, db * a - da * b)]
    return [scatter_add(cosine, positions, each, 0) if positions else each for each in sums]
