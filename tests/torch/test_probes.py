"""Modules written to catch `ORTModule` out. Each follows PyTorch, or falls back with a warning."""

import collections
import dataclasses
import itertools
import random
import types
import warnings

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional

from onnxtrain import OnnxTrainError
from onnxtrain.torch import ORTModule, verification
from tests.torch.test_ortmodule import POLICY, Net, judged

PROBES = {}
RATE = 1.0


def probe(runs_on, change=None, shapes=((3, 4), (3, 4), (5, 4), (2, 4)), **attributes):
    """`change` edits the module after each call. Attributes are made anew for each module."""

    def register(call):
        PROBES[call.__name__] = call, runs_on, change, shapes, attributes
        return call

    return register


def on_runtime(*arguments, **options):
    return probe("onnxruntime", *arguments, **options)


def on_pytorch(*arguments, **options):
    return probe("pytorch", *arguments, **options)


@dataclasses.dataclass(slots=True)
class Slotted:
    gain: float = 1.0


class Meter:
    def __init__(self):
        self.calls = 0

    def tick(self):
        self.calls += 1
        return self.calls


# State that a call leaves behind.


@on_pytorch(meter=Meter)
def counts_in_an_object(net, x):
    return net.a(x) * net.meter.tick()


@on_pytorch(held=Slotted)
def writes_to_a_slot(net, x):
    net.held.gain *= 0.5
    return net.a(x) * net.held.gain


@on_pytorch(recent=lambda: collections.deque(maxlen=2))
def keeps_a_queue(net, x):
    net.recent.append(net.a(x).detach().mean())
    return net.b(x) * sum(net.recent)


@on_pytorch(stats=lambda: {"inner": {"calls": 0}})
def counts_in_nested_dictionaries(net, x):
    net.stats["inner"]["calls"] += 1
    return net.a(x) / net.stats["inner"]["calls"]


@on_pytorch(calls=lambda: np.zeros(1))
def counts_in_an_array(net, x):
    net.calls += 1
    return net.a(x) / float(net.calls[0])


@on_pytorch(level=lambda: torch.ones(4))
def decays_a_plain_tensor(net, x):
    return net.a(x) * net.level.mul_(0.5).clone()


@on_pytorch(flipped=lambda: False)
def toggles_a_flag(net, x):
    net.flipped = not net.flipped
    return net.a(x) if net.flipped else net.b(x)


@on_pytorch(steps=lambda: itertools.count(1))
def reads_an_iterator(net, x):
    return net.a(x) * next(net.steps)


@on_pytorch(draws=lambda: random.Random(0))
def draws_from_its_own_python_generator(net, x):
    return net.a(x) * net.draws.random()


@on_pytorch(draws=lambda: np.random.default_rng(0))
def draws_from_its_own_numpy_generator(net, x):
    return net.a(x) * net.draws.random()


@on_pytorch(draws=lambda: torch.Generator().manual_seed(0))
def draws_from_its_own_torch_generator(net, x):
    return net.a(x) * torch.rand(4, generator=net.draws)


@on_pytorch(last=lambda: None)
def stashes_its_result(net, x):
    net.last = net.a(x).detach()
    return net.b(x)


def _hooked():
    layer = nn.Linear(4, 4)
    seen = []
    layer.register_forward_hook(lambda module, given, y: seen.append(1) or y * len(seen))
    return layer


@on_pytorch(c=_hooked)
def has_a_hook_that_records(net, x):
    return net.c(x)


@on_runtime(table=lambda: None)
def builds_a_table_once(net, x):
    if net.table is None or len(net.table) < len(x):
        net.table = torch.arange(len(x))[:, None].sin()
    return net.a(x) * net.table[: len(x)]


@on_runtime(centre=lambda: None)
def centres_on_its_first_batch(net, x):
    if net.centre is None:
        net.centre = x.detach().mean(0)
    return net.a(x - net.centre)


def _averaging():
    holder = nn.Module()
    holder.register_buffer("mean", torch.zeros(4))
    return holder


@on_runtime(c=_averaging)
def averages_into_a_buffer(net, x):
    with torch.no_grad():
        net.c.mean.mul_(0.9).add_(net.a(x).mean(0), alpha=0.1)
    return net.b(x) - net.c.mean.clone()


# Writes that autograd does not see.


@on_pytorch()
def assigns_to_data(net, x):
    net.a.weight.data = functional.normalize(net.a.weight.data)
    return net.a(x)


@on_pytorch()
def zeroes_a_row_without_gradient(net, x):
    with torch.no_grad():
        net.a.weight[0].zero_()
    return net.a(x)


@on_pytorch()
def rounds_through_detach(net, x):
    (y := net.a(x) * 3).detach().round_()
    return y


@on_pytorch()
def clips_only_beyond_the_first_batch(net, x):
    (y := net.a(x)).data.clamp_(-1e3, 1e3)
    return y


# What changes between calls.


def _double(name):
    return lambda net: setattr(getattr(net, name), "gain", 2 * getattr(net, name).gain)


@on_runtime(_double("held"), held=Slotted)
def reads_a_slot(net, x):
    return net.a(x) * net.held.gain


@on_runtime(_double("options"), options=lambda: types.SimpleNamespace(gain=1.0))
def reads_a_namespace(net, x):
    return net.a(x) * net.options.gain


@on_runtime(lambda net: globals().update(RATE=RATE + 1))
def reads_a_global(net, x):
    return net.a(x) * RATE


@on_runtime(lambda net: setattr(Meter, "gain", Meter.gain + 1), meter=Meter)
def reads_a_class_attribute(net, x):
    return net.a(x) * net.meter.gain


Meter.gain = 1.0


