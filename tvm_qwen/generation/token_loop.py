"""The host's end of the GENERATE request. crt_runtime/serve_generate.c is the other."""

import struct
from collections.abc import Sequence
from dataclasses import astuple

import numpy as np

from tvm_qwen.generation.sampling import SamplerSettings
from tvm_qwen.generation.scheduler import Plan
from tvm_qwen.package.language_model import LanguageModel
from tvm_qwen.runner.guest import Guest
from tvm_qwen.runner.protocol import MAX_PAYLOAD, MONITOR, Frame, Kind, ProtocolError
from tvm_qwen.system.progress import Progress

_TENSORS = ("token_ids", "positions", "sequences", "picks", "logits")
_ENTRIES = ("prefill", "decode", "prefill_head", "decode_head")
# tensors, entries; vocabulary, rows, picks, end ids; steps; struct tq_sampling
_REQUEST = struct.Struct("<5Q 4I 4I Q ffIf")
_MAX_PICKS = (MAX_PAYLOAD - 8) // 4


class TokenLoop:
    """Starts plans in the guest and receives their tokens. The guest does not wait for the host."""

    def __init__(self, guest: Guest, model: LanguageModel, timeout: float | None) -> None:
        self._guest, self._model, self._timeout = guest, model, timeout
        self._monitor = guest.package.memory_map.monitor
        self._end_ids = list(model.defaults["end_ids"])
        self._picks = 0
        self._busy = self._cancelled = False

    def max_batch(self, settings: SamplerSettings) -> int:
        """The package's limit, unless the sequences' lists would not fit in the monitor region."""
        words = (self._monitor.size - MONITOR.size) // 8 - len(self._end_ids)
        fitting = words // (1 + self._seen_words(settings))
        return max(1, min(self._model.max_batch, self._model.chunk_rows, _MAX_PICKS, fitting))

    def start(self, plan: Plan, settings: SamplerSettings, seeds: Sequence[int]) -> None:
        """Begins a plan, with a seed for each pick. The one before must have been drained."""
        guest, tensors = self._guest, self._model.tensors
        table = np.zeros(tensors["block_table"].shape, np.int32)
        for row, blocks in zip(table, plan.block_table, strict=False):
            row[: len(blocks)] = blocks
        guest.write(tensors["block_table"], table)
        guest.write(tensors["token_ids"], plan.token_ids)
        guest.write(tensors["positions"], plan.positions)
        guest.write(tensors["sequences"], plan.owners)
        if plan.picks:
            guest.write(tensors["picks"], plan.picks)
            lists = np.array([*seeds, *self._end_ids], "<u8").tobytes() + self._seen(plan, settings)
            guest.link.write(self._monitor.address + MONITOR.size, memoryview(lists))

        self._picks = len(plan.picks)
        request = _REQUEST.pack(
            *(tensors[name].offset for name in _TENSORS),
            *map(guest.entry_index, _ENTRIES),
            *(self._model.vocab_size, len(plan.token_ids), self._picks, len(self._end_ids)),
            plan.steps,
            *astuple(settings),
        )
        guest.request(Frame(Kind.GENERATE, request))
        self._busy, self._cancelled = True, False

    def receive(self, watcher: Progress) -> tuple[list[int], float] | None:
        """The next step's tokens and the seconds spent drawing them, or None after the last."""
        self._guest.link.allow(self._timeout)
        frame = self._guest.link.receive(Kind.TOKENS, Kind.DONE, progress=watcher)
        if frame.kind == Kind.DONE:
            self._busy = False
            return None
        ticks, *tokens = frame.unpack(struct.Struct(f"<Q{self._picks}I"))
        if max(tokens, default=0) >= self._model.vocab_size:
            raise ProtocolError(f"token {max(tokens)} is outside the vocabulary")
        return tokens, ticks / self._guest.package.board.timebase_hz

    def cancel(self) -> None:
        """Asks the guest to stop after the step under way, and does not wait for that."""
        if self._busy and not self._cancelled:
            self._cancelled = True
            self._guest.cancel()

    def drain(self, watcher: Progress) -> None:
        """Waits until the guest is idle, and drops the tokens that nobody came for."""
        self.cancel()
        while self._busy:
            self.receive(watcher)

    def _seen_words(self, settings: SamplerSettings) -> int:
        return 0 if settings.repetition_penalty == 1 else -(-self._model.vocab_size // 64)

    def _seen(self, plan: Plan, settings: SamplerSettings) -> bytes:
        seen = np.zeros((len(plan.picks), 64 * self._seen_words(settings)), bool)
        if seen.size:
            for bits, sequence in zip(seen, plan.picked, strict=True):
                bits[sequence.tokens] = True
        return np.packbits(seen, bitorder="little").tobytes()
