"""Operands laid out as their tiles read them, padded with zeros. numerics/layout.py has how."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
from tvm import tirx

from tvm_qwen.compiler.graph.kernel import (
    Element,
    Operand,
    c_call,
    lanes,
    let,
    literal,
    local,
    loop,
    reduce,
    store,
    tasks,
)
from tvm_qwen.compiler.graph.operator import Kind, Operator
from tvm_qwen.compiler.graph.ops.elementwise import Elementwise
from tvm_qwen.compiler.graph.ops.fixed import map_chunks, quantize, shifted
from tvm_qwen.compiler.graph.ops.indexing import check_indices, checked_index
from tvm_qwen.compiler.graph.shapes import Dim, Expr, Index, TensorType, ceil_div, int64
from tvm_qwen.numerics.layout import WORD_BITS, Stream
from tvm_qwen.numerics.numbers import Levels, padded
from tvm_qwen.numerics.packing import Packing
from tvm_qwen.system.arrays import Array

# The groups that are packed together, on the stack.
_GROUPS = 32
PACK_GROUPS = "pack_groups"


class Pack(Operator, name="tq.pack_operand"):
    """Packs x [..., vectors, K]. Further operands are shifts, whose sum scales it to integers.

    The guest can pack any left operand, but of right ones only floats and plain integers. For a
    constant, `given` says what else the operands hold.
    """

    packing: Packing
    side: Literal["lhs", "rhs"]
    panel: int
    # "levels": x holds levels, and after its shift come a scale and any offset for each group.
    given: Literal["", "levels"] = ""

    @property
    def stream(self) -> Stream:
        return self.packing.lhs if self.side == "lhs" else self.packing.rhs

    @property
    def kind(self) -> Kind:  # type: ignore[override]
        return Kind.OPAQUE if self.stream.numbers.field else Kind.ANCHOR

    @property
    def label(self) -> str:
        return PACK_GROUPS if self.kind is Kind.OPAQUE else "pack"

    def type(self, x: TensorType, *shifts: TensorType) -> TensorType:
        (*batch, vectors, depth), stream = x.shape, self.stream
        lines = stream.lines(ceil_div(depth, self.packing.step) * self.packing.step)
        shape = (*batch, ceil_div(vectors, self.panel), lines, *stream.line_shape(self.panel))
        return TensorType(shape, self.packing.format.operand_dtype)

    def fold(self, x: Array, *others: Array) -> Array:
        packed = np.empty(*self.type(TensorType(x.shape, "float32")))

        def fill(rows: slice) -> None:
            parts = (each if each.shape[-2] == 1 else each[..., rows, :] for each in others)
            found = self._levels(x[..., rows, :], *parts)
            levels = Levels(*(padded(each, -2, self.panel) for each in found if each is not None))
            panels = slice(rows.start // self.panel, rows.stop // self.panel)
            packed[..., panels, :, :, :] = self.stream.pack(levels, self.panel)

        map_chunks(fill, x, self.panel)
        return packed

    def _levels(self, x: Array, *others: Array) -> Levels:
        step = self.packing.step
        if self.given == "levels":
            shift, *by_groups = others
            return Levels(padded(x, -1, step), *(np.ldexp(each, shift) for each in by_groups))
        scaled = shifted(x, sum(others[1:], others[0])) if others else x
        return self.stream.numbers.quantize(padded(scaled, -1, step))

    def element(self, x: Operand, *shifts: Operand) -> Element:
        def element(index: Index) -> Expr:
            *batch, panel, line, lane, cell = index
            source = [*batch, panel * self.panel + lane, line * self.stream.layout.depth + cell]
            inside = tirx.all(source[-2] < x.shape[-2], source[-1] < x.shape[-1])
            zero = literal(0, self.packing.format.operand_dtype)
            return tirx.if_then_else(inside, _scaled(x, shifts, source), zero)

        return element

    def write(self, operands: Sequence[Operand], result: Operand) -> None:
        """A run of a row's groups at a time. A lane is a group, so nothing is folded across one."""
        stream, (x, *shifts) = self.stream, operands
        *batch, panels, lines, panel, _ = result.shape
        (rows, depth), size = x.shape[-2:], stream.step
        groups = lines // stream.run_lines
        run = ceil_div(groups, ceil_div(groups, _GROUPS))
        with tasks(math.prod(batch) * panels * panel) as task:
            row = let("row", task % (panels * panel))
            matrix = task // (panels * panel)
            leading = [matrix // math.prod(batch[n + 1 :]) % batch[n] for n in range(len(batch))]
            is_real = (row < rows).astype("int64") if panel > 1 else int64(1)
            values = local("values", (run * size,), "int32")
            with loop("run", ceil_div(groups, run)) as n:
                first, count = n * run, tirx.min(groups - n * run, run)
                real = tirx.min(depth - first * size, run * size) * is_real
                with lanes("k", real) as k:
                    store(values, [k], _scaled(x, shifts, [*leading, row, first * size + k]))
                if depth % size or panel > 1:
                    with lanes("k", count * size, real) as k:
                        store(values, [k], literal(0, "int32"))

                def put(group: Expr, line: Dim, word: Dim, value: Expr) -> None:
                    line = (first + group) * stream.run_lines + line
                    store(result, [*leading, row // panel, line, row % panel, word], value)

                self._write_groups(values, count, is_real, result.shape[-1], put)

    def _write_groups(
        self,
        values: Operand,
        count: Expr,
        is_real: Expr,
        cell: int,
        put: Callable[[Expr, Dim, Dim, Expr], None],
    ) -> None:
        """Divides each group by the least scale that fits it. `put` takes a group's words."""
        stream = self.stream
        size, limit, bits = stream.step, stream.numbers.levels[-1], stream.layout.bits
        run, per_word = values.shape[0] // size, WORD_BITS // bits
        largest, totals = (local(name, (run,), "int32") for name in ("largest", "totals"))
        with lanes("group", count) as group:
            store(largest, [group], literal(1, "int32"))
            with loop("k", size // per_word) as k:
                each = [values[[group * size + k * per_word + n]] for n in range(per_word)]
                sizes = (tirx.max(value, 0 - value) for value in each)
                store(largest, [group], functools.reduce(tirx.max, sizes, largest[[group]]))
            scale = let("scale", tirx.truncdiv(largest[[group]] + (limit - 1), limit))

            store(totals, [group], literal(0, "int32"))
            with loop("line", stream.group_lines) as line:
                for word in range(cell):
                    first = group * size + (line * cell + word) * per_word
                    each = [values[[first + n]] for n in range(per_word)]
                    levels = [let("level", _divided(value, scale)) for value in each]
                    put(group, line, word, _word(levels, bits))
                    if stream.layout.has_totals:
                        store(totals, [group], sum(levels, totals[[group]]))
            for word in range(cell):
                is_total = stream.layout.has_totals and word == 1
                kept = totals[[group]] if is_total else scale * is_real.astype("int32")
                put(group, stream.group_lines, word, kept)


def _divided(value: Expr, scale: Expr) -> Expr:
    """value / scale, where a tie rounds up, as the floor of an odd number over twice the scale.

    That lies at least 1 / (2·scale) from an integer. With values of 18 bits and levels of 8 or
    more, that is twice what the reciprocal can move it.
    """
    reciprocal = tirx.truncdiv(literal(2**31 - 1, "int32"), scale)
    return c_call("int32", "tq_multiply_high", value * 2 + (scale | 1), reciprocal)


def _word(levels: Sequence[Expr], bits: int) -> Expr:
    *lower, word = levels
    for level in reversed(lower):
        word = word * (1 << bits) + (level & (1 << bits) - 1)
    return word


def _scaled(x: Operand, shifts: Sequence[Operand], index: Index) -> Expr:
    if not shifts:
        return x[index]
    first, *others = (shift.broadcast(index) for shift in shifts)
    return quantize(x[index], sum(others, first))


class PairSums(Operator, name="tq.pair_sums"):
    """For each packed vector, the sum of x[2k]·x[2k + 1] that Winograd's product counts extra."""

    kind = Kind.ANCHOR

    def type(self, packed: TensorType) -> TensorType:
        return TensorType((*packed.shape[:-3], packed.shape[-2]), "uint64")

    def fold(self, packed: Array) -> Array:
        sums = np.einsum("...kn,...kn->...n", packed[..., 0], packed[..., 1], dtype=np.int64)
        return np.asarray(sums.astype(np.uint64))

    def element(self, packed: Operand) -> Element:
        *leading, lines, panel, _ = packed.shape

        def add(total: Expr, index: Index) -> Expr:
            *outer, lane, line = index
            first, second = (packed[[*outer, line, lane, n]].astype("uint64") for n in (0, 1))
            return total + first * second

        return reduce("pairs", (*leading, panel, lines), literal(0, "uint64"), add).element


def _less(total: Expr, row_pairs: Expr, column_pairs: Expr) -> Expr:
    return total - row_pairs - column_pairs


LESS_PAIRS = Elementwise("tq.less_pairs", _less, _less)


class GatherPacked(Operator, name="tq.gather_packed"):
    """Vectors of a packed [vectors, depth] matrix, so that tied embeddings are stored once."""

    kind = Kind.ANCHOR
    packing: Packing
    vectors: int
    depth: int

    def type(self, packed: TensorType, indices: TensorType) -> TensorType:
        return TensorType((*indices.shape, self.depth), self.packing.format.sum_dtype)

    def fold(self, packed: Array, indices: Array) -> Array:
        check_indices(indices, self.vectors)
        vectors = indices.astype(np.int64).reshape(-1) % self.vectors
        return self.packing.rhs.vectors(packed, vectors)[:, : self.depth]

    def element(self, packed: Operand, indices: Operand) -> Element:
        stream = self.packing.rhs
        panel = stream.panel_of(packed.shape)

        def element(index: Index) -> Expr:
            vector = checked_index(indices[index[:-1]], self.vectors)
            value = stream.value(
                lambda *place: packed[[vector // panel, *place]], panel, vector % panel, index[-1]
            )
            return value.astype(self.packing.format.sum_dtype)

        return element
