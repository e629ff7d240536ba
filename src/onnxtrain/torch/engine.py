"""Running calls of a module on the runtime, and falling back to PyTorch with a warning."""

import contextlib
import gc
import os
import sys
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch
from torch import Tensor
from torch.nn import Module, ModuleList

from onnxtrain.choices import Precision
from onnxtrain.errors import OnnxTrainError
from onnxtrain.runtime.compute import Compute
from onnxtrain.runtime.devices import device_named
from onnxtrain.torch import borrowing, trees, verification
from onnxtrain.torch.debugging import DebugOptions, LogLevel, save_export
from onnxtrain.torch.eager import fill_caches
from onnxtrain.torch.execution import execute
from onnxtrain.torch.export import Call, Export, WriteError, export, path_of
from onnxtrain.torch.meta_copy import widened
from onnxtrain.torch.state import State, settings_of
from onnxtrain.torch.steps import Steps
from onnxtrain.torch.verification import Verifier

Ran = Literal["onnxruntime", "pytorch"]
POLICY = "ORTMODULE_FALLBACK_POLICY"
_KEPT_EXPORTS = 8
_PRECISIONS: dict[torch.dtype, Precision] = {torch.float16: "fp16", torch.bfloat16: "bf16"}


@dataclass(eq=False)
class _Variant:
    """What serves one kind of call. Without an export, that is PyTorch."""

    kind: object
    export: Export | None
    facts: object = None
    verifier: Verifier | None = None
    steps: dict[object, Steps] = field(default_factory=dict)


