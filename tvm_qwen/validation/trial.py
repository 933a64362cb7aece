"""What a validation runs: the given inputs, and whatever else it takes to run every entry."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tvm_qwen.package.language_model import LanguageModel, SlotRoute
from tvm_qwen.package.package import Package
from tvm_qwen.package.signature import (
    EMBEDDING,
    LOGITS,
    TOKEN_IDS,
    is_embedding_model,
    is_language_model,
)
from tvm_qwen.runner.forward import RecordingGuest, head_calls, head_embedding, head_logits
from tvm_qwen.runner.step_inputs import write_step
from tvm_qwen.system.arrays import Array
from tvm_qwen.system.progress import Progress
from tvm_qwen.validation.sample_inputs import LEAST_TOKENS, sample_tokens

POSITIONS, SEQUENCES = "positions", "sequences"

# Fewer rows than a tile has, and no multiple of any.
_RAGGED_ROWS = 3
_DECODED_TOKENS = 2
_BATCH_SEQUENCES, _BATCH_STEPS = 8, 3


class Piece(NamedTuple):
    """Rows of an output, with where they lie in the reference's."""

    # The output's name for the given inputs, and else what was run besides.
    part: str
    # Of the whole part.
    shape: tuple[int, ...]
    output: str
    rows: slice
    values: Array


class Trial:
    """One pass, which calls every kernel of a graph."""

    def __init__(self, inputs: Mapping[str, Array]) -> None:
        # For the reference, which takes all of the trial in one pass.
        self.inputs = inputs
        # The reference's rows for those of the entry that is running.
        self.rows = np.arange(1)
        # No block of the cache from this one on is touched.
        self.blocks = 0
        self.not_run: list[str] = []

    def run(self, guest: RecordingGuest, progress: Progress) -> Iterator[Piece]:
        for name, values in guest.forward(self.inputs, progress):
            yield Piece(name, values.shape, name, slice(None), values)


def plan_trial(package: Package, inputs: Mapping[str, Array]) -> Trial:
    if is_language_model(package.extras):
        kind = EmbeddingTrial if is_embedding_model(package.extras) else TokenTrial
        return kind(package, inputs[TOKEN_IDS][0].tolist())
    return Trial(inputs)


@dataclass
class _Sequence:
    number: int
    # Its row of the block table, and what that holds.
    slot: int
    blocks: Sequence[int]
    length: int = 0
    # Before this position, any recurrent state of it lies in the spare slot.
    cut: int = 0


class _Step(NamedTuple):
    part: str
    entry: str
    # The owner of each row.
    sequences: list[_Sequence]
    rows: slice


