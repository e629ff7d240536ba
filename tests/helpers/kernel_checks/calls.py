"""Valid calls of each operator. Whatever is not given is drawn."""

import numpy as np

from kernel_checks.running import Call

NOT_FINITE = [np.nan, np.inf, -np.inf]
SIZES = [1, 2, 3, 5, 8, 15, 16, 17, 25, 31, 32, 33, 47, 49, 64, 97, 130]
"""Around the edges of vectors, tiles, groups, strips and panels."""


class Draws:
    def __init__(self, seed):
        self.random = np.random.default_rng(seed)

    def pick(self, *choices):
        return choices[self.random.integers(len(choices))]

    def flag(self):
        return self.pick(0, 1)

    def size(self):
        return self.pick(*SIZES)

    def normal(self, *shape):
        return self.random.standard_normal(shape, np.float32)

    def maybe(self, *shape):
        return self.pick(None, self.normal(*shape))

    def octets(self, *shape):
        return self.random.integers(256, size=shape, dtype=np.uint8)


def spoilt(call, name, index, value):
    x = call.inputs[name].copy()
    x[index] = value
    return call.having(**{name: x})


def weights(draw, rows, columns, bits=32, block=32, zeros=None):
    """The inputs and attributes of a stored matrix, whose elements are of about unit size."""
    if bits == 32:
        return {"matrix": draw.normal(rows, columns), "scales": None, "zeros": None}, {}
    blocks = -(-columns // block)
    points = {
        "packed": draw.octets(rows, -(-blocks * bits // 8)),
        "float": draw.normal(rows, blocks) + 2 ** (bits - 1),
    }
    inputs = {
        "matrix": draw.octets(rows, blocks, block * bits // 8),
        "scales": draw.normal(rows, blocks) / 2 ** (bits - 1),
        "zeros": points.get(zeros),
    }
    return inputs, {"N": rows, "K": columns, "bits": bits, "block_size": block}


def linear(draw, tokens, depth, columns, transB=0, **storage):
    matrix, sizes = weights(draw, *((columns, depth) if transB else (depth, columns)), **storage)
    inputs = {"x": draw.normal(tokens, depth), **matrix}
    inputs |= dict.fromkeys(["bias", "addend", "low", "up"])
    return Call("Linear", inputs, sizes | {"transB": transB})


def dressed_linear(draw, tokens, depth, columns, **form):
    """With some of the terms that may be added, and with x in any layout."""
    call = linear(draw, tokens, depth, columns, **form)
    x, rank = call.inputs["x"], draw.pick(0, 1, 8, 33)
    rows = draw.pick((tokens,), (tokens,), (1, tokens), (tokens, 1, 1))
    flips = len(rows) == 1 and draw.flag()
    call = call.having(x=x.T if flips else x.reshape(*rows, depth), transA=int(flips))
    if rank:
        low, up = draw.normal(*rows, rank), draw.normal(rank, columns)
        call = call.having(low=low, **draw.pick({"up": up}, {"up": up.T, "transUp": 1}))
    alpha = draw.pick(None, -0.37)
    return call.having(alpha=alpha, bias=draw.maybe(columns), addend=draw.maybe(*rows, columns))


def head(draw, tokens, width, vocabulary, transB=1, **storage):
    shape = (vocabulary, width) if transB else (width, vocabulary)
    matrix, sizes = weights(draw, *shape, **storage)
    labels = draw.random.integers(vocabulary, size=tokens)
    labels[:2] = [vocabulary - 1, 0][:tokens]
    hidden = draw.normal(tokens, width) / width**0.5
    inputs = {"hidden": hidden, **matrix, "bias": draw.maybe(vocabulary), "labels": labels}
    return Call("LinearCrossEntropy", inputs, sizes | {"transB": transB}, ("losses", "gradient"))


def places(lengths, shared):
    """Slots and owners. Each row takes its first `shared` tokens from the row before it."""
    slots, owners = np.zeros((len(lengths), max(lengths), 2), np.int64), []
    for row, (length, prefix) in enumerate(zip(lengths, shared, strict=True)):
        slots[row, :prefix] = slots[row - 1, :prefix]
        slots[row, prefix:length, 1] = len(owners) + np.arange(length - prefix)
        owners += [(row, place) for place in range(prefix, length)]
    return slots, np.array(owners, np.int64).reshape(1, -1, 2)


def attention(draw, lengths, shared, width=8, heads=(4, 2), pairs=0, fused=False, **attributes):
    slots, owners = places(lengths, shared)
    q, k, v = (draw.normal(1, owners.shape[1], count * width) for count in (*heads, heads[1]))
    if fused:
        q, k, v = np.concatenate([q, k, v], 2), None, None
    angles = 3 * draw.normal(max(lengths), pairs)
    # Some models scale their tables, which then are not a rotation.
    cosines, sines = (1.1 * np.cos(angles), 1.1 * np.sin(angles)) if pairs else (None, None)
    inputs = {"q": q, "k": k, "v": v, "slots": slots, "owners": owners}
    attributes |= {"num_heads": heads[0], "kv_num_heads": heads[1], "scale": width**-0.5}
    inputs |= {"cosines": cosines, "sines": sines, "sinks": draw.maybe(heads[0])}
    return Call("CausalAttention", inputs, attributes)


def attention_gradient(draw, call):
    q, fused = call.inputs["q"], call.inputs["k"] is None
    heads, shared = call.attributes["num_heads"], call.attributes["kv_num_heads"]
    dy = draw.normal(*q.shape[:2], q.shape[2] * heads // (heads + 2 * shared * fused))
    outputs = ("dq",) if fused else ("dq", "dk", "dv")
    return Call("CausalAttentionGradient", call.inputs | {"dy": dy}, call.attributes, outputs)


def dense_attention(draw, shape, bias=None, gradient=False):
    inputs = {name: draw.normal(*shape) for name in "qkv"} | {"bias": bias and draw.normal(*bias)}
    if not gradient:
        return Call("DenseAttention", inputs, {"scale": 0.3})
    inputs["dy"] = draw.normal(*shape)
    return Call("DenseAttentionGradient", inputs, {"scale": 0.3}, ("dq", "dk", "dv"))


def _layout(lengths, shared):
    """The maps and the leading sizes. Without `shared`, the rows are padded and have no maps."""
    slots, owners = (None, None) if shared is None else places(lengths, shared)
    sizes = (len(lengths), max(lengths)) if shared is None else owners.shape[:2]
    return {"slots": slots, "owners": owners}, sizes


def causal_conv(draw, lengths, shared, channels, count, transposed=0):
    maps, sizes = _layout(lengths, shared)
    inputs = {"x": draw.normal(*sizes, channels), "taps": draw.normal(count, channels)}
    inputs["bias"] = draw.maybe(channels)
    return Call("CausalConv", inputs | maps, {"transposed": transposed})


def delta_rule(draw, lengths, shared, heads=(2, 4), widths=(3, 5)):
    (maps, sizes), is_padded = _layout(lengths, shared), shared is None
    inputs = {name: draw.normal(*sizes, heads[0] * widths[0]) / widths[0] ** 0.5 for name in "qk"}
    inputs["v"] = draw.normal(*sizes, heads[1] * widths[1])
    inputs["decay"] = -np.abs(draw.normal(*sizes, heads[1])) / 16
    inputs["beta"] = draw.random.random((*sizes, heads[1]), np.float32) / 2
    inputs["state"] = draw.normal(sizes[0], heads[1], *widths) if is_padded else None
    attributes = {"key_heads": heads[0], "value_heads": heads[1]}
    return Call("DeltaRule", inputs | maps, attributes, ("y", "last")[: 1 + is_padded])


def delta_rule_gradient(draw, call):
    state = call.inputs["state"]
    dys = {"dy": draw.normal(*call.inputs["v"].shape)}
    dys["dstate"] = None if state is None else draw.normal(*state.shape)
    outputs = ("dq", "dk", "dv", "ddecay", "dbeta", "dfirst")[: 5 + (state is not None)]
    return Call("DeltaRuleGradient", call.inputs | dys, call.attributes, outputs)


def expert_linear(draw, tokens, experts, depth, columns, sums=0, transB=1, **storage):
    height, width = (columns, depth) if transB else (depth, columns)
    stored, sizes = weights(draw, experts * height, width, **storage)
    stored = {n: x if x is None else x.reshape(experts, height, -1) for n, x in stored.items()}
    inputs = {"x": draw.normal(tokens, *[2] * sums, depth), **stored}
    inputs["bias"] = draw.maybe(experts, columns)
    inputs["chosen"] = draw.random.integers(experts, size=(tokens, 2))
    return Call("ExpertLinear", inputs, sizes | {"transB": transB, "sums": sums})


def swiglu(draw, rows, width, gradient, **attributes):
    inputs = {"x": 3 * draw.normal(*rows, 2 * width), "factors": draw.normal(*rows)}
    if not gradient:
        return Call("SwiGLU", inputs, attributes)
    inputs = {"dy": draw.normal(*rows, width)} | inputs
    return Call("SwiGLUGradient", inputs, attributes, ("dx", "dfactors"))


def dropout(draw, shape, seed, ratio):
    return Call(
        "SeededDropout", {"x": draw.normal(*shape), "seed": np.int32([seed])}, {"ratio": ratio}
    )


def activation(draw, shape, gated, gradient=False, **attributes):
    inputs = {"x": 3 * draw.normal(*shape), "factor": draw.normal(*shape) if gated else None}
    if not gradient:
        return Call("Activation", inputs, attributes)
    outputs = ("dx", "dfactor")[: 1 + gated]
    return Call("ActivationGradient", {"dy": draw.normal(*shape)} | inputs, attributes, outputs)


def norm(draw, shape, centred, gradients=0):
    inputs = {"x": draw.normal(*shape) + 0.5, "scale": draw.normal(shape[-1])}
    attributes = {"centred": centred, "epsilon": draw.pick(1e-6, 0.1)}
    if not gradients:
        return Call("Norm", inputs | {"shift": draw.maybe(shape[-1])}, attributes)
    outputs = ("dx", "dscale", "dshift")[:gradients]
    return Call("NormGradient", {"dy": draw.normal(*shape)} | inputs, attributes, outputs)


def narrow(x, bits):
    return Call(f"NarrowToInt{bits}", {"x": x}, outputs=("codes", "scales"))


def widen(codes, scales):
    return Call("Widen", {"codes": codes, "scales": scales})
