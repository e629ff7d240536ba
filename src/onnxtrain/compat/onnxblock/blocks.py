"""Blocks that add a node or two. Each takes and returns names of tensors."""

import abc
from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import onnx

from onnxtrain.compat.onnxblock.context import current

__all__ = [
    *("Block", "Add", "Sub", "Mul", "Div", "Sigmoid", "Log", "Neg", "Abs", "Pow"),
    *("ReduceMean", "ReduceSum", "Constant", "Clip", "PassThrough", "InputLike", "Cast"),
    *("Linear", "LabelEncoder"),
]


class Block(abc.ABC):
    """Subclasses write `build`, in which `self.base` is the model. `__init__` may be skipped."""

    base: onnx.ModelProto

    def __init__(self, temp_file_name: str = "") -> None:  # noqa: B027
        """No temporary file is made."""

    @abc.abstractmethod
    def build(self, *arguments: Any, **keywords: Any) -> Any: ...

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        self.base = current().model
        return self.build(*arguments, **keywords)


class _Operator(Block):
    """One node of the type that the class is named after."""

    _operator: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls._operator = cls.__name__

    def build(self, *input_names: str) -> str:
        return current().node(self._operator, *input_names, **getattr(self, "_attributes", {}))


class Add(_Operator): ...


class Sub(_Operator): ...


class Mul(_Operator): ...


class Div(_Operator): ...


class Sigmoid(_Operator): ...


class Log(_Operator): ...


class Neg(_Operator): ...


class Abs(_Operator): ...


class _Reduction(_Operator):
    def __init__(self, keepdims: bool = True) -> None:
        self._attributes = {"keepdims": int(keepdims)}


class ReduceMean(_Reduction): ...


class ReduceSum(_Reduction): ...


class Cast(_Operator):
    def __init__(self, to: int) -> None:
        self._attributes = {"to": to}


class Constant(Block):
    """A float vector of one element."""

    def __init__(self, value_float: float) -> None:
        self._value = value_float

    def build(self) -> str:
        return current().weight("initializer", np.array([self._value], np.float32))


class Pow(Block):
    def __init__(self, exponent: float) -> None:
        self._exponent = Constant(exponent)

    def build(self, pow_input_name: str) -> str:
        return current().node("Pow", pow_input_name, self._exponent())


class Clip(Block):
    def __init__(self, clip_min: float | None = None, clip_max: float | None = None) -> None:
        self._bounds = clip_min, clip_max

    def build(self, clip_input_name: str) -> str:
        base = current()
        bounds = (
            "" if bound is None else base.weight("clip_bound", np.array(bound, np.float32))
            for bound in self._bounds
        )
        return base.node("Clip", clip_input_name, *bounds)


class PassThrough(Block):
    def build(self, *input_names: str) -> tuple[str, ...]:
        return input_names


class InputLike(Block):
    """A new input of the model, with the type and shape of the tensor named `like`."""

    def __init__(self, like: str) -> None:
        self._like = like

    def build(self, input_name: str | None = None) -> str:
        described = current().described(self._like)
        described.name = input_name or current().new_name("input")
        self.base.graph.input.append(described)
        return str(described.name)


class Linear(Block):
    """Its weights are drawn from NumPy's global generator, with a deviation of 1."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        alpha: float = 1.0,
        beta: float = 1.0,
    ) -> None:
        self._shapes: dict[str, tuple[int, ...]] = {"linear.weight": (in_features, out_features)}
        self._shapes |= {"linear.bias": (out_features,)} if bias else {}
        self._factors = {"alpha": float(alpha), "beta": float(beta)}

    def build(self, linear_input_name: str) -> str:
        weights = [
            current().weight(stem, np.random.standard_normal(shape).astype(np.float32))  # noqa: NPY002
            for stem, shape in self._shapes.items()
        ]
        return current().node("Gemm", linear_input_name, *weights, **self._factors)


class LabelEncoder(Block):
    def __init__(
        self,
        default_float: float = 0.0,
        default_int64: int = -1,
        default_string: str = "_Unused",
        keys_floats: Sequence[float] | None = None,
        keys_int64s: Sequence[int] | None = None,
        keys_strings: Sequence[str] | None = None,
        values_floats: Sequence[float] | None = None,
        values_int64s: Sequence[int] | None = None,
        values_strings: Sequence[str] | None = None,
    ) -> None:
        self._attributes = {name: value for name, value in locals().items() if name != "self"}

    def build(self, label_encoder_input_name: str) -> str:
        operator = "ai.onnx.ml.LabelEncoder"
        return current().node(operator, label_encoder_input_name, **self._attributes)
