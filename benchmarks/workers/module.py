"""Train all of a model's weights with `onnxtrain.Module`."""

import argparse
from pathlib import Path

import onnxtrain
from benchmarks.workers.batches import LEARNING_RATE, time_steps

LOSSES = {"minilm": onnxtrain.MSE(), "resnet": onnxtrain.CrossEntropy()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=LOSSES)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--steps", type=int, required=True)
    parser.add_argument("--precision", default="fp32")
    options = parser.parse_args()
    module = onnxtrain.Module(
        options.folder / "model.onnx", loss=LOSSES[options.name], precision=options.precision
    )
    optimizer = onnxtrain.AdamW(module, lr=LEARNING_RATE, weight_decay=0)

    def update(batch):
        outputs, saved = module.forward(batch)
        module.backward(saved)
        optimizer.step()
        module.zero_grad()
        return outputs["loss"]

    time_steps(options.name, options.steps, update)


if __name__ == "__main__":
    main()
