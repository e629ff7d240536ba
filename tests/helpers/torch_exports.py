"""Tiny Transformers models, written by both of PyTorch's exporters."""

import contextlib
import io
import warnings

import torch
import transformers

EXPORTERS = ["dynamo", "torchscript"]


def perturbed(model):
    """Make every weight matter, norms and biases too."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.requires_grad:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


class Positional(torch.nn.Module):
    """Calls a model as `call(model, *inputs)`, without a level of its own in the weights' names."""

    def __init__(self, model, call):
        super().__init__()
        self._modules.update(model._modules)
        self._parameters.update(model._parameters)
        self.call = lambda *inputs: call(model, *inputs)
        self.eval()

    def forward(self, *inputs):
        return self.call(*inputs)


def export(module, inputs, axes, outputs, path, exporter):
    """`inputs` are samples by name, and `axes` names the dynamic axes of inputs and outputs."""
    if exporter == "dynamo":
        free = [dict.fromkeys(axes[name], torch.export.Dim.DYNAMIC) for name in inputs]
        options = {"dynamo": True, "dynamic_shapes": (tuple(free),), "verbose": False}
    else:
        options = {"dynamo": False, "dynamic_axes": axes, "opset_version": 14}
    with warnings.catch_warnings(action="ignore"), contextlib.redirect_stdout(io.StringIO()):
        torch.onnx.export(
            module,
            tuple(inputs.values()),
            path,
            input_names=list(inputs),
            output_names=outputs,
            **options,
        )
    return path


def export_decoder(model, path, exporter, *, past=True, present=True, positions=True, rows=None):
    """With the inputs and outputs that Optimum gives a decoder. `rows` fixes the batch size."""
    config = model.config
    heads = getattr(config, "num_key_value_heads", config.num_attention_heads)
    width = config.hidden_size // config.num_attention_heads
    layers = range(config.num_hidden_layers)
    caches = [f"{layer}.{kind}" for layer in layers for kind in ("key", "value")]
    batch, count, cached = {} if rows else {0: "batch"}, rows or 2, 3 if past else 0
    inputs = {
        "input_ids": torch.randint(config.vocab_size, (count, 5)),
        "attention_mask": torch.ones(count, cached + 5, dtype=torch.int64),
    }
    inputs["attention_mask"][-1, -1] = 0
    if positions:
        inputs["position_ids"] = torch.arange(cached, cached + 5).repeat(count, 1)
    names, outputs = list(inputs), ["logits"]
    axes = {name: batch | {1: "length"} for name in [*names, *outputs]}
    axes["attention_mask"] = batch | {1: "total"}
    for name in caches:
        if past:
            inputs[f"past_key_values.{name}"] = torch.randn(count, heads, cached, width)
            axes[f"past_key_values.{name}"] = batch | {2: "past"}
        if present:
            outputs.append(f"present.{name}")
            axes[outputs[-1]] = batch | {2: "total"}

    def call(model, *tensors):
        named, flat = dict(zip(names, tensors, strict=False)), tensors[len(names) :]
        state = transformers.DynamicCache()
        for layer in layers if past else ():
            state.update(flat[2 * layer], flat[2 * layer + 1], layer)
        logits = model(**named, past_key_values=state, use_cache=True).logits
        kept = [each for layer in state.layers for each in (layer.keys, layer.values)]
        return (logits, *kept) if present else logits

    return export(Positional(model, call), inputs, axes, outputs, path, exporter)
