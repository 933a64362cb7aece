"""The formats: what a MatMul's numbers are and how they are summed, but not where they lie."""

import itertools
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np

from tvm_qwen.numerics.numbers import (
    HALF,
    HALF_AND_LONG_OFFSET,
    HALF_AND_OFFSET,
    HALF_AND_ZERO,
    SHORT,
    WHOLE,
    Activations,
    Numbers,
    ScaleField,
    Scaling,
    Weights,
)
from tvm_qwen.system.arrays import Array

# A row of activations is scaled to this many bits. A group then drops those that it must.
ROW_BITS = 18
# `fp32` sums this many products before it adds them to the total.
FMA_BLOCK = 128
# What `--group-size` may be. A format's name leaves out the first.
GROUP_SIZES = (32, 64, 128, 256)


@dataclass(frozen=True, eq=False, repr=False)
class Format:
    """Integers, whose products are summed modulo 2^64."""

    name: str
    activations: Numbers
    weights: Numbers
    # The longest K whose sums have room. For a row's norm to be found, it is at most this.
    max_depth: int = 1 << 22
    # Whether a sum also holds both operands' sums of x[2k]·x[2k + 1], to be taken off later.
    counts_pairs: bool = False

    def __repr__(self) -> str:
        return self.name

    @property
    def is_float(self) -> bool:
        return self.activations.scaling is None

    @property
    def is_quantized(self) -> bool:
        """Whether weights have so few bits that the model changes. Only constants can be so."""
        return isinstance(self.weights, Weights)

    @property
    def is_searched(self) -> bool:
        """Whether its scales heed the features' importance."""
        return isinstance(self.weights, Weights) and self.weights.is_searched

    @property
    def operand_dtype(self) -> str:
        return "float32" if self.is_float else "int32"

    @property
    def sum_dtype(self) -> str:
        return "float32" if self.is_float else "uint64"

    @property
    def balance(self) -> Literal["largest", "typical"]:
        """What measures a constant's features, in compiler/graph/balance.py."""
        return "typical" if self.is_quantized else "largest"

    @property
    def block(self) -> int:
        """The products that are summed on their own, before they join the total."""
        return self.weights.group

    def sums(self, rows: Array, columns: Array) -> Array:
        """What every tile must give: [..., M, N] for the values [..., M, K] and [..., N, K]."""
        # From 16-bit halves: float64 sums their products exactly, and BLAS is fast.
        halves = itertools.product(enumerate(_halves(rows)), enumerate(_halves(columns)))
        parts = ((a @ b.mT).astype(np.int64) << 16 * (i + j) for (i, a), (j, b) in halves)
        total = np.asarray(sum(parts))
        if self.counts_pairs:
            left, right = (
                np.einsum("...k,...k", x[..., ::2], x[..., 1::2], dtype=np.int64)
                for x in (rows, columns)
            )
            total = total + left[..., :, None] + right[..., None, :]
        return np.asarray(total.astype(np.uint64))


def _halves(x: Array) -> tuple[Array, Array]:
    low = x.astype(np.int16).astype(np.float64)
    return low, (x - low) / (1 << 16)


class _Sequential(Format):
    """Each product is rounded to a float, and then added."""

    def sums(self, rows: Array, columns: Array) -> Array:
        return _in_order(rows, columns, np.float32, rows.shape[-1])


class _Fused(Format):
    """Each block is summed from zero with fused multiply-adds."""

    @property
    def block(self) -> int:
        return FMA_BLOCK

    def sums(self, rows: Array, columns: Array) -> Array:
        """A product of two float32 is exact in float64, which is how an FMA takes it."""
        return _in_order(rows, columns, np.float64, FMA_BLOCK)


def _in_order(rows: Array, columns: Array, product_dtype: Any, block_length: int) -> Array:
    a, b = (np.ascontiguousarray(np.moveaxis(x, -1, 0), product_dtype) for x in (rows, columns))
    total: Any = np.float32(0)
    for start in range(0, len(a), block_length):
        block: Any = np.float32(0)
        for k in range(start, min(start + block_length, len(a))):
            block = (block + a[k, ..., :, None] * b[k, ..., None, :]).astype(np.float32)
        total = total + block
    return np.asarray(total)


def _grouped(stem: str, bits: int, field: ScaleField, activation_bits: int, group: int) -> Format:
    """Both operands have a scale for each group. No product exceeds 2^(ROW_BITS + 27)."""
    scale_bits = 26 - bits + (bits == 8) if field.exponent_bits else field.mantissa_bits - 1
    # A group's sum times its row's scale fits 32 bits, so long groups of bytes get coarser rows.
    row_bits = min(ROW_BITS, 32 - bits - group.bit_length())
    rows = Activations(Scaling("largest", row_bits), activation_bits, group, WHOLE)
    weights = Weights(Scaling("largest", scale_bits + bits - 1), bits, group, field)
    name = stem + f"-g{group}" * (group != GROUP_SIZES[0]) + "-a8" * (activation_bits == 8)
    return Format(name, rows, weights, max_depth=1 << 18)


_FIXED_POINT = Numbers(Scaling("euclidean", 31))

FUSED = _Fused("fp32", Numbers(), Numbers())
SEQUENTIAL = _Sequential("fp32-seq", Numbers(), Numbers())
FIXED = Format("fixed", _FIXED_POINT, _FIXED_POINT)
# The same numbers, of weights with 8 significant bits, which bfloat.py holds in less room.
BFLOAT = Format("fixed-bf16", _FIXED_POINT, _FIXED_POINT)
# (a0 + b1)(a1 + b0) is a0·b0 + a1·b1 for one multiply, less a0·a1 and b0·b1. That is exact modulo
# 2^64, so a plan may choose it in place of `fixed` for any product of finished operands.
WINOGRAD = Format("winograd", _FIXED_POINT, _FIXED_POINT, counts_pairs=True)
INT8 = Format(
    "int8", Numbers(Scaling("largest", ROW_BITS)), Weights(Scaling("largest", 22), 8, 64, WHOLE)
)
# With 12-bit activations, one 64-bit multiply sums three products.
GROUPED = tuple(
    _grouped(stem, bits, field, activation_bits, group)
    for stem, bits, field, widths, groups in (
        ("int4", 4, SHORT, (12, 8), GROUP_SIZES),
        ("int4-f16", 4, HALF, (12, 8), GROUP_SIZES),
        ("int4-zero", 4, HALF_AND_ZERO, (12, 8), (*GROUP_SIZES, 16)),
        ("int4-offset", 4, HALF_AND_OFFSET, (12, 8), GROUP_SIZES),
        ("int8-f16", 8, HALF, (16,), (*GROUP_SIZES, 16)),
        ("int8", 8, HALF, (8,), (*GROUP_SIZES, 16)),
        ("int8-offset", 8, HALF_AND_LONG_OFFSET, (16, 8), GROUP_SIZES),
    )
    for activation_bits in widths
    for group in groups
)
FORMATS = {each.name: each for each in (BFLOAT, FIXED, FUSED, SEQUENTIAL, *GROUPED, INT8)}


def regrouped(format: Format, group: int) -> Format:
    """The quantised format with groups of this size. `int8` has no room for others than its own."""
    if format.weights.group == group:
        return format
    like = FORMATS["int8-f16"] if format is INT8 else format
    wanted = replace(like.weights, group=group), like.activations.bits
    return next(each for each in GROUPED if (each.weights, each.activations.bits) == wanted)
