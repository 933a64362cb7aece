"""The numbers of one operand of a MatMul: floats, integers, or small levels with scales."""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from tvm_qwen.numerics.scale_search import best_scales
from tvm_qwen.system.arrays import Array


def unsigned(word: Any, offset: Any, bits: int) -> Any:
    """A field of each word of an array, or of an expression."""
    return word >> offset & (1 << bits) - 1


def signed(word: Any, offset: Any, bits: int) -> Any:
    if bits == 32:  # the whole word, whose sign was extended as it was read
        return word
    half = 1 << bits - 1
    return (unsigned(word, offset, bits) ^ half) - half


class Scaling(NamedTuple):
    """Each vector is scaled by the power of two that brings this norm just under 2^bits."""

    norm: Literal["euclidean", "sum", "largest"]
    bits: int


class ScaleField(NamedTuple):
    """A group's scale and offset. A level stands for level * scale + offset.

    From its low bit up, it has the scale's signed mantissa, an exponent for both, and a signed
    zero point or else the offset's own mantissa.
    """

    mantissa_bits: int
    exponent_bits: int = 0
    zero_bits: int = 0
    offset_bits: int = 0
    # What one step of the offset's mantissa is worth. A zero point's is zero * mantissa.
    offset_unit: int = 0

    @property
    def bits(self) -> int:
        return self.offset_place + self.zero_bits + self.offset_bits

    @property
    def offset_place(self) -> int:
        """The bit at which a zero point or an offset begins."""
        return self.mantissa_bits + self.exponent_bits

    @property
    def has_offset(self) -> bool:
        """Of either kind."""
        return bool(self.offset_unit)

    def nearest(self, scales: Array) -> Array:
        """The nearest scales that a field can hold."""
        return np.asarray(np.ldexp(*self._split(scales)))

    def nearest_pairs(self, scales: Array, offsets: Array) -> tuple[Array, Array]:
        """The same, beside offsets."""
        mantissas, exponents, upper = self._split_pairs(scales, offsets)
        upper *= self.offset_unit * (mantissas if self.zero_bits else 1)
        return np.ldexp(mantissas, exponents), np.ldexp(upper, exponents)

    def _split(self, scales: Array, least: Array | int = 0) -> tuple[Array, Array]:
        exponents = np.maximum(_exponents(scales, self.mantissa_bits), least)
        exponents = np.minimum(exponents, (1 << self.exponent_bits) - 1)
        return _mantissas(scales, exponents, self.mantissa_bits), exponents

    def _split_pairs(self, scales: Array, offsets: Array) -> tuple[Array, Array, Array]:
        units = offsets / (self.offset_unit or 1)
        if not self.offset_bits:
            return *self._split(scales), np.rint(units / np.where(scales == 0, np.inf, scales))
        mantissas, exponents = self._split(scales, _exponents(units, self.offset_bits))
        return mantissas, exponents, _mantissas(units, exponents, self.offset_bits)

    def encode(self, scales: Array, offsets: Array | None) -> Array:
        parts = self._split(scales) if offsets is None else self._split_pairs(scales, offsets)
        mantissas, exponents, *upper = (each.astype(np.int64) for each in parts)
        fields = unsigned(mantissas, 0, self.mantissa_bits) | exponents << self.mantissa_bits
        return np.asarray(fields | sum(upper) << self.offset_place)

    def scale(self, field: Any) -> Any:
        return self._raised(signed(field, 0, self.mantissa_bits), field)

    def offset(self, field: Any) -> Any:
        upper = signed(field, self.offset_place, self.bits - self.offset_place) * self.offset_unit
        return upper * self.scale(field) if self.zero_bits else self._raised(upper, field)

    def value(self, levels: Any, field: Any) -> Any:
        scaled = levels * self.scale(field)
        return scaled + self.offset(field) if self.has_offset else scaled

    def _raised(self, mantissa: Any, field: Any) -> Any:
        if not self.exponent_bits:
            return mantissa
        exponent = unsigned(field, self.mantissa_bits, self.exponent_bits)
        return mantissa * ((field & 0 | 1) << exponent)


def _exponents(x: Array, bits: int) -> Array:
    """The least, of no sign, that leave signed mantissas of so many bits."""
    return np.asarray(np.maximum(np.frexp(x)[1] - (bits - 1), 0))


