"""One call of a module as an ONNX graph, for any sizes that the trace did not depend on."""

import contextlib
import io
import logging
import operator
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import onnx_ir as ir
import torch
from torch.fx.experimental import _config as shape_options

from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph import editing
from onnxtrain.graph.storage import name_of
from onnxtrain.graph.walk import before_copies
from onnxtrain.torch import custom_functions, tracing, trees
from onnxtrain.torch.meta_copy import meta_copy_of, widened
from onnxtrain.torch.state import State, version_of
from onnxtrain.torch.translations import TRANSLATIONS

Call = Callable[..., Any]
"""Takes the module, and then the arguments."""

_OPSET = 21
_ROWS = 3
_PREFIX = "module."


class WriteError(OnnxTrainError):
    """The call leaves something behind that a graph would not."""


@dataclass(frozen=True)
class Export:
    """The graph's inputs are the arguments' tensors, then parameters and buffers by their names."""

    model: ir.Model
    arguments: list[str]
    parameters: list[str]
    buffers: list[str]
    results: list[str]
    updates: dict[str, str]
    """The output that holds each changed buffer's new value."""
    skeleton: trees.Skeleton
    fits: Callable[[Sequence[torch.Tensor]], bool]


class _Flat(torch.nn.Module):
    """Tensors in and tensors out. The last results are the buffers."""

    def __init__(self, module: torch.nn.Module, call: Call, skeleton: trees.Skeleton) -> None:
        super().__init__()
        self.module, found = module, list[trees.Skeleton]()
        self.skeleton = lambda: found[-1]

        # A closure, because the exporter puts attributes back as they were.
        def run(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
            given, before = trees.rebuild(skeleton, tensors), State(module, by_contents=False)
            versions = [tensor._version for tensor in tensors]
            with tracing.for_training():
                results, shape = trees.flatten(call(module, *given[0], **given[1]))
            left, structure = trees.flatten(given)
            is_same = structure == skeleton and all(map(operator.is_, left, tensors))
            if not is_same or versions != [tensor._version for tensor in tensors]:
                raise OnnxTrainError("`forward` changes its arguments, as it does to fill a cache")
            if changed := before.first_change(State(module, by_contents=False)):
                raise WriteError(f"`forward` changes {changed}, which is not a buffer")
            found.append(shape)
            # The exporter renames a weight or an input that is also an output.
            own = set(map(id, [*module.parameters(), *module.buffers(), *tensors]))
            results = [each.clone() if id(each) in own else each for each in results]
            return [*results, *(buffer.clone() for buffer in module.buffers())]

        self.run = run

    def forward(self, *tensors: torch.Tensor) -> list[torch.Tensor]:
        return self.run(list(tensors))


def export(
    module: torch.nn.Module, call: Call, tensors: Sequence[torch.Tensor], skeleton: trees.Skeleton
) -> Export:
    shapes = [tuple(tensor.shape) for tensor in tensors]
    # A size of 1 may be a small batch's, and then the trace should hold for others too. Or it is
    # there to broadcast, and must be fixed. Only trying tells.
    hopeful = shapes if any(1 in shape for shape in shapes) else None
    if {shape[0] for shape in shapes if shape} == {1}:
        hopeful = [shape and (_ROWS, *shape[1:]) for shape in shapes]

    def attempt(sizes: Sequence[Sequence[int]], fixes_ones: bool) -> Export:
        samples = tuple(map(_sample, sizes, (tensor.dtype for tensor in tensors)))
        before = State(module, by_contents=False, undoable=True)
        try:
            return _export(meta_copy_of(module), call, samples, skeleton, fixes_ones)
        finally:
            before.restore()  # The copy shares the objects in its attributes, and all globals.

    with contextlib.suppress(Exception):  # The second attempt shows any true fault.
        if hopeful and (found := attempt(hopeful, fixes_ones=False)).fits(tensors):
            return found
    return attempt(shapes, fixes_ones=True)


def _export(
    meta_copy: torch.nn.Module,
    call: Call,
    samples: tuple[torch.Tensor, ...],
    skeleton: trees.Skeleton,
    fixes_ones: bool,
) -> Export:
    flat = _Flat(meta_copy, call, skeleton)
    sizes = tuple(
        {
            axis: torch.export.Dim.AUTO
            for axis, n in enumerate(each.shape)
            if n != 1 or not fixes_ones
        }
        for each in samples
    )
    # The option keeps a size of 1 in the samples from being taken for a fixed one.
    with _as_in_a_plain_script(), shape_options.patch(backed_size_oblivious=True):  # type: ignore[attr-defined]
        with custom_functions.traced_through():
            traced = torch.export.export(flat, samples, dynamic_shapes=(sizes,) if sizes else None)
        options: Any = {"opset_version": _OPSET, "optimize": False, "verbose": False}
        program = torch.onnx.export(traced, custom_translation_table=TRANSLATIONS, **options)
        assert program is not None
        fits = _guard(traced)  # Only now, since taking operators apart may fix more sizes.
        if changed := program.exported_program.graph_signature.parameters_to_mutate:  # type: ignore[union-attr]
            raise OnnxTrainError(f"`forward` changes the parameter {next(iter(changed.values()))}")
        graph = program.model.graph
        arguments = list(map(name_of, graph.inputs))
        parameters = _as_inputs(graph, meta_copy.named_parameters(remove_duplicate=False))
        buffers = _as_inputs(graph, meta_copy.named_buffers(remove_duplicate=False))
        program.optimize()  # Only now, or it would fold the blank weights in.
    graph, names = program.model.graph, [name for name, _ in meta_copy.named_buffers()]
    count = len(graph.outputs) - len(names)
    updates = {
        name: value
        for name, value in zip(names, graph.outputs[count:], strict=True)
        if before_copies(value) is not buffers.get(name)
    }
    results = graph.outputs[:count]
    editing.set_outputs(graph, [*results, *updates.values()])
    editing.prune(graph)
    for value in [*parameters.values(), *buffers.values()]:
        if not value.uses() and not value.is_graph_output():
            graph.inputs.remove(value)
    return Export(
        program.model,
        arguments,
        [name_of(value) for value in parameters.values() if value.is_graph_input()],
        [name_of(value) for value in buffers.values() if value.is_graph_input()],
        list(map(name_of, results)),
        {name: name_of(value) for name, value in updates.items()},
        flat.skeleton(),
        fits,
    )


def path_of(input_name: str) -> str:
    """A parameter's or buffer's name in the module."""
    return input_name.removeprefix(_PREFIX)


def _sample(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    blank = torch.empty(shape, dtype=widened(dtype))
    return blank.requires_grad_(blank.is_floating_point())


def _as_inputs(graph: ir.Graph, named: Iterator[tuple[str, torch.Tensor]]) -> dict[str, ir.Value]:
    """A tied tensor becomes one input, under the first of its names."""
    first: dict[int, str] = {}
    inputs: dict[str, ir.Value] = {}
    for name, tensor in named:
        own = first.setdefault(id(tensor), name)
        if (stored := graph.initializers.pop(_PREFIX + name, None)) is None:
            continue
        if own not in inputs:
            inputs[own] = ir.val(_PREFIX + own, type=stored.type, shape=ir.Shape(tensor.shape))
            graph.inputs.append(inputs[own])
        stored.replace_all_uses_with(inputs[own], replace_graph_outputs=True)
    return inputs


def _guard(traced: torch.export.ExportedProgram) -> Callable[[Sequence[torch.Tensor]], bool]:
    """Whether other arguments have sizes for which the code would have run the same way.

    Nor may a tensor have been written to that the graph holds as a constant.
    """
    constants = [each for each in traced.constants.values() if isinstance(each, torch.Tensor)]
    versions = list(map(version_of, constants))
    names = set(traced.graph_signature.user_inputs)
    nodes = [node for node in traced.graph.nodes if node.op == "placeholder" and node.name in names]
    sizes = [size for node in nodes for size in node.meta["val"].shape]
    symbols = [size for size in sizes if isinstance(size, torch.SymInt)]
    fixed = {index: size for index, size in enumerate(sizes) if isinstance(size, int)}
    env = symbols[0].node.shape_env if symbols else None
    code = env and env.produce_guards_expression(symbols, ignore_static=False)
    evaluate = env and type(env)().evaluate_guards_expression

    def fits(tensors: Sequence[torch.Tensor]) -> bool:
        if versions != list(map(version_of, constants)):
            return False
        given = [size for tensor in tensors for size in tensor.shape]
        if any(given[index] != size for index, size in fixed.items()):
            return False
        free = [size for index, size in enumerate(given) if index not in fixed]
        return not code or not evaluate or bool(evaluate(code, free))

    return fits


@contextlib.contextmanager
def _as_in_a_plain_script() -> Iterator[None]:
    """With gradients on and autocast off, whatever the caller has; and without the chatter."""
    disabled = logging.root.manager.disable
    logging.disable(logging.ERROR)
    try:
        with (
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            torch.random.fork_rng(devices=()),
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(disabled)
