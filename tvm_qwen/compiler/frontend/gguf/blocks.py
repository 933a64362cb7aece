"""The integers, scales and offsets in those of GGUF's types whose codes are evenly spaced.

A block of a K type has 256 elements, in groups whose scales are multiples of the block's own.
"""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tvm_qwen.system.arrays import Array

_Part = Callable[[Array], Array]


@dataclass(frozen=True)
class BlockType:
    """A weight is (code - 2^(bits - 1)) * scale, or if there are minima, code * scale + minimum.

    Each part takes blocks [n], and gives [n, elements] or [n, groups].
    """

    bits: int
    group: int
    fields: list[tuple[str, str]]
    codes: _Part
    scales: _Part
    minima: _Part | None = None

    def levels(self, blocks: Array) -> Array:
        return np.asarray(self.codes(blocks) - (1 << self.bits - 1)).view(np.int8)

    def offsets(self, blocks: Array) -> Array:
        """What a level of 0 stands for, which is the middle code."""
        assert self.minima
        return np.asarray(self.minima(blocks) + self.scales(blocks) * (1 << self.bits - 1))


def _unpacked(packed: Array, bits: int, run: int) -> Array:
    """Each run of bytes holds as many neighbours in its lowest bits, and then the next ones."""
    runs = packed.reshape(len(packed), -1, 1, run)
    fields = runs >> np.arange(0, 8, bits, dtype=np.uint8)[:, None] & (1 << bits) - 1
    return np.asarray(fields.reshape(len(packed), -1))


def _nibbles(run: int, high_bits: int = 0, high_run: int = 1) -> _Part:
    """Of codes whose lowest four bits lie apart from any others."""

    def codes(blocks: Array) -> Array:
        low = _unpacked(blocks["low"], 4, run)
        return low | _unpacked(blocks["high"], high_bits, high_run) << 4 if high_bits else low

    return codes


def _half(name: str) -> _Part:
    return lambda blocks: blocks[name].astype(np.float32)[:, None]


_scale, _minimum = _half("scale"), _half("minimum")


def six_bit_multiples(blocks: Array, which: int) -> Array:
    """The eight multiples of the scale (0) or of the minimum (1). Four lie in two parts."""
    quarters = blocks["multiples"].reshape(-1, 3, 4)
    first, rest = quarters[:, which], quarters[:, 2] >> 4 * which & 15
    return np.concatenate([first & 63, first >> 6 << 4 | rest], axis=-1)


def _k_scales(blocks: Array) -> Array:
    return np.asarray(_scale(blocks) * six_bit_multiples(blocks, 0))


def _k_minima(blocks: Array) -> Array:
    return np.asarray(-_minimum(blocks) * six_bit_multiples(blocks, 1))


_SCALE, _MINIMUM = ("scale", "<f2"), ("minimum", "<f2")
_LOW, _HIGH = ("low", "16u1"), ("high", "4u1")
_K_HEAD, _K_LOW = [_SCALE, _MINIMUM, ("multiples", "12u1")], ("low", "128u1")

BLOCK_TYPES = {
    "Q4_0": BlockType(4, 32, [_SCALE, _LOW], _nibbles(16), _scale),
    "Q4_1": BlockType(4, 32, [_SCALE, _MINIMUM, _LOW], _nibbles(16), _scale, _minimum),
    "Q5_0": BlockType(5, 32, [_SCALE, _HIGH, _LOW], _nibbles(16, 1), _scale),
    "Q5_1": BlockType(5, 32, [_SCALE, _MINIMUM, _HIGH, _LOW], _nibbles(16, 1), _scale, _minimum),
    "Q8_0": BlockType(8, 32, [_SCALE, ("signed", "32u1")], lambda b: b["signed"] ^ 128, _scale),
    "Q4_K": BlockType(4, 32, [*_K_HEAD, _K_LOW], _nibbles(32), _k_scales, _k_minima),
    "Q5_K": BlockType(
        5, 32, [*_K_HEAD, ("high", "32u1"), _K_LOW], _nibbles(32, 1, 32), _k_scales, _k_minima
    ),
    "Q6_K": BlockType(
        6,
        16,
        [_K_LOW, ("high", "64u1"), ("multiples", "16i1"), _SCALE],
        _nibbles(64, 2, 32),
        lambda blocks: _scale(blocks) * blocks["multiples"],
    ),
}
