"""`ORTModule`, judged against the module that it wraps."""

import copy
import dataclasses
import random
import types
import warnings
from collections import namedtuple

import numpy as np
import pytest
import torch
import transformers
from torch import nn
from torch.nn import functional

from onnxtrain import OnnxTrainError
from onnxtrain.ops import cross_entropy
from onnxtrain.partition import stages
from onnxtrain.runtime import loss_stage
from onnxtrain.runtime.linear_heads import TrainedHead
from onnxtrain.runtime.stage import Stage
from onnxtrain.torch import DebugOptions, ORTModule, trees

POLICY = "ORTMODULE_FALLBACK_POLICY"
Pair = namedtuple("Pair", "first second")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


class Net(nn.Module):
    """Two layers `a` and `b`, joined by any function."""

    def __init__(self, call, **more):
        super().__init__()
        self.a, self.b, self.call = nn.Linear(4, 4), nn.Linear(4, 4), call
        for name, part in more.items():
            setattr(self, name, part)

    def forward(self, *arguments, **keywords):
        return self.call(self, *arguments, **keywords)


def exports(wrapped):
    return vars(wrapped)["_engine"].exports


def judged(result):
    """A number that depends on every float tensor, each with weights of its own."""
    seeded = torch.Generator().manual_seed(1)
    floats = [each for each in trees.flatten(result)[0] if each.is_floating_point()]
    return sum((each * torch.randn(each.shape, generator=seeded)).sum() for each in floats)


