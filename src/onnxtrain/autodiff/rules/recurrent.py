"""Recurrent layers. The forward pass runs the fused kernel, and backward a `Scan` of its cell."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from onnxtrain.autodiff.registry import UnsupportedError, formula, require_tested_runtime
from onnxtrain.graph.body import Body
from onnxtrain.graph.expression import INT64, Node, Size, Tensor, concat, matmul
from onnxtrain.graph.traits import MATMUL

Activation = Callable[[Tensor], Tensor]

_GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
_USUAL = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}
_PLAIN = {name.lower(): name for name in ("Sigmoid", "Tanh", "Relu", "Softsign", "Softplus")}
_DEFAULTS: dict[str, Sequence[float | None]] = {
    "leakyrelu": [0.01],
    "elu": [1.0],
    "hardsigmoid": [0.2, 0.5],
    "thresholdedrelu": [None],
    "affine": [None, None],
    "scaledtanh": [None, None],
}
"""The alpha, and the beta if there is one, of the other activations."""

_ROLES = ("", "weight_ih", "weight_hh", "bias")


@dataclass(frozen=True)
class _Cell:
    """One direction's weights, outside the body, and its settings."""

    node: Node
    hidden: int
    recurrence: list[Tensor]
    """One matrix, but for a GRU: that of its gates, then that of its candidate."""
    extra: list[Tensor]
    """An LSTM's peepholes, or the bias that a GRU's reset gate scales."""
    activations: list[Activation]

    def gate(self, index: int, x: Tensor) -> Tensor:
        clip = self.node.attribute("clip")
        return self.activations[index](x if clip is None else x.op("Clip", -clip, clip))

    def recur(self, h: Tensor, index: int = 0) -> Tensor:
        return matmul(h, self.recurrence[index], flip_b=True)


def _rnn(cell: _Cell, x: Tensor, h: Tensor) -> list[Tensor]:
    return [cell.gate(0, x + cell.recur(h))]


def _gru(cell: _Cell, x: Tensor, h: Tensor) -> list[Tensor]:
    x_gates, x_new = x.split([2 * cell.hidden, cell.hidden], 1)
    update, reset = cell.gate(0, x_gates + cell.recur(h)).split([cell.hidden] * 2, 1)
    bias = cell.extra[0] if cell.extra else 0
    if cell.node.attribute("linear_before_reset"):
        new = cell.gate(1, x_new + reset * (cell.recur(h, 1) + bias))
    else:
        new = cell.gate(1, x_new + cell.recur(reset * h, 1) + bias)
    return [new + update * (h - new)]


