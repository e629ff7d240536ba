"""Write onnxruntime-training's files for a model, in its own environment: TARGET MODEL."""

import os
import sys
from pathlib import Path

import onnx
from onnxruntime.training import artifacts

if __name__ == "__main__":
    target, source = map(Path, sys.argv[1:])
    model = onnx.load(source / "model.onnx")
    floats = [t.name for t in model.graph.initializer if t.data_type == onnx.TensorProto.FLOAT]
    os.chdir(target)  # It leaves temporary files in the working directory.
    artifacts.generate_artifacts(
        model,
        requires_grad=floats,
        loss=artifacts.LossType.MSELoss,
        optimizer=artifacts.OptimType.AdamW,
        artifact_directory=str(target),
    )
