"""The matmul kernels in NumPy. Rounding repeats theirs in float32, and all else is in float64."""

import math

import numpy as np

GROUP = 32
WEIGHTS, ACTIVATIONS = (63, 127), (127, 252)
"""The largest code, and the greatest length of half a group's codes."""


def _unpacked(octets, bits):
    shifted = octets.reshape(len(octets), -1, 1) >> np.arange(0, 8, bits, dtype=np.uint8)
    return (shifted & (2**bits - 1)).reshape(len(octets), -1).astype(np.float32)


def matrix_of(call):
    """As `[depth, columns]`."""
    stored, scales, zeros = (call.inputs[name] for name in ("matrix", "scales", "zeros"))
    if scales is not None:
        bits, block, width = (call.attributes[name] for name in ("bits", "block_size", "K"))
        if zeros is None:
            zeros = np.full_like(scales, 2 ** (bits - 1))
        elif zeros.dtype == np.uint8:
            zeros = _unpacked(zeros, bits)[:, : scales.shape[1]]
        levels = _unpacked(stored, bits) - zeros.repeat(block, 1)
        stored = (levels * scales.repeat(block, 1))[:, :width]
    return stored.T if call.attributes["transB"] else stored


def _groups(x):
    count = -(-x.shape[1] // GROUP)
    return np.pad(x, [(0, 0), (0, -x.shape[1] % GROUP)]).reshape(len(x), count, GROUP)


def _in_steps(x, most, longest):
    """Each element in steps of its group, along the rows, and the size of those steps."""
    groups = _groups(x.astype(np.float32))
    largest = np.abs(groups).max(2, keepdims=True)
    with np.errstate(divide="ignore", over="ignore"):
        inverse = np.where(largest < 1e-30, 0, 1 / largest)
        halves = np.zeros((2, *largest.shape), np.float32)
        for k in range(GROUP):  # In the kernel's order, which `sum` does not keep.
            halves[k // 4 % 2] += np.square(groups[..., k : k + 1] * inverse)
        steps = np.minimum(most, longest / np.sqrt(halves.max(0)))
    both = np.broadcast_arrays(groups * (inverse * steps), largest / steps)
    return (each.reshape(len(x), groups.shape[1] * GROUP)[:, : x.shape[1]] for each in both)


def rounded(x, limits):
    exact, step = _in_steps(x, *limits)
    return np.rint(exact).astype(np.float64) * step


def operands(call, x):
    """What is multiplied."""
    matrix, given = matrix_of(call), call.attributes
    if not given.get("int8"):
        return x.astype(np.float64), matrix.astype(np.float64)
    zeros = call.inputs["zeros"]
    whole = zeros is None or zeros.dtype == np.uint8
    fits = given.get("bits") == 4 and given["transB"] and given["block_size"] >= GROUP and whole
    return rounded(x, ACTIVATIONS), matrix if fits else rounded(matrix.T, WEIGHTS).T


def _typical(a, b):
    """How large each element of `a @ b` is if the signs within a group are random."""
    left, right = (np.square(_groups(x), dtype=np.float64).sum(2) for x in (a, b.T))
    return np.sqrt(left @ right.T / np.clip(len(b), 1, GROUP))


def linear(call):
    """The result, and the size of the terms behind each element."""
    x, bias, addend, low, up = map(call.inputs.get, ("x", "bias", "addend", "low", "up"))
    x, alpha = x.T if call.attributes.get("transA") else x, call.attributes.get("alpha", 1)
    tokens = math.prod(x.shape[:-1])
    a, b = operands(call, x.reshape(tokens, x.shape[-1]))
    products = [(alpha * a, b)]
    if low is not None:
        up = up.T if call.attributes.get("transUp") else up
        products.append((low.reshape(tokens, len(up)).astype(np.float64), up))
    shape = (*x.shape[:-1], b.shape[1])
    terms = [(a @ b).reshape(shape) for a, b in products]
    terms += [each for each in (bias, addend) if each is not None]
    typical = sum(_typical(a, b) for a, b in products).reshape(shape)
    return sum(terms), sum(map(np.abs, terms)) + typical


def head(call, tolerance):
    """The losses, the gradient, and the error allowed in each element of the gradient.

    The label's logit and weights are never rounded. One thing cannot be modelled: the other
    tokens' powers come from the kernel's own exponential, so one that lies within the tolerance of
    a tie may round either way. Each of those, and no other, is allowed one step.
    """
    hidden, bias, labels = map(call.inputs.get, ("hidden", "bias", "labels"))
    matrix, own = matrix_of(call), (np.arange(len(labels)), labels)
    offsets = np.zeros(matrix.shape[1]) if bias is None else bias
    targets = matrix.T[labels].astype(np.float64)
    logits = np.matmul(*operands(call, hidden)) + offsets
    logits[own] = (hidden * targets).sum(1) + offsets[labels]
    powers = np.exp(logits - logits.max(1, keepdims=True))
    others = powers / powers.sum(1, keepdims=True)
    losses = np.logaddexp.reduce(logits - logits[own][:, None], axis=1)
    others[own] = 0
    missed, rows, doubt = others.sum(1, keepdims=True), matrix.T, 0
    size = others @ np.abs(rows) + missed * np.abs(targets)
    if call.attributes.get("int8"):
        exact, step = _in_steps(others, *ACTIVATIONS)
        others, rows = rounded(others, ACTIVATIONS), rounded(matrix, WEIGHTS).T
        doubt = (step * (np.abs(exact % 1 - 0.5) <= tolerance * exact)) @ np.abs(rows)
    return losses, others @ rows - missed * targets, tolerance * size + doubt