def _lstm(cell: _Cell, x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
    *gates, new = (x + cell.recur(h)).split([cell.hidden] * 4, 1)

    def gate(index: int, state: Tensor) -> Tensor:
        return cell.gate(0, gates[index] + (state * cell.extra[index] if cell.extra else 0))

    admit = gate(0, c)
    keep = 1 - admit if cell.node.attribute("input_forget") else gate(2, c)
    c = keep * c + admit * cell.gate(1, new)
    return [gate(1, c) * cell.activations[2](c), c]


_STEP: dict[str, Callable[..., list[Tensor]]] = {"RNN": _rnn, "GRU": _gru, "LSTM": _lstm}


@formula("RNN", "GRU", "LSTM", keep_kernel=True, settings=[5, 6], traits=MATMUL, roles=_ROLES)
def recurrent(node: Node) -> list[Tensor]:
    if node.attribute("layout"):
        raise UnsupportedError("has no kernel in onnxruntime for layout=1")
    direction = node.attribute("direction", "forward")
    if direction != "forward" and node.optional(4):  # Rows of their own lengths, backwards.
        require_tested_runtime()
    orders = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[direction]
    runs = [_run(node, index, len(orders), backwards) for index, backwards in enumerate(orders)]
    ys, *finals = zip(*runs, strict=True)
    return [
        concat([y.unsqueeze(1) for y in ys], 1),
        *(concat([state.unsqueeze(0) for state in states], 0) for states in finals),
    ]


def _run(node: Node, direction: int, directions: int, backwards: bool) -> list[Tensor]:
    """One direction's hidden states at every step, then its final states."""
    builder, kind, x = node.builder, node.source.op_type, node.input(0)
    hidden: int = node.attribute("hidden_size")
    width = _GATES[kind] * hidden
    x = x if x.rank else x.reshape(x.shape.reshape(3))
    length, batch, features = map(x.size, range(3))

    def own(index: int, *sizes: Size) -> Tensor:
        both = node.input(index).reshape(directions, *sizes)
        return both.split([1] * directions, 0)[direction].reshape(*sizes)

    # The inputs' part of every step is one matmul.
    projected = matmul(x.rows(), own(1, width, features), flip_b=True)
    recurrence, extra = [own(2, width, hidden)], []
    if kind == "GRU":
        recurrence = recurrence[0].split([2 * hidden, hidden], 0)
    if node.optional(3):
        bias, second = own(3, 2 * width).split([width, width], 0)
        if kind == "GRU":
            second, *extra = second.split([2 * hidden, hidden], 0)
            second = second.op("Pad", builder.sizes(0, hidden))
        projected += bias + second
    if node.optional(7):
        extra = own(7, 3 * hidden).split([hidden] * 3, 0)
    count = len(_USUAL[kind])
    activations = _activations(node, directions)[direction * count :][:count]
    cell = _Cell(node, hidden, recurrence, extra, activations)
    nothing = builder.full(builder.sizes(batch, hidden), 0, x.dtype)
    starts = [
        own(index, batch, hidden) if node.optional(index) else nothing
        for index in ((5, 6) if kind == "LSTM" else (5,))
    ]
    scanned = [projected.reshape(length, batch, width)]
    if lengths := node.optional(4):
        lengths = lengths.cast(INT64).reshape(batch, 1)
        real = builder.arange(length).unsqueeze(1, 2) < lengths
        scanned.append(real.reshape(length, batch, 1))

    body = Body(builder.opset)
    befores = [body.parameter(start.value.type, start.value.shape) for start in starts]
    parts = [body.parameter(whole.value.type) for whole in scanned]
    afters = _STEP[kind](cell, parts[0], *befores)
    y = afters[0]
    if lengths:  # Past a row's end, its states stand still and its output is zero.
        y = parts[1].where(y, 0)
        afters = [parts[1].where(new, old) for new, old in zip(afters, befores, strict=True)]
    *finals, ys = builder.emit(
        "Scan",
        [*starts, *scanned],
        len(starts) + 1,
        body=body.finish([*befores, *parts], [*afters, y]),
        num_scan_inputs=len(scanned),
        scan_input_directions=[int(backwards)] * len(scanned),
        scan_output_directions=[int(backwards)],
    )
    if lengths:  # The kernel gives an empty row zeros, and not its initial states.
        finals = [(lengths > 0).where(state, 0) for state in finals]
    return [ys, *finals]


def _activations(node: Node, directions: int) -> list[Activation]:
    kind = node.source.op_type
    names = [name.lower() for name in node.attribute("activations", _USUAL[kind] * directions)]
    given = [list(node.attribute(f"activation_{which}", ())) for which in ("alpha", "beta")]
    activations = []
    for name in names:
        if name not in _PLAIN and name not in _DEFAULTS:
            raise UnsupportedError(f"has no gradient rule for the activation {name}")
        settings = []
        for values, default in zip(given, _DEFAULTS.get(name, ()), strict=False):
            setting = values.pop(0) if values else default
            if setting is None:
                raise UnsupportedError(f"needs activation_alpha or activation_beta for {name}")
            settings.append(setting)
        activations.append(_activation(name, *settings))
    return activations


def _activation(name: str, alpha: float = 0.0, beta: float = 0.0) -> Activation:
    others: dict[str, Activation] = {
        "leakyrelu": lambda x: x.op("LeakyRelu", alpha=alpha),
        "elu": lambda x: x.op("Elu", alpha=alpha),
        "hardsigmoid": lambda x: x.op("HardSigmoid", alpha=alpha, beta=beta),
        "thresholdedrelu": lambda x: x.op("ThresholdedRelu", alpha=alpha),
        "affine": lambda x: alpha * x + beta,
        "scaledtanh": lambda x: alpha * (beta * x).op("Tanh"),
    }
    return others.get(name) or (lambda x: x.op(_PLAIN[name]))
