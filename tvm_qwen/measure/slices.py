"""A kernel taken out of its model: on seeded data, and cut down until it is quick to time."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

import numpy as np

from tvm_qwen.compiler.frontend.model import Model
from tvm_qwen.compiler.ir.function import Function, Origin
from tvm_qwen.compiler.ir.graph import Graph
from tvm_qwen.compiler.ir.operator import Operator
from tvm_qwen.compiler.ir.ops.layers import RmsNorm, Softmax
from tvm_qwen.compiler.ir.ops.matmul import MatMul
from tvm_qwen.compiler.ir.weight import Weight
from tvm_qwen.compiler.options import CompileOptions
from tvm_qwen.compiler.pipeline import build, design
from tvm_qwen.package.package import Package
from tvm_qwen.runner.guest import Guest
from tvm_qwen.schedules.choices import MatmulPlan, MatmulShape, RowPlan, RowShape
from tvm_qwen.system.arrays import Array
from tvm_qwen.target.toolchain import Toolchain

Shape: TypeAlias = MatmulShape | RowShape
Plan: TypeAlias = MatmulPlan | RowPlan

ROW_OPERATORS: dict[str, Operator] = {"softmax": Softmax(), "rms_norm": RmsNorm(1e-6)}

# About 12 ms of each hart's time: short enough to fit between two of a shared host's disturbances.
SLICE_WORK = 24 << 20
# Roughly what these cost under QEMU, in integer multiply-accumulates.
_FLOAT_MAC = 32
_ROW_ELEMENT = 128
# A slice keeps enough rows and columns for every tile and block to show what it does.
FEWEST_COLUMNS = 96
_FEWEST_ROWS = 32
# 16 MiB, which no core's own caches hold: a longer weight streams from memory no differently.
_MOST_WEIGHTS = 1 << 22


def work(shape: Shape) -> int:
    """An estimate of a kernel's cost, in integer multiply-accumulates."""
    if isinstance(shape, RowShape):
        return shape.rows * shape.width * _ROW_ELEMENT
    return shape.macs * (_FLOAT_MAC if shape.is_float else 1)


def describe(shape: Shape) -> str:
    if isinstance(shape, RowShape):
        return f"{shape.operator} {shape.rows}x{shape.width}"
    sizes = [*([shape.batch] if shape.batch > 1 else []), shape.rows, shape.depth, shape.columns]
    return f"matmul {'x'.join(map(str, sizes))}"


def sliced(
    shape: Shape, budget: int, fewest_rows: int = _FEWEST_ROWS, fewest_columns: int = FEWEST_COLUMNS
) -> Shape:
    """`shape` with about `budget` of work. The depth and a row's width always stay as they are."""

    def cut(extent: int, fewest: int) -> int:
        wanted = extent * budget // work(shape) // fewest * fewest
        return min(extent, max(fewest, wanted))

    if isinstance(shape, MatmulShape):
        most = max(1, _MOST_WEIGHTS // (shape.depth * shape.columns))
        shape = shape._replace(batch=min(most, cut(shape.batch, 1)))
        widest = max(fewest_columns, _MOST_WEIGHTS // shape.depth)
        shape = shape._replace(columns=min(widest, cut(shape.columns, fewest_columns)))
    return shape._replace(rows=cut(shape.rows, fewest_rows))


@functools.lru_cache(maxsize=4)
def operands(shape: Shape) -> tuple[Array, ...]:
    """The same values for every schedule and every numerics mode."""
    shapes: list[tuple[int, ...]]
    if isinstance(shape, RowShape):
        shapes = [(shape.rows, shape.width)]
    else:
        shapes = [(shape.batch, shape.rows, shape.depth), (shape.batch, shape.depth, shape.columns)]
    generator = np.random.default_rng(0)
    return tuple(generator.standard_normal(each, np.float32) for each in shapes)


def expected(shape: Shape) -> Array:
    """The result in float64."""
    exact = [operand.astype(np.float64) for operand in operands(shape)]
    if isinstance(shape, RowShape):
        return ROW_OPERATORS[shape.operator].fold(*exact)
    return np.asarray(exact[0] @ exact[1])


@dataclass(frozen=True)
class KernelSlice:
    """The entry `name` computes `timed`, to stand for `shape` under `plan`."""

    name: str
    shape: Shape
    timed: Shape
    plan: Plan | None

    def load(self, guest: Guest) -> None:
        inputs = guest.package.program.entry(self.name).inputs
        for tensor, values in zip(inputs, operands(self.timed), strict=False):
            guest.write(tensor, values)

    def result(self, guest: Guest) -> Array:
        return guest.read(guest.package.program.entry(self.name).outputs[0])

    def seconds(self, guest: Guest) -> float:
        """Runs the slice, and scales each of its kernels' times to the real shape."""
        calls = guest.package.program.entry(self.name).calls
        timings = guest.call(self.name, profile=True).profile
        return max(
            1e-9,
            sum(
                (timing.end - timing.start) * self._scale(multiplies=call.macs > 0)
                for call, timing in zip(calls, timings, strict=True)
            ),
        )

    def _scale(self, *, multiplies: bool) -> float:
        def size(shape: Shape) -> int:
            if isinstance(shape, RowShape):
                return shape.rows
            if not multiplies:  # converts and packs the operands that are not constant
                return shape.batch * (shape.rows + (0 if shape.constant_rhs else shape.columns))
            down, across = self.plan[:2] if isinstance(self.plan, MatmulPlan) else (1, 1)
            return shape.batch * math.ceil(shape.rows / down) * math.ceil(shape.columns / across)

        return size(self.shape) / size(self.timed)

    def function(self) -> Function:
        graph, shape = Graph(self.name), self.timed
        graph.origin = Origin(describe(self.shape))
        first, *others = operands(shape)
        x = graph.input("x", first.shape, "float32")
        if isinstance(shape, RowShape):
            return graph.finish({"y": graph.apply(ROW_OPERATORS[shape.operator], x)})
        size = others[0].shape
        if shape.constant_rhs:
            rhs = graph.weight(Weight(self.name, size, "float32", lambda: operands(shape)[1]))
        else:
            rhs = graph.input("rhs", size, "float32")
        # A router is what stays in floating point in every mode.
        matmul = MatMul("router" if shape.numerics == "fp32" else "general")
        return graph.finish({"y": graph.apply(matmul, x, rhs)})


def build_slices(
    output: Path, slices: Sequence[KernelSlice], options: CompileOptions, toolchain: Toolchain
) -> Package:
    """One image with an entry for each, made by the passes and code generator that models get."""
    bare = CompileOptions(
        target=options.target,
        harts=options.harts,
        mcpu=options.mcpu,
        vlen=options.vlen,
        cc=options.cc,
        numerics=options.numerics,
    )
    model = Model([each.function() for each in slices])
    plans = {each.name: each.plan for each in slices if each.plan}
    return build(design(model, bare, plans=plans), output, toolchain).package
