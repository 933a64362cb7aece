"""Grows a graph a node at a time. ONNX Runtime decides which random nodes are valid."""

import random

import numpy as np
from onnx import helper
from onnx_graphs import make_model, run_reference
from onnxruntime.capi import onnxruntime_pybind11_state as failures

REJECTED = (failures.Fail, failures.InvalidArgument, failures.InvalidGraph, failures.NotImplemented)

SMOOTH = ["Abs", "Neg", "Relu", "Sigmoid", "Tanh", "Erf", "Sin", "Cos", "Gelu", "Softplus", "Elu"]
BINARY = ["Add", "Sub", "Mul", "Min", "Max"]
REDUCTIONS = ["ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceL1"]
# These magnify a last-place difference, so they only get values that have none.
ABRUPT_UNARY = ["Floor", "Ceil", "Round", "Sign", "Sqrt", "Log", "Exp", "Reciprocal", "Not"]
ABRUPT_BINARY = ["Div", "Mod", "Less", "GreaterOrEqual", "Equal", "And", "Xor"]
EXACT = {
    *["Abs", "Neg", "Relu", "Floor", "Ceil", "Round", "Sign", "Not", "Add", "Sub", "Mul", "Min"],
    *["Max", "Reshape", "Transpose", "Slice", "Concat", "Expand", "Tile", "Pad", "Gather", "Where"],
    *["Cast", "Trilu", "ReduceMax", "ReduceMin"],
}