class TokenTrial(Trial):
    """The given tokens as `run` takes them, then a sequence of our own, and then a batch.

    Ours reuse the cache's blocks in another order and pick their rows backwards, so that a stale
    block or an ignored table gives wrong numbers. One leaves a snapshot of any recurrent state.
    """

    _output = LOGITS

    def __init__(self, package: Package, given: Sequence[int]) -> None:
        super().__init__({})
        self._model = model = LanguageModel.of(package)
        self._steps: list[_Step] = []
        self._positions: list[int] = []
        self._numbers = itertools.count()

        first = self._begin(0, range(self._blocks_for(len(given))))
        for count in self._chunks(len(given)):
            self._add(self._output, "decode" if count == 1 else "prefill", [first] * count)
        is_thorough = len(given) > LEAST_TOKENS and self._steps[-1].entry == "decode"
        self._add_sequence(0 if is_thorough else max(LEAST_TOKENS, model.chunk_rows))
        if model.max_batch > 1:
            self._add_batch()

        # Other tokens than a sample's, which might already lie in the cache.
        ours = sample_tokens(package, len(self._positions))[len(given) :]
        self.inputs = {
            TOKEN_IDS: np.array([[*given, *ours]]),
            POSITIONS: np.array(self._positions),
            SEQUENCES: np.array([each.number for step in self._steps for each in step.sequences]),
        }

    def run(self, guest: RecordingGuest, progress: Progress) -> Iterator[Piece]:
        for step in self._steps:
            _, entry, sequences, rows = step
            write_step(
                guest,
                self._model,
                token_ids=self.inputs[TOKEN_IDS][0, rows],
                positions=self._positions[rows],
                sequences=[sequence.slot for sequence in sequences],
                picks=(),
                blocks=[(sequence.slot, sequence.blocks) for sequence in sequences],
                lengths=[(sequence.slot, sequence.length) for sequence in sequences],
                routes=[
                    (s.slot, SlotRoute(s.slot, self._model.max_batch, s.cut)) for s in sequences
                ],
            )
            self.rows = np.arange(rows.start, rows.stop)
            guest.call(entry, len(sequences))
            yield from self._head(guest, step)
            progress.advance("Positions", rows.stop, len(self._positions))

    def _head(self, guest: RecordingGuest, step: _Step) -> Iterator[Piece]:
        model, (part, entry, sequences, rows) = self._model, step
        picks = np.arange(len(sequences))[:: 1 if part == LOGITS else -1]
        logits = np.empty((len(picks), model.vocab_size), np.float32)
        for some in head_calls(model, picks):
            self.rows = rows.start + some
            logits[some] = head_logits(guest, model, entry, some)
        count = sum(len(each.sequences) for each in self._steps if each.part == part)
        yield Piece(part, (1, count, model.vocab_size), LOGITS, rows, logits)

    def _add_sequence(self, whole_rows: int) -> None:
        model = self._model
        prompt = max(1, min(whole_rows + _RAGGED_ROWS, model.max_length - _DECODED_TOKENS))
        blocks = range(self._blocks_for(min(prompt + _DECODED_TOKENS, model.max_length)))[::-1]
        sequence = self._begin(model.max_batch - 1, blocks)
        sequence.cut = prompt - 1
        for count in self._chunks(prompt):
            self._add(f"{self._output} of a prefill", "prefill", [sequence] * count)
        for _ in range(_DECODED_TOKENS):
            if sequence.length == model.max_length:
                sequence = self._begin(0, blocks)
            self._add(f"{self._output} of decoding", "decode", [sequence])

    def _add_batch(self) -> None:
        model = self._model
        count = min(model.max_batch, model.cache_blocks, _BATCH_SEQUENCES)
        if count == 1:
            self.not_run.append("a batch, since the cache has one block")
            return
        slots = np.linspace(model.max_batch - 1, 0, count).astype(int).tolist()
        batch = [self._begin(slot, [block]) for block, slot in enumerate(slots)]
        # Half of them start early, so that the rows of a step stand at different positions.
        for sequences in [batch[::2], *[batch] * (_BATCH_STEPS - 1)][-model.max_length :]:
            self._add(f"{self._output} of a batch", "prefill", sequences)

    def _begin(self, slot: int, blocks: Sequence[int]) -> _Sequence:
        self.blocks = max(self.blocks, max(blocks) + 1)
        return _Sequence(next(self._numbers), slot, blocks)

    def _add(self, part: str, entry: str, sequences: list[_Sequence]) -> None:
        start = len(self._positions)
        for sequence in sequences:
            self._positions.append(sequence.length)
            sequence.length += 1
        self._steps.append(_Step(part, entry, sequences, slice(start, len(self._positions))))

    def _chunks(self, tokens: int) -> list[int]:
        step = self._model.chunk_rows
        return [min(step, tokens - start) for start in range(0, tokens, step)]

    def _blocks_for(self, tokens: int) -> int:
        return -(-tokens // self._model.block_tokens)


class EmbeddingTrial(TokenTrial):
    """Each part is judged by the embedding of its sequence, once its last step has been pooled."""

    _output = EMBEDDING

    def _head(self, guest: RecordingGuest, step: _Step) -> Iterator[Piece]:
        end = step.rows.stop
        self.rows = np.array([end - 1])
        vector = head_embedding(guest, self._model, step.entry, len(step.sequences))
        if not any(each.part == step.part and each.rows.stop > end for each in self._steps):
            yield Piece(step.part, vector.shape, EMBEDDING, slice(end - 1, end), vector)
