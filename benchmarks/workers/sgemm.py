"""The most operations a second that each library reaches in a large float32 matrix product."""

import functools
import json
import timeit

import numpy as np
import onnx
import onnxruntime
import torch

_SIZES = (1024, 2048)
_REPEATS = 8


def runtime_product(a, b):
    """With a stored weight, which the runtime packs beforehand."""
    model = onnx.parser.parse_model(
        '<ir_version: 10, opset_import: ["": 21]>'
        "product (float[M, K] a) => (float[M, N] y) { y = MatMul(a, b) }"
    )
    model.graph.initializer.append(onnx.numpy_helper.from_array(b, "b"))
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return functools.partial(session.run, None, {"a": a})


def pytorch_product(a, b):
    a, b = torch.from_numpy(a), torch.from_numpy(b)
    return functools.partial(torch.mm, a, b, out=torch.empty_like(a))


def rate(product, size):
    a, b = np.random.default_rng(0).standard_normal((2, size, size), np.float32)
    return 2 * size**3 / min(timeit.repeat(product(a, b), number=1, repeat=_REPEATS))


if __name__ == "__main__":
    products = {"onnxruntime": runtime_product, "PyTorch": pytorch_product}
    print(json.dumps({n: max(rate(p, size) for size in _SIZES) for n, p in products.items()}))
