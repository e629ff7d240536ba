"""Fourier transforms. A last axis of two holds complex numbers, and one of one holds real ones."""

from onnxtrain.autodiff.registry import Gradients, formula, gradient, require_tested_runtime
from onnxtrain.graph.expression import INT64, Node, Tensor


@gradient("DFT")
def fourier(node: Node, dy: Tensor) -> Gradients:
    builder, x = node.builder, node.input(0)
    axis = node.optional(2) or builder.constant(-2, INT64)
    inverse, onesided = node.attribute("inverse", 0), node.attribute("onesided", 0)

    def length(tensor: Tensor) -> Tensor:
        return tensor.shape.op("Gather", axis.reshape(1))

    def resized(tensor: Tensor, size: Tensor) -> Tensor:
        return tensor.op("Pad", builder.sizes(0, size - length(tensor)), None, axis.reshape(1))

    given = node.optional(1)
    n = given.cast(INT64).reshape(1) if given else length(dy if inverse else x)
    if not inverse:
        dx = resized(dy, n).op("DFT", None, axis, inverse=1) * n.cast(dy.dtype)
    else:
        dx = dy.op("DFT", None, axis, onesided=onesided) / n.cast(dy.dtype)
    if inverse and onesided:
        # Every bin stands for its mirror image too, but for those that are their own.
        bins = builder.arange(length(dx))
        counts = 1 + ((bins > 0) & (2 * bins < n)).cast(dy.dtype)
        later = dx.shape.slice(0, axis.reshape(1)).slice(0, 1)
        dx = dx * counts.reshape(length(dx), builder.full(later.shape, 1, INT64))
        # The kernel departs from the standard unless it gets exactly these bins. Any other
        # number fails here.
        return dx.reshape(x.shape)
    return resized(dx, length(x)).slice(-1, 0, x.size(-1)).reshape(x.shape)


@formula("STFT", keep_kernel=True, settings=[2])
def short_time_fourier(node: Node) -> list[Tensor]:
    require_tested_runtime()
    builder, (signal, step) = node.builder, node.inputs[:2]
    window, step = node.optional(2), step.cast(INT64)
    length = window.shape if window else node.input(3).cast(INT64).reshape(1)
    starts = builder.arange((signal.size(1) - length) // step + 1) * step
    samples = signal.reshape(signal.span(0, 2), builder.sizes(signal.shape, 1).slice(0, 2, 3))
    frames = samples.op("Gather", starts.unsqueeze(1) + builder.arange(length), axis=1)
    if window:
        frames = frames * window.unsqueeze(1)
    return [frames.op("DFT", onesided=node.attribute("onesided", 1))]
