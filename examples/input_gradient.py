"""Draw a saliency map: the gradient of one class's score with respect to the input image.

pip install pillow
python examples/input_gradient.py photo.jpg --output saliency.png
"""

import argparse

import numpy as np
import resnet18
from PIL import Image

import onnxtrain


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("image")
    parser.add_argument("--model", help="an ONNX classifier (default: ResNet-18 from the Hub)")
    parser.add_argument("--label", type=int, help="the class's number (default: the likeliest)")
    parser.add_argument("--output", default="saliency.png")
    parser.add_argument("--size", type=int, default=224, help="the image's side, in pixels")
    options = parser.parse_args()

    model = resnet18.load(options.model)
    image, scores = resnet18.input_name(model), model.graph.output[0].name
    pixels = resnet18.read_image(options.image, options.size)[None]
    outputs, pullback = onnxtrain.vjp(model, {image: pixels}, wrt=[image])

    logits = outputs[scores]
    label = logits.argmax() if options.label is None else options.label
    if not 0 <= label < logits.size:
        parser.error(f"--label must be from 0 to {logits.size - 1}")
    chosen = np.zeros_like(logits)
    chosen[0, label] = 1
    saliency = np.abs(pullback({scores: chosen})[image][0]).max(axis=0)

    # A few pixels are far stronger than the rest, and would leave the map dark.
    brightness = np.minimum(saliency / (np.percentile(saliency, 99) or 1), 1)
    Image.fromarray(np.round(255 * brightness).astype(np.uint8)).save(options.output)
    print(f"Class {label} scores {logits[0, label]:.2f}. Its map is in {options.output}.")


if __name__ == "__main__":
    main()
