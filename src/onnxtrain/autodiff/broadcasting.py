"""Undoing broadcasts."""

from onnxtrain.graph.expression import INT64, Tensor


def sum_to(gradient: Tensor, target: Tensor) -> Tensor:
    """Sum a gradient over the axes along which `target` was broadcast."""
    if gradient.dims is not None and target.dims is not None:
        added = len(gradient.dims) - len(target.dims)
        pairs = enumerate(zip(gradient.dims[added:], target.dims, strict=True), added)
        unequal = {axis: size for axis, (full, size) in pairs if full != size}
        # A symbolic size that is not provably the gradient's may turn out to be 1.
        if not any(isinstance(size, str) for size in unequal.values()):
            axes = [*range(added), *(axis for axis, size in unequal.items() if size == 1)]
            return gradient.sum(*axes).reshape_like(target) if axes else gradient
    builder = gradient.builder
    full, own = gradient.shape, target.shape
    if gradient.rank is None or target.rank is None:
        padded = builder.sizes(builder.full(full.op("Shape") - own.op("Shape"), 1, INT64), own)
    else:  # A GPU would fill in the ones itself.
        padded = builder.sizes(*[1] * (gradient.rank - target.rank), own)
    stretched = full.equals(padded).op("Not").op("NonZero").op("Squeeze", builder.sizes(0))
    return gradient.sum(stretched).reshape(own)
