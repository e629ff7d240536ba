"""Frozen weights, in the form and the place in which sessions read them."""

import weakref
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxruntime

from onnxtrain.runtime.devices import Device, Resident, upload

_SHARED: "weakref.WeakValueDictionary[int, Weight]" = weakref.WeakValueDictionary()


class Weight:
    """Read from the mapped file on the CPU, and copied to any other device once, at first use."""

    def __init__(self, tensor: ir.TensorProtocol) -> None:
        self._tensor, self.host = tensor, _feedable(tensor)
        self._copies: dict[Device, Resident] = {}

    @classmethod
    def of(cls, tensor: ir.TensorProtocol) -> "Weight":
        """All the stages that read one tensor share its copies."""
        return _SHARED.get(id(tensor)) or _SHARED.setdefault(id(tensor), cls(tensor))

    def on(self, device: Device) -> Resident:
        if device not in self._copies:
            self._copies[device] = upload(self.host, device)
        return self._copies[device]


def _feedable(tensor: ir.TensorProtocol) -> Any:
    """A stored tensor in a form that a session reads without a copy."""
    if tensor.dtype.numpy().isbuiltin == 1:
        return tensor.numpy()
    if tensor.dtype.bitwidth >= 8:
        array = tensor.numpy().view(f"u{tensor.dtype.bitwidth // 8}")
    else:
        packed = (
            tensor.numpy_packed()
            if isinstance(tensor, ir.PackedTensor)
            else np.frombuffer(tensor.tobytes(), np.uint8)
        )
        # The runtime takes the address and the shape from this view, and reads only the packed
        # bytes. NumPy itself must never read it.
        shape = tensor.shape.numpy()
        strides = np.cumprod([1, *shape[:0:-1]])[::-1].tolist()
        array = np.lib.stride_tricks.as_strided(packed, shape, strides, writeable=False)
    return onnxruntime.OrtValue.ortvalue_from_numpy_with_onnx_type(array, int(tensor.dtype))
