"""Making a trace keep what PyTorch's exporter drops, since it thinks only of inference."""

import contextlib
import math
import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any
from unittest import mock

import numpy as np
import torch
from torch import Tensor
from torch._subclasses.fake_tensor import is_fake
from torch.nn import _reduction, functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph.walk import DETACH, INTERNAL

SUMMED_LOSS = f"{INTERNAL}.SummedLoss"
"""Cross entropy over rows of logits, with the attributes `ignored` and `smoothing`."""
_IGNORED = -(2**31)
_HIDDEN_WRITE = "`forward` writes to a tensor unseen by autograd, by `.data`, `detach` or `no_grad`"


@contextlib.contextmanager
def for_training() -> Iterator[None]:
    # A mode does not see the call inside `multi_head_attention_forward`.
    attention = mock.patch.object(functional, "scaled_dot_product_attention", _attention)
    with attention, _Training() as mode, _no_outside_draws():
        yield
    if any(copy._version != version for copy, version in mode.detached):
        raise OnnxTrainError(_HIDDEN_WRITE)


@contextlib.contextmanager
def _no_outside_draws() -> Iterator[None]:
    """The graph would repeat one draw for ever. The generators are left as they were."""
    pythons, numpys = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        yield
        now = np.random.get_state()  # noqa: NPY002
        if pythons != random.getstate() or not all(map(np.array_equal, numpys, now)):
            raise OnnxTrainError("`forward` draws random numbers from Python or NumPy")
    finally:
        random.setstate(pythons)
        np.random.set_state(numpys)  # noqa: NPY002


