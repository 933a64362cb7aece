"""Decides which tokens of which sequences go through the model next. It knows no guest."""

import sys
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from tvm_qwen.generation.block_pool import Allocation, BlockPool, common_length
from tvm_qwen.generation.slot_pool import Lease, SlotPool
from tvm_qwen.package.language_model import SlotRoute


@dataclass(eq=False)
class Sequence:
    """A prompt and its answer so far, which ends at `limit` tokens in all, if not before."""

    tokens: list[int]
    limit: int
    # As `Prompt.settled`.
    settled: int | None = None
    # How much of the prompt was found in the cache, once it has been admitted.
    cached: int | None = None
    drawn: int = 0
    # While it runs: how many of its tokens have been through the model, or are planned to.
    computed: int = 0
    # Whether it was beyond the switch of RoPE's tables when it was last admitted.
    is_long: bool = False

    @property
    def marks(self) -> list[int]:
        """Its tokens as the pools know them, so that it shares nothing across the switch."""
        return [~token for token in self.tokens] if self.is_long else self.tokens


@dataclass
class Plan:
    """One request of the guest: a step over these rows, and up to `steps` - 1 over the picks."""

    token_ids: list[int] = field(default_factory=list)
    positions: list[int] = field(default_factory=list)
    # Each row's sequence, as an index of `running` and of `block_table`.
    owners: list[int] = field(default_factory=list)
    running: list[Sequence] = field(default_factory=list)
    block_table: list[list[int]] = field(default_factory=list)
    # The rows that end a sequence, and so get a token drawn.
    picks: list[int] = field(default_factory=list)
    steps: int = 1
    # Every row is a token that has just been drawn.
    is_decoding: bool = False
    # The tokens of each of `running`, with those that a later request reads.
    lengths: list[int] = field(default_factory=list)
    # For each of `running`, if the model has recurrent state.
    routes: list[SlotRoute] = field(default_factory=list)

    @property
    def picked(self) -> list[Sequence]:
        return [self.running[self.owners[row]] for row in self.picks]


