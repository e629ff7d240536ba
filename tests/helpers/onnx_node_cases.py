"""ONNX's own operator cases, judged by differences of the stock forward pass.

`python tests/onnx_node_cases.py [TEXT ...]` prints the tally, over the cases whose names hold any
of the texts. A case counts if the runtime runs it, it is deterministic, it has a float32 or float64
output, and differences settle for at least one such input. It is right only if the outputs and the
gradients of all those inputs are. Every other tensor is made a constant.
"""

import sys
import warnings
from collections import defaultdict

import graphs
import numpy as np
import onnx
import onnxruntime
from onnx import numpy_helper
from onnx.backend.test.case.node import collect_testcases

import onnxtrain

STEPS = (1e-2, 2e-3, 4e-4)
SETTLED = 1e-3
TOLERANCE = 5e-3
DIRECTIONS = 2
SIZES = {"Resize": (1, 2), "Upsample": (1,)}
"""Float inputs that say what the output's shape and extent are."""


def is_float(value):
    return isinstance(value, np.ndarray) and value.dtype in (np.float32, np.float64)


def with_constants(model, feeds, variables):
    """A copy in which the tensors that are not `variables` are stored, and what it is fed."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    graph = copy.graph
    for value in list(graph.input):
        if value.name not in variables and value.type.HasField("tensor_type"):
            given = feeds[value.name]
            graph.initializer.append(
                given if isinstance(given, onnx.TensorProto) else numpy_helper.from_array(given)
            )
            graph.initializer[-1].name = value.name
            graph.input.remove(value)
    return copy, {value.name: feeds[value.name] for value in graph.input}


def settled_difference(run, feeds, name, direction):
    """The outputs' derivative along a direction, or None near a kink or amid rounding."""
    x, centre = feeds[name], run(feeds)

    def slope_and_bend(step):
        moved = (np.asarray(x + sign * step * direction, x.dtype) for sign in (1, -1))
        ahead, behind = (run(feeds | {name: each}) for each in moved)
        return (ahead - behind) / (2 * step), (ahead + behind - 2 * centre) / step**2

    for step in STEPS:
        try:
            (far, far_bend), (near, near_bend) = slope_and_bend(step), slope_and_bend(step / 2)
        except Exception:  # The step left the operator's domain, or changed an output's shape.
            continue
        doubt = max(np.linalg.norm(far - near), np.linalg.norm(far_bend - near_bend) * step / 2)
        if doubt <= SETTLED * np.linalg.norm(near):
            return (4 * near - far) / 3
    return None


def oracle(case, random):
    """The model, its feeds, its float outputs, and pairs of direction and derivative by input."""
    graph = case.model.graph
    feeds = {
        value.name: np.asarray(given) if isinstance(given, np.generic) else given
        for value, given in zip(graph.input, case.data_sets[0][0], strict=False)
    }
    sizes = {x for n in graph.node for i, x in enumerate(n.input) if i in SIZES.get(n.op_type, ())}
    floats = [name for name, x in feeds.items() if is_float(x) and x.size and name not in sizes]
    if not floats:
        return None
    try:
        model, feeds = with_constants(case.model, feeds, floats)
        session = graphs.session(model)
        outputs = {name: y for name, y in graphs.run(session, feeds).items() if is_float(y)}
    except Exception:  # The runtime's errors share no narrower base.
        return None

    def run(values):
        results = session.run(list(outputs), values)
        assert [y.shape for y in results] == [y.shape for y in outputs.values()]
        return np.concatenate([y.ravel() for y in results], dtype=float)

    if not any(y.size for y in outputs.values()) or not np.array_equal(run(feeds), run(feeds)):
        return None
    slopes = {}
    for name in floats:
        scale = np.where(np.isfinite(feeds[name]), np.maximum(abs(feeds[name]), 0.1), 0)
        directions = [scale * random.normal(size=scale.shape) for _ in range(DIRECTIONS)]
        pairs = [(each, settled_difference(run, feeds, name, each)) for each in directions]
        if pairs := [pair for pair in pairs if pair[1] is not None]:
            slopes[name] = pairs
    return (*with_constants(model, feeds, slopes), outputs, slopes) if slopes else None


def judge(case):
    """A verdict, and the reason for it."""
    random = np.random.default_rng(list(case.name.encode()))
    with np.errstate(all="ignore"):
        found = oracle(case, random)
    if found is None:
        return "not judged", ""
    model, feeds, expected, slopes = found
    dys = {name: random.normal(size=y.shape) for name, y in expected.items()}
    try:
        outputs, pullback = onnxtrain.vjp(model, feeds, list(slopes))
        gradients = pullback(dys)
    except onnxtrain.OnnxTrainError as error:
        return "refused", " ".join(str(error).split())
    except Exception as error:
        return "crashed", repr(error)
    for name, y in expected.items():
        if outputs[name].shape != y.shape or not graphs.relative_error(outputs[name], y) < 1e-4:
            return "wrong", f"the output {name}"
    dy = np.concatenate([each.ravel() for each in dys.values()])
    # A slope below this leaves every output as it was, and differences give exactly zero.
    resolution = np.finfo(np.float32).eps / STEPS[0] * np.linalg.norm(dy)
    for name, pairs in slopes.items():
        for direction, slope in pairs:
            if gradients[name].shape != direction.shape:
                return "wrong", f"the shape of {name}'s gradient"
            ours, theirs = np.vdot(gradients[name], direction), np.vdot(dy, slope)
            if not abs(ours - theirs) <= (TOLERANCE * np.linalg.norm(slope) or resolution):
                return "wrong", f"{name}: {ours:.5g} where differences give {theirs:.5g}"
    return "right", ""


def tally(*texts):
    """For each verdict, its cases' names with the reason."""
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    verdicts = defaultdict(dict)
    for case in cases:
        if not texts or any(text in case.name for text in texts):
            verdict, reason = judge(case)
            verdicts[verdict][case.name] = reason
    return verdicts


if __name__ == "__main__":
    onnxruntime.set_default_logger_severity(4)
    verdicts = tally(*sys.argv[1:])
    for verdict in ("refused", "crashed", "wrong"):
        for name, reason in verdicts[verdict].items():
            print(f"{verdict} {name}: {reason}")
    print(", ".join(f"{len(names)} {verdict}" for verdict, names in sorted(verdicts.items())))
