"""The one file in which a folder's graphs keep their stored weights."""

import hashlib
from typing import BinaryIO

import onnx_ir as ir

from onnxtrain.graph import mapping
from onnxtrain.graph.storage import name_of, tensor_of

WEIGHTS = "weights.data"
_INLINE_BYTES = 1024


class WeightFile:
    """Equal contents are stored once."""

    def __init__(self, file: BinaryIO, alignment: int) -> None:
        self._file, self._alignment, self._offsets = file, alignment, dict[bytes, int]()

    def place(self, tensor: ir.TensorProtocol) -> int:
        """Returns its offset."""
        contents, file = tensor.tobytes(), self._file
        if (key := hashlib.sha256(contents).digest()) not in self._offsets:
            file.write(bytes(-file.tell() % self._alignment))
            self._offsets[key] = file.tell()
            file.write(contents)
        mapping.release()
        return self._offsets[key]

    def take_weights_of(self, model: ir.Model) -> None:
        """Make the model read its larger initializers from here."""
        for value in model.graph.initializers.values():
            tensor = tensor_of(value)
            if tensor.dtype != ir.DataType.STRING and tensor.nbytes > _INLINE_BYTES:
                where, shape = (self.place(tensor), tensor.nbytes), ir.Shape(tensor.shape.numpy())
                value.const_value = ir.ExternalTensor(
                    WEIGHTS, *where, tensor.dtype, shape=shape, name=name_of(value)
                )