def _scaled():
    gain = 1.0

    def raise_gain():
        nonlocal gain
        gain += 1

    return types.SimpleNamespace(apply=lambda y: y * gain, raise_gain=raise_gain)


@on_runtime(lambda net: net.scaled.raise_gain(), scaled=_scaled)
def reads_a_closure(net, x):
    return net.scaled.apply(net.a(x))


@on_runtime(lambda net: net.mask.data.mul_(-2), mask=lambda: torch.ones(4))
def reads_a_tensor_edited_through_data(net, x):
    return net.a(x) * net.mask


@on_runtime(lambda net: net.mask.__imul__(-2), mask=lambda: np.ones(4, np.float32))
def reads_an_array_edited_in_place(net, x):
    return net.a(x) * torch.tensor(net.mask)


@on_runtime(lambda net: setattr(net.b, "weight", net.a.weight))
def is_tied_later(net, x):
    return net.b(net.a(x).tanh())


@on_runtime(lambda net: net.config.update(act="sin"), config=lambda: {"act": "tanh"})
def reads_a_string_in_its_config(net, x):
    return getattr(torch, net.config["act"])(net.a(x))


@on_runtime(lambda net: net.order.reverse(), order=lambda: ["a", "b"])
def follows_a_list_of_names(net, x):
    return getattr(net, net.order[0])(getattr(net, net.order[1])(x).tanh())


# What the exporter gets wrong.


@on_runtime(shapes=[(2, 4, 6), (2, 4, 9), (2, 4, 12)])
def pools_to_a_fixed_length(net, x):
    return net.a(functional.adaptive_avg_pool1d(x, 3).mT)


@on_runtime(shapes=[(3, 4), (4, 4), (7, 4)])
def pads_to_a_multiple(net, x):
    return functional.pad(net.a(x), (0, 0, 0, -len(x) % 3)) * ((2 - x.shape[0]) // 3)


@on_runtime()
def takes_logarithms_far_out(net, x):
    y = 200 * net.a(x)
    losses = functional.binary_cross_entropy_with_logits(y, x.sigmoid().detach(), reduction="sum")
    return functional.logsigmoid(y), torch.logaddexp(y, -y), losses


@on_runtime()
def returns_its_input_and_a_weight(net, x):
    return net.a(x), x, net.b.bias


@on_pytorch(lambda net: net.b.requires_grad_(False))
def asks_whether_a_weight_learns(net, x):
    return net.a(x) + net.b(x) * (2 if net.b.bias.requires_grad else 1)


@on_pytorch()
def has_a_backward_that_drops_small_gradients(net, x):
    class Sparse(torch.autograd.Function):
        forward = staticmethod(lambda context, y: y * 1)
        backward = staticmethod(lambda context, dy: dy * (dy.abs() > 1e-7))

    return Sparse.apply(net.a(x))


def step(call, net, x):
    """What one update computes and leaves behind."""
    net.zero_grad()
    result = call(x := x.clone().requires_grad_())
    judged(result).backward()
    gradients = {
        name: each.grad.clone() for name, each in net.named_parameters() if each.grad is not None
    }
    return result, x.grad, gradients, net.state_dict(), getattr(net, "last", None)


@pytest.mark.slow
@pytest.mark.parametrize("name", PROBES)
def test_nothing_differs_in_silence(name, monkeypatch):
    call, runs_on, change, shapes, attributes = PROBES[name]
    monkeypatch.delenv(POLICY)

    def made():
        torch.manual_seed(0)
        return Net(call, **{key: make() for key, make in attributes.items()})

    plain, wrapped = made(), ORTModule(made())
    with warnings.catch_warnings(record=True, action="always") as said:
        for shape in shapes:
            x = torch.randn(shape)
            found, right = step(wrapped, wrapped.module, x), step(plain, plain, x)
            torch.testing.assert_close(found, right, rtol=1e-4, atol=1e-4)
            for net in (plain, wrapped.module) if change else ():
                change(net)
    fell_back = [each.message for each in said if "PyTorch runs it" in str(each.message)]
    assert (wrapped.engine, bool(fell_back)) == (runs_on, runs_on == "pytorch"), fell_back


@pytest.mark.slow
@pytest.mark.parametrize("wrong", ["result 0", "gradient of"])
@pytest.mark.parametrize("rows", [3, 100_000])
def test_a_slightly_wrong_export_is_caught_behind_dropout(wrong, rows):
    def call(net, x):
        y, error = functional.dropout(net.a(x), 0.3), 0.003 * torch.compiler.is_exporting()
        return y + error * (y if wrong == "result 0" else y - y.detach())

    with pytest.raises(OnnxTrainError, match=wrong):
        ORTModule(Net(call))(torch.randn(rows, 4))


@pytest.mark.slow
def test_the_check_leaves_no_trace(monkeypatch):
    def outcome():
        torch.manual_seed(0)
        net, hooked = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()), []
        net[0].weight.register_hook(hooked.append)
        ORTModule(net)(torch.randn(5, 4)).square().sum().backward()
        return net.state_dict(), [each.grad for each in net.parameters()], hooked, torch.rand(())

    checked = outcome()
    monkeypatch.setattr(verification, "_MOST_WEIGHTS", 1)
    with pytest.warns(UserWarning, match="not checked against PyTorch"):
        torch.testing.assert_close(checked, outcome(), rtol=0, atol=0)


def test_pytorchs_own_rounding_is_no_difference():
    """In float32 it loses the small terms of this sum, in the same way at nearby points too."""

    def call(net, x):
        y = net.a(x)
        return y if torch.compiler.is_exporting() else y + (((y * 0 + 0.003) + 1e9) - 1e9 - 0.003)

    module = ORTModule(Net(call))
    module(torch.randn(3, 4))
    assert module.engine == "onnxruntime"
