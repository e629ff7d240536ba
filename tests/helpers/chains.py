"""Stages run one after another, as their peers would."""

import numpy as np


def forward(modules, inputs):
    """Each stage sees the model's inputs, and nothing but the outputs of the stage before it."""
    outputs, passes, latest = {}, [], {}
    for module in modules:
        given = inputs | latest
        latest, saved = module.forward({name: given[name] for name in module.input_names})
        outputs |= latest
        passes.append(saved)
    return outputs, passes


def backward(modules, passes, output_gradients):
    upstream = {}
    for module, saved in zip(modules[::-1], passes[::-1], strict=True):
        own = {name: dy for name, dy in output_gradients.items() if name in module.output_names}
        upstream = module.backward(saved, own | upstream)


def gradients(modules):
    """Copies of a weight add up."""
    found = {}
    for module in modules:
        for name, gradient in module.gradients.items():
            found[name] = found.get(name, 0) + gradient
    return found


def fill_adapters(modules):
    """A zero B would hide a wrong gradient for A."""
    for module in modules:
        for name, parameter in module.parameters.items():
            if "lora_B" in name:
                parameter[...] = np.random.default_rng([*name.encode()]).normal(
                    0, 0.02, parameter.shape
                )


def errors(actual, expected):
    """Each weight's relative error. One whose gradient is only rounding is judged by the rest."""
    assert actual.keys() == expected.keys()
    floor = 1e-4 * max(map(np.linalg.norm, expected.values()))
    return {
        name: np.linalg.norm(actual[name] - gradient) / max(np.linalg.norm(gradient), floor)
        for name, gradient in expected.items()
    }
