"""Tensors that are known at compile time, and read only when they are needed."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tvm_qwen.system.arrays import Array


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

    @property
    def plain_name(self) -> str:
        return ".".join(filter(None, [self.name.partition("#")[0], self.step]))

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * np.dtype(self.dtype).itemsize
