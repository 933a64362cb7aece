"""What a tile must sum to, in NumPy."""

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tvm_qwen.schedules.tiles.tile import FMA_BLOCK, Product


def tile_sums(product: Product, rows: NDArray[Any], columns: NDArray[Any]) -> NDArray[Any]:
    """The raw sums [..., M, N] of unpacked operands [..., M, K] and [..., N, K]."""
    if product.is_float:
        return _in_order(rows, columns, fused=product is Product.FMA)
    sums = _modular(rows, columns)
    if product is Product.WINOGRAD:
        left, right = (
            np.einsum("...k,...k", x[..., ::2], x[..., 1::2], dtype=np.int64)
            for x in (rows, columns)
        )
        sums += left[..., :, None] + right[..., None, :]
    return sums.astype(np.uint64)


def _in_order(rows: NDArray[Any], columns: NDArray[Any], *, fused: bool) -> NDArray[Any]:
    """A product of two float32 is exact in float64, which is how an FMA takes it."""
    wide: Any = np.float64 if fused else np.float32
    a, b = (np.ascontiguousarray(np.moveaxis(x, -1, 0), wide) for x in (rows, columns))
    step = FMA_BLOCK if fused else len(a)
    total: Any = np.float32(0)
    for start in range(0, len(a), step):
        block: Any = np.float32(0)
        for k in range(start, min(start + step, len(a))):
            block = (block + a[k, ..., :, None] * b[k, ..., None, :]).astype(np.float32)
        total = total + block
    return np.asarray(total)


def _modular(rows: NDArray[Any], columns: NDArray[Any]) -> NDArray[Any]:
    """Modulo 2^64, from 16-bit halves: float64 sums their products exactly, and BLAS is fast."""
    halves = itertools.product(enumerate(_halves(rows)), enumerate(_halves(columns)))
    return np.asarray(sum((a @ b.mT).astype(np.int64) << 16 * (i + j) for (i, a), (j, b) in halves))


def _halves(x: NDArray[Any]) -> tuple[NDArray[Any], NDArray[Any]]:
    low = x.astype(np.int16).astype(np.float64)
    return low, (x - low) / (1 << 16)
