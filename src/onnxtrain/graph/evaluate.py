"""Computing a value that depends on constants alone."""

import onnxruntime

from onnxtrain.graph.expression import Tensor
from onnxtrain.graph.serialise import to_proto
from onnxtrain.graph.storage import Array
from onnxtrain.graph.walk import MICROSOFT, nodes_for


def evaluate(tensor: Tensor) -> Array:
    opsets = {"": tensor.builder.opset, MICROSOFT: 1}
    model = to_proto(nodes_for([tensor.value]), [], [tensor.value], opsets)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.enable_cpu_mem_arena = False
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, ["CPUExecutionProvider"]
    )
    result: Array = session.run(None, {})[0]
    return result
