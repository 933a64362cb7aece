"""The host's work follows the tokens, and not the size of the pool or the prompts before."""

import random
import sys
import tracemalloc

import pytest

from tvm_qwen.generation.block_pool import BlockPool
from tvm_qwen.generation.scheduler import Scheduler, Sequence


class CountedToken(int):
    """Counts its comparisons, even those inside a list's methods."""

    comparisons = 0

    def __eq__(self, other):
        CountedToken.comparisons += 1
        return int(self) == int(other)

    __hash__ = int.__hash__


def work(prompts, *, together):
    """The lines of Python and the comparisons that scheduling so many short prompts takes."""
    pick, pool, lines = random.Random(0).randrange, BlockPool(4096, 32), 0
    sequences = [Sequence([CountedToken(pick(99)) for _ in range(6)], 8) for _ in range(prompts)]

    def count(frame, event, argument):
        nonlocal lines
        lines += 1
        return count

    CountedToken.comparisons, previous = 0, sys.gettrace()
    sys.settrace(count)
    try:
        for batch in [sequences] if together else ([each] for each in sequences):
            scheduler = Scheduler(pool, batch, 16, 64)
            while scheduler.has_work:
                for sequence in scheduler.plan().picked:
                    scheduler.append(sequence, 0)
                    if len(sequence.tokens) == sequence.limit:
                        scheduler.finish(sequence)
    finally:
        sys.settrace(previous)
    return lines + CountedToken.comparisons


@pytest.mark.parametrize("together", [True, False], ids=["one batch", "one by one"])
def test_ten_times_the_prompts_are_about_ten_times_the_work(together):
    assert work(500, together=together) < 14 * work(50, together=together)


def test_a_huge_pool_costs_nothing_until_it_is_used():
    tracemalloc.start()
    try:
        pool = BlockPool(1 << 18, 32)
        pool.allocate([1, 2, 3, 4], overwrite=True)
        _, peak_bytes = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak_bytes < 10_000
    assert pool.idle_blocks == (1 << 18) - 1


def test_the_longest_idle_match_is_continued():
    pool = BlockPool(8, 4)
    allocations = []
    for tokens in ([1, 1], [1, 2, 2], [1, 2, 3, 1], [1, 2, 3, 9], [1, 3], [2]):
        allocations.append(pool.allocate(tokens, overwrite=False))
        pool.fill(allocations[-1], tokens)
    expected = allocations[1].blocks[0]
    for allocation in (*allocations[:2], *allocations[4:]):
        pool.release(allocation)
    allocation = pool.allocate([1, 2, 3, 5, 0], overwrite=True)
    assert (allocation.blocks[0], allocation.filled) == (expected, 2)
