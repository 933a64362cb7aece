"""Operands laid out as tiles read them: [..., panels, lines, panel, cell], padded with zeros."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from tvm_qwen.compiler.ir.kernel import Element, Operand, literal, reduce
from tvm_qwen.compiler.ir.operator import Kind, Operator
from tvm_qwen.compiler.ir.ops.elementwise import Elementwise
from tvm_qwen.compiler.ir.ops.fixed import map_chunks, quantize, shifted
from tvm_qwen.compiler.ir.ops.indexing import check_indices, checked_index
from tvm_qwen.compiler.ir.shapes import Expr, Index, TensorType, ceil_div
from tvm_qwen.schedules.formats import FORMATS
from tvm_qwen.schedules.formats.format import EncodedFormat
from tvm_qwen.system.arrays import Array


def in_panels(x: Array, result: TensorType, words: Callable[[slice], Array]) -> Array:
    """Forms panels of what `words` makes of each range of the vectors in `x`."""
    *batch, _, lines, panel, cell = result.shape
    packed = np.empty(result.shape, result.dtype)

    def fill(rows: slice) -> None:
        cells = padded(padded(words(rows), -2, panel), -1, lines * cell)
        cells = np.ascontiguousarray(cells, result.dtype).reshape(*batch, -1, panel, lines, cell)
        panels = packed[..., rows.start // panel : rows.stop // panel, :, :, :]
        whole = f"u{cell * packed.itemsize}"  # so that a cell moves as one element
        panels.view(whole)[:] = cells.view(whole).swapaxes(-2, -3)

    map_chunks(fill, x, panel)
    return packed


def _pack(
    x: Array, shifts: tuple[Array, ...], result: TensorType, encode: Callable[[Array], Array]
) -> Array:
    """Shifts `x`, turns rows of values into rows of cells with `encode`, and forms panels."""

    def words(rows: slice) -> Array:
        part = x[..., rows, :]
        if shifts:
            first, *others = (s if s.shape[-2] == 1 else s[..., rows, :] for s in shifts)
            part = shifted(part, sum(others, first))
        return encode(padded(part, -2, result.shape[-2]))

    return in_panels(x, result, words)


def unpacked(packed: Array) -> Array:
    """The vectors of a packed operand, with their padding: [..., vectors, K]."""
    *batch, _, lines, _, cell = packed.shape
    return packed.swapaxes(-2, -3).reshape(*batch, -1, lines * cell)


def padded(x: Array, axis: int, multiple: int) -> Array:
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % multiple)
    return np.pad(x, widths) if widths[axis][1] else x


@dataclass(frozen=True)
class Pack(Operator, name="tq.pack"):
    """Packs x [..., vectors, K]. Further operands are shifts, whose sum takes it to int32."""

    kind = Kind.ANCHOR
    panel: int
    lines: int
    cell: int

    def type(self, x: TensorType, *shifts: TensorType) -> TensorType:
        panels = ceil_div(x.shape[-2], self.panel)
        shape = (*x.shape[:-2], panels, self.lines, self.panel, self.cell)
        return TensorType(shape, "int32" if shifts else x.dtype)

    def fold(self, x: Array, *shifts: Array) -> Array:
        result = self.type(*(TensorType(a.shape, str(a.dtype)) for a in (x, *shifts)))
        return _pack(x, shifts, result, np.rint if shifts else np.asarray)

    def element(self, x: Operand, *shifts: Operand) -> Element:
        def element(index: Index) -> Expr:
            *batch, panel, line, lane, cell = index
            source = [*batch, panel * self.panel + lane, line * self.cell + cell]
            value = x[source]
            if shifts:
                first, *others = (shift.broadcast(source) for shift in shifts)
                value = quantize(value, sum(others, first))
            inside = tirx.all(source[-2] < x.shape[-2], source[-1] < x.shape[-1])
            return tirx.if_then_else(inside, value, literal(0, "int32" if shifts else x.dtype))

        return element


@dataclass(frozen=True)
class PackEncoded(Operator, name="tq.pack_encoded"):
    """Packs a constant in a format that has an encoding of its own, after its shifts.

    If it is `weighted`, a last operand is the importance of each feature.
    """

    kind = Kind.ANCHOR
    numerics: str
    panel: int
    weighted: bool = False

    def type(self, x: TensorType, *shifts: TensorType) -> TensorType:
        format = FORMATS[self.numerics]
        panels, lines = ceil_div(x.shape[-2], self.panel), format.lhs_lines(x.shape[-1])
        shape = (*x.shape[:-2], panels, format.rhs_lines(lines), self.panel, format.rhs_cell)
        return TensorType(shape, format.operand_dtype)

    def fold(self, x: Array, *shifts: Array) -> Array:
        format, result = FORMATS[self.numerics], self.type(TensorType(x.shape, "float32"))
        assert isinstance(format, EncodedFormat)
        importance = padded(shifts[-1], -1, format.step) if self.weighted else None

        def encode(part: Array) -> Array:
            return format.encode(padded(part, -1, format.step), importance)

        return _pack(x, shifts[:-1] if self.weighted else shifts, result, encode)


@dataclass(frozen=True)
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


@dataclass(frozen=True)
class GatherPacked(Operator, name="tq.gather_packed"):
    """Vectors of a packed [vectors, depth] matrix, so that tied embeddings are stored once."""

    kind = Kind.ANCHOR
    numerics: str
    vectors: int
    depth: int

    def type(self, packed: TensorType, indices: TensorType) -> TensorType:
        return TensorType((*indices.shape, self.depth), FORMATS[self.numerics].sum_dtype)

    def fold(self, packed: Array, indices: Array) -> Array:
        check_indices(indices, self.vectors)
        panel, lane = np.divmod(
            indices.astype(np.int64).reshape(-1) % self.vectors, packed.shape[-2]
        )
        alone = packed[panel, :, lane][:, :, None]
        return FORMATS[self.numerics].decode(unpacked(alone))[:, : self.depth]

    def element(self, packed: Operand, indices: Operand) -> Element:
        panel = packed.shape[-2]

        def element(index: Index) -> Expr:
            vector, k = checked_index(indices[index[:-1]], self.vectors), index[-1]

            def read(line: Expr, within: Expr) -> Expr:
                return packed[[vector // panel, line, vector % panel, within]]

            return FORMATS[self.numerics].weight(read, k)

        return element
