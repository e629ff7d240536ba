"""What a session is built for, and the last rewrites on the way to it."""

from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass

import onnx_ir as ir

from onnxtrain.graph.serialise import to_proto
from onnxtrain.ops.forms import written_for
from onnxtrain.ops.selection import is_selected, with_kernels
from onnxtrain.passes.mixed_precision import with_half_matmuls
from onnxtrain.runtime.cuda_forms import formula_for_cuda
from onnxtrain.runtime.device_support import matmuls_on
from onnxtrain.runtime.devices import Device
from onnxtrain.runtime.lowering import FUSED_MATMUL, lowered, replaced, unfused
from onnxtrain.runtime.session import Session


@dataclass(frozen=True)
class Target:
    opsets: Mapping[str, int]
    device: Device
    half: ir.DataType | None
    int8: bool
    is_native: bool
    takes_rows: bool = True
    """Whether a lookup table's gradient may come as only the rows that were looked up."""

    @property
    def opset(self) -> int:
        return self.opsets[""]

    def forms(self) -> AbstractContextManager[None]:
        """Within this, rules and expansions write what suits the device."""
        return written_for(gpu=self.device.is_gpu)

    def lower(self, nodes: Sequence[ir.Node]) -> list[ir.Node]:
        # The stock MatMulNBits is fast only on a private, prepacked copy of its weight. Our kernel
        # and its formula read the mapped file instead.
        with self.forms():
            nodes = lowered(nodes, self.opset, ["MatMulNBits"], self._gets_kernel)
        if self.device.memory == "cuda":
            nodes = replaced(nodes, self.opset, formula_for_cuda)
        fused = FUSED_MATMUL in matmuls_on(self.device, ir.DataType.FLOAT)
        return nodes if fused else unfused(nodes, self.opset)

    def load(
        self, nodes: list[ir.Node], inputs: Sequence[ir.Value], outputs: Sequence[ir.Value]
    ) -> tuple[Session, list[ir.Node]]:
        """A session for lowered nodes, and the nodes as it runs them."""
        if self.half and (able := matmuls_on(self.device, self.half)):
            nodes = with_half_matmuls(nodes, outputs, self.half, able)
        if self.is_native:
            nodes = with_kernels(nodes, outputs, int8=self.int8)
        return Session(to_proto(nodes, inputs, outputs, self.opsets), self.device), nodes

    def _gets_kernel(self, node: ir.Node) -> bool:
        return self.is_native and is_selected(node, self.int8)
