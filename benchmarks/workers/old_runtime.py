"""Train all of MiniLM's weights with onnxruntime-training, in its own environment."""

import argparse

from onnxruntime.training import api

from benchmarks.workers.batches import LEARNING_RATE, time_steps


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("artifacts")
    parser.add_argument("--steps", type=int, required=True)
    options = parser.parse_args()
    state = api.CheckpointState.load_checkpoint(f"{options.artifacts}/checkpoint")
    module = api.Module(f"{options.artifacts}/training_model.onnx", state)
    optimizer = api.Optimizer(f"{options.artifacts}/optimizer_model.onnx", module)
    optimizer.set_learning_rate(LEARNING_RATE)

    def update(batch):
        loss = module(*(batch[name] for name in module.input_names()))
        optimizer.step()
        module.lazy_reset_grad()
        return loss

    time_steps("minilm", options.steps, update)


if __name__ == "__main__":
    main()
