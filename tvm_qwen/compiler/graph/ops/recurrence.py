"""State of a fixed size, which each row of a sequence changes for good.

It lies in slots. A row reads the slot that the row before it wrote, and writes one that may be
another. What it then leaves behind is a snapshot, from which any later sequence can go on.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import ClassVar

import numpy as np
from tvm import tirx
from tvm.script.ir_builder import tirx as T

from tvm_qwen.compiler.graph.kernel import (
    Operand,
    clear,
    elements,
    lanes,
    let,
    loop,
    store,
    tasks,
)
from tvm_qwen.compiler.graph.operator import Kind, Operator
from tvm_qwen.compiler.graph.ops.indexing import checked_index
from tvm_qwen.compiler.graph.shapes import Expr, TensorType
from tvm_qwen.system.arrays import Array

# What a sequence's first row reads: zeros.
AFRESH = -1


class RowSlots(Operator, name="tq.row_slots"):
    """For each row, the slot that it reads and the one that it writes.

    `table` has a `SlotRoute` for each sequence.
    """

    kind = Kind.OPAQUE

    def type(self, positions: TensorType, sequences: TensorType, table: TensorType) -> TensorType:
        return TensorType((*positions.shape, 2), "int32")

    def fold(self, positions: Array, sequences: Array, table: Array) -> Array:
        own, kept, cut, resumed, start = table[sequences].T[..., None]
        at = positions[:, None] + [-1, 0]
        return np.select([at < 0, at < start, at < cut], [AFRESH, resumed, kept], own)

    def write(self, operands: Sequence[Operand], result: Operand) -> None:
        positions, sequences, table = operands
        with loop("row", positions.shape[0]) as row, loop("side", 2) as side:
            sequence = let("sequence", checked_index(sequences[[row]], table.shape[0]))
            own, kept, cut, resumed, start = (table[[sequence, n]] for n in range(table.shape[1]))
            at = let("at", positions[[row]] - 1 + side)
            slot = tirx.Select(at < start, resumed, tirx.Select(at < cut, kept, own))
            store(result, [row, side], tirx.Select(at < 0, AFRESH, slot))


class Recurrence(Operator):
    """(state [slots, parts, ...], slots [rows, 2], ...) to a result for each row.

    It also changes `state` in place, and so must be its only reader. A subclass writes its kernel
    around `each_row`, with the parts as its tasks.
    """

    kind = Kind.OPAQUE
    # In NumPy: (one sequence's state, a row, *the other operands) to (the next state, its result).
    step: ClassVar[Callable[..., tuple[Array, Array]]]

    def scan(self, state: Array, slots: Array, *operands: Array) -> tuple[Array, Array]:
        """The state after all rows, and their results."""
        state, results = state.copy(), []
        for row, (source, target) in enumerate(slots):
            past = np.zeros_like(state[0]) if source == AFRESH else state[source].copy()
            state[target], result = self.step(past, row, *operands)
            results.append(result)
        return state, np.stack(results)

    def fold(self, state: Array, slots: Array, *operands: Array) -> Array:
        return self.scan(state, slots, *operands)[1]

    def state_deviation(self, state: Array, *operands: Array) -> Array | None:
        """As `deviation`, for the `state` that `scan` gives."""
        return None


@contextmanager
def each_row(state: Operand, slots: Operand, part: Expr) -> Iterator[tuple[Expr, Expr]]:
    """Yields the rows in order, each with a slot whose `part` holds its past, to be updated."""
    with loop("row", slots.shape[0]) as row:
        slot = let("slot", checked_index(slots[[row, 1]], state.shape[0]))
        with T.If(slots[[row, 0]] <= AFRESH):
            with T.Then():
                clear(state, [slot, part])
            with T.Else(), T.If(slots[[row, 0]] != slots[[row, 1]]), T.Then():
                source = let("source", checked_index(slots[[row, 0]], state.shape[0]))
                with elements(state.shape[2:]) as index:
                    store(state, [slot, part, *index], state[[source, part, *index]])
        yield row, slot


class Convolve(Recurrence, name="tq.convolve"):
    """Each channel of x [rows, channels] with its own past, by weights [taps, 1, channels].

    The state is [slots, parts, taps - 1, channels of a part], with the oldest row first.
    """

    def type(
        self, state: TensorType, slots: TensorType, x: TensorType, weights: TensorType
    ) -> TensorType:
        return x

    def step(self, state: Array, row: int, x: Array, weights: Array) -> tuple[Array, Array]:
        seen = np.concatenate([state, x[row].reshape(len(state), 1, -1)], axis=1)
        terms = seen.swapaxes(0, 1).reshape(len(weights), -1) * weights[:, 0]
        return seen[:, 1:], np.cumsum(terms, axis=0)[-1]

    def macs(self, *shapes: tuple[int, ...]) -> int:
        result, *_, weights = shapes
        return math.prod(result) * weights[0]

    def write(self, operands: Sequence[Operand], result: Operand) -> None:
        state, slots, x, weights = operands
        _, parts, depth, width = state.shape
        with (
            tasks(parts) as part,
            each_row(state, slots, part) as (row, slot),
            lanes("lane", width) as lane,
        ):
            channel = part * width + lane
            seen = [*(state[[slot, part, age, lane]] for age in range(depth)), x[[row, channel]]]
            first, *others = (each * weights[[tap, 0, channel]] for tap, each in enumerate(seen))
            store(result, [row, channel], sum(others, first))
            for age, each in enumerate(seen[1:]):
                store(state, [slot, part, age, lane], each)
