"""Random small graphs, each built twice: as ONNX nodes, and as PyTorch operations."""

import functools
import itertools

import graphs
import numpy as np
import torch
from hypothesis import strategies as st
from rule_cases.control import body

SIZES = st.sampled_from([2, 3, 1, 2, 3, 1, 4, 0])
MOST_ELEMENTS = 300

UNARY = {
    "Tanh": torch.tanh,
    "Sigmoid": torch.sigmoid,
    "Neg": torch.neg,
    "Erf": torch.erf,
    "Identity": torch.clone,
}
BINARY = {"Add": torch.add, "Sub": torch.sub, "Mul": torch.mul}


class RandomGraph:
    """Each `_add_...` method appends one operation on values that are already there, or new."""

    def __init__(self, draw):
        self.draw = draw
        self.nodes, self.inputs, self.weights, self.values = [], {}, {}, {}
        self.leaves, self.made = [], []
        self._random = np.random.default_rng(0)
        self._names = (f"v{index}" for index in itertools.count())
        self._leaf(draw(st.lists(SIZES, max_size=3)), stored=False)
        moves = [name for name in dir(self) if name.startswith("_add_")]
        for _ in range(draw(st.integers(2, 7))):
            getattr(self, self._pick(moves))(self._old())
        if not self.made:
            self._add_unary(self._old())
        self.outputs = list(dict.fromkeys([self.made[-1], *self._some(self.made)]))

    def model(self, shapes):
        outputs = ",".join(self.outputs)
        return graphs.model(self.nodes, self.inputs, outputs, self.weights, shapes=shapes)

    def __repr__(self):
        lines = [f"{n.output} = {n.op_type}{n.input}" for n in self.nodes]
        shapes = {name: tuple(value.shape) for name, value in self.values.items()}
        return "\n".join([*lines, f"{shapes}, inputs {list(self.inputs)}, outputs {self.outputs}"])

    def _pick(self, choices):
        return self.draw(st.sampled_from(list(choices)))

    def _some(self, choices):
        return self.draw(st.lists(st.sampled_from(choices), max_size=3))

    def _old(self, fits=lambda shape: True):
        small = [n for n, v in reversed(self.values.items()) if v.numel() <= MOST_ELEMENTS]
        names = [name for name in small if fits(self.values[name].shape)]
        return self._pick(names) if names else None

    def _leaf(self, shape, stored=None):
        name, array = next(self._names), self._random.normal(size=shape).astype(np.float32)
        stored = self.draw(st.booleans()) if stored is None else stored
        (self.weights if stored else self.inputs)[name] = array
        self.values[name] = torch.tensor(array, dtype=torch.float64, requires_grad=True)
        self.leaves.append(name)
        return name

    def _setting(self, contents, dtype=np.int64, fed=False):
        name = next(self._names)
        (self.inputs if fed else self.weights)[name] = np.array(contents, dtype)
        return name

    def _emit(self, operator, inputs, *results, **attributes):
        names = [next(self._names) for _ in results]
        self.nodes.append(graphs.node(operator, ",".join(inputs), ",".join(names), **attributes))
        self.values |= dict(zip(names, results, strict=True))
        self.made += names

    def _partner(self, x, widen=True):
        """A value that broadcasts with `x`. Unless `widen`, the result has the shape of `x`."""
        shape = self.values[x].shape

        def fits(other):
            pairs = zip(reversed(shape), reversed(other), strict=False)
            if widen:
                return all(a == b or 1 in (a, b) for a, b in pairs)
            return len(other) <= len(shape) and all(b in (a, 1) for a, b in pairs)

        if self.draw(st.booleans()):
            return self._old(fits)
        sizes = [self.draw(SIZES) if widen and s == 1 else self._pick([s, 1]) for s in shape]
        return self._leaf(sizes[self.draw(st.integers(0, len(sizes))) :])

    def _axis(self, x):
        rank = self.values[x].ndim
        return self.draw(st.integers(-rank, rank - 1)) if rank else None

    def _add_unary(self, x):
        operator = self._pick(UNARY)
        self._emit(operator, [x], UNARY[operator](self.values[x]))

    def _add_binary(self, x):
        operator, pair = self._pick(BINARY), self.draw(st.permutations([x, self._partner(x)]))
        self._emit(operator, pair, BINARY[operator](*map(self.values.get, pair)))

    _add_another_binary = _add_binary

    def _add_where(self, x):
        other = self._partner(x)
        mask = self._random.random(self.values[x].shape[-1:]) < 0.5
        result = torch.where(torch.tensor(mask), self.values[x], self.values[other])
        self._emit("Where", [self._setting(mask, bool, fed=True), x, other], result)

    def _add_product(self, x):
        a = self.values[x]
        if a.ndim:
            inner, columns = a.shape[-1], self.draw(SIZES)
            stack = [self._pick([size, 1]) for size in a.shape[:-2]]
            w = self._leaf(self._pick([[inner, columns], [*stack, inner, columns], [inner]]))
            self._emit("MatMul", [x, w], a @ self.values[w])

    def _add_sum(self, x):
        if (axis := self._axis(x)) is not None:
            keep = self.draw(st.booleans())
            # The runtime ignores a negative axis when it reduces an empty tensor.
            axis = axis if self.values[x].numel() else axis % self.values[x].ndim
            result = self.values[x].sum(axis, keepdim=keep)
            self._emit("ReduceSum", [x, self._setting([axis])], result, keepdims=int(keep))

    def _add_softmax(self, x):
        if (axis := self._axis(x)) is not None:
            self._emit("Softmax", [x], self.values[x].softmax(axis), axis=axis)

    def _add_transpose(self, x):
        if perm := self.draw(st.permutations(range(self.values[x].ndim))):
            self._emit("Transpose", [x], self.values[x].permute(perm), perm=perm)

    def _add_reshape(self, x):
        shape = self.draw(st.permutations([*self.values[x].shape, *self._pick([[], [1]])]))
        target = self._setting(shape, fed=self.draw(st.booleans()))
        self._emit("Reshape", [x, target], self.values[x].reshape(shape), allowzero=1)

    def _add_expand(self, x):
        other, shape = self._partner(x), next(self._names)
        self.nodes.append(graphs.node("Shape", other, shape))
        result = torch.broadcast_tensors(self.values[x], self.values[other].detach())[0]
        self._emit("Expand", [x, shape], result.clone())

    def _add_concat(self, x):
        if (axis := self._axis(x)) is not None:
            shape = list(self.values[x].shape)
            shape[axis] = self.draw(SIZES)
            parts = self.draw(st.permutations([x, self._leaf(shape), *self._pick([[], [x]])]))
            result = torch.cat([self.values[part] for part in parts], axis)
            self._emit("Concat", parts, result, axis=axis)

    def _add_split(self, x):
        if (axis := self._axis(x)) is not None:
            first = self.draw(st.integers(0, self.values[x].shape[axis]))
            sizes = [first, self.values[x].shape[axis] - first]
            parts = self.values[x].split(sizes, axis)
            self._emit("Split", [x, self._setting(sizes)], *parts, axis=axis)

    def _add_slice(self, x):
        if (axis := self._axis(x)) is not None:
            start, end = (self.draw(st.integers(-4, 4)) for _ in range(2))
            step = self._pick([1, 2])
            result = self.values[x].movedim(axis, 0)[start:end:step].movedim(0, axis)
            bounds = [self._setting([each]) for each in (start, end, axis, step)]
            self._emit("Slice", [x, *bounds], result)

    def _add_gather(self, x):
        if (axis := self._axis(x)) is not None and (size := self.values[x].shape[axis]):
            indices = self.draw(st.lists(st.integers(-size, size - 1), max_size=3))
            result = self.values[x].index_select(axis, torch.tensor(indices).long() % size)
            self._emit("Gather", [x, self._setting(indices, fed=True)], result, axis=axis)

    def _add_branch(self, x):
        other, taken = self._partner(x, widen=False), self.draw(st.booleans())
        a, b = next(self._names), next(self._names)
        branches = {
            "then_branch": body("", a, graphs.node("Mul", f"{x},{other}", a)),
            "else_branch": body("", b, graphs.node("Add", f"{x},{other}", b)),
        }
        result = (torch.mul if taken else torch.add)(self.values[x], self.values[other])
        self._emit("If", [self._setting(taken, bool, fed=True)], result, **branches)

    def _add_scan(self, x):
        """A running sum along an axis."""
        whole, axis = self.values[x], self._axis(x)
        if axis is None or not whole.numel():
            return
        start, backwards = self._leaf(whole.select(axis, 0).shape), self.draw(st.booleans())
        h, part, after, seen = itertools.islice(self._names, 4)
        declared = [f"{name}:{whole.ndim - 1}" for name in (h, part, after, seen)]
        nodes = graphs.node("Add", f"{h},{part}", after), graphs.node("Neg", after, seen)
        sums = (whole.flip(axis) if backwards else whole).cumsum(axis)
        sums = sums + self.values[start].unsqueeze(axis)
        self._emit(
            "Scan",
            [start, x],
            sums.select(axis, -1),
            -sums,
            body=body(",".join(declared[:2]), ",".join(declared[2:]), *nodes),
            num_scan_inputs=1,
            scan_input_axes=[axis],
            scan_output_axes=[axis],
            scan_input_directions=[int(backwards)],
        )

    def _add_sequence(self, x):
        if (axis := self._axis(x)) is not None and self.values[x].numel():
            parts = next(self._names)
            self.nodes.append(graphs.node("SplitToSequence", x, parts, axis=axis, keepdims=0))
            self._emit("SequenceAt", [parts, self._setting(-1)], self.values[x].select(axis, -1))
            stacked = self.values[x].movedim(axis, 0)
            self._emit("ConcatFromSequence", [parts], stacked, axis=0, new_axis=1)

    def _add_loop(self, x):
        other, count = self._partner(x, widen=False), self.draw(st.integers(0, 3))
        h, product, after = itertools.islice(self._names, 3)
        step = body(
            f"step,going,{h}",
            f"going_,{after}",
            graphs.node("Identity", "going", "going_"),
            graphs.node("Mul", f"{h},{other}", product),
            graphs.node("Tanh", product, after),
        )
        start = self.values[x] + 0 * self.values[other]
        result = functools.reduce(lambda h, _: (h * self.values[other]).tanh(), range(count), start)
        self._emit("Loop", [self._setting(count, fed=True), "", x], result, body=step)
