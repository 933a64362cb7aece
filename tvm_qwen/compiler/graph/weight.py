"""Tensors that are known at compile time, and read only when they are needed."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from tvm_qwen.numerics.modes import Grid
from tvm_qwen.system.arrays import Array


@dataclass(frozen=True, eq=False)
class Quantized:
    """A weight [..., N, K] as its file has it: (level - zero) * scale + offset, in blocks along K.

    Each part is read when it is needed, with its rows in the weight's own order.
    """

    bits: int
    block: int
    # Signed, as int8 [..., N, K]: from -8 to 7 for 4 bits.
    levels: Callable[[], Array]
    # float32 [..., N, blocks], where the last block may be short.
    scales: Callable[[], Array]
    # Shaped as the scales, and signed as the levels. None is all zeros.
    zeros: Callable[[], Array] | None = None
    # float32, and shaped as the scales. None is all zeros.
    offsets: Callable[[], Array] | None = None
    # int32 [..., 1, K]: the feature that each level multiplies, where they are not in order.
    order: Array | None = None

    @classmethod
    def stacked(cls, parts: "Sequence[Quantized]", depth: int) -> Self | None:
        """Those of several matrices of one shape, if their blocks are of one size."""
        if len({part.block for part in parts}) > 1:
            return None

        def stack(name: str, dtype: str) -> Callable[[], Array]:
            def one(part: Quantized) -> Array:
                load = getattr(part, name)
                return load() if load else np.zeros(part.scales().shape, dtype)

            return lambda: np.stack([one(part) for part in parts])

        order = None
        if any(part.order is not None for part in parts):
            plain = np.arange(depth, dtype=np.int32)[None]
            order = np.stack([plain if part.order is None else part.order for part in parts])
        return cls(
            max(part.bits for part in parts),
            parts[0].block,
            stack("levels", "int8"),
            stack("scales", "float32"),
            stack("zeros", "int8") if any(part.zeros for part in parts) else None,
            stack("offsets", "float32") if any(part.offsets for part in parts) else None,
            order,
        )

    def grouped_by(self, blocks: Array) -> Self | None:
        """Where `blocks` gives each feature's, as GPTQ's act-order does: with each block's levels
        brought together. None if the blocks are not all whole."""
        order, places = np.argsort(blocks, kind="stable"), np.arange(len(blocks))
        if (blocks[order] != places // self.block).any():
            return None
        if (order == places).all():
            return self
        return replace(
            self, levels=lambda: self.levels().take(order, -1), order=order.astype(np.int32)[None]
        )

    @property
    def grid(self) -> Grid:
        return Grid(self.bits, self.block, self.zeros is not None, self.offsets is not None)

    @property
    def is_symmetric(self) -> bool:
        return self.zeros is None and self.offsets is None

    def zero_values(self) -> Array:
        """What a level of 0 stands for in each block."""
        offsets = self.offsets() if self.offsets else np.zeros_like(self.scales())
        return offsets - self.zeros() * self.scales() if self.zeros else offsets

    def sizes(self, bits: int) -> Array:
        """For each block: its scale, or if more, what levels of `bits` need for its offset."""
        sizes = np.abs(self.scales())
        if self.offsets is None:
            return sizes
        return np.maximum(sizes, np.abs(self.zero_values()) / (1 << bits - 1))


@dataclass(frozen=True, eq=False)
class Weight:
    """A lazy constant. `load` may return a read-only view of a file, and keeps no copy.

    Weights of one name are one weight. What follows a "#" in it only tells them apart.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    load: Callable[[], Array]
    # The operator that made it of other constants, if any.
    step: str = ""
    # Where that only reordered another weight's axes: which weight, and how.
    permuted: "Weight | None" = None
    axes: tuple[int, ...] = ()
    # For a small one that is made of a large one: how many more steps may be left until it is read.
    waits: int = 0
    # A quicker way to the largest magnitude in each column of a matrix.
    column_maxima: Callable[[], Array] | None = None
    # The integers and scales that `load` multiplies out. `int4` and `int8` pack them as they are.
    quantized: Quantized | None = None
    # Whether its file holds it as BF16, so that no element has more than 8 significant bits.
    is_bfloat: bool = False

    @property
    def stored(self) -> "Weight":
        """The weight that this one is, with its axes in their first order."""
        return self.permuted.stored if self.permuted else self

    def quantized_as(self, axes: tuple[int, ...]) -> Quantized | None:
        """The integers and scales of this weight with its axes in that order, if it has any."""
        if self.permuted:
            return self.permuted.quantized_as(tuple(self.axes[axis] for axis in axes))
        return self.quantized if axes == tuple(range(len(axes))) else None

    @property
    def quantized_columns(self) -> Quantized | None:
        """Those of a right operand [..., K, N]."""
        *batch, depth, columns = range(len(self.shape))
        return self.quantized_as((*batch, columns, depth))

    @property
    def plain_name(self) -> str:
        return ".".join(filter(None, [self.name.partition("#")[0], self.step]))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize
