"""Cases for branches, loops and sequences, each of which takes a few nodes."""

import functools
from dataclasses import dataclass, field

import graphs
import numpy as np
import onnx
from graphs import node
from onnx import helper, numpy_helper

from rule_cases.case import Case, Const, ints, normal

_TYPES = {"step": onnx.TensorProto.INT64, "going": onnx.TensorProto.BOOL}


@dataclass
class Several(Case):
    """`nodes` read the inputs as x0, x1, ... and hold the operator."""

    nodes: list = field(default_factory=list)

    def model(self, shapes="static"):
        stored = {f"x{i}": a.array for i, a in enumerate(self.inputs) if isinstance(a, Const)}
        return graphs.model(
            self.nodes, self.feeds, self.outputs, stored, opset=self.opset, shapes=shapes
        )


def body(inputs, outputs, *nodes, **stored):
    """`h:2` declares a float tensor of rank 2. `step` and `going` are a loop's own inputs."""

    def declared(entry):
        name, _, rank = entry.partition(":")
        if dtype := _TYPES.get(name.rstrip("_")):
            return helper.make_tensor_value_info(name, dtype, [])
        if rank == "sequence":
            return helper.make_tensor_sequence_value_info(name, onnx.TensorProto.FLOAT, None)
        shape = [None] * int(rank) if rank else None
        return helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, shape)

    starts, ends = ([declared(e) for e in names.split(",") if e] for names in (inputs, outputs))
    weights = [numpy_helper.from_array(np.asarray(a), name) for name, a in stored.items()]
    return helper.make_graph(nodes, "body", starts, ends, weights)


def _case(operator, note, inputs, *nodes, outputs="y"):
    return Several(operator, inputs, outputs=outputs, note=note, nodes=list(nodes))


def _small(*shape):
    return normal(*shape) / 2


def _branch(taken):
    then = body(
        "", "a,b", node("MatMul", "x1,x2", "m"), node("Tanh", "m", "a"), node("Identity", "x1", "b")
    )
    other = body(
        "", "c,d", node("Mul", "x1,k", "c"), node("Mul", "x3,x3", "d"), k=normal(4, 2, 3)
    )  # fmt: skip
    choice = node("If", "x0", "y,z", then_branch=then, else_branch=other)
    inputs = [np.array(taken), _small(2, 3), _small(3, 4), normal(5)]
    return _case("If", str(taken), inputs, choice, outputs="y,z")


def _both_branches_read_everything():
    then, other = body("", "a", node("Mul", "x1,x2", "a")), body("", "b", node("Sub", "x1,x2", "b"))
    choice = node("If", "x0", then_branch=then, else_branch=other)
    return _case("If", "broadcast", [np.array(True), normal(2, 3), normal(3)], choice)


def _never_static(case, shapes="dynamic"):
    return Several.model(case, "dynamic" if shapes == "static" else shapes)


def _ranks_differ(width):
    """How PyTorch exports `squeeze` of an axis whose size is not fixed."""
    then = body("", "a", node("Squeeze", "x0,x1", "a"))
    other = body("", "b", node("Transpose", "x0", "t", perm=[1, 0]), node("Tanh", "t", "b"))
    case = _case(
        "If",
        f"ranks differ, width {width}",
        [normal(3, width), Const(ints(1)), Const(ints(3) if width == 1 else ints(width, 3))],
        node("Shape", "x0", "size", start=1),
        node("Equal", "size,x1", "single"),
        node("If", "single", "chosen", then_branch=then, else_branch=other),
        node("Reshape", "chosen,x2", "fixed"),
        node("Mul", "fixed,fixed"),
    )
    # With static shapes, the runtime refuses the branch that would not be taken.
    case.model = functools.partial(_never_static, case)
    return case


def _einsum_in_a_body():
    """The first operand's size of 1 is not the result's, whatever ONNX infers."""
    product = node("Einsum", "x1,x2", "e", equation="ij,ij->ij")
    then = body("", "a", product, node("Add", "e,x1", "s"), node("ReduceSum", "s", "a"))
    other = body("", "b", node("ReduceSum", "x2", "b"))
    choice = node("If", "x0", then_branch=then, else_branch=other)
    return _case("If", "Einsum", [np.array(True), normal(1, 3), normal(2, 3)], choice)


def _recurrence(note, count, condition, limit=9, outputs="y,z"):
    step = body(
        "step,going,h",
        "going_,next,seen",
        node("MatMul", "h,x3", "m"),
        node("Gather", "x4,step", "row"),
        node("Sum", "m,row,bias", "s"),
        node("Tanh", "s", "next"),
        node("Mul", "next,h", "seen"),
        node("Less", "step,limit", "going_"),
        bias=normal(3),
        limit=np.int64(limit),
    )
    inputs = [count, condition, _small(2, 3), _small(3, 3), _small(4, 3)]
    names = ",".join("" if a is None else f"x{i}" for i, a in enumerate(inputs[:3]))
    return _case("Loop", note, inputs, node("Loop", names, "y,z", body=step), outputs=outputs)


def _growing():
    step = body(
        "step,going,h",
        "going_,next",
        node("Identity", "going", "going_"),
        node("Mul", "h,x2", "m"),
        node("Tanh", "m", "t"),
        node("Concat", "t,h", "next", axis=0),
    )
    inputs = [np.int64(3), _small(1, 2), _small(2)]
    return _case("Loop", "growing state", inputs, node("Loop", "x0,,x1", body=step))


def _swapping():
    """`b` starts as a constant, and its last value is not used."""
    step = body(
        "step,going,a,b",
        "going_,c,d",
        node("Identity", "going", "going_"),
        node("Tanh", "b", "c"),
        node("Mul", "a,x1", "d"),
    )
    inputs = [np.int64(4), normal(3), Const(normal(3))]
    return _case("Loop", "swapped states", inputs, node("Loop", "x0,,x1,x2", "y,z", body=step))