def assert_alike(wrapped, plain):
    gradients = [{n: p.grad for n, p in each.named_parameters()} for each in (wrapped, plain)]
    torch.testing.assert_close(*gradients, rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(wrapped.state_dict(), plain.state_dict(), rtol=1e-4, atol=1e-5)


def both(module, **options):
    return ORTModule(copy.deepcopy(module), **options), module


def compare(pair, *arguments, **keywords):
    results = [each(*arguments, **keywords) for each in pair]
    torch.testing.assert_close(*(trees.flatten(r)[0] for r in results), rtol=1e-4, atol=1e-5)
    assert type(results[0]) is type(results[1])
    for result in results:
        judged(result).backward()
    assert_alike(*pair)
    return results


def test_training_follows_pytorch_with_one_export_for_all_shapes(monkeypatch):
    monkeypatch.setattr(stages, "STAGE_WEIGHTS", 1)
    pair = both(Net(lambda net, x: net.b(net.a(x).tanh()) + net.a(x)))
    optimizers = [torch.optim.Adagrad(each.parameters(), 0.1) for each in pair]
    for shape in [(1, 1, 4), (3, 5, 4), (2, 2, 4), (1, 7, 4)]:
        compare(pair, torch.randn(shape))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    assert (exports(pair[0]), pair[0].engine) == (1, "onnxruntime")


def test_the_runtime_reads_the_modules_own_memory(monkeypatch):
    seen, forward = [], Stage.forward

    def watched(stage, values, **options):
        seen.extend(values[name].ctypes.data for name in stage.parameter_names)
        return forward(stage, values, **options)

    wrapped = ORTModule(layer := nn.Linear(4, 4))
    wrapped(torch.randn(2, 4))
    monkeypatch.setattr(Stage, "forward", watched)
    wrapped(torch.randn(2, 4))
    assert sorted(seen) == sorted(each.data_ptr() for each in layer.parameters())


@dataclasses.dataclass
class Result:
    total: torch.Tensor
    notes: dict


def test_nested_arguments_and_results():
    def call(net, pair, *, extra=None, scale=1):
        y = net.a(pair.first) * pair.second[0]["mask"] * scale
        y = y if extra is None else y + net.b(extra)
        return Result(y, {"rows": len(y), "same": y, "best": y.argmax(-1), "none": None})

    pair = both(Net(call))
    for rows, keywords, count in [
        (2, {}, 1),
        (2, {"scale": 2, "extra": torch.randn(4)}, 2),
        (2, {"extra": torch.randn(4), "scale": 2}, 2),
        (2, {"scale": 3}, 3),
        (2, {}, 3),
    ]:
        given = Pair(torch.randn(rows, 4), [{"mask": torch.rand(rows, 1) > 0.3}])
        ours, theirs = compare(pair, given, **keywords)
        assert ours.notes["same"] is ours.total and ours.notes["none"] is None
        assert torch.equal(ours.notes["best"], theirs.notes["best"])
        assert (ours.notes["rows"], exports(pair[0])) == (rows, count)


def test_code_that_depends_on_a_size_is_exported_for_each_case():
    pair = both(Net(lambda net, x: (net.a(x) if x.shape[0] > 3 else net.b(x), x.shape[0])))
    for rows in (2, 5, 3, 9):
        assert compare(pair, torch.randn(rows, 4))[0][1] == rows
    assert exports(pair[0]) == 2


def test_frozen_weights_inputs_and_no_grad():
    pair = both(Net(lambda net, x: net.b(net.a(x).relu())))
    for each in pair:
        each.a.requires_grad_(False)
    compare(pair, torch.randn(3, 4))
    x = torch.randn(3, 4, requires_grad=True)
    torch.testing.assert_close(*(torch.autograd.grad(judged(each(x)), x) for each in pair))
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            assert not pair[0](torch.randn(3, 4)).requires_grad
    for each in pair:
        each.a.requires_grad_(True)
    compare(pair, torch.randn(3, 4))
    assert exports(pair[0]) == 1


@pytest.mark.parametrize("recompute", [False, True])
def test_two_forwards_and_a_retained_graph(recompute):
    pair = both(Net(lambda net, x: net.b(net.a(x).tanh()).sigmoid()), recompute=recompute)
    inputs = [torch.randn(3, 4), torch.randn(2, 4)]
    for each in pair:
        first, second = (judged(each(x)) for x in inputs)
        first.backward(retain_graph=True)
        (first + second).backward()
        with pytest.raises(RuntimeError, match="second time"):
            first.backward()
    assert_alike(*pair)
    loss = judged(pair[0](inputs[0]))
    pair[0].b.weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_an_unused_output_costs_no_backward_work(monkeypatch):
    seeded_with, backward = [], Stage.backward

    def watched(stage, parameters, saved, gradients, **options):
        seeded_with.extend(gradients)
        return backward(stage, parameters, saved, gradients, **options)

    wrapped = ORTModule(Net(lambda net, x: (net.a(x), net.b(x))))
    first, _ = wrapped(torch.randn(3, 4))
    monkeypatch.setattr(Stage, "backward", watched)
    first.sum().backward()
    assert len(seeded_with) == 1 and wrapped.b.weight.grad is None


def test_running_statistics_and_modes():
    pair = both(nn.Sequential(nn.Conv2d(2, 3, 3, bias=False), nn.BatchNorm2d(3), nn.ReLU()))
    for training in (True, True, False, True):
        for each in pair:
            each.train(training)
        assert pair[0].training is training
        compare(pair, torch.randn(3, 2, 5, 6))
    assert exports(pair[0]) == 2 and pair[0].module[1].num_batches_tracked == 3


@pytest.mark.parametrize("recompute", [False, True])
def test_dropout_follows_the_seed_and_the_mode(recompute):
    wrapped = ORTModule(nn.Sequential(nn.Linear(4, 500), nn.Dropout(0.25)), recompute=recompute)
    x, draws = torch.randn(8, 4), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        draws.append(wrapped(x))
    assert torch.equal(draws[0], draws[1]) and not torch.equal(draws[0], draws[2])
    kept = (draws[0] != 0) / 0.75
    assert kept.mean().item() == pytest.approx(1, abs=0.05)
    draws[0].sum().backward()
    torch.testing.assert_close(wrapped.module[0].bias.grad, kept.sum(0))
    torch.testing.assert_close(wrapped.eval()(x) * kept, draws[0])


def test_attention_drops_out():
    layer = nn.MultiheadAttention(4, 2, dropout=0.5, batch_first=True)
    wrapped = ORTModule(Net(lambda net, x: net.c(x, x, x, need_weights=False)[0], c=layer))
    x = torch.randn(2, 5, 4)
    assert not torch.allclose(wrapped(x), wrapped(x))


def _without_gradient(net, x):
    with torch.no_grad():
        scale = net.a(x).exp() * net.b.bias
    return net.a(x) * scale


def _asking_for_a_gradient(net, x):
    (view := x[:, None]).requires_grad = True
    return net.a(view)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(context, x, sign):
        context.save_for_backward(x)
        context.sign = sign
        return x**3

    @staticmethod
    def backward(context, dy):
        return context.sign * 3 * context.saved_tensors[0] ** 2 * dy, None


def _attend(net, x, **options):
    q, k = net.a(x).view(1, 2, -1, 2), net.b(x).view(1, 2, -1, 2)
    return functional.scaled_dot_product_attention(q, k, k, **options)


TRAPS = {
    "detach": lambda net, x: net.a(x) * net.a(x).detach() + net.b(x).data,
    "no_grad": _without_gradient,
    "requires_grad": _asking_for_a_gradient,
    "a padding row": lambda net, x: functional.embedding(x.argmax(-1), net.a.weight, 2) * x,
    "a custom function": lambda net, x: Cube.apply(net.a(x), 1),
    "causal attention": lambda net, x: _attend(net, x, is_causal=True),
    "a query that sees nothing": lambda net, x: _attend(net, x, attn_mask=x[:, :1] > x[:, 0]),
    "cross entropy": lambda net, x: functional.cross_entropy(
        net.a(x), x.argmax(-1), ignore_index=2, label_smoothing=0.1
    ),
    "weighted cross entropy": lambda net, x: functional.cross_entropy(
        net.a(x), x.argmax(-1), torch.arange(1.0, 5.0)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("trap", TRAPS)
def test_what_the_exporter_would_get_wrong(trap):
    compare(both(Net(TRAPS[trap])), torch.randn(24, 4))


@pytest.mark.slow
@pytest.mark.parametrize("way", [lambda a: a.forward, lambda a: [a], lambda a: {0: a}])
def test_a_submodule_that_is_reached_another_way_gets_its_gradient(way):
    net = Net(lambda net, x: (net.c if callable(net.c) else net.c[0])(net.b(x)))
    net.c = way(net.a)
    compare(both(net), torch.randn(3, 4))


@pytest.mark.slow
def test_what_changes_between_calls_is_seen():
    outside = torch.ones(4)

    def call(net, x):
        return net.c(net.act(net.a(x))) * net.plain * net.rates["a"][0] * net.config.rate + outside

    parts = {"c": nn.Tanh(), "act": torch.sin, "plain": torch.ones(4), "rates": {"a": (2.0,)}}
    net = Net(call, config=types.SimpleNamespace(rate=2.0), **parts)
    wrapped, x = ORTModule(net), torch.randn(3, 4)
    changes = [
        lambda: None,
        lambda: net.plain.mul_(2),
        lambda: outside.mul_(2),
        lambda: net.rates.update(a=(3.0,)),
        lambda: setattr(net.config, "rate", 3.0),
        lambda: setattr(net, "c", nn.Sigmoid()),
        lambda: setattr(net, "act", torch.cos),
        lambda: net.a.register_forward_hook(lambda module, given, y: -y),
    ]
    for count, change in enumerate(changes, 1):
        change()
        for _ in range(2):
            torch.testing.assert_close(wrapped(x), net(x))
        assert exports(wrapped) == count


def _averages(net, x):
    net.mean = 0.9 * net.mean + x.detach().mean()
    return net.a(x) - net.mean


def _keeps(net, x):
    net.kept.append(y := net.a(x))
    return y


def _counts(net, x):
    net.calls += 1
    return net.a(x)


def _hooks(net, x):
    (y := net.a(x)).register_hook(torch.neg)
    return y


STRAY = torch.ones(4, requires_grad=True)
UNFIT = {
    "depends on the values": lambda net, x: net.a(x) if x.sum() > 0 else net.b(x),
    "Cube.backward is not": lambda net, x: Cube.apply(net.a(x), -1),
    "changes calls": _counts,
    "changes mean": _averages,
    "changes kept": _keeps,
    "neither an argument": lambda net, x: net.a(x) * STRAY,
    "register_hook": _hooks,
    "draws random numbers": lambda net, x: net.a(x) * (random.random() < 1),
    "or NumPy": lambda net, x: net.a(x) * bool(np.random.rand() < 1),  # noqa: NPY002
}


@pytest.mark.slow
@pytest.mark.parametrize("cause", UNFIT)
def test_falling_back_is_never_quiet(cause, monkeypatch):
    pair, x = both(Net(UNFIT[cause], calls=0, mean=torch.ones(()), kept=[])), torch.randn(3, 4)
    with pytest.raises(OnnxTrainError, match=cause):
        pair[0](x)
    monkeypatch.delenv(POLICY)
    with warnings.catch_warnings(record=True, action="always") as said:
        compare(pair, x)
        compare(pair, x)
    (message,) = [str(each.message) for each in said]
    assert cause in message and len(message) < 200
    assert pair[0].engine == "pytorch"


def test_it_passes_for_the_module(tmp_path):
    module = Net(lambda net, x: net.a(x), note="kept")
    wrapped = ORTModule(module, DebugOptions(save_onnx=True, onnx_prefix="n", save_path=tmp_path))
    assert wrapped.module is module and wrapped.note == "kept" and wrapped.engine is None
    assert list(dict(wrapped.named_parameters())) == list(module.state_dict())
    wrapped.note = "changed"
    wrapped.load_state_dict({name: 0 * each for name, each in module.state_dict().items()})
    assert module.note == "changed" and not wrapped(torch.ones(1, 4)).any()
    assert (tmp_path / "n_1.onnx").exists() and "forward" not in vars(module)
    duplicate = copy.deepcopy(wrapped)
    nn.init.ones_(duplicate.a.bias)
    assert duplicate(torch.ones(1, 4)).all() and not module.a.bias.any()
    assert wrapped.half()(torch.ones(1, 4).half()).dtype == module.a.weight.dtype == torch.half


def tiny_gpt2():
    quiet = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
    config = transformers.GPT2Config(vocab_size=97, n_embd=16, n_layer=2, n_head=2, **quiet)
    return transformers.GPT2LMHeadModel(config)


@pytest.mark.slow
def test_a_decoder_returns_its_cache_and_keeps_its_tied_weights():
    pair = both(tiny_gpt2())
    for shape in [(1, 6), (3, 9), (2, 2)]:
        ids = torch.randint(97, shape)
        mask = (torch.arange(shape[1]) < torch.randint(1, shape[1] + 1, (shape[0], 1))).long()
        ours, theirs = compare(pair, input_ids=ids, attention_mask=mask, labels=ids)
        assert ours.keys() == theirs.keys() and ours.past_key_values.get_seq_length() == shape[1]
    assert exports(pair[0]) == 1
    following = [pair[1](ids[:, :1], past_key_values=r.past_key_values) for r in (ours, theirs)]
    torch.testing.assert_close(*(each.logits for each in following))
    with pytest.raises(OnnxTrainError, match="changes its arguments"):
        pair[0](ids[:, :1], past_key_values=ours.past_key_values)
    assert torch.equal(*(each.generate(ids, max_new_tokens=3) for each in pair))


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["tied", "frozen", "with a bias"])
def test_a_head_that_only_a_loss_reads_runs_in_chunks(kind, monkeypatch):
    monkeypatch.setattr(loss_stage, "LOGIT_BYTES", 1)
    monkeypatch.setattr(cross_entropy, "BAND", 40)
    rows, loss = [], TrainedHead.loss
    monkeypatch.setattr(TrainedHead, "loss", lambda *a: rows.append(len(a[2].labels)) or loss(*a))
    decoder = tiny_gpt2()
    if kind != "tied":
        decoder.lm_head = nn.Linear(16, 97).requires_grad_(kind != "frozen")

    def call(net, ids, labels):
        return 3 * net.c(ids, labels=labels).loss + net.a.weight.square().sum()

    ids = torch.randint(97, (3, 12))
    compare(both(Net(call, c=decoder)), ids, ids.masked_fill(torch.arange(12) < 4, -100))
    assert sum(rows) == 2 * 3 * 8 and max(rows) <= 8  # The check against PyTorch is a call too.
