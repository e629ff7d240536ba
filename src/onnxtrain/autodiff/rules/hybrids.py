"""What hybrid models have in place of attention: short convolutions and linear attention."""

import math

from onnxtrain.autodiff.driver import backpropagate
from onnxtrain.autodiff.registry import Gradients, UnsupportedError, formula, gradient
from onnxtrain.autodiff.rules.norms import norm_by_head
from onnxtrain.graph.expression import Node, Tensor, concat
from onnxtrain.graph.traits import AFFINE, MATMUL, Trait, declare
from onnxtrain.graph.walk import MICROSOFT, nodes_for, reads
from onnxtrain.ops import causal_conv, delta_rule
from onnxtrain.ops.activation import QUICK_GELU
from onnxtrain.ops.causal_conv import CAUSAL_CONV
from onnxtrain.ops.delta_rule import DELTA_RULE, DY, STATE
from onnxtrain.ops.registry import define, like
from onnxtrain.ops.token_maps import TokenMaps

CONV_WITH_STATE = f"{MICROSOFT}.CausalConvWithState"
LINEAR_ATTENTION = f"{MICROSOFT}.LinearAttention"
PAST = 3
"""The input in which both take their state."""
_FOR_CUDA = ("state_update_capacity", "state_length", "input_channel_offset", "input_channels")


@formula(CONV_WITH_STATE, roles=AFFINE, traits=Trait.CONVOLUTION)
def conv_with_state(node: Node) -> list[Tensor]:
    x, weight, past = node.input(0), node.input(1), node.optional(PAST)
    _refuse(node, "state_window", *_FOR_CUDA)
    if node.attribute("ndim", 1) != 1 or node.attribute("state_channels_last", -1) != -1:
        raise UnsupportedError("has a gradient rule only for one axis, with a state like its input")
    if (is_last := node.attribute("channels_last")) and x.rank != 3:
        raise UnsupportedError("has no gradient rule for channels on several axes")

    def turned(tensor: Tensor) -> Tensor:
        return tensor if is_last else tensor.transpose(0, 2, 1)

    builder, taps = node.builder, weight.rows(1).transpose(1, 0)
    if gaps := node.attribute("dilation", 1) - 1:
        spaced = taps.unsqueeze(1).op("Pad", builder.sizes(gaps, 0), None, builder.sizes(1))
        taps = spaced.rows(2).slice(0, gaps)
    rows, reach = turned(x), taps.size(0) - 1
    if past:
        whole = concat([turned(past), rows], 1)
        y = whole.op(CAUSAL_CONV, taps, node.optional(2)).slice(1, reach).reshape(rows.shape)
    else:
        whole = rows.op("Pad", builder.sizes(reach, 0), None, builder.sizes(1))
        y = rows.op(CAUSAL_CONV, taps, node.optional(2))
    if node.attribute("activation", "none") != "none":
        y = y.op(QUICK_GELU, alpha=1.0)
    return [turned(y), turned(whole.slice(1, rows.size(1)))]


@gradient(CAUSAL_CONV, traits=Trait.TOLERANT | Trait.FUSED_GRADIENT, maps=causal_conv.MAPS)
def causal_convolution(node: Node, dy: Tensor) -> Gradients:
    x, taps, maps = node.input(0), node.input(1), TokenMaps.of(node, causal_conv.MAPS)
    dx = dy.op(CAUSAL_CONV, taps, None, maps.slots, maps.owners, transposed=1)
    met = maps.collect(causal_conv.windows(maps.spread(x), taps))
    return dx, (met * dy.unsqueeze(2)).sum(0, 1, keepdims=False), dy.sum(0, 1, keepdims=False)


@formula(LINEAR_ATTENTION, traits=MATMUL)
def linear_attention(node: Node) -> list[Tensor]:
    _refuse(node, "state_window")
    if (rule := node.attribute("update_rule", "gated_delta")) not in ("delta", "gated_delta"):
        raise UnsupportedError(f"has no gradient rule for the update_rule {rule}")
    q, k, v, beta = map(node.input, (0, 1, 2, 5))
    decay = node.input(4) if rule == "gated_delta" else beta.filled(0)
    key_heads, heads = node.attribute("q_num_heads"), node.attribute("kv_num_heads")
    widths = [(x.dims or (None,))[-1] for x in (q, k, v, decay, beta)]
    if not all(isinstance(width, int) for width in widths):
        raise UnsupportedError("has no gradient rule for heads whose sizes only a run would show")
    if widths[0] != widths[1] or heads % key_heads or widths[3:] != [heads, heads]:
        raise UnsupportedError(
            "has a gradient rule only with a query for each key head, and with one decay and one "
            "beta for each value head"
        )
    scale = node.attribute("scale") or 1 / math.sqrt(int(widths[0] or 0) // key_heads)
    inputs = [q * scale, k, v, decay, beta, node.optional(PAST)]
    is_kept = any(value.uses() or value.is_graph_output() for value in node.source.outputs[1:])
    return node.builder.emit(
        DELTA_RULE, inputs, 1 + is_kept, key_heads=key_heads, value_heads=heads
    )


def _delta_rule_pulled_back(node: Node) -> list[Tensor]:
    given = delta_rule.seeded(node)
    operands = [x for x in map(node.optional, range(STATE + 1)) if x]
    nodes = nodes_for([y for y, _ in given], set(reads(node.source)))
    found, _ = backpropagate(node.builder, nodes, given, [x.value for x in operands])
    # A value that is two of the operands has its whole gradient at the first.
    return [found.pop(x.value, x.zeros_like()) for x in operands]


_DELTA_RULE_GRADIENT = define(
    "DeltaRuleGradient",
    _delta_rule_pulled_back,
    like(*range(STATE + 1)),
    scratch=delta_rule.scratch,
)
"""Its expansion is that of `DeltaRule`, differentiated. So it cannot be defined beside that."""
declare(_DELTA_RULE_GRADIENT, traits=Trait.FUSED_GRADIENT)


@gradient(DELTA_RULE, all_outputs=True, traits=MATMUL, maps=delta_rule.MAPS)
def gated_delta_rule(node: Node, dys: list[Tensor | None]) -> Gradients:
    inputs = [*map(node.optional, range(DY)), dys[0] or node.output.zeros_like(), *dys[1:]]
    count = STATE + bool(node.optional(STATE))
    return node.builder.emit(_DELTA_RULE_GRADIENT, inputs, count, **node.attributes)


@formula(f"{MICROSOFT}.LinearAttentionGate", settings=[2])
def linear_attention_gate(node: Node) -> list[Tensor | None]:
    """The scale is no weight to train: were it to turn positive, the state would grow."""
    a, shift, scale, b = *node.inputs[:3], node.optional(3)
    decay = (a.cast(scale.dtype) + shift).op("Softplus") * scale
    return [decay.cast(a.dtype), b and b.op("Sigmoid")]


@formula(f"{MICROSOFT}.GatedRMSNorm", roles=AFFINE)
def gated_rms_norm(node: Node) -> list[Tensor]:
    x, scale, gate = node.inputs
    is_sigmoid = node.attribute("activation") == "sigmoid"
    opening = gate.op("Sigmoid") if is_sigmoid else gate.op(QUICK_GELU, alpha=1.0)
    return [norm_by_head(x, scale, node.attribute("epsilon", 1e-5)) * opening]


def _refuse(node: Node, *attributes: str) -> None:
    if given := [name for name in attributes if node.attribute(name)]:
        raise UnsupportedError(f"has no gradient rule with {given[0]}")
