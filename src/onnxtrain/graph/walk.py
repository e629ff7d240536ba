"""Questions about how nodes depend on each other."""

from collections.abc import Collection, Container, Iterable, Iterator, Sequence

import onnx_ir as ir

MICROSOFT = "com.microsoft"
INTERNAL = "onnxtrain"
"""The domain of our own operators. Only our CPU sessions see any, and those have kernels."""
OWN_STAGE = "own_stage"
"""In a node's `meta`: neighbours with the same value there form a stage, with no other node."""
DETACH = f"{INTERNAL}.Detach"
"""Passes its input on, and takes no gradient."""


def operator_of(node: ir.Node) -> str:
    """`Add` in the standard domain, `com.microsoft.MatMulNBits` in another."""
    return f"{node.domain}.{node.op_type}" if node.domain else node.op_type


def label_of(node: ir.Node) -> str:
    """How a message names a node."""
    return f'node "{node.name}"' if node.name else f'the node that makes "{node.outputs[0].name}"'


def bodies(node: ir.Node) -> list[ir.Graph]:
    return [a.value for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]


def reads(node: ir.Node) -> list[ir.Value]:
    """The node's inputs, then the outer values that its subgraphs use."""
    return [value for value in node.inputs if value is not None] + captured(node)


def captured(node: ir.Node) -> list[ir.Value]:
    """The outer values that the node's subgraphs use."""
    values: dict[ir.Value, None] = {}
    for body in bodies(node):
        used = [*(value for inner in body for value in reads(inner)), *body.outputs]
        local = {*body.inputs, *body.initializers.values(), *made_by(body)}
        values |= dict.fromkeys(value for value in used if value not in local)
    return list(values)


def made_by(nodes: Iterable[ir.Node]) -> Iterator[ir.Value]:
    return (value for node in nodes for value in node.outputs if value.name)


def before_copies(value: ir.Value | None) -> ir.Value | None:
    """What a chain of `Identity` nodes copies, or else the value itself."""
    while value is not None and (node := value.producer()) and node.op_type == "Identity":
        value = node.inputs[0]
    return value


def nodes_for(
    outputs: Iterable[ir.Value], given: Container[ir.Value] = (), pace: Iterable[ir.Node] = ()
) -> list[ir.Node]:
    """The nodes that compute `outputs` from `given` values, in an order that can run.

    Nodes in `pace` keep their order, and each of the others runs as late as it can.
    """
    needed = _depth_first([_source(value, given) for value in outputs], given)
    paced = [node for node in pace if node in needed]
    return list(_depth_first([*paced, *needed], given) if paced else needed)


def needed_by_name(nodes: Sequence[ir.Node], outputs: Iterable[ir.Value]) -> list[ir.Node]:
    """Those of the nodes that the outputs depend on, where values are joined by name."""
    wanted, kept = {value.name for value in outputs}, []
    for node in reversed(nodes):
        if any(value.name in wanted for value in node.outputs):
            wanted.update(value.name for value in reads(node))
            kept.append(node)
    return kept[::-1]


def free_values(nodes: Collection[ir.Node], outputs: Iterable[ir.Value] = ()) -> list[ir.Value]:
    """What the nodes and outputs use but do not make, in order of first use."""
    made = set(made_by(nodes))
    used = [*(value for node in nodes for value in reads(node)), *outputs]
    return list(dict.fromkeys(value for value in used if value not in made))


def downstream(nodes: Iterable[ir.Node], sources: Iterable[ir.Value]) -> set[ir.Value]:
    """The sources and every value computed from one."""
    reached = set(sources)
    for node in nodes:
        if not reached.isdisjoint(reads(node)):
            reached.update(node.outputs)
    return reached


def _source(value: ir.Value, given: Container[ir.Value]) -> ir.Node | None:
    return None if value in given else value.producer()


def _depth_first(roots: list[ir.Node | None], given: Container[ir.Value]) -> dict[ir.Node, None]:
    # A stack, because deep graphs would overflow Python's own.
    done: dict[ir.Node, None] = {}
    stack = [(node, False) for node in reversed(roots)]
    while stack:
        node, ready = stack.pop()
        if node is None or node in done:
            continue
        if ready:
            done[node] = None
        else:
            stack.append((node, True))
            stack += [(_source(value, given), False) for value in reversed(reads(node))]
    return done
