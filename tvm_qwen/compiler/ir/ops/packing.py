"""Operands laid out as tiles read them: [..., panels, lines, panel, cell], padded with zeros."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from tvm import tirx

from tvm_qwen.compiler.ir.kernel import Element, Operand, literal, reduce
from tvm_qwen.compiler.ir.operator import Kind, Operator
from tvm_qwen.compiler.ir.ops.elementwise import Elementwise
from tvm_qwen.compiler.ir.ops.fixed import chunks, quantize
from tvm_qwen.compiler.ir.ops.indexing import check_indices, checked_index
from tvm_qwen.compiler.ir.shapes import Expr, Index, TensorType, ceil_div
from tvm_qwen.schedules.tiles.tile import (
    INT8_BIAS,
    INT8_GROUP,
    INT8_WEIGHT_LIMIT,
    INT8_WEIGHT_LINES,
    Product,
)
from tvm_qwen.system.arrays import Array


def _pack(
    x: Array, shifts: tuple[Array, ...], result: TensorType, encode: Callable[[Array], Array]
) -> Array:
    """Shifts `x`, turns rows of values into rows of cells with `encode`, and forms panels."""
    *batch, _, lines, panel, cell = result.shape
    packed = np.empty(result.shape, result.dtype)
    for rows in chunks(x, panel):
        part = x[..., rows, :]
        if shifts:
            part = np.ldexp(part, sum(s if s.shape[-2] == 1 else s[..., rows, :] for s in shifts))
        cells = encode(_padded(part, -2, panel))
        cells = _padded(cells, -1, lines * cell).reshape(*batch, -1, panel, lines, cell)
        packed[..., rows.start // panel : rows.stop // panel, :, :, :] = cells.swapaxes(-2, -3)
    return packed


def unpacked(packed: Array) -> Array:
    """The vectors of a packed operand, with their padding: [..., vectors, K]."""
    *batch, _, lines, _, cell = packed.shape
    return packed.swapaxes(-2, -3).reshape(*batch, -1, lines * cell)


def unpacked_int8(packed: Array) -> Array:
    """The same for `PackInt8`: each weight times its group's scale."""
    cells = unpacked(packed)
    groups = cells.reshape(*cells.shape[:-1], -1, INT8_WEIGHT_LINES + 1)
    weights = np.ascontiguousarray(groups[..., :-1]).view(np.uint8).astype(np.int32) - INT8_BIAS
    return np.asarray(weights * groups[..., -1:]).reshape(*cells.shape[:-1], -1)


def _padded(x: Array, axis: int, multiple: int) -> Array:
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
class PackInt8(Operator, name="tq.pack_int8"):
    """Packs a constant as 8-bit weights with integer scales. Its shifts take it under 2^22."""

    kind = Kind.ANCHOR
    panel: int

    def type(self, x: TensorType, *shifts: TensorType) -> TensorType:
        lines = Product.INT8.rhs_lines(Product.INT8.lhs_lines(x.shape[-1]))
        shape = (*x.shape[:-2], ceil_div(x.shape[-2], self.panel), lines, self.panel, 1)
        return TensorType(shape, "int32")

    def fold(self, x: Array, *shifts: Array) -> Array:
        return _pack(x, shifts, self.type(TensorType(x.shape, "float32")), self._encode)

    @staticmethod
    def _encode(values: Array) -> Array:
        groups = _padded(values, -1, INT8_GROUP).reshape(*values.shape[:-1], -1, INT8_GROUP)
        largest = np.abs(groups).max(axis=-1, keepdims=True)
        scales = np.maximum(np.ceil(largest / INT8_WEIGHT_LIMIT), 1)
        weights = np.ascontiguousarray(np.rint(groups / scales) + INT8_BIAS, np.uint8)
        cells = np.concatenate([weights.view("<i4"), scales.astype(np.int32)], axis=-1)
        return cells.reshape(*values.shape[:-1], -1)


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


def _less(total: Expr, lhs_pairs: Expr, rhs_pairs: Expr) -> Expr:
    return total - lhs_pairs - rhs_pairs


LESS_PAIRS = Elementwise("tq.less_pairs", _less, _less)


@dataclass(frozen=True)
class GatherPacked(Operator, name="tq.gather_packed"):
    """Vectors of a packed [vectors, depth] matrix, so that tied embeddings are stored once."""

    kind = Kind.ANCHOR
    vectors: int
    depth: int
    is_int8: bool

    def type(self, packed: TensorType, indices: TensorType) -> TensorType:
        dtype = "uint64" if packed.dtype == "int32" else packed.dtype
        return TensorType((*indices.shape, self.depth), dtype)

    def fold(self, packed: Array, indices: Array) -> Array:
        check_indices(indices, self.vectors)
        panel, lane = np.divmod(
            indices.astype(np.int64).reshape(-1) % self.vectors, packed.shape[-2]
        )
        alone = packed[panel, :, lane][:, :, None]
        return (unpacked_int8 if self.is_int8 else unpacked)(alone)[:, : self.depth]

    def element(self, packed: Operand, indices: Operand) -> Element:
        *_, panel, cell = packed.shape

        def element(index: Index) -> Expr:
            vector, k = checked_index(indices[index[:-1]], self.vectors), index[-1]

            def read(line: Expr, within: Expr = 0) -> Expr:
                return packed[[vector // panel, line, vector % panel, within]]

            if self.is_int8:
                group = k // INT8_GROUP * (INT8_WEIGHT_LINES + 1)
                byte = read(group + k % INT8_GROUP // 4).astype("int64") >> k % 4 * 8 & 255
                value = (byte - INT8_BIAS) * read(group + INT8_WEIGHT_LINES).astype("int64")
            else:
                value = read(k // cell, k % cell)
            return value.astype("uint64") if packed.dtype == "int32" else value

        return element
