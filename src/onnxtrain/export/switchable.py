"""LoRA as an `.onnx_adapter`, which onnxruntime-genai switches on and off."""

from pathlib import Path

import numpy as np
import onnx_ir as ir
import onnxruntime

from onnxtrain.lora.adapters import attach_deployed
from onnxtrain.models.decoder import Decoder
from onnxtrain.runtime.network import Network

ADAPTER_FILE = "adapter.onnx_adapter"


def write_switchable(base: Decoder, network: Network, vocabulary: int, target: Path) -> None:
    """The graph takes each matrix as an input whose default, of rank zero, changes nothing."""
    tuning = network.tuning
    matrices = tuning.adapter_matrices(network.parameters)
    rank_axes = {a.a: 1 for a in tuning.adapters.values()} | {
        a.b: 0 for a in tuning.adapters.values()
    }
    empty = {name: np.take(matrices[name], [], axis) for name, axis in rank_axes.items()}
    patched = tuning.with_weights(network.parameters)
    attach_deployed(patched.graph, tuning.adapters, empty)
    for name, axis in rank_axes.items():
        value = patched.graph.initializers[name]
        sizes = enumerate(empty[name].shape)
        value.shape = ir.Shape(["lora_rank" if index == axis else size for index, size in sizes])
        patched.graph.inputs.append(value)
    base.write(patched, target, vocabulary)
    adapter = onnxruntime.AdapterFormat()
    adapter.set_adapter_version(1)
    adapter.set_model_version(1)
    adapter.set_parameters(
        {n: onnxruntime.OrtValue.ortvalue_from_numpy(m) for n, m in matrices.items()}
    )
    adapter.export_adapter(str(target / ADAPTER_FILE))
