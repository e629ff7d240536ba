"""One form for every file, so that rules need not know how an exporter spelled things."""

import itertools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence

import onnx
import onnx_ir as ir

from onnxtrain.errors import OnnxTrainError
from onnxtrain.graph import editing, old_forms
from onnxtrain.graph.dims import Dim, fresh_symbol
from onnxtrain.graph.inference import annotate, infer
from onnxtrain.graph.storage import flatten, name_of, set_contents, tensor_of
from onnxtrain.graph.walk import bodies, made_by

OPSET = 21
"""Older graphs are converted to this opset."""

_HIDDEN = "hidden.from.converter"
_OLD = "awaiting.an.equivalent"


def lift_constants(model: ir.Model) -> None:
    """Make an initializer of each `Constant` node, in the main graph if it may be a weight."""
    model.ir_version = max(model.ir_version, 4)  # Before it, initializers had to be inputs too.
    for graph in model.graphs():
        for node in list(graph):
            output = node.outputs[0] if node.op_type == "Constant" else None
            if output is None or output.is_graph_output() or "sparse_value" in node.attributes:
                continue
            tensor = ir.convenience.get_const_tensor(output)
            assert tensor is not None
            value = ir.val(output.name, tensor.dtype, tensor.shape.numpy(), const_value=tensor)
            output.replace_all_uses_with(value)
            graph.remove(node, safe=True)
            graph.register_initializer(value)
    _lift_inner_weights(model.graph)


def _lift_inner_weights(graph: ir.Graph) -> None:
    """Weights that a branch or a loop holds move to the main graph, where they can be trained."""
    inner = [
        value
        for body in graph.subgraphs()
        for value in body.initializers.values()
        if tensor_of(value).dtype.is_floating_point() and len(tensor_of(value).shape)
        if not (value.is_graph_input() or value.is_graph_output())
    ]
    if not inner:
        return
    names = Counter(
        value.name
        for each in (graph, *graph.subgraphs())
        for value in {*each.inputs, *each.initializers.values(), *made_by(each)}
    )
    for value in inner:
        assert value.graph is not None
        stem = name_of(value)
        del value.graph.initializers[stem]
        # Branches may each have a weight of the same name.
        if names[stem] > 1:
            value.name = next(name for n in itertools.count(1) if not names[name := f"{stem}.{n}"])
            names[value.name] += 1
        graph.register_initializer(value)


def normalise(
    model: ir.Model,
    variables: Collection[str] = (),
    shapes: Mapping[str, Sequence[Dim]] | None = None,
) -> ir.Model:
    """A copy at a recent opset, without functions, in which every value has a proven type.

    The weights named in `variables` become inputs. `shapes` vouches for the shapes of inputs.
    """
    origin = model.meta.get("origin")
    model = model.clone()
    model.opset_imports.setdefault("", OPSET)
    flatten(model)
    source_opset = editing.opset_of(model)
    if source_opset < OPSET:
        model = _upgraded(model)
    model.meta["origin"] = origin
    editing.allow_fused_operators(model)
    lift_constants(model)
    graph = model.graph
    for value in graph.inputs:
        # Exporters give one name to sizes that differ, so each input gets symbols of its own.
        if shapes and value.name in shapes:
            value.shape = ir.Shape(shapes[name_of(value)])
        elif value.shape is not None:
            dims = [d if isinstance(d, int) and d >= 0 else fresh_symbol() for d in value.shape]
            value.shape = ir.Shape(dims)
    for name, value in list(graph.initializers.items()):
        if value in graph.inputs:
            graph.inputs.remove(value)
        if name in variables:
            del graph.initializers[name]
            value.const_value = None
            graph.inputs.append(value)
    for node in graph.all_nodes():
        _make_exact(node)
    annotate(graph, editing.opset_of(model))
    if any(node.domain == _OLD for node in graph.all_nodes()):
        _replace_old_forms(graph, source_opset)
    return model


def _replace_old_forms(graph: ir.Graph, source_opset: int) -> None:
    for node in list(graph):
        for body in bodies(node):
            _replace_old_forms(body, source_opset)
        if node.domain != _OLD:
            infer(node, OPSET)
            continue
        node.domain = ""
        build = old_forms.equivalent(node, source_opset)
        assert build is not None
        editing.rewrite(node, build, OPSET)


def _make_exact(node: ir.Node) -> None:
    if node.op_type == "MatMulNBits":
        # Level 4 rounds activations to int8, which moves gradients by several percent.
        node.attributes.pop("accuracy_level", None)
    elif node.op_type == "GroupQueryAttention":
        # A window-sized cache cannot be empty, and training starts every row from nothing.
        node.attributes.pop("sliding_window_cache", None)


def _upgraded(model: ir.Model) -> ir.Model:
    # The converter copies its whole input, so it sees large weights as inputs only.
    graph = model.graph
    weights = {}
    for name, value in list(graph.initializers.items()):
        tensor = tensor_of(value)
        if tensor.size > 64:
            weights[name] = tensor
            del graph.initializers[name]
            value.const_value = None
            if value not in graph.inputs:
                graph.inputs.append(value)
    # It also refuses the operators that the runtime adds to the standard domain.
    model.opset_imports[_HIDDEN] = model.opset_imports[_OLD] = 1
    for node in graph.all_nodes():
        if old_forms.equivalent(node, editing.opset_of(model)):
            node.domain = _OLD
        elif not node.domain and not onnx.defs.has(node.op_type, editing.opset_of(model)):
            node.domain = _HIDDEN
    model.ir_version = max(model.ir_version, 4)
    try:
        proto = onnx.version_converter.convert_version(ir.serde.serialize_model(model), OPSET)
    except (RuntimeError, ValueError, onnx.shape_inference.InferenceError) as error:
        raise OnnxTrainError(
            f"The model's opset {editing.opset_of(model)} cannot be converted to {OPSET}: "
            f"{error}\nExport it again at a newer opset."
        ) from error
    model = ir.serde.deserialize_model(proto)
    del model.opset_imports[_HIDDEN], model.opset_imports[_OLD]
    for node in model.graph.all_nodes():
        node.domain = "" if node.domain == _HIDDEN else node.domain
    for value in model.graph.inputs:
        if value.name in weights:
            set_contents(value, weights[name_of(value)])
            model.graph.register_initializer(value)
    return model
