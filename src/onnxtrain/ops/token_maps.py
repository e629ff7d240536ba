"""Moving between unpadded tokens, `[1, tokens, n]`, and padded rows, for expansions.

`slots` gives the token at each place of the rows, and `owners` each token's own place. Rows that
begin alike share those tokens.
"""

from dataclasses import dataclass

from onnxtrain.graph.expression import Node, Tensor
from onnxtrain.ops.forms import for_gpu


def placed(zeros: Tensor, places: Tensor, x: Tensor) -> Tensor:
    """No place repeats. CUDA logs a warning that it cannot know that, unless it is to add."""
    return zeros.op("ScatterND", places, x, reduction="add" if for_gpu() else None)


@dataclass(frozen=True)
class TokenMaps:
    """Without the maps, tokens lie in rows already, and nothing moves."""

    slots: Tensor | None
    owners: Tensor | None

    @classmethod
    def of(cls, node: Node, first: int) -> "TokenMaps":
        return cls(node.optional(first), node.optional(first + 1))

    def spread(self, x: Tensor) -> Tensor:
        return x.op("GatherND", self.slots) if self.slots else x

    def collect(self, rows: Tensor) -> Tensor:
        return rows.op("GatherND", self.owners) if self.owners else rows

    def collect_gradient(self, dy: Tensor) -> Tensor:
        """Rows that are zero but at the owners."""
        if self.slots is None or self.owners is None:
            return dy
        places = dy.builder.sizes(self.slots.span(0, 2), dy.size(2))
        return placed(dy.builder.full(places, 0, dy.dtype), self.owners, dy)

    def spread_gradient(self, rows: Tensor) -> Tensor:
        """Each token's sum over its places. Padding points at token 0, so it must be zero."""
        if self.slots is None or self.owners is None:
            return rows
        builder, partials = rows.builder, rows.rows().unsqueeze(0)
        targets = self.slots.rows().slice(1, 1).unsqueeze(0).expand(partials.shape)
        zeros = builder.full(builder.sizes(self.owners.span(0, 2), rows.size(2)), 0, rows.dtype)
        return zeros.scatter(targets, partials, axis=1)
