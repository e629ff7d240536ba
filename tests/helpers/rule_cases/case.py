"""One row of the table of operator cases."""

from dataclasses import dataclass, field

import graphs
import numpy as np

random = np.random.default_rng(0)


def reseed(name):
    """So that one file's inputs do not depend on what the others drew."""
    random.bit_generator.state = np.random.PCG64(list(name.encode())).state


def normal(*shape):
    return random.normal(size=shape).astype(np.float32)


def positive(*shape):
    return random.uniform(0.7, 2, shape).astype(np.float32)


def off_zero(*shape):
    """Values that a step of the differences cannot carry across a kink at zero."""
    return (positive(*shape) * random.choice([-1, 1], shape)).astype(np.float32)


def apart(*shape):
    """Values so far from each other that a step of the differences keeps their order."""
    count = int(np.prod(shape))
    return (0.25 * (random.permutation(count) - count // 2) + 0.125).reshape(shape).astype("f")


def ints(*values, dtype=np.int64):
    return np.array(values, dtype)


@dataclass
class Const:
    """An input that is stored in the model, and takes no gradient."""

    array: np.ndarray


@dataclass
class Case:
    """One node. Gradients are checked for every float input that is not `Const`.

    The oracle is differences of the stock forward pass, or else `reference`: the same function
    in PyTorch, for operators that the stock runtime does not have.
    """

    operator: str
    inputs: list
    attributes: dict = field(default_factory=dict)
    outputs: str = "y"
    note: str = ""
    opset: int = 22
    reference: object = None
    declarations: tuple = ("static", "dynamic", "unknown")

    @property
    def id(self):
        details = [f"{name}={value}" for name, value in self.attributes.items()]
        return " ".join([self.operator.rpartition(".")[2], self.note or ",".join(details)]).strip()

    @property
    def feeds(self):
        return {
            f"x{index}": np.asarray(array)
            for index, array in enumerate(self.inputs)
            if array is not None and not isinstance(array, Const)
        }

    @property
    def wrt(self):
        return [name for name, array in self.feeds.items() if array.dtype.kind == "f"]

    def model(self, shapes="static"):
        names = ",".join("" if a is None else f"x{i}" for i, a in enumerate(self.inputs))
        stored = {f"x{i}": a.array for i, a in enumerate(self.inputs) if isinstance(a, Const)}
        only = graphs.node(self.operator, names, self.outputs, **self.attributes)
        results = ",".join(filter(None, self.outputs.split(",")))
        return graphs.model([only], self.feeds, results, stored, opset=self.opset, shapes=shapes)