class Scheduler:
    """First come, first served. When blocks run out, the youngest sequence waits again.

    The pool must hold the longest sequence, so the oldest can always go on. `slots` is for a
    model with recurrent state, whose prompts start at a snapshot. Their rows up to the end of the
    cached prefix then only write what the blocks hold already.

    A sequence that grows beyond `rope_switch` tokens waits again too, since all its keys change.
    """

    def __init__(
        self,
        pool: BlockPool,
        sequences: Iterable[Sequence],
        max_batch: int,
        chunk_rows: int,
        slots: SlotPool | None = None,
        rope_switch: int = 0,
    ) -> None:
        self._pool, self._max_batch, self._chunk_rows = pool, max_batch, chunk_rows
        self._waiting = deque(sequences)
        self._running: dict[Sequence, Allocation] = {}  # oldest first
        self._slots, self._leases = slots, dict[Sequence, Lease]()
        self._rope_switch = rope_switch or sys.maxsize

    @property
    def has_work(self) -> bool:
        return bool(self._running or self._waiting)

    def plan(self) -> Plan:
        """The next request. Its rows count as cached at once."""
        for sequence in reversed(list(self._running)):
            if self._is_long(sequence) and not sequence.is_long:
                self._send_back(sequence)
        for sequence in list(self._running):
            self._make_room(sequence)

        plan = Plan()
        for sequence in self._running:
            self._add_rows(plan, sequence)
        # A prompt is admitted only when those before it are planned to their ends, so it finds
        # their blocks in the pool even if this very step computes them.
        while len(plan.token_ids) < self._chunk_rows and (admitted := self._admit()):
            self._add_rows(plan, admitted)

        one_row_each = len(plan.token_ids) == len(plan.picks)
        plan.is_decoding = one_row_each and all(sequence.drawn for sequence in plan.running)
        all_picked = len(plan.picks) == len(plan.running)
        wants_rows = self._has_vacancy() and len(plan.token_ids) == self._chunk_rows
        if all_picked and not wants_rows:
            plan.steps = min(map(self._steps_left, self._running))
        return plan

    def append(self, sequence: Sequence, token: int) -> None:
        """Takes a drawn token. The guest has cached all those before it."""
        allocation = self._running[sequence]
        self._pool.fill(allocation, sequence.marks[allocation.filled :])
        sequence.computed = len(sequence.tokens)
        sequence.tokens.append(token)
        sequence.drawn += 1

    def finish(self, sequence: Sequence, *, may_overrun: bool = False) -> None:
        """With `may_overrun`, the guest may yet feed it tokens that nobody wants."""
        self._pool.release(self._running.pop(sequence))
        if self._slots:
            computed = sequence.marks[: sequence.computed]
            self._slots.release(self._leases.pop(sequence), computed, is_exact=not may_overrun)

    def abandon(self) -> None:
        """Gives back the blocks of all that still run."""
        for sequence in list(self._running):
            self.finish(sequence, may_overrun=True)

    def _make_room(self, sequence: Sequence) -> None:
        while sequence in self._running:
            if self._pool.grow(self._running[sequence], len(sequence.tokens)):
                return
            self._send_back(next(reversed(self._running)))

    def _send_back(self, sequence: Sequence) -> None:
        self.finish(sequence)
        self._waiting.appendleft(sequence)

    def _is_long(self, sequence: Sequence) -> bool:
        return len(sequence.tokens) > self._rope_switch

    def _has_vacancy(self) -> bool:
        return bool(self._waiting) and len(self._running) < self._max_batch

    def _admit(self) -> Sequence | None:
        if not self._has_vacancy():
            return None
        self._waiting[0].is_long = self._is_long(self._waiting[0])
        # Saving part of a block is not worth a prefix that a later prompt may want whole.
        allocation = self._pool.allocate(self._waiting[0].marks, overwrite=len(self._waiting) == 1)
        if allocation is None:
            return None
        sequence = self._waiting.popleft()
        self._running[sequence] = allocation
        sequence.computed = allocation.filled
        if self._slots:
            sequence.computed = self._slots.longest_prefix(sequence.marks[: allocation.filled])
            known = sequence.marks[: sequence.computed]
            self._leases[sequence] = self._slots.lease(known, self._cut(sequence))
        if sequence.cached is None:
            sequence.cached = sequence.computed
        return sequence

    def _cut(self, sequence: Sequence) -> int:
        """How much of a prompt a later one is likely to begin with, and so is worth a snapshot."""
        most, size = len(sequence.tokens) - 1, self._pool.block_tokens
        if sequence.settled is not None:
            return min(sequence.settled, most)
        # It parts from an earlier prompt, or from the next, at a place where others may too.
        shared = self._running[sequence].filled
        if self._waiting:
            shared = max(shared, common_length(sequence.tokens[:most], self._waiting[0].tokens))
        whole_blocks = shared - shared % size
        return whole_blocks if self._waiting or sequence.computed < whole_blocks else most

    def _add_rows(self, plan: Plan, sequence: Sequence) -> None:
        allocation = self._running[sequence]
        start = sequence.computed
        tokens = sequence.tokens[start : start + self._chunk_rows - len(plan.token_ids)]
        sequence.computed += len(tokens)
        self._pool.fill(allocation, sequence.marks[allocation.filled : sequence.computed])
        plan.token_ids += tokens
        plan.positions += range(start, sequence.computed)
        plan.owners += [len(plan.running)] * len(tokens)
        plan.running.append(sequence)
        plan.lengths.append(len(sequence.tokens))
        plan.block_table.append([block.index for block in allocation.blocks])
        if is_read := sequence.computed == len(sequence.tokens):
            plan.picks.append(len(plan.token_ids) - 1)
        if self._slots:
            plan.routes.append(self._leases[sequence].route)
            if is_read:
                self._slots.keep(self._leases[sequence], sequence.marks)

    def _steps_left(self, sequence: Sequence) -> int:
        """Until it reaches its limit, needs another block, or passes the switch."""
        room = len(self._running[sequence].blocks) * self._pool.block_tokens
        room = room if sequence.is_long else min(room, self._rope_switch)
        return min(sequence.limit, room + 1) - len(sequence.tokens)