class Engine:
    """`call` takes a module and the arguments. By default it calls the one with the others.

    `reads` gives whatever else `call` depends on.
    """

    def __init__(
        self,
        module: Module,
        options: DebugOptions,
        *,
        recompute: bool = False,
        device: str | Sequence[str] | None = None,
        precision: Precision | None = None,
        call: Call = lambda module, /, *arguments, **keywords: module(*arguments, **keywords),
        reads: Callable[[], object] = lambda: None,
    ) -> None:
        self._reads = reads
        self._module, self._options, self._call = module, options, call
        self._devices = None if device is None else Compute.named(device, "fp32").devices
        self._precision = precision
        level = os.environ.get("ORTMODULE_MEMORY_OPT_LEVEL", "0")
        self._recompute = recompute or level not in ("", "0")
        self._variants: list[_Variant] = []
        self._warned: set[str] = set()
        self.ran: Ran | None = None
        self.exports = 0

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_variants": []}  # Sessions cannot be copied.

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """As the module's `forward`, so that whatever wraps or hooks the module works as ever."""
        module = self._module

        def forward(*arguments: Any, **keywords: Any) -> Any:
            with borrowing.replaced(module, **own):
                return self._run(arguments, keywords)

        def generate(*arguments: Any, **keywords: Any) -> Any:
            with borrowing.replaced(module, **own):
                return module.generate(*arguments, **keywords)  # type: ignore[operator]

        # Generation fills a cache in place, which no graph can do.
        methods = {"forward": forward} | (
            {"generate": generate} if hasattr(module, "generate") else {}
        )
        own = {name: vars(module).get(name) for name in methods}
        own = vars(forward)["own"] = getattr(own["forward"], "own", own)  # Past another engine.
        with borrowing.replaced(module, **methods):
            yield

    def _run(self, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        variant = None
        try:
            tensors, skeleton = trees.flatten((arguments, dict(sorted(keywords.items()))))
            variant = self._variant(tensors, skeleton)
            steps = variant.export and self._steps(variant, variant.export, tensors)
            if steps and variant.verifier:
                variant.verifier.verify(tensors, steps)
        except Exception as error:  # The exporter's errors share no narrower base.
            self._fall_back(error)
            if variant is not None:
                variant.export = variant.verifier = None
        if variant is None or variant.export is None or not steps:
            self.ran = "pytorch"
            with borrowing.replaced(self._module, _call_impl=self._module.forward):  # No hooks.
                return self._call(self._module, *arguments, **keywords)
        self.ran = "onnxruntime"
        made = execute(self._module, variant.export, steps, tensors, recomputes=self._recomputes())
        return trees.rebuild(variant.export.skeleton, made)

    def _variant(self, tensors: list[Tensor], skeleton: trees.Skeleton) -> _Variant:
        kind, facts = self._kind(tensors, skeleton), None
        for each in self._variants:
            if each.kind != kind:
                continue
            facts = facts or (each.export and self._facts())
            if each.export is None or (each.facts == facts and each.export.fits(tensors)):
                self._variants.remove(each)
                self._variants.insert(0, each)
                return each
        began, variant = time.perf_counter(), _Variant(kind, None)
        self._variants[:] = [variant, *self._variants[: _KEPT_EXPORTS - 1]]
        try:
            variant.export = self._export(tensors, skeleton)
        except BaseException as error:
            if _is_strict() or not isinstance(error, Exception):
                self._variants.remove(variant)
            raise
        # A first call may fill in a configuration or a cache.
        variant.kind, variant.facts = self._kind(tensors, skeleton), self._facts()
        if because := verification.obstacle(self._module):
            self._warn_once(f"The export is not checked against PyTorch, because {because}.")
        else:
            variant.verifier = Verifier(self._module, self._call, variant.export, skeleton)
        gc.collect()  # The trace is large, and full of cycles.
        self.exports += 1
        save_export(self._options, variant.export.model, self.exports)
        if self._options.log_level <= LogLevel.INFO:
            print(
                f"Export {self.exports} took {time.perf_counter() - began:.1f} s.", file=sys.stderr
            )
        if self.exports == _KEPT_EXPORTS + 1:
            warnings.warn(
                f"The module has been exported {self.exports} times. A Python value among its "
                "arguments, attributes or globals keeps changing, or its code depends on a size. "
                "Pass such a value as a tensor.",
                stacklevel=2,
            )
        return variant

    def _kind(self, tensors: list[Tensor], skeleton: trees.Skeleton) -> object:
        forms = [(tensor.dim(), widened(tensor.dtype)) for tensor in tensors]
        return skeleton, forms, settings_of(self._module)

    def _facts(self) -> dict[str, object]:
        return State(self._module, self._reads(), by_contents=True).facts

    def _export(self, tensors: list[Tensor], skeleton: trees.Skeleton) -> Export:
        self._facts()  # It refuses what cannot be compared.
        try:
            return export(self._module, self._call, tensors, skeleton)
        except Exception as error:
            writes = any(isinstance(each, WriteError) for each in (error, error.__cause__))
            if not (writes and fill_caches(self._module, self._call, tensors, skeleton)):
                raise
        return export(self._module, self._call, tensors, skeleton)

    def _steps(self, variant: _Variant, exported: Export, tensors: list[Tensor]) -> Steps:
        named = dict(self._module.named_parameters(remove_duplicate=False))
        given: dict[str, Tensor] = {name: named[path_of(name)] for name in exported.parameters}
        given |= zip(exported.arguments, tensors, strict=True)
        wanted = frozenset(name for name, tensor in given.items() if tensor.requires_grad)
        # A small model would be one stage, and so be gathered or recomputed all at once.
        by_layer = self._recomputes() or borrowing.is_sharded(self._module)
        lists = [len(each) for each in self._module.modules() if isinstance(each, ModuleList)]
        least = max(lists, default=1) + 2 if by_layer else 1
        compute = self._compute([*named.values(), *tensors])
        if (key := (wanted, least, compute)) not in variant.steps:
            variant.steps[key] = Steps(exported, wanted, least, compute)
            for notice in variant.steps[key].notices:
                self._warn_once(notice)
        return variant.steps[key]

    def _compute(self, tensors: list[Tensor]) -> Compute:
        """By default, where the module lies. Scaling the loss is left to PyTorch's `GradScaler`."""
        like = next((each for each in tensors if each.is_floating_point()), torch.empty(()))
        place = like.device
        devices = self._devices or (device_named(str(place)),)
        casts = torch.is_autocast_enabled(place.type)
        dtype = torch.get_autocast_dtype(place.type) if casts else like.dtype
        return Compute(devices, self._precision or _PRECISIONS.get(dtype, "fp32"))

    def _recomputes(self) -> bool:
        asked = (
            vars(each).get("gradient_checkpointing") is True for each in self._module.modules()
        )
        return self._recompute or any(asked)

    def _fall_back(self, error: Exception) -> None:
        cause = f"{type(self._module).__name__} cannot run on onnxruntime: {_cause_of(error)}"
        if _is_strict():
            raise OnnxTrainError(f"{cause}\nUnset {POLICY} to run it on PyTorch.") from error
        is_new = self._warn_once(f"{cause}\nPyTorch runs it instead.")
        if is_new and self._options.log_level < LogLevel.INFO:
            traceback.print_exception(error)

    def _warn_once(self, message: str) -> bool:
        if is_new := message not in self._warned:
            self._warned.add(message)
            warnings.warn(message, stacklevel=3)
        return is_new


def _is_strict() -> bool:
    return "FALLBACK_DISABLE" in os.environ.get(POLICY, "")


def _cause_of(error: BaseException) -> str:
    while error.__cause__ and not isinstance(error, OnnxTrainError):
        error = error.__cause__
    if isinstance(error, OnnxTrainError):
        return " ".join(str(error).split())[:400].rstrip(".") + "."
    line = next(iter(str(error).strip().splitlines()), "")[:200].rstrip(".")
    if type(error).__name__ == "GuardOnDataDependentSymNode":
        return "its Python code depends on the values in a tensor."
    return f"{type(error).__name__}: {line}."
