"""A constant matrix, and the rows that it multiplies, rounded as a numerics mode rounds them.

This restates each mode in real numbers. It shares only choices with the compiler, of a
format, a balance and a scale, so that a fault in packing shows as a difference.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from tvm_qwen.compiler.graph.balance import BALANCES
from tvm_qwen.compiler.graph.ops.fixed import ZERO_EXPONENT, chunks, exponents
from tvm_qwen.compiler.graph.weight import Quantized
from tvm_qwen.models.matrix import Matrix
from tvm_qwen.numerics.modes import Grid, Mode, WeightUse
from tvm_qwen.numerics.numbers import Numbers
from tvm_qwen.system.arrays import Array
from tvm_qwen.validation.fitted import FittedWeights


@dataclass(frozen=True)
class ModeRounding:
    mode: Mode
    numerics_version: int
    uses: Mapping[str, WeightUse]
    quantized: Callable[[str], Quantized | None]
    fitted: FittedWeights | None = None
    # Of a version 2 package: what an error costs in each feature of a weight.
    importance: Mapping[str, Array] = field(default_factory=dict)

    def __call__(self, vectors: Array, name: str) -> Matrix:
        use = self.uses[name]
        if self.numerics_version < 3 and use.grid and not _was_kept_by_version_2(use.grid):
            use = use._replace(grid=None)
        format = self.mode.format_for(use)
        if not (format and format.is_quantized and format.weights.scaling):
            return Matrix(vectors)
        round_rows = partial(_rounded_rows, format.activations)
        even = np.zeros((*vectors.shape[:-2], 1, vectors.shape[-1]), np.int32)
        if self.mode.keeping_format(use) and (given := self.quantized(name)):
            if given.order is not None:
                vectors = np.take_along_axis(vectors, given.order, -1)
            rounded = _with_scales_rounded(format.weights, vectors, given)
            return Matrix(rounded, even, round_rows, given.order)
        uneven = BALANCES["largest" if self.numerics_version == 1 else format.balance](vectors.mT)
        balance, importance = even if uneven is None else uneven, self.importance.get(name)
        if self.fitted and name in self.fitted:
            shifts = _shifts_under(format.weights.scaling.bits, vectors, -balance)
            if (fitted := self.fitted.rounded(name, vectors, shifts)) is not None:
                return Matrix(fitted, balance, round_rows)
        if importance is not None:
            importance = _balanced(importance, balance)
        rounded = np.empty(vectors.shape, np.float32)
        for part in chunks(vectors):
            shifts = _shifts_under(format.weights.scaling.bits, vectors[..., part, :], -balance)
            scaled = np.ldexp(vectors[..., part, :], shifts)
            rounded[..., part, :] = np.ldexp(format.weights.rounded(scaled, importance), -shifts)
        return Matrix(rounded, balance, round_rows)


def _balanced(importance: Array, balance: Array) -> Array:
    """[..., K] to [..., 1, K], for the features as they are once they have taken `balance`."""
    each = np.ldexp(importance[..., None, :].astype(np.float64), 2 * balance)
    largest = each.max(axis=-1, keepdims=True)
    return np.asarray(each / np.where(largest > 0, largest, 1), np.float32)


def _was_kept_by_version_2(grid: Grid) -> bool:
    is_plain = grid.block % 32 == 0 and not grid.has_zeros
    return not grid.has_offsets and (grid.bits == 4 or (grid.bits == 8 and is_plain))


def _with_scales_rounded(numbers: Numbers, vectors: Array, given: Quantized) -> Array:
    """A file's own integers are kept, but its scales may have more bits than a field holds."""
    assert numbers.field

    def spread(blocks: Array) -> Array:
        return blocks.astype(np.float32).repeat(given.block, axis=-1)[..., : vectors.shape[-1]]

    shifts = _shifts_under(numbers.scale_bits, given.sizes(numbers.bits), np.zeros(1, np.int32))
    scales, offsets = (np.ldexp(each, shifts) for each in (given.scales(), given.zero_values()))
    held_scales, held_offsets = numbers.field.nearest_pairs(scales, offsets)
    factors = held_scales / np.where(scales == 0, 1, scales)
    rounded = vectors * spread(factors)
    if not given.is_symmetric:
        rounded += spread(np.ldexp(held_offsets - offsets * factors, -shifts))
    return np.asarray(rounded)


def _rounded_rows(numbers: Numbers, rows: Array, balance: Array) -> Array:
    rows = rows.astype(np.float64)  # in float32, a quotient may round to a tie that it is not
    assert numbers.scaling
    shifts = _shifts_under(numbers.scaling.bits, rows, balance)
    return np.asarray(np.ldexp(numbers.rounded(np.ldexp(rows, shifts)), -shifts))


def _shifts_under(bits: int, x: Array, balance: Array) -> Array:
    """The balance, and the power of two that then brings each row's largest just under 2^bits."""
    if not balance.any():
        return np.asarray(
            bits - exponents(np.abs(x).max(axis=-1, keepdims=True)) + balance[..., :1]
        )
    each = np.where(x == 0, ZERO_EXPONENT, exponents(x) + balance)
    return np.asarray(bits - each.max(axis=-1, keepdims=True, initial=ZERO_EXPONENT) + balance)