def _nested():
    inner = body(
        "step_,going__,g",
        "going___,tanh",
        node("Identity", "going__", "going___"),
        node("Mul", "g,x2", "m"),
        node("Sum", "m,h,shift", "s"),
        node("Tanh", "s", "tanh"),
    )
    step = body(
        "step,going,h",
        "going_,next",
        node("Identity", "going", "going_"),
        node("Equal", "step,one", "second"),
        node(
            "If",
            "second",
            "next",
            then_branch=body("", "a", node("Mul", "h,x1", "a")),
            else_branch=body("", "b", node("Loop", "step,,h", "b", body=inner)),
        ),
        one=np.int64(1),
        shift=normal(3),
    )
    inputs = [np.int64(4), _small(2, 3), _small(3)]
    return _case("Loop", "nested", inputs, node("Loop", "x0,,x1", body=step))


def _appending():
    step = body(
        "step,going,h,list:sequence",
        "going_,next,longer:sequence",
        node("Identity", "going", "going_"),
        node("SequenceAt", "rows,step", "row"),
        node("Mul", "h,row", "m"),
        node("Tanh", "m", "next"),
        node("SequenceInsert", "list,next", "longer"),
    )
    return _case(
        "Loop",
        "appending to a sequence",
        [np.int64(3), normal(2), normal(3, 2)],
        node("SplitToSequence", "x2", "rows", keepdims=0),
        helper.make_node("SequenceEmpty", [], ["empty"]),
        node("Loop", "x0,,x1,empty", "last,all", body=step),
        node("ConcatFromSequence", "all", axis=0, new_axis=1),
    )


def _scan(first, second, **attributes):
    step = body(
        "h:2,a:2,b:1",
        "next:2,seen:2,square:1",
        node("MatMul", "h,x3", "m"),
        node("Sum", "m,a,b", "s"),
        node("Tanh", "s", "next"),
        node("Mul", "next,h", "seen"),
        node("Mul", "b,b", "square"),
    )
    scan = node("Scan", "x0,x1,x2", "y,z,w", body=step, num_scan_inputs=2, **attributes)
    inputs = [_small(2, 3), _small(*first), _small(*second), _small(3, 3)]
    return _case("Scan", " ".join(attributes) or "plain", inputs, scan, outputs="y,z,w")


def _position(value):
    return Const(np.int64(value))


def _pair():
    return node("SequenceConstruct", "x0,x1", "pair")


def _joined(name="s"):
    return node("ConcatFromSequence", name, axis=-1)


def _parts():
    return [normal(2, 3), normal(2, 1)]


def _split(note, sizes, **attributes):
    return _case(
        "SplitToSequence",
        note,
        [normal(2, 5), _position(1), _position(-1), *sizes],
        node("SplitToSequence", "x0,x3" if sizes else "x0", "s", axis=1, **attributes),
        node("SequenceAt", "s,x1"),
        node("SequenceAt", "s,x2", "z"),
        outputs="y,z",
    )


def _insert(*position):
    insert = node("SequenceInsert", "pair,x2,x3" if position else "pair,x2", "s")
    inputs = [*_parts(), normal(2, 2), *map(_position, position)]
    return _case("SequenceInsert", str(position), inputs, _pair(), insert, _joined())


def _erase(*position):
    three = node("SequenceConstruct", "x0,x1,x0", "three")
    erase = node("SequenceErase", "three,x2" if position else "three", "s")
    inputs = [*_parts(), *map(_position, position)]
    return _case("SequenceErase", str(position), inputs, three, erase, _joined())


def _optional(operator):
    nodes = node("Optional", "x0", "o"), node("OptionalGetElement", "o", "x"), node("Tanh", "x")
    return _case(operator, "", [normal(2, 3)], *nodes)


CASES = [
    _both_branches_read_everything(),
    _branch(True),
    _branch(False),
    _ranks_differ(1),
    _ranks_differ(2),
    _einsum_in_a_body(),
    _recurrence("counted", np.int64(4), None),
    _recurrence("early exit", np.int64(4), np.array(True), limit=1),
    _recurrence("while", None, np.array(True), limit=2),
    _recurrence("no steps", np.int64(4), np.array(False), outputs="y"),
    _growing(),
    _swapping(),
    _nested(),
    _appending(),
    _scan((4, 2, 3), (4, 3)),
    _scan((4, 2, 3), (4, 3), scan_input_directions=[1, 0], scan_output_directions=[0, 1]),
    _scan((2, 4, 3), (3, 4), scan_input_axes=[1, -1], scan_output_axes=[-1, 1]),
    _case("SequenceConstruct", "", _parts(), _pair(), _joined("pair")),
    _case("ConcatFromSequence", "", _parts(), _pair(), _joined("pair")),
    _case(
        "ConcatFromSequence",
        "stack",
        [normal(2, 3), normal(2, 3)],
        _pair(),
        node("ConcatFromSequence", "pair", axis=-1, new_axis=1),
    ),
    _case(
        "SequenceAt",
        "",
        [normal(3, 2), _position(-2)],
        node("SplitToSequence", "x0", "s"),
        node("SequenceAt", "s,x1"),
    ),
    _split("unbind", [], keepdims=0),
    _split("chunks", [_position(2)]),
    _split("sizes", [Const(ints(1, 3, 1))]),
    _insert(),
    _insert(0),
    _insert(-1),
    _erase(),
    _erase(-3),
    _optional("Optional"),
    _optional("OptionalGetElement"),
]
