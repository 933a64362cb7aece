"""The scheduler and its pools, against a simulated guest that checks every cache read."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from tvm_qwen.compiler.graph.ops.recurrence import AFRESH, RowSlots
from tvm_qwen.generation.block_pool import BlockPool
from tvm_qwen.generation.scheduler import Scheduler, Sequence
from tvm_qwen.generation.slot_pool import SlotPool

BLOCK, MAX_LENGTH = 4, 24


def next_token(tokens):
    return hash(tuple(tokens)) % 2


def turned(token, length, switch):
    return token + 100 * (length > switch)


def alone(prompt, limit, switch=MAX_LENGTH):
    tokens = list(prompt)
    while len(tokens) < limit:
        tokens.append(next_token([turned(token, len(tokens), switch) for token in tokens]))
    return tokens


class Simulation:
    """A place in the cache, or a slot of state, holds the prefix that it was computed from."""

    def __init__(self, blocks, max_batch, chunk_rows, *, is_recurrent=False, switch=MAX_LENGTH):
        self.switch = switch
        self.pool = BlockPool(blocks, BLOCK)
        self.slots = SlotPool(max_batch + 1) if is_recurrent else None
        self.states = {AFRESH: ()}
        self.blocks, self.max_batch, self.chunk_rows = blocks, max_batch, chunk_rows
        self.cache = {}
        self.rows = self.requests = self.widest = 0

    def run(self, sequences, *, stop_at=None, abandon_after=None):
        """`stop_at` gives the lengths at which the host ends sequences behind the guest's back."""
        scheduler = Scheduler(
            self.pool, sequences, self.max_batch, self.chunk_rows, self.slots, self.switch
        )
        first_request = self.requests
        while scheduler.has_work and self.requests - first_request != abandon_after:
            plan = scheduler.plan()
            self.check(plan)
            finished = set()
            for step, tokens in enumerate(self.execute(plan), 1):
                cancelled = bool(finished)  # the guest is a step ahead of a cancellation
                for sequence, token in zip(plan.picked, tokens, strict=True):
                    if sequence not in finished:
                        scheduler.append(sequence, token)
                        if len(sequence.tokens) in (sequence.limit, (stop_at or {}).get(sequence)):
                            scheduler.finish(sequence, may_overrun=step < plan.steps)
                            finished.add(sequence)
                if cancelled:
                    break
        scheduler.abandon()
        assert self.pool.idle_blocks == self.blocks

    def check(self, plan):
        self.requests += 1
        self.widest = max(self.widest, len(plan.picks))
        assert 1 <= len(plan.token_ids) <= self.chunk_rows
        assert len(plan.running) <= self.max_batch
        assert plan.steps >= 1
        assert plan.picks == sorted(set(plan.picks))
        prefixes = {}
        for sequence, blocks in zip(plan.running, plan.block_table, strict=True):
            for number, block in enumerate(blocks):
                prefixes.setdefault(block, []).append(sequence.tokens[: (number + 1) * BLOCK])
        assert self.pool.idle_blocks == self.blocks - len(prefixes)
        for first, *others in prefixes.values():
            assert all(other == first and len(first) % BLOCK == 0 for other in others)

    def execute(self, plan):
        rows, picks = [*zip(plan.owners, plan.positions, plan.token_ids, strict=True)], plan.picks
        for _ in range(plan.steps):
            self.rows += len(rows)
            prefixes = [
                self.compute(
                    plan.block_table[owner], at, turned(token, plan.lengths[owner], self.switch)
                )
                for owner, at, token in rows
            ]
            if self.slots:
                self.recur(plan.routes, rows, prefixes)
            tokens = [next_token(prefixes[row]) for row in picks]
            yield tokens
            rows = [(rows[r][0], rows[r][1] + 1, t) for r, t in zip(picks, tokens, strict=True)]
            picks = range(len(rows))

    def recur(self, routes, rows, prefixes):
        owners, positions, _ = np.array(rows).T
        slots = RowSlots().fold(positions, owners, np.array(routes))
        for (source, target), prefix in zip(slots.tolist(), prefixes, strict=True):
            assert self.states[source] == prefix[:-1]
            assert 0 <= target <= self.max_batch
            self.states[target] = prefix

    def compute(self, table, position, token):
        slots = [(table[p // BLOCK], p % BLOCK) for p in range(position + 1)]
        prefix = (*(self.cache[slots[-2]] if position else ()), token)
        self.cache[slots[-1]] = prefix
        assert [self.cache[slot] for slot in slots] == [
            prefix[: p + 1] for p in range(position + 1)
        ]
        return prefix


# Cuts of a few stems, so that prompts share prefixes of every length.
prompts = st.builds(
    lambda stem, length, tail: [stem, 0, 1, 1][::-1] * (length // 4) + [1] * (length % 4) + tail,
    st.integers(0, 1),
    st.integers(1, 16),
    st.lists(st.integers(0, 1), max_size=6),
)
jobs = st.lists(st.tuples(prompts, st.integers(1, 20), st.integers(1, 30)), min_size=1, max_size=7)


@settings(derandomize=True, deadline=None, max_examples=400)
@given(
    rounds=st.lists(st.tuples(jobs, st.none() | st.integers(1, 6)), min_size=1, max_size=3),
    blocks=st.integers(MAX_LENGTH // BLOCK, 16),
    max_batch=st.integers(1, 4),
    spare_rows=st.integers(0, 20),
    is_recurrent=st.booleans(),
    switch=st.just(MAX_LENGTH) | st.integers(1, MAX_LENGTH),
)
def test_nothing_leaks_or_is_shared_by_mistake(rounds, blocks, max_batch, spare_rows, **model):
    simulation = Simulation(blocks, max_batch, max_batch + spare_rows, **model)
    for batch, abandon_after in rounds:
        sequences = [Sequence(list(p), min(len(p) + new, MAX_LENGTH)) for p, new, _ in batch]
        stop_at = {s: len(s.tokens) + job[2] for s, job in zip(sequences, batch, strict=True)}
        simulation.run(sequences, stop_at=stop_at, abandon_after=abandon_after)
        for sequence, (prompt, _, _) in zip(sequences, batch, strict=True):
            length = (
                len(sequence.tokens) if abandon_after else min(sequence.limit, stop_at[sequence])
            )
            assert sequence.tokens == alone(prompt, length, simulation.switch)


def test_prompts_admitted_together_compute_and_store_their_prefix_once():
    system = [5] * 3 * BLOCK
    sequences = [Sequence([*system, own], len(system) + 2) for own in (6, 7, 8)]
    simulation = Simulation(blocks=6, max_batch=3, chunk_rows=32)
    simulation.run(sequences)
    assert (simulation.requests, simulation.rows) == (1, len(system) + 3)
    assert [sequence.cached for sequence in sequences] == [0, 12, 12]


def test_a_rewritten_conversation_is_reused_to_the_very_token():
    simulation = Simulation(blocks=6, max_batch=1, chunk_rows=8)
    first = Sequence([3] * 7, 20)
    simulation.run([first])
    second = Sequence([*first.tokens[:10], 9, 9, 9], 15)
    simulation.run([second])
    assert second.cached == 10
    assert second.tokens == alone(second.tokens[:13], 15)


def test_alternating_system_prompts_do_not_evict_each_other():
    sequences = [Sequence([1, *[2 + n % 2] * 7, 10 + n], 10) for n in range(5)]
    Simulation(blocks=12, max_batch=1, chunk_rows=8).run(sequences)
    assert [sequence.cached for sequence in sequences] == [0, 0, 8, 8, 8]


def test_work_is_recomputed_when_the_pool_runs_out():
    sequences = [Sequence([n], MAX_LENGTH) for n in (2, 3, 4)]
    simulation = Simulation(blocks=6, max_batch=3, chunk_rows=8)
    simulation.run(sequences)
    assert simulation.widest == 3
    assert simulation.rows > 3 * (MAX_LENGTH - 1)
    assert [s.tokens for s in sequences] == [alone([n], MAX_LENGTH) for n in (2, 3, 4)]


def test_the_guest_decodes_a_block_for_each_request():
    simulation = Simulation(blocks=6, max_batch=1, chunk_rows=8)
    simulation.run([Sequence([2], MAX_LENGTH)])
    assert simulation.requests == MAX_LENGTH // BLOCK


@settings(derandomize=True, deadline=None, max_examples=150)
@given(
    turns=st.lists(
        st.tuples(st.integers(0, 20), st.none() | st.integers(0, 24), st.integers(1, 5)), max_size=8
    ),
    max_batch=st.integers(1, 2),
    chunk_rows=st.integers(2, 9),
)
def test_state_is_right_however_a_conversation_is_cut_and_stopped(turns, max_batch, chunk_rows):
    simulation, tokens = Simulation(6, max_batch, chunk_rows, is_recurrent=True), []
    for kept, settled, new in turns:
        prompt = [*tokens[:kept], 1]
        sequence = Sequence(list(prompt), min(len(prompt) + 3, MAX_LENGTH), settled)
        simulation.run([sequence], stop_at={sequence: len(prompt) + new})
        tokens = sequence.tokens
        assert tokens == alone(prompt, len(tokens))


def test_a_batch_goes_on_from_one_snapshot_of_its_shared_prefix():
    system = [5] * 3 * BLOCK
    sequences = [Sequence([*system, own, 9], len(system) + 4) for own in range(6, 13)]
    Simulation(blocks=12, max_batch=3, chunk_rows=32, is_recurrent=True).run(sequences)
    assert [sequence.cached for sequence in sequences] == [0, *[12] * 6]


def test_state_resumes_after_an_answer_or_else_where_the_prompt_was_settled():
    def second_turn(kept, stop_at=None):
        simulation = Simulation(blocks=6, max_batch=1, chunk_rows=8, is_recurrent=True)
        first = Sequence([3] * 9, 12, settled=6)
        simulation.run([first], stop_at={first: stop_at})
        second = Sequence([*first.tokens[:kept], 9, 9], 16)
        simulation.run([second])
        return second.cached

    assert [second_turn(kept) for kept in (12, 10, 6, 5)] == [11, 6, 6, 0]
    assert second_turn(11, stop_at=11) == 6  # the guest has gone a token further


def test_state_is_kept_where_prompts_have_parted_before():
    simulation, cached = Simulation(blocks=6, max_batch=1, chunk_rows=8, is_recurrent=True), []
    for own in (6, 7, 8, 8):
        simulation.run([sequence := Sequence([*[5] * 9, own, own], 13)])
        cached.append(sequence.cached)
    assert cached == [0, 0, 8, 10]
