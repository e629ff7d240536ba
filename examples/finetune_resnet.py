"""Fine-tune ResNet-18 on a folder of images that has a subfolder for each class.

pip install pillow
python examples/finetune_resnet.py photos --output tuned.onnx
"""

import argparse
import json
import math
from pathlib import Path

import numpy as np
import onnxruntime
import resnet18
from onnx import helper, numpy_helper

import onnxtrain

SUFFIXES = {".bmp", ".jpeg", ".jpg", ".png", ".webp"}


def find_images(folder):
    """The class names, and a (path, label) pair for each image."""
    paths = sorted(p for p in folder.glob("*/**/*") if p.suffix.lower() in SUFFIXES)
    names = [path.relative_to(folder).parts[0] for path in paths]
    classes = sorted(set(names))
    if len(classes) < 2:
        raise SystemExit(f"{folder} needs at least two subfolders of images, one for each class.")
    return classes, [(path, classes.index(name)) for path, name in zip(paths, names, strict=True)]


def replace_head(model, classes):
    """Give the last linear layer an output for each class, starting from zero."""
    graph = model.graph
    head, weights = graph.node[-1], {tensor.name: tensor for tensor in graph.initializer}
    if head.op_type != "Gemm" or head.input[1] not in weights:
        raise SystemExit(f"The model must end in a linear layer (Gemm), not {head.op_type}.")
    transposed = any(a.name == "transB" and a.i for a in head.attribute)
    width = weights[head.input[1]].dims[1 if transposed else 0]
    for values in (graph.initializer, graph.input):
        for value in [value for value in values if value.name in head.input[1:]]:
            values.remove(value)
    shapes = {"head.weight": (len(classes), width), "head.bias": len(classes)}
    for name, shape in shapes.items():
        graph.initializer.append(numpy_helper.from_array(np.zeros(shape, np.float32), name))
    head.CopyFrom(helper.make_node("Gemm", [head.input[0], *shapes], head.output, transB=1))
    del graph.value_info[:]
    graph.output[0].type.tensor_type.shape.dim[-1].dim_value = len(classes)
    model.ir_version = max(model.ir_version, 4)  # Before it, every weight had to be an input.
    model.metadata_props.add(key="classes", value=json.dumps(classes))


def batches(images, options):
    """Batches of nearly equal size: the statistics of a tiny last one would be noise."""
    count = math.ceil(len(images) / options.batch_size)
    for start in range(count):
        paths, labels = zip(*images[start::count], strict=True)
        yield np.stack([resnet18.read_image(p, options.size) for p in paths]), np.array(labels)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", help="an ONNX classifier (default: ResNet-18 from the Hub)")
    parser.add_argument("--output", default="tuned.onnx")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--batch-size", type=int, default=16)
    parser.add_argument("--size", type=int, default=224, help="the images' side, in pixels")
    parser.add_argument("--lr", type=float, default=1e-3)
    options = parser.parse_args()

    random = np.random.default_rng(0)
    classes, images = find_images(options.folder)
    random.shuffle(images)
    held = max(1, len(images) // 5)
    valid, train = images[:held], images[held:]
    model = resnet18.load(options.model)
    replace_head(model, classes)

    module = onnxtrain.Module(model, loss=onnxtrain.CrossEntropy())
    steps = options.epochs * math.ceil(len(train) / options.batch_size)
    optimizer = onnxtrain.AdamW(module, lr=onnxtrain.Schedule("cosine", options.lr, steps=steps))
    for epoch in range(1, options.epochs + 1):
        random.shuffle(train)
        losses = onnxtrain.fit(module, batches(train, options), optimizer)
        print(f"Epoch {epoch}: loss {np.mean(losses):.3f}")
    module.export(options.output)

    # The exported file needs only the stock runtime.
    session, name = onnxruntime.InferenceSession(options.output), resnet18.input_name(model)
    right = sum(
        (session.run(None, {name: pixels})[0].argmax(1) == labels).sum()
        for pixels, labels in batches(valid, options)
    )
    print(f"{options.output} is right on {right} of {held} held-out images.")


if __name__ == "__main__":
    main()
