"""Chooses which of a block's loops runs in vectors."""

import itertools
from collections.abc import Callable
from typing import Any

from tvm import s_tir, tirx

from tvm_qwen.target.target import Target

# Marks a reduction's loop for vectors, which `Schedule.vectorize` would refuse.
VECTOR_REDUCTION = "vector_reduction"
# A shorter loop gives way to a longer one around it, at the price of strided loads and stores.
_LONG = 16


def vectorize(sch: s_tir.Schedule, block: Any, target: Target) -> None:
    """Takes the innermost long loop that `block` has to itself, or else the longest."""
    loops = _own_loops(sch, block) if target.vlen else []
    lengths = [min(getattr(sch.get(loop).extent, "value", 1), _LONG) for loop in loops]
    if max(lengths, default=1) < 2:
        return
    place = max(range(len(loops)), key=lambda n: (lengths[n], n))
    chosen, inner = loops[place], loops[place + 1 :]
    if succeeds(sch.vectorize, chosen):
        succeeds(sch.reorder, *inner, chosen)
    # Only the innermost loop of a reduction has its terms next to each other in their order.
    elif not inner and succeeds(sch.decompose_reduction, block, chosen):
        sch.annotate(chosen, VECTOR_REDUCTION, 1)


def succeeds(primitive: Callable[..., object], *arguments: object) -> bool:
    """TVM knows best whether a step is sound, and a refused one changes nothing."""
    try:
        primitive(*arguments)
    except s_tir.ScheduleError:
        return False
    return True


def _own_loops(sch: s_tir.Schedule, block: Any) -> list[Any]:
    def is_own(loop: Any) -> bool:
        node = sch.get(loop)
        is_alone = isinstance(node.body, tirx.For | s_tir.SBlockRealize)
        return is_alone and node.kind == tirx.ForKind.SERIAL

    return list(itertools.takewhile(is_own, reversed(sch.get_loops(block))))[::-1]
