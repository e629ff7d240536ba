"""The old training interface on the builder's decoders, which the old runtime could not train."""

import graphs
import numpy as np
import onnx
import pytest

import onnxtrain
from onnxtrain.compat.artifacts import LossType, OptimType, generate_artifacts
from tests.compat.test_compat import opened
from tests.partition.test_split import IDS, MASK, decoder_inputs


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["int4", "fp16"])
def test_the_norms_of_a_decoder_train(precision, built, tmp_path):
    path = built("llama", precision) / "model.onnx"
    names = [each.name for each in onnx.load(path, load_external_data=False).graph.initializer]
    trained = [name for name in names if "norm" in name]
    frozen = [name for name in names if name not in trained]
    generate_artifacts(path, trained, frozen, LossType.CrossEntropyLoss, OptimType.AdamW, tmp_path)
    state, module, optimizer = opened(tmp_path)
    engine = onnxtrain.Module(path, trainable=trained, loss=onnxtrain.CrossEntropy())
    inputs = decoder_inputs(path) | {"labels": np.where(MASK, np.roll(IDS, -1), -100)}
    inputs |= {"position_ids": np.tile(np.arange(7), (3, 1))}
    inputs = {name: inputs[name] for name in module.input_names()}
    outputs, saved = engine.forward(inputs)
    engine.backward(saved)
    assert module(*inputs.values()) == pytest.approx(outputs["loss"], rel=1e-5)
    feeds = inputs | {name: parameter.data for name, parameter in state.parameters}
    stock = graphs.run(tmp_path / "training_model.onnx", feeds)
    for name, expected in engine.gradients.items():
        assert graphs.relative_error(state.parameters[name].grad, expected) < 1e-4
        assert graphs.relative_error(stock[f"{name}_grad"], expected) < 1e-4
    optimizer.step()
    assert module(*inputs.values()) < outputs["loss"]
