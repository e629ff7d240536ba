"""Small ONNX models for tests, and the stock runtime to judge them by."""

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper

MICROSOFT = "com.microsoft"


def node(operator, inputs, outputs="y", **attributes):
    """`node("com.microsoft.Gelu", "x")`. Names are separated by commas, and may be empty."""
    domain, _, op_type = operator.rpartition(".")
    return helper.make_node(
        op_type, inputs.split(","), outputs.split(","), domain=domain, **attributes
    )


def model(nodes, inputs, outputs="y", weights=None, *, opset=22, shapes="dynamic"):
    """`inputs` are sample arrays. `shapes` declares them as "static", "dynamic" or "unknown"."""

    def declared(name, array):
        shape = {
            "static": array.shape,
            "dynamic": [f"{name}_{axis}" for axis in range(array.ndim)],
            "unknown": None,
        }[shapes]
        dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
        return helper.make_tensor_value_info(name, dtype, shape)

    graph = helper.make_graph(
        nodes,
        "test",
        [declared(name, np.asarray(array)) for name, array in inputs.items()],
        [onnx.ValueInfoProto(name=name) for name in outputs.split(",")],
        [numpy_helper.from_array(np.asarray(a), name) for name, a in (weights or {}).items()],
    )
    domains = {each.domain for each in nodes} - {""}
    opsets = [helper.make_opsetid("", opset), *(helper.make_opsetid(d, 1) for d in domains)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=11)


def session(source):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 3
    is_proto = isinstance(source, onnx.ModelProto)
    return onnxruntime.InferenceSession(
        source.SerializeToString() if is_proto else str(source), options
    )


def run(source, feeds):
    loaded = source if isinstance(source, onnxruntime.InferenceSession) else session(source)
    names = [output.name for output in loaded.get_outputs()]
    return dict(zip(names, loaded.run(None, feeds), strict=True))


def relative_error(actual, expected):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    return np.linalg.norm(actual - expected) / max(np.linalg.norm(expected), 1e-12)


def mlp(seed=0, sizes=(5, 7, 3)):
    """Linear layers `fc1`, `fc2`, ... with Tanh between them, and the weights that they hold."""
    random = np.random.default_rng(seed)
    nodes, weights, current = [], {}, "x"
    for index in range(1, len(sizes)):
        layer, last = f"fc{index}", index == len(sizes) - 1
        weights[f"{layer}.weight"] = random.normal(0, 0.5, sizes[index - 1 : index + 1][::-1])
        weights[f"{layer}.bias"] = random.normal(0, 0.5, sizes[index])
        inputs = f"{current},{layer}.weight,{layer}.bias"
        nodes.append(node("Gemm", inputs, "y" if last else layer, transB=1))
        if not last:
            current = f"{layer}.tanh"
            nodes.append(node("Tanh", layer, current))
    weights = {name: array.astype(np.float32) for name, array in weights.items()}
    return model(nodes, {"x": np.zeros((1, sizes[0]), np.float32)}, weights=weights), weights
