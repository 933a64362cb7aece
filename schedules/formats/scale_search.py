"""Chooses the scale of each group of 4-bit weights."""

from collections.abc import Callable

import numpy as np

from tvm_qwen.system.arrays import Array

LOWEST, HIGHEST = -8, 7
# The levels at which a group's largest weight is tried.
_EXTREMES = (-8.0, -8.5, -7.5, -7.0, 7.0)


def best_scales(
    groups: Array, importance: Array | None, nearest: Callable[[Array], Array]
) -> Array:
    """[..., 1] for `groups` [..., size]: of those tried, the scales with the least squared error.

    `importance` weighs each error, and `nearest` rounds scales to those that can be stored.
    """
    extreme = np.take_along_axis(groups, np.abs(groups).argmax(axis=-1, keepdims=True), axis=-1)
    best, least = np.zeros_like(extreme), np.full_like(extreme, np.inf)
    for level in _EXTREMES:
        scales = nearest(extreme / np.float32(level))
        levels = np.rint(groups / np.where(scales == 0, np.inf, scales)).clip(LOWEST, HIGHEST)
        errors = np.square(levels * scales - groups)
        error = (errors if importance is None else errors * importance).sum(axis=-1, keepdims=True)
        best, least = np.where(error < least, scales, best), np.minimum(error, least)
    return best
