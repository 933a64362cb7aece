"""Gives every stored value an offset in its arena."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)

# A cache line, so that harts never share one by accident.
ALIGNMENT = 64


def _aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def side_by_side(sizes: Mapping[Key, int]) -> tuple[dict[Key, int], int]:
    """Offsets for values that all last, and the size of their arena."""
    offsets, end = {}, 0
    for key, size in sizes.items():
        offsets[key], end = end, end + _aligned(size)
    return offsets, end


def with_reuse(
    sizes: Mapping[Key, int], steps: Sequence[Sequence[Key]]
) -> tuple[dict[Key, int], int]:
    """The same, for values that last only from the first step that names them to the last."""
    last_step = {key: n for n, keys in enumerate(steps) for key in keys}
    offsets: dict[Key, int] = {}
    live: dict[Key, tuple[int, int]] = {}
    peak = 0
    for n, keys in enumerate(steps):
        for key in keys:
            if key in sizes and key not in offsets:
                size = _aligned(sizes[key])
                offsets[key] = _first_gap(sorted(live.values()), size)
                live[key] = (offsets[key], offsets[key] + size)
                peak = max(peak, offsets[key] + size)
        for key in keys:
            if last_step[key] == n:
                live.pop(key, None)
    return offsets, peak


def _first_gap(taken: Sequence[tuple[int, int]], size: int) -> int:
    offset = 0
    for start, end in taken:
        if offset + size <= start:
            break
        offset = end
    return offset
