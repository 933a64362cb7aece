"""The host's account of the paged cache: who uses each block, and which tokens it holds.

A block's keys and values depend on every token before it, so blocks form a tree, in which a path
from the root spells a prefix. A block that nobody uses keeps its tokens until its room is needed.
"""

from bisect import bisect_left, insort
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import count, takewhile


@dataclass(eq=False)
class CacheBlock:
    index: int
    users: int = 0
    tokens: list[int] = field(default_factory=list)
    parent: "CacheBlock | None" = field(default=None, repr=False)
    # When it joined its parent. Of two that hold the same tokens, the older is shared.
    arrival: int = 0
    # Sorted by `_order`, so that those nearest to a prompt are found by bisection.
    children: list["CacheBlock"] = field(default_factory=list, repr=False)


@dataclass
class Allocation:
    """One sequence's blocks, which hold its first `filled` tokens. Only full ones are shared."""

    blocks: list[CacheBlock]
    filled: int


class BlockPool:
    def __init__(self, block_count: int, block_tokens: int) -> None:
        self.block_tokens = block_tokens
        self._root = CacheBlock(-1)
        self._arrivals = count()
        # A block gets its object when it is first needed, since a pool may have millions.
        self._untouched = range(block_count)
        # The empty ones, then the least recently used.
        self._idle = OrderedDict[CacheBlock, None]()

    @property
    def idle_blocks(self) -> int:
        return len(self._idle) + len(self._untouched)

    def allocate(self, tokens: Sequence[int], *, overwrite: bool) -> Allocation | None:
        """Blocks for all of `tokens`, filled as far as the cache allows; None if too few are idle.

        The last token is never filled, since its logits are wanted. With `overwrite`, an idle
        block that matches only in part is continued too, and what followed that part is lost.
        """
        size, shared = self.block_tokens, list[CacheBlock]()
        while True:
            start = len(shared) * size
            wanted = list(tokens[start : min(start + size, len(tokens) - 1)])
            children = (shared[-1] if shared else self._root).children
            at = bisect_left(children, (wanted, -1), key=_order)
            if len(wanted) < size or at == len(children) or children[at].tokens != wanted:
                break
            shared.append(children[at])
        if -(-len(tokens) // size) - sum(block.users > 0 for block in shared) > self.idle_blocks:
            return None

        allocation = Allocation([self._use(block) for block in shared], len(shared) * size)
        nearest = _idle_neighbours(children, at) if overwrite else []
        matches = {block: common_length(block.tokens, wanted) for block in nearest}
        if any(matches.values()):
            block = max(matches, key=matches.__getitem__)
            self._truncate(block, matches[block])
            allocation.blocks.append(self._use(block))
            allocation.filled += matches[block]
        self.grow(allocation, len(tokens))
        return allocation

    def grow(self, allocation: Allocation, length: int) -> bool:
        """Makes room for `length` tokens, if enough blocks are idle."""
        missing = -(-length // self.block_tokens) - len(allocation.blocks)
        if missing > self.idle_blocks:
            return False
        for _ in range(missing):
            allocation.blocks.append(self._use(self._empty_block()))
        return True

    def fill(self, allocation: Allocation, tokens: Sequence[int]) -> None:
        """Notes that the next positions of an allocation hold `tokens`."""
        done = 0
        while done < len(tokens):
            number = allocation.filled // self.block_tokens
            block = allocation.blocks[number]
            piece = tokens[done : done + self.block_tokens - len(block.tokens)]
            if not block.tokens:
                block.parent = allocation.blocks[number - 1] if number else self._root
                block.arrival = next(self._arrivals)
            _rewrite(block, [*block.tokens, *piece])
            allocation.filled += len(piece)
            done += len(piece)

    def release(self, allocation: Allocation) -> None:
        """Gives the blocks back, last first, so that a prefix outlives what follows it."""
        while allocation.blocks:
            block = allocation.blocks.pop()
            block.users -= 1
            if not block.users:
                self._idle[block] = None
                self._idle.move_to_end(block, last=bool(block.tokens))

    def _use(self, block: CacheBlock) -> CacheBlock:
        self._idle.pop(block, None)
        block.users += 1
        return block

    def _empty_block(self) -> CacheBlock:
        """Forgets tokens only if no block is without any."""
        block = next(iter(self._idle), None)
        if block is None or (block.tokens and self._untouched):
            block, self._untouched = CacheBlock(self._untouched[0]), self._untouched[1:]
        self._truncate(block, 0)
        return block

    def _truncate(self, block: CacheBlock, length: int) -> None:
        """Forgets all but the first tokens of an idle block, and every block that follows it."""
        _rewrite(block, block.tokens[:length])
        orphans, block.children = block.children, []
        while orphans:
            orphan = orphans.pop()
            orphans += orphan.children
            orphan.tokens, orphan.parent, orphan.children = [], None, []
            self._idle.move_to_end(orphan, last=False)


def _order(block: CacheBlock) -> tuple[list[int], int]:
    return block.tokens, block.arrival


def _rewrite(block: CacheBlock, tokens: list[int]) -> None:
    """Changes a block's tokens, and with them its place in the tree, where no empty one is."""
    siblings = block.parent.children if block.parent else []
    if block.tokens:
        del siblings[bisect_left(siblings, _order(block), key=_order)]
    block.tokens = tokens
    if tokens:
        insort(siblings, block, key=_order)
    else:
        block.parent = None


def _idle_neighbours(children: Sequence[CacheBlock], at: int) -> list[CacheBlock]:
    """The first idle one on each side of a place. None beyond them has more in common with it."""
    sides = range(at, len(children)), range(at - 1, -1, -1)
    found = (next((children[n] for n in side if not children[n].users), None) for side in sides)
    return [block for block in found if block]


def common_length(first: Sequence[int], second: Sequence[int]) -> int:
    return sum(takewhile(bool, (a == b for a, b in zip(first, second, strict=False))))
