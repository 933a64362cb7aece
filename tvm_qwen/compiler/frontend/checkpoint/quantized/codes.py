"""Weights as methods leave them: evenly spaced codes, or codes that only a function can read."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from tvm_qwen.compiler.frontend.checkpoint.tensors import StoredTensor, finite
from tvm_qwen.compiler.graph.weight import Quantized
from tvm_qwen.numerics.formats import GROUP_SIZES
from tvm_qwen.numerics.numbers import padded
from tvm_qwen.system.arrays import Array
from tvm_qwen.system.errors import InputError

Load = Callable[[], Array]
_ROWS_AT_ONCE = 64  # whose temporaries stay in cache


class Spacing(NamedTuple):
    bits: int
    # The inputs that share a scale. None is a whole row.
    group: int | None
    has_zeros: bool = False
    has_offsets: bool = False

    def groups_in(self, depth: int) -> int:
        return -(-depth // (self.group or depth))

    def block_in(self, depth: int) -> int:
        """A row that is one group is said to be longer, so that each of our sizes divides it."""
        return self.group if self.group and self.group < depth else depth + -depth % GROUP_SIZES[-1]

    def words_for(self, count: int) -> int:
        return -(-count * self.bits // 32)


def unpacked(words: Array, bits: int, count: int) -> Array:
    """The first `count` fields along the last axis, lowest first. A field may span two words."""
    data = padded(np.ascontiguousarray(words).view(np.uint8), -1, bits)
    runs = data.reshape(*data.shape[:-1], -1, bits)  # eight fields fill so many bytes
    fields = np.empty((*runs.shape[:-1], 8), np.uint8)
    for index in range(8):
        byte, shift = divmod(index * bits, 8)
        field = runs[..., byte] >> shift
        if shift + bits > 8:
            field |= runs[..., byte + 1] << 8 - shift
        fields[..., index] = field & (1 << bits) - 1
    return fields.reshape(*data.shape[:-1], -1)[..., :count]


def floats(tensor: StoredTensor) -> Array:
    return finite(tensor.read(), tensor)


def read_groups(tensor: StoredTensor, count: int) -> Array:
    """A `g_idx`, which gives each input's group."""
    groups = tensor.read()
    if (outside := groups[(groups < 0) | (groups >= count)]).size:
        raise InputError(
            f"{tensor.path}: tensor {tensor.key!r} names group {outside[0]}, of {count} groups."
        )
    return groups


def by_blocks(settings: Array, block: tuple[int, ...], shape: tuple[int, ...]) -> Array:
    """One for each element of `shape`, of one for each block of its last axes."""
    for axis, size in enumerate(block, -len(block)):
        settings = settings.take(np.arange(shape[axis]) // size, axis)
    return settings


@dataclass(frozen=True)
class Computed(StoredTensor):
    """Codes that no tile multiplies, or a tensor that its library has rearranged."""

    load: Load

    @classmethod
    def of(cls, codes: StoredTensor, shape: tuple[int, ...], kind: str, load: Load) -> Self:
        return cls(codes.path, codes.key, shape, kind, load)

    @np.errstate(all="ignore")  # the caller names a value that is not finite
    def read(self) -> Array:
        return self.load()


@dataclass(frozen=True)
class EvenCodes(StoredTensor):
    """A weight [..., N, K] that is (code - zero) * scale + offset, in groups along K."""

    spacing: Spacing
    codes: Load
    """Unsigned, as uint8."""
    scales: Load
    """float32 [..., N, groups], as are the offsets."""
    zeros: Load | None = None
    """Shaped as the scales, and unsigned as the codes. None is the middle code."""
    offsets: Load | None = None
    groups: Array | None = None
    """Each input's group, where the file gives it."""

    @classmethod
    def of(
        cls,
        stored: StoredTensor,
        shape: tuple[int, ...],
        method: str,
        spacing: Spacing,
        codes: Load,
        scales: Load,
        zeros: Load | None = None,
        offsets: Load | None = None,
        groups: Array | None = None,
    ) -> Self:
        header = stored.path, stored.key, shape, f"{spacing.bits}-bit {method}"
        return cls(*header, spacing, codes, scales, zeros, offsets, groups)

    @classmethod
    def outline(cls, path: Path, shape: tuple[int, ...], spacing: Spacing, scale: float) -> Self:
        """One with no file, which is enough to plan with."""
        by_groups = (*shape[:-1], spacing.groups_in(shape[-1]))
        codes, zeros = (partial(np.broadcast_to, np.uint8(1), each) for each in (shape, by_groups))
        scales = partial(np.broadcast_to, np.float32(scale), by_groups)
        others = zeros if spacing.has_zeros else None, scales if spacing.has_offsets else None
        return cls(path, "", shape, "", spacing, codes, scales, *others)

    @np.errstate(all="ignore")
    def read(self) -> Array:
        values, scales = self.codes().astype(np.float32, order="C"), self.scales()
        zeros = np.broadcast_to(self.zeros() if self.zeros else self._middle, scales.shape)
        steps: list[tuple[np.ufunc, Array]] = [(np.subtract, zeros), (np.multiply, scales)]
        steps += [(np.add, self.offsets())] if self.offsets else []
        groups = self._groups
        for start in range(0, self.shape[-2], _ROWS_AT_ONCE):
            rows = slice(start, start + _ROWS_AT_ONCE)
            part = values[..., rows, :]
            for step, settings in steps:
                step(part, settings[..., rows, :].take(groups, -1), out=part)
        return values

    @cached_property
    def quantized(self) -> Quantized | None:
        bits, block = self.spacing.bits, self.spacing.block_in(self.shape[-1])
        given = Quantized(bits, block, self._less(self.codes), self.scales, offsets=self.offsets)
        if (zeros := self.zeros) and (zeros() != self._middle).any():
            if bits in (4, 8) or self.offsets:
                given = replace(given, zeros=self._less(zeros))
            else:  # a nibble or a byte has a bit to spare, so the tiles need no zero points
                levels = self._less(self.codes, lambda: zeros().take(self._groups, -1))
                given = replace(given, bits=bits + 1, levels=levels)
        return given.grouped_by(self._groups)

    @property
    def _middle(self) -> np.uint8:
        return np.uint8(1 << self.spacing.bits - 1)

    @property
    def _groups(self) -> Array:
        in_order = np.arange(depth := self.shape[-1]) // self.spacing.block_in(depth)
        return in_order if self.groups is None else self.groups

    def _less(self, codes: Load, zeros: Load | None = None) -> Load:
        def load() -> Array:
            return np.subtract(codes(), zeros() if zeros else self._middle, order="C").view(np.int8)

        return load
