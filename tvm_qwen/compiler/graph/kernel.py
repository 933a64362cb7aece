"""The vocabulary in which operators write their TensorIR."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

import numpy as np
from tvm import tirx
from tvm.script.ir_builder import IRBuilder
from tvm.script.ir_builder import tirx as T

from tvm_qwen.compiler.graph.shapes import Dim, Expr, Index, Shape, broadcast_index, int64

Element = Callable[[Index], Expr]


@dataclass(frozen=True)
class Operand:
    """A tensor as a kernel sees it: a buffer, or an expression that stands in for one."""

    shape: Shape
    dtype: str
    element: Element
    stored: tirx.Buffer | None = None

    @classmethod
    def of(cls, buffer: tirx.Buffer, shape: Shape, dtype: str) -> "Operand":
        return cls(shape, dtype, lambda index: buffer[tuple(index)], buffer)

    @property
    def buffer(self) -> tirx.Buffer:
        assert self.stored is not None, "fusion left an expression where a buffer is needed"
        return self.stored

    def __getitem__(self, index: Index) -> Expr:
        return self.element([int64(i) for i in index])

    def broadcast(self, index: Index) -> Expr:
        return self[broadcast_index(index, self.shape)]


def c_call(dtype: str, function: str, *arguments: Dim) -> Expr:
    """A call of one of the runtime's scalar functions."""
    return tirx.call_pure_extern(dtype, function, *arguments)


def literal(value: float | np.generic, dtype: str) -> Expr:
    """An exact constant. TVM would print seven digits of a float, and regroup sums around it."""
    if dtype == "float32":
        bits = int(np.float32(value).view(np.uint32))
        return c_call(dtype, "tq_float", tirx.const(bits, "uint32"))
    if dtype == "float64":
        return literal(value, "float32").astype(dtype)
    if dtype == "int64" and value == np.iinfo(np.int64).min:
        return c_call(dtype, "tq_int64_min")  # C has no literal for it
    return tirx.const(bool(value) if dtype == "bool" else int(value), dtype)


def parameter(name: str, shape: Shape, dtype: str) -> Operand:
    return Operand.of(T.arg(name, T.buffer([int64(d) for d in shape], dtype)), shape, dtype)


def scratch(name: str, shape: Shape, dtype: str) -> Operand:
    """A temporary of the enclosing block. A schedule shrinks it until it fits on the stack."""
    buffer = T.sblock_alloc_buffer([int64(d) for d in shape], dtype)
    IRBuilder.name(name, buffer)
    return Operand.of(buffer, shape, dtype)


def store(target: Operand, index: Index, value: Expr) -> None:
    T.buffer_store(target.buffer, value, [int64(i) for i in index])


@contextmanager
def block(name: str, shape: Shape, reduced: Shape = ()) -> Iterator[Sequence[Expr]]:
    """A loop nest around one block. Yields the block's spatial and then its reduction axes."""
    extents = [int64(d) for d in (*shape, *reduced)]
    with ExitStack() as frames:
        # A scalar gets a loop too, so that every schedule has one to hold on to.
        loops = [frames.enter_context(T.serial(int64(0), d)) for d in extents or [int64(1)]]
        frames.enter_context(T.sblock(name))
        axes = []
        for axis, loop in enumerate(loops):
            kind = T.axis.reduce if len(shape) <= axis < len(extents) else T.axis.spatial
            axes.append(kind((extents or [int64(1)])[axis], loop, "int64"))
            IRBuilder.name(f"i{axis}", loop)
        yield axes[: len(extents)]


def compute(name: str, shape: Shape, dtype: str, element: Element) -> Operand:
    """A stage that evaluates `element` once for every index."""
    result = scratch(name, shape, dtype)
    with block(name, shape) as index:
        store(result, index, element(index))
    return result


def reduce(name: str, shape: Shape, first: Expr, step: Callable[[Expr, Index], Expr]) -> Operand:
    """A stage that folds `step(total, index)` over the last axis of `shape`, in order."""
    result = scratch(name, shape[:-1], str(first.ty.dtype))
    with block(name, shape[:-1], shape[-1:]) as index:
        with T.init():
            store(result, index[:-1], first)
        store(result, index[:-1], step(result[index[:-1]], index))
    return result


@contextmanager
def span(
    name: str, counter: str, stop: Dim, start: Dim = 0, *, in_order: bool = False
) -> Iterator[Expr]:
    """One loop around one block, with bounds that may depend on data. Yields the block's axis.

    `in_order` says that its rounds share running totals or temporaries.
    """
    extent = int64(stop - start)
    with T.serial(int64(0), extent) as var, T.sblock(name):
        axis = (T.axis.reduce if in_order else T.axis.spatial)(extent, var, "int64")
        IRBuilder.name(counter, var)
        yield axis + start


# A kernel that is not worth a schedule writes its own loops, and so does the inside of a block.


def tasks(count: Dim) -> AbstractContextManager[Expr]:
    """The outermost loop of a kernel, whose iterations the harts share."""
    return T.parallel(int64(0), int64(count))


@contextmanager
def loop(name: str, stop: Dim, start: Dim = 0) -> Iterator[Expr]:
    with T.serial(int64(0), int64(stop - start)) as counter:
        yield IRBuilder.name(name, counter) + start


@contextmanager
def lanes(name: str, stop: Dim, start: Dim = 0) -> Iterator[Expr]:
    """A loop whose rounds are independent, but for running totals, and so may be vectorised."""
    with T.vectorized(int64(0), int64(stop - start)) as counter:
        yield IRBuilder.name(name, counter) + start


def let(name: str, value: Expr) -> Expr:
    return IRBuilder.name(name, T.Bind(value))


def local(name: str, shape: Shape, dtype: str) -> Operand:
    """An array on the stack."""
    buffer = IRBuilder.name(name, T.alloc_buffer([int64(d) for d in shape], dtype))
    return Operand.of(buffer, shape, dtype)


def variable(name: str, first: Expr) -> Operand:
    """A scalar that can be stored to, at index 0."""
    scalar = local(name, (1,), str(first.ty.dtype))
    store(scalar, [0], first)
    return scalar


@contextmanager
def elements(shape: Shape) -> Iterator[Index]:
    """Loops over every index, with the last axis in lanes."""
    with ExitStack() as frames:
        outer = [frames.enter_context(loop("i", d)) for d in shape[:-1]]
        yield [*outer, frames.enter_context(lanes("i", shape[-1]))]


def clear(target: Operand, leading: Index = ()) -> None:
    """Zeroes all of `target` that lies under the indices `leading`."""
    with elements(target.shape[len(leading) :]) as index:
        store(target, [*leading, *index], literal(0, target.dtype))
