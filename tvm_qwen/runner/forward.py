"""One pass through a booted package: a graph's outputs, or a sequence's logits or embedding."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tvm_qwen.package.language_model import LanguageModel
from tvm_qwen.package.program import Entry, Program
from tvm_qwen.package.signature import (
    EMBEDDING,
    LOGITS,
    NEXT_TOTALS,
    TOKEN_IDS,
    TOTALS,
    is_embedding_model,
    is_language_model,
)
from tvm_qwen.runner.guest import CallResult, Guest
from tvm_qwen.runner.step_inputs import write_step
from tvm_qwen.system.arrays import Array
from tvm_qwen.system.progress import Progress


@dataclass(frozen=True)
class EntryRun:
    """One call of an entry. A pass through a checkpoint takes two or more a chunk of tokens."""

    entry: Entry
    rows: int
    result: CallResult


class RecordingGuest(Guest):
    """Keeps what each call cost, whoever makes it, and can profile or pause in all of them."""

    profiling = False
    # Gets the entry, its rows, and the index of the call that has just ended.
    watcher: Callable[[Entry, int, int], None] | None = None

    @cached_property
    def runs(self) -> list[EntryRun]:
        return []

    def call(
        self,
        entry_name: str,
        rows: int = 1,
        *,
        profile: bool = False,
        after_call: Callable[[int], None] | None = None,
    ) -> CallResult:
        entry, watcher = self.package.program.entry(entry_name), self.watcher
        pause = (lambda index: watcher(entry, rows, index)) if watcher else after_call
        result = super().call(entry_name, rows, profile=profile or self.profiling, after_call=pause)
        self.runs.append(EntryRun(entry, rows, result))
        return result

    @property
    def seconds(self) -> float:
        """What the latest pass took, by the guest's clock."""
        return sum(run.result.seconds for run in self.runs)

    def announce_passes(self, inputs: Mapping[str, Array], count: int = 1) -> None:
        program, is_language = self.package.program, is_language_model(self.package.extras)
        macs = (
            token_macs(program) * inputs[TOKEN_IDS].size if is_language else program.entries[0].macs
        )
        self.announce(count * macs)

    def forward(
        self, inputs: Mapping[str, Array], progress: Progress
    ) -> Iterator[tuple[str, Array]]:
        """Yields each output by name: whole, or for logits as [rows, vocab] pieces."""
        self.runs.clear()
        if is_embedding_model(self.package.extras):
            ids, done = inputs[TOKEN_IDS][0].tolist(), 0
            for count, embedding in embeddings(self, ids):
                done += count
                progress.advance("Positions", done, len(ids))
                if done == len(ids):
                    yield EMBEDDING, embedding
            return
        if is_language_model(self.package.extras):
            ids, done = inputs[TOKEN_IDS][0].tolist(), 0
            for piece in logits(self, ids):
                done += len(piece)
                progress.advance("Positions", done, len(ids))
                yield LOGITS, piece
            return
        entry = self.package.program.entries[0]
        for tensor in entry.inputs:
            self.write(tensor, inputs[tensor.name])
        self.call(entry.name, entry.max_rows)
        for tensor in entry.outputs:
            yield tensor.name, self.read(tensor)


def token_macs(program: Program) -> int:
    """The multiply-accumulates that a language model takes for one token."""
    return sum(entry.macs for entry in program.entries if entry.name.startswith("decode"))


def logits(
    guest: Guest, token_ids: Iterable[int], *, chunk_rows: int | None = None
) -> Iterator[Array]:
    """Yields float32 [rows, vocab] for all positions in order, at most `chunk_rows` at a time.

    The bits do not depend on `chunk_rows`. This overwrites the cache, so the guest must not be
    one that an `Engine` uses.
    """
    model = LanguageModel.of(guest.package)
    for entry, rows in _chunks(guest, model, token_ids, chunk_rows):
        yield np.concatenate(
            [head_logits(guest, model, entry, picks) for picks in head_calls(model, rows)]
        )


def embeddings(guest: Guest, token_ids: Iterable[int]) -> Iterator[tuple[int, Array]]:
    """Yields after each chunk its count of tokens, and the embedding [1, width] of all so far."""
    model = LanguageModel.of(guest.package)
    for entry, rows in _chunks(guest, model, token_ids, None):
        yield len(rows), head_embedding(guest, model, entry, len(rows))


def _chunks(
    guest: Guest, model: LanguageModel, token_ids: Iterable[int], chunk_rows: int | None
) -> Iterator[tuple[str, Array]]:
    """Runs the layers on each chunk in turn, and yields the entry that did, with its rows."""
    ids = model.checked_ids(token_ids, "input_ids")
    tensors, step = model.tensors, min(chunk_rows or model.chunk_rows, model.chunk_rows)

    blocks = range(tensors["block_table"].shape[1])
    for start in range(0, len(ids), step):
        chunk = ids[start : start + step]
        rows = np.arange(len(chunk))
        write_step(
            guest,
            model,
            token_ids=chunk,
            positions=start + rows,
            sequences=np.zeros_like(rows),
            picks=(),
            blocks=[(0, blocks)],
            lengths=[(0, len(ids))],
        )
        entry = "decode" if len(chunk) == 1 else "prefill"
        guest.call(entry, len(chunk))
        yield entry, rows


def head_calls(model: LanguageModel, picks: Array) -> list[Array]:
    """`picks` in parts that the head has room for, which with a large vocabulary is few rows."""
    most = model.tensors["picks"].shape[0]
    return np.split(picks, range(most, len(picks), most))


def head_logits(guest: Guest, model: LanguageModel, entry: str, picks: Array) -> Array:
    """The logits of some of the rows that `entry` has just run."""
    guest.write(model.tensors["picks"], picks)
    guest.call(f"{entry}_head", len(picks))
    return guest.read(model.tensors["logits"], len(picks))


def head_embedding(guest: Guest, model: LanguageModel, entry: str, rows: int) -> Array:
    """Pools the `rows` that `entry` has just run with those before them in their sequence."""
    tensors = model.tensors
    guest.write(tensors["picks"], [rows - 1])
    guest.call(f"{entry}_head")
    guest.write(tensors[TOTALS], guest.read(tensors[NEXT_TOTALS], 1))
    return guest.read(tensors[EMBEDDING], 1)
