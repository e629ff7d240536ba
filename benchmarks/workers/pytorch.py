"""Train all of a model's weights with PyTorch."""

import argparse

import torch
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file
from torch.nn import functional

from benchmarks.workers.batches import LEARNING_RATE, time_steps


def minilm():
    """The weights, and a function from a batch to its loss. The ONNX file has no dropout."""
    import transformers  # Here, so that it adds nothing to ResNet's memory.

    model = transformers.BertModel.from_pretrained(
        "sentence-transformers/all-MiniLM-L6-v2",
        add_pooling_layer=False,
        hidden_dropout_prob=0.0,
        attention_probs_dropout_prob=0.0,
    ).train()

    def loss(target, **inputs):
        return functional.mse_loss(model(**inputs).last_hidden_state, target)

    return list(model.parameters()), loss


def resnet(layout):
    stored = load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    weights = {n: w.to(memory_format=layout) if w.ndim == 4 else w for n, w in stored.items()}

    def conv_norm(x, conv, norm, stride=1):
        kernel = weights[f"{conv}.weight"]
        x = functional.conv2d(x, kernel, stride=stride, padding=kernel.shape[-1] // 2)
        parts = ("running_mean", "running_var", "weight", "bias")
        return functional.batch_norm(x, *(weights[f"{norm}.{p}"] for p in parts), training=True)

    def loss(image, labels):
        x = conv_norm(image.to(memory_format=layout), "conv1", "bn1", 2).relu_()
        x = functional.max_pool2d(x, 3, 2, 1)
        for block in (f"layer{layer}.{index}" for layer in (1, 2, 3, 4) for index in (0, 1)):
            halves = f"{block}.downsample.0.weight" in weights
            y = conv_norm(x, f"{block}.conv1", f"{block}.bn1", 2 if halves else 1).relu_()
            y = conv_norm(y, f"{block}.conv2", f"{block}.bn2")
            if halves:
                x = conv_norm(x, f"{block}.downsample.0", f"{block}.downsample.1", 2)
            x = y.add_(x).relu_()
        logits = functional.linear(x.mean((2, 3)), weights["fc.weight"], weights["fc.bias"])
        return functional.cross_entropy(logits, labels)

    trained = [w.requires_grad_() for n, w in weights.items() if n.endswith(("weight", "bias"))]
    return trained, loss


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=("minilm", "resnet"))
    parser.add_argument("--channels-last", action="store_true")
    parser.add_argument("--steps", type=int, required=True)
    options = parser.parse_args()
    layout = torch.channels_last if options.channels_last else torch.contiguous_format
    weights, loss_of = minilm() if options.name == "minilm" else resnet(layout)
    optimizer = torch.optim.AdamW(weights, lr=LEARNING_RATE, weight_decay=0, fused=True)

    def update(batch):
        loss = loss_of(**{name: torch.from_numpy(array) for name, array in batch.items()})
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    time_steps(options.name, options.steps, update)


if __name__ == "__main__":
    main()