def _mantissas(x: Array, exponents: Array, bits: int) -> Array:
    limit = (1 << bits - 1) - 1
    return np.asarray(np.clip(np.rint(np.ldexp(x, -exponents)), -limit, limit))


# The least positive integer that brings a group within its levels.
WHOLE = ScaleField(32)
# Three to a word, which pays for each column's shift within 4.5 bits a weight.
SHORT = ScaleField(10)
# Holds any FP16 scale that lies within 2^8 of its column's largest, exactly.
HALF = ScaleField(12, 4)
HALF_AND_ZERO = ScaleField(12, 4, zero_bits=4, offset_unit=-1)
# An offset of up to twice the largest level costs its scale no bits, so bytes count theirs in 16s.
HALF_AND_OFFSET = ScaleField(12, 4, offset_bits=16, offset_unit=1)
HALF_AND_LONG_OFFSET = HALF_AND_OFFSET._replace(offset_unit=16)


class Levels(NamedTuple):
    """Vectors as level * scale + offset: levels [..., K], and the others [..., groups]."""

    levels: Array
    scales: Array | None = None
    offsets: Array | None = None


@dataclass(frozen=True)
class Numbers:
    """Floats, or with a `scaling` integers. Subclasses give each group along K a scale."""

    scaling: Scaling | None = None
    # Of a level.
    bits: int = 32
    group: int = 1
    field: ScaleField | None = None

    @property
    def levels(self) -> range:
        """The integers that a level can be."""
        bits = self.scaling.bits if self.scaling else 0
        highest = min(1 << bits, (1 << self.bits - 1) - 1)
        return range(-highest - (self.field not in (None, WHOLE)), highest + 1)

    @property
    def largest_scale(self) -> int:
        """Of a `WHOLE` one."""
        assert self.scaling
        return -(-(1 << self.scaling.bits) // self.levels[-1])

    @property
    def scale_bits(self) -> int:
        """Of a vector's largest scale."""
        assert self.scaling
        return self.scaling.bits - self.bits + 1

    def quantize(self, scaled: Array, importance: Array | None = None) -> Levels:
        """Of vectors [..., K] in whole groups. `importance` is what an error costs, by feature."""
        return Levels(np.rint(scaled) if self.scaling else scaled)

    def rounded(self, scaled: Array, importance: Array | None = None) -> Array:
        """What is left of vectors of any length, in real numbers."""
        levels, scales, _ = self.quantize(padded(scaled, -1, self.group), importance)
        values = levels if scales is None else levels * scales.repeat(self.group, axis=-1)
        return np.asarray(values[..., : scaled.shape[-1]], scaled.dtype)

    def _groups(self, x: Array) -> Array:
        return padded(x, -1, self.group).reshape(*x.shape[:-1], -1, self.group)


class Weights(Numbers):
    """Four bits have their scales chosen by a search. More take what a group's largest needs."""

    @property
    def is_searched(self) -> bool:
        return self.bits == 4

    def quantize(self, scaled: Array, importance: Array | None = None) -> Levels:
        assert self.field
        groups, allowed = self._groups(scaled), self.levels
        if self.is_searched:
            costs = None if importance is None else self._groups(importance)
            scales = best_scales(groups, costs, self.field.nearest)
        else:
            scales = np.ceil(np.abs(groups).max(axis=-1, keepdims=True) / allowed[-1])
            scales = np.maximum(scales, 1) if self.field == WHOLE else self.field.nearest(scales)
        levels = np.rint(groups / np.where(scales == 0, np.inf, scales))
        np.clip(levels, allowed[0], allowed[-1], out=levels)
        return Levels(levels.reshape(scaled.shape), scales[..., 0])


class Activations(Numbers):
    """The guest quantises these, so all is in integers, and a tie rounds up."""

    def quantize(self, scaled: Array, importance: Array | None = None) -> Levels:
        groups = self._groups(np.rint(scaled).astype(np.int64))
        scales = np.maximum(-(-np.abs(groups).max(axis=-1, keepdims=True) // self.levels[-1]), 1)
        return Levels(((2 * groups + scales) // (2 * scales)).reshape(scaled.shape), scales[..., 0])


def padded(x: Array, axis: int, multiple: int) -> Array:
    """With zeros at the end of an axis."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = (0, -x.shape[axis] % multiple)
    return np.pad(x, widths) if widths[axis][1] else x
