"""What llama.cpp's converter does to a weight, stated as the way back."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from tvm_qwen.system.arrays import Array


@dataclass(frozen=True, eq=False)
class GgufChange:
    """A checkpoint's weight is `restore(stored[rows][..., columns])`, in its own shape."""

    shape: tuple[int, ...] | None = None
    """The file's, where the converter drops axes of length 1."""
    rows: Array | None = None
    columns: Array | None = None
    restore: Callable[[Array], Array] | None = None


UNCHANGED = GgufChange()


def interleaved(rows: int, head_dim: int) -> GgufChange:
    """The two halves of each head are stored row about."""
    return GgufChange(rows=np.arange(rows).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel())