class _Training(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self.detached: list[tuple[Tensor, int]] = []
        """With their versions. They are copies here, and in PyTorch the original's memory."""

    def _detach(self, x: Tensor) -> Tensor:
        copy = _stopped(x)
        if x.requires_grad:
            self.detached.append((copy, copy._version))
        return copy

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(func, "__name__", ""), kwargs or {}
        if func in _DETACHING:
            return self._detach(*args, **kwargs)
        if func == Tensor.data.__set__:  # type: ignore[attr-defined]
            raise OnnxTrainError(_HIDDEN_WRITE)
        is_plain = name not in ("__get__", "__set__", "requires_grad_")
        if not torch.is_grad_enabled() and is_plain:
            args, kwargs = tree_map_only(
                Tensor, lambda x: self._detach(x) if x.requires_grad else x, (args, kwargs)
            )
        elif is_plain:
            tree_map_only(Tensor, _require_traced, (args, kwargs))
        if func in _REFUSED:
            raise OnnxTrainError(f"`{name}` changes a gradient in a way that cannot be exported")
        if func in _RECURRENT and any(type(each) is float and each for each in args[3:]):
            train = args[[type(each) for each in args].index(float, 3) + 1]
            if train:
                raise OnnxTrainError("the exporter drops the dropout between recurrent layers")
        return _REPLACED.get(func, func)(*args, **kwargs)


def _require_traced(x: Tensor) -> None:
    if x.requires_grad and not is_fake(x):
        raise OnnxTrainError(
            "`forward` reads a tensor that needs a gradient, but is neither an argument nor "
            "reached as a parameter of the module"
        )


def _node(operator: str, inputs: list[Tensor], shape: Any, **attributes: Any) -> Tensor:
    name, dtype = operator.replace(".", "::"), inputs[0].dtype
    return torch.onnx.ops.symbolic(name, inputs, attributes, dtype=dtype, shape=shape, version=1)


def _stopped(x: Tensor) -> Tensor:
    """The exporter writes `detach` as an identity, through which a gradient would pass."""
    return _node(DETACH, [x.detach()], x.shape) if x.requires_grad else x.detach()


def _binary_cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """The exporter's own form takes the logarithm of a sigmoid that has rounded to zero."""
    if size_average is not None or reduce is not None:
        reduction = _reduction.legacy_get_string(size_average, reduce, emit_warning=False)
    if_true = target * functional.logsigmoid(logits)
    if_true = if_true if pos_weight is None else if_true * pos_weight
    losses = -if_true - (1 - target) * functional.logsigmoid(-logits)
    losses = losses if weight is None else losses * weight
    return {"mean": losses.mean(), "sum": losses.sum(), "none": losses}[reduction]


def _log_add_exp(a: Tensor, b: Tensor) -> Tensor:
    """The exporter's own form overflows."""
    return torch.stack(torch.broadcast_tensors(a, b)).logsumexp(0)


def _contiguous(x: Tensor, memory_format: torch.memory_format = torch.contiguous_format) -> Tensor:
    """Asking whether it already is would tie the trace to whether a size is 1."""
    return x.clone(memory_format=memory_format)


def _set_requires_grad(x: Tensor, wanted: bool) -> None:
    """In a trace every float input needs a gradient, so what is made of one is no leaf."""
    if wanted != x.requires_grad:
        x.requires_grad = wanted


def _embedding(
    ids: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    if max_norm is not None or scale_grad_by_freq or sparse:
        raise OnnxTrainError("an embedding has `max_norm`, `scale_grad_by_freq` or `sparse`")
    rows = functional.embedding(ids, weight)
    if padding_idx is None:
        return rows
    return torch.where((ids == padding_idx % len(weight))[..., None], _stopped(rows), rows)


def _dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Every Dropout node that is left is then one that drops."""
    if not training or not p:
        return x
    dropped = functional.dropout(x, p) if p < 1 else x * 0
    return x.copy_(dropped) if inplace else dropped


def _batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """The exporter's own form uses the running statistics in training too."""
    if not training:
        return functional.batch_norm(x, running_mean, running_var, weight, bias, eps=eps)
    channels, count = x.size(1), x.numel() // x.size(1)
    weight = x.new_ones(channels) if weight is None else weight
    bias = x.new_zeros(channels) if bias is None else bias
    # The kernel writes its statistics over these two, so no other node may share them.
    blanks = [_stopped(x)[0].reshape(channels, -1)[:, 0] * 0 + each for each in (0, 1)]
    y, mean, variance = torch.onnx.ops.symbolic_multi_out(
        "BatchNormalization",
        [x, weight, bias, *blanks],
        {"training_mode": 1, "momentum": 0.0, "epsilon": eps},
        dtypes=[x.dtype] * 3,
        shapes=[x.shape, [channels], [channels]],
    )
    unbiased = _stopped(variance) * count / (count - 1)
    for running, own in ((running_mean, _stopped(mean)), (running_var, unbiased)):
        if running is not None:
            running.copy_(running + momentum * (own - running))
    return y


def _instance_norm(
    x: Tensor, running_mean: Tensor | None = None, *others: Any, **named: Any
) -> Tensor:
    if running_mean is not None:
        raise OnnxTrainError("the exporter drops the running statistics of an instance norm")
    return functional.instance_norm(x, None, *others, **named)


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """The exporter's own form never drops out, and fails on some masks."""
    if enable_gqa:
        key, value = (t.repeat_interleave(query.size(-3) // t.size(-3), -3) for t in (key, value))
    scale = query.size(-1) ** -0.5 if scale is None else scale
    scores = (query * scale) @ key.transpose(-2, -1)
    if is_causal:
        attn_mask = torch.arange(query.size(-2))[:, None] >= torch.arange(key.size(-2))
    if attn_mask is None:
        return _dropout(scores.softmax(-1), dropout_p) @ value
    lowest = torch.finfo(scores.dtype).min
    if attn_mask.dtype == torch.bool:
        seen, bias = attn_mask, torch.where(attn_mask, 0.0, lowest).to(scores.dtype)
    else:
        seen, bias = attn_mask != -math.inf, attn_mask.clamp(min=lowest)
    mixed = _dropout((scores + bias).softmax(-1), dropout_p) @ value
    # A query that may see no key gives zeros.
    return mixed if is_causal else mixed * seen.any(-1, keepdim=True)


def _cross_entropy(
    logits: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The usual form becomes one node, so that the head before it can run in chunks."""
    usual = logits.dim() == 2 and target.dtype == torch.int64 and reduction != "none"
    if not usual or any(each is not None for each in (weight, size_average, reduce)):
        options = size_average, ignore_index, reduce, reduction, label_smoothing
        return functional.cross_entropy(logits, target, weight, *options)
    if not isinstance(ignore_index, int):  # A size, as in answering questions.
        target, ignore_index = target.masked_fill(target == ignore_index, _IGNORED), _IGNORED
    attributes = {"ignored": ignore_index, "smoothing": float(label_smoothing)}
    total = _node(SUMMED_LOSS, [logits, target], (), **attributes)
    return total if reduction == "sum" else total / (target != ignore_index).sum()


_REPLACED: dict[Any, Callable[..., Tensor | None]] = {
    **dict.fromkeys((torch.logaddexp, Tensor.logaddexp), _log_add_exp),
    functional.binary_cross_entropy_with_logits: _binary_cross_entropy,
    Tensor.contiguous: _contiguous,
    Tensor.requires_grad.__set__: _set_requires_grad,  # type: ignore[attr-defined]
    functional.embedding: _embedding,
    functional.dropout: _dropout,
    functional.batch_norm: _batch_norm,
    functional.instance_norm: _instance_norm,
    functional.scaled_dot_product_attention: _attention,
    functional.cross_entropy: _cross_entropy,
}
_DETACHING = (Tensor.detach, torch.detach, Tensor.data.__get__)  # type: ignore[attr-defined]
_REFUSED = {Tensor.register_hook, Tensor.detach_, Tensor.backward, torch.autograd.grad}
_RECURRENT = {torch.lstm, torch.gru, torch.rnn_tanh, torch.rnn_relu}
