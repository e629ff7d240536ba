"""Building the body of an `If`, a `Loop` or a `Scan`."""

from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxtrain.graph.editing import detach
from onnxtrain.graph.expression import INT64, Builder, Tensor, new_name
from onnxtrain.graph.walk import free_values, made_by, nodes_for


class Body(Builder):
    """Collects nodes that may read outer values, and any value of the `source` body.

    The finished graph computes again, under new names, what it needs of the source.
    """

    def __init__(self, opset: int, source: ir.Graph | None = None) -> None:
        self._source = source
        self._copied = [] if source is None else list(source)
        super().__init__(opset, [*free_values(self._copied), *made_by(self._copied)])

    def read(self, outer: Tensor | ir.Value) -> Tensor:
        return Tensor(self, outer.value if isinstance(outer, Tensor) else outer)

    def parameter(self, type_: ir.TypeProtocol | None, shape: ir.Shape | None = None) -> Tensor:
        return self.read(ir.val(new_name("input"), type=type_, shape=shape))

    def loop_inputs(self) -> tuple[Tensor, Tensor]:
        """The number of the step and the condition, with which a loop's body starts."""
        step, going = (
            self.parameter(ir.TensorType(t), ir.Shape([])) for t in (INT64, ir.DataType.BOOL)
        )
        return step, going

    def nodes_for(self, outputs: Sequence[Tensor]) -> list[ir.Node]:
        values = [tensor.value for tensor in outputs]
        return nodes_for(values, set(free_values([*self._copied, *self.nodes], values)))

    def finish(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        bound: Mapping[ir.Value, Tensor] | None = None,
    ) -> ir.Graph:
        """`bound` gives values to those inputs of the source that are not among `inputs`."""
        bound = bound or {}
        made = set(made_by([*self._copied, *self.nodes]))
        results: list[Tensor] = []
        for tensor in outputs:  # Each output must come from a node of its own.
            while tensor.value not in made:
                tensor = self.read(tensor).op("Identity")
                if all(tensor.value is not result.value for result in results):
                    made.add(tensor.value)
            made.remove(tensor.value)
            results.append(tensor)
        nodes = self.nodes_for(results)
        free = free_values(nodes)
        first = self.nodes_for([bound[value] for value in free if value in bound])
        nodes = list(dict.fromkeys([*first, *nodes]))
        constants = [
            value
            for value in free_values(nodes)
            if value.const_value is not None and value.graph in (None, self._source)
        ]
        aliases = {value: tensor.value for value, tensor in bound.items()}
        starts, ends = ([tensor.value for tensor in each] for each in (inputs, results))
        graph = _copy(starts, constants, nodes, ends, aliases, {})
        detach(self.nodes)
        return graph


def control(
    builder: Builder, op_type: str, inputs: Sequence[Tensor], **graphs: ir.Graph
) -> list[Tensor]:
    """An `If`, or a `Loop` that stacks nothing, whose outputs have types but no shapes.

    `emit` would infer every shape in the bodies again, and again for each level of nesting.
    """
    results = list(next(iter(graphs.values())).outputs)[op_type == "Loop" :]
    made = [ir.Value(name=new_name(op_type), type=result.type) for result in results]
    values = [tensor.value for tensor in inputs]
    builder.nodes.append(ir.node(op_type, values, graphs, outputs=made, name=made[0].name))
    return [Tensor(builder, value) for value in made]


def empty_sequence(builder: Builder, dtype: ir.DataType) -> Tensor:
    return builder.emit("SequenceEmpty", [], dtype=int(dtype))[0]


def _copy(
    inputs: Sequence[ir.Value],
    constants: Sequence[ir.Value],
    nodes: Sequence[ir.Node],
    outputs: Sequence[ir.Value],
    aliases: Mapping[ir.Value, ir.Value],
    copies: dict[ir.Value, ir.Value],
) -> ir.Graph:
    def define(value: ir.Value) -> ir.Value:
        name, tensor = value.name and new_name("inner"), value.const_value
        if tensor is not None:  # Naming a value renames its tensor, which the source still holds.
            held = tensor
            tensor = ir.LazyTensor(
                lambda: held, held.dtype, ir.Shape(held.shape.numpy()), name=name
            )
        copies[value] = ir.Value(name=name, type=value.type, shape=value.shape, const_value=tensor)
        return copies[value]

    def find(value: ir.Value) -> ir.Value:
        value = aliases.get(value, value)
        return copies.get(value, value)

    def attribute(old: ir.Attr) -> ir.Attr:
        if old.type != ir.AttributeType.GRAPH:
            return old
        body = old.as_graph()
        stored = list(body.initializers.values())
        return ir.AttrGraph(
            old.name, _copy(body.inputs, stored, list(body), body.outputs, aliases, copies)
        )

    starts, stored = list(map(define, inputs)), list(map(define, constants))
    made = [
        ir.Node(
            node.domain,
            node.op_type,
            [None if value is None else find(value) for value in node.inputs],
            list(map(attribute, node.attributes.values())),
            outputs=list(map(define, node.outputs)),
            name=new_name(node.name or node.op_type),
        )
        for node in nodes
    ]
    ends = list(map(find, outputs))
    unnamed = [value for node in made for value in node.outputs if not value.name]
    graph = ir.Graph(starts, ends, nodes=made, initializers=stored, name=new_name("body"))
    for value in unnamed:  # An output that is left out stays so.
        value.name = ""
    return graph
