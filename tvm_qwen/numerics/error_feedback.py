"""Rounds a matrix to four bits one feature at a time, and lets later features make up each error.

That is GPTQ's way. As in Qronos, the rows that the matrix meets may have errors of their own, and
its products are to be those of the right rows.
"""

from typing import NamedTuple

import numpy as np

from tvm_qwen.numerics.numbers import Levels, Numbers
from tvm_qwen.system.arrays import Array

# The levels at which a group's largest weight is tried. Past the last level it is clipped.
_EXTREMES = np.array([*np.arange(-9, -6.9, 0.25), 6.9, 7.2, 7.5], np.float32)[:, None]
# Shares of its own sum of squares, and of the median feature's, that are added to each feature's.
_LEAST_DAMPING, _OWN_DAMPING, _MEDIAN_DAMPING = 0.01, 0.2, 0.8
# The share of the rows' errors that is made up for. The whole would fit what is chance in a text.
_CORRECTION = 0.5


class Moments(NamedTuple):
    """Of some rows x [count, K], and the products y [count, N] that are wanted of them."""

    rows: int
    # x.T @ x and x.T @ y
    squares: Array
    products: Array


def round_to_fit(vectors: Array, moments: Moments, numbers: Numbers) -> Levels:
    """`vectors` [N, K] are scaled as `numbers` has them."""
    from scipy import linalg  # slow to load, and no other mode needs it

    weights = np.ascontiguousarray(vectors.T)
    hessian = _damped(moments.squares, moments.rows)
    groups = _largest_first(np.diag(hessian), numbers.group)
    order = np.concatenate(groups)
    # With hessian = root @ root.T, the loss is the sum of the squares of root.T @ errors + pull.
    # `root` is upper triangular, so each feature's term depends only on those before it.
    root = linalg.cholesky(hessian[np.ix_(order[::-1], order[::-1])], lower=True)[::-1, ::-1]
    missed = (moments.products - moments.squares @ weights)[order]
    pull = _CORRECTION * linalg.solve_triangular(root, missed)

    costs, weights = np.diag(root), weights[order]
    carried, aims = np.ascontiguousarray((root / costs).T), weights + pull / costs[:, None]
    errors, levels = np.empty_like(weights), np.empty(weights.shape, np.int8)
    scales, done = np.empty((len(groups), len(vectors)), np.float32), 0
    for features in groups:
        own = slice(done, done + len(features))
        aim = aims[own] + carried[own, :done] @ errors[:done]
        found, scale = _round_group(weights[own], aim, carried[own, own], costs[own], numbers)
        errors[own], done = weights[own] - found * scale, own.stop
        levels[features], scales[features[0] // numbers.group] = found, scale
    return Levels(levels.T, scales.T)


def _damped(squares: Array, rows: int) -> Array:
    """The fewer rows there are for each feature, the less their correlations are believed."""
    sizes, doubt = np.diag(squares), len(squares) / rows
    median = np.median(sizes[sizes > 0]) if sizes.any() else 1
    added = _LEAST_DAMPING * (sizes + median)
    added += doubt * (_OWN_DAMPING * sizes + _MEDIAN_DAMPING * median)
    return np.asarray(squares + np.diag(added))


def _largest_first(sizes: Array, group: int) -> list[Array]:
    """The groups, and the features of each. The earlier one is, the more can make up for it."""
    groups = np.split(np.arange(len(sizes)), range(group, len(sizes), group))
    groups = [each[np.argsort(-sizes[each], kind="stable")] for each in groups]
    return sorted(groups, key=lambda each: -sizes[each].sum())


def _round_group(
    weights: Array, aims: Array, carried: Array, costs: Array, numbers: Numbers
) -> tuple[Array, Array]:
    """Levels [size, N] and scales [N]. It is rounded with every scale, and the least loss wins."""
    assert numbers.field
    highest, lowest, allowed = aims.max(axis=0), aims.min(axis=0), numbers.levels
    trials = np.where(highest > -lowest, highest, lowest) / _EXTREMES
    scales = numbers.field.nearest(np.copysign(np.maximum(np.abs(trials), 1), trials))
    inverses, losses = 1 / scales, np.zeros_like(scales)
    errors = np.empty((len(weights), *scales.shape), np.float32)
    flat = errors.reshape(len(weights), -1)
    for n, cost in enumerate(costs / costs.max()):
        aim = (carried[n, :n] @ flat[:n]).reshape(scales.shape) + aims[n]
        value = np.rint(aim * inverses).clip(allowed[0], allowed[-1]) * scales
        errors[n] = weights[n] - value
        losses += np.square((aim - value) * cost)
    best = losses.argmin(axis=0), np.arange(weights.shape[1])
    return np.rint((weights - errors[:, *best]) * inverses[best]), scales[best]
