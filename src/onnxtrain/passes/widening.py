"""Computing a half-precision model in float32."""

from collections.abc import Collection

import numpy as np
import onnx_ir as ir

from onnxtrain.graph.storage import set_contents, tensor_of

HALF = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)
_FLOAT = ir.DataType.FLOAT


def widen(model: ir.Model, trained: Collection[str], *, vectors: bool = True) -> None:
    """Frozen matrices stay in half precision, and are cast where they are used.

    Without `vectors`, so do all other frozen weights.
    """
    for graph in model.graphs():
        for node in graph:
            _widen_attributes(node)
        for value in [*graph.inputs, *(output for node in graph for output in node.outputs)]:
            if value.dtype in HALF and value.const_value is None:
                value.type = ir.TensorType(_FLOAT)
        for name, value in graph.initializers.items():
            tensor = tensor_of(value)
            if tensor.dtype not in HALF:
                continue
            if name in trained or (vectors and len(tensor.shape) < 2):
                set_contents(value, _widened(tensor))
            else:
                wide = ir.val(f"{name}/float", _FLOAT)
                value.replace_all_uses_with(wide)
                cast = ir.node("Cast", [value], {"to": int(_FLOAT)}, outputs=[wide])
                graph.insert_before(graph[0], cast)


def _widen_attributes(node: ir.Node) -> None:
    for name, attribute in node.attributes.items():
        if attribute.type == ir.AttributeType.TENSOR and attribute.value.dtype in HALF:
            node.attributes[name] = ir.AttrTensor(name, _widened(attribute.value))
        elif name in ("to", "dtype", "output_dtype") and attribute.value in HALF:
            node.attributes[name] = ir.AttrInt64(name, int(_FLOAT))


def _widened(tensor: ir.TensorProtocol) -> ir.Tensor[np.ndarray]:
    return ir.Tensor(tensor.numpy().astype(np.float32), name=tensor.name)