class RandomGraph:
    def __init__(self, seed):
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.values, self.inputs, self.constants = {}, {}, {}
        self.nodes, self.inexact = [], set()

    def grow(self, count):
        """A model of `count` nodes. What no node reads is an output, so that nothing is dead."""
        steps = [getattr(self, name) for name in dir(self) if name.startswith("_step_")]
        for dtype in ("float32", "float32", "int64"):
            self.fresh([self.random.randint(1, 6) for _ in range(self.random.randint(1, 4))], dtype)
        sources = list(self.values)
        while len(self.nodes) < count:
            results = [node.output[0] for node in self.nodes]
            x = self.random.choice(self.random.choice([sources + results, results[-2:] or sources]))
            if self.values[x].ndim:
                self.random.choice(steps)(x, list(self.values[x].shape))
            else:
                self._step_binary(x, [])
        read = {name for node in self.nodes for name in node.input}
        results = [node.output[0] for node in self.nodes]
        kept = [name for name in results if name not in read or self.random.random() < 0.1]
        outputs = {name: self.values[name].dtype for name in kept}
        model = make_model("", self.inputs, self.constants, outputs)
        model.graph.node.extend(self.nodes)
        return model

    def name(self, value, kind):
        name = f"v{len(self.values)}"
        self.values[name] = kind[name] = np.asarray(value)
        return name

    def fresh(self, shape, dtype):
        value = self.rng.normal(size=shape) * (1 if dtype == "float32" else 4)
        return self.either(value > 0 if dtype == "bool" else np.asarray(value).astype(dtype))

    def either(self, value):
        return self.name(value, self.random.choice([self.inputs, self.inputs, self.constants]))

    def ints(self, value):
        return self.name(np.array(value, np.int64), self.constants)

    def axis(self, shape):
        return self.random.randrange(-len(shape), len(shape))

    def partner(self, x, dtype=None):
        """An old or new value that broadcasts with x."""
        value = self.values[x]
        dtype = dtype or value.dtype
        alike = [n for n, v in self.values.items() if (v.shape, v.dtype) == (value.shape, dtype)]
        if alike and self.random.random() < 0.5:
            return self.random.choice(alike)
        shape = [self.random.choice([extent, extent, 1]) for extent in value.shape]
        return self.fresh(shape[self.random.randint(0, len(shape)) :], dtype)

    def add(self, operator, *operands, abrupt=False, **attributes):
        inherits = bool(self.inexact & set(operands))
        if abrupt and inherits:
            return
        node = helper.make_node(operator, operands, [f"v{len(self.values)}"], **attributes)
        inputs = {name: self.values[name] for name in operands}
        model = make_model("", inputs)
        model.graph.node.append(node)
        model.graph.output[0].CopyFrom(helper.make_empty_tensor_value_info(node.output[0]))
        try:
            [value] = run_reference(model, inputs).values()
        except REJECTED:
            return
        if 0 < value.size <= 6000 and value.ndim <= 6 and np.abs(value).max() < 30:
            self.nodes.append(node)
            name = self.name(value, {})
            if value.dtype == np.float32 and (inherits or operator not in EXACT):
                self.inexact.add(name)

    def _step_unary(self, x, shape):
        operator = self.random.choice(SMOOTH + ABRUPT_UNARY)
        self.add(operator, x, abrupt=operator in ABRUPT_UNARY)

    def _step_binary(self, x, shape):
        operator = self.random.choice(2 * BINARY + ABRUPT_BINARY)
        a, b = self.random.sample([x, self.partner(x)], 2)
        if operator not in ("Div", "Mod") or self.values[b].all():
            rule = {"fmod": int(self.values[a].dtype.kind == "f" or self.random.random() < 0.5)}
            rule = rule if operator == "Mod" else {}
            self.add(operator, a, b, abrupt=operator in ABRUPT_BINARY, **rule)

    _step_another_binary = _step_binary

    def _step_where(self, x, shape):
        self.add("Where", self.partner(x, "bool"), x, self.partner(x))

    def _step_cast(self, x, shape):
        dtype = np.dtype(self.random.choice(["float32", "float32", "int32", "int64", "bool"]))
        self.add("Cast", x, abrupt=True, to=helper.np_dtype_to_tensor_dtype(dtype))

    def _step_reshape(self, x, shape):
        left, extents = self.values[x].size, []
        for _ in range(self.random.randint(0, 3)):
            extents.append(self.random.choice([d for d in range(1, left + 1) if left % d == 0]))
            left //= extents[-1]
        self.add("Reshape", x, self.ints(self.random.sample([*extents, -1], len(extents) + 1)))

    def _step_transpose(self, x, shape):
        self.add("Transpose", x, perm=self.random.sample(range(len(shape)), len(shape)))

    def _step_slice(self, x, shape):
        bounds = [self.random.randint(-8, 8), self.random.randint(-8, 8), self.axis(shape)]
        step = self.random.choice([1, 1, 2, -1, -3])
        self.add("Slice", x, *(self.ints([each]) for each in (*bounds, step)))

    def _step_concat(self, x, shape):
        axis = self.axis(shape)
        shape[axis] = self.random.randint(0, 3)
        parts = [x, self.fresh(shape, self.values[x].dtype), x][: self.random.randint(2, 3)]
        self.add("Concat", *parts, axis=axis)

    def _step_repeat(self, x, shape):
        if self.random.random() < 0.5:
            self.add("Tile", x, self.ints([self.random.randint(1, 2) for _ in shape]))
        else:
            self.add("Expand", x, self.ints([2, *(3 if d == 1 else 1 for d in shape)]))

    def _step_pad(self, x, shape):
        widths = [self.random.randint(0, min(2, extent - 1)) for extent in 2 * shape]
        mode = self.random.choice(["constant", "edge", "reflect", "wrap"])
        self.add("Pad", x, self.ints(widths), mode=mode)

    def _step_gather(self, x, shape):
        axis = self.axis(shape)
        indices = self.rng.integers(-shape[axis], shape[axis], self.random.choice([(), 3, (2, 2)]))
        self.add("Gather", x, self.either(indices), axis=axis)

    def _step_trilu(self, x, shape):
        diagonal = self.either(self.random.randint(-2, 2))
        self.add("Trilu", x, diagonal, upper=self.random.randint(0, 1))

    def _step_reduce(self, x, shape):
        axes = self.ints(self.random.sample(range(len(shape)), self.random.randint(1, len(shape))))
        self.add(self.random.choice(REDUCTIONS), x, axes, keepdims=self.random.randint(0, 1))

    def _step_along_an_axis(self, x, shape):
        operator = self.random.choice(["Softmax", "LogSoftmax", "ArgMax", "ArgMin", "CumSum"])
        if operator == "CumSum":
            flags = {name: self.random.randint(0, 1) for name in ("exclusive", "reverse")}
            self.add(operator, x, self.ints(self.axis(shape)), **flags)
        else:
            self.add(operator, x, abrupt=operator.startswith("Arg"), axis=self.axis(shape))

    def _step_norm(self, x, shape):
        operator = self.random.choice(["RMSNormalization", "LayerNormalization"])
        self.add(operator, x, self.fresh(shape[-1:], "float32"), epsilon=0.1)

    def _step_matmul(self, x, shape):
        columns = self.random.randint(1, 9)
        batch = [self.random.choice([extent, 1]) for extent in shape[:-2]]
        rhs = self.random.choice([[shape[-1]], [shape[-1], columns], [*batch, shape[-1], columns]])
        self.add("MatMul", x, self.fresh(rhs, self.values[x].dtype))
