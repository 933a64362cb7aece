"""The host's end of the GENERATE request. crt_runtime/serve_generate.c is the other."""

import struct
from collections.abc import Sequence
from dataclasses import astuple

import numpy as np

from tvm_qwen.generation.sampling import SamplerSettings
from tvm_qwen.generation.scheduler import Plan
from tvm_qwen.package.language_model import LanguageModel
from tvm_qwen.runner.guest import Guest
from tvm_qwen.runner.protocol import MAX_PAYLOAD, MONITOR, Frame, FrameKind, ProtocolError
from tvm_qwen.runner.step_inputs import write_step
from tvm_qwen.system.progress import Progress

_TENSORS = ("token_ids", "positions", "sequences", "picks", "logits")
_ENTRIES = ("prefill", "decode", "prefill_head", "decode_head")
# tensors, entries; vocabulary, rows, picks, leaving tokens, end ids; steps; struct tq_sampling
_REQUEST = struct.Struct("<5Q 4I IIHHI Q ffIf")
_MAX_PICKS = (MAX_PAYLOAD - 8) // 4
_MAX_LEAVING, _NONE_LEAVES = 32, 2**64 - 1

# The tokens of a step, and the seconds spent drawing them.
Draw = tuple[list[int], float]


class TokenLoop:
    """Starts plans in the guest and receives their tokens. The guest works a step ahead."""

    def __init__(self, guest: Guest, model: LanguageModel) -> None:
        self._guest, self._model = guest, model
        self._monitor = guest.package.memory_map.monitor
        self._monitor_words = (self._monitor.size - MONITOR.size) // 8
        self._end_ids = list(model.defaults["end_ids"])
        self._picks = 0
        # How many more steps the guest may take in this request than it has reported.
        self.steps_left = 0
        self._busy = self._cancelled = False

    def max_batch(self, settings: SamplerSettings, reserved_words: int = 0) -> int:
        """The package's limit, unless the sequences' lists would not fit in the monitor region."""
        words = self._monitor_words - reserved_words - len(self._end_ids)
        fitting = words // (1 + self._leaving_count(settings) + self._seen_words(settings))
        return max(1, min(self._model.max_batch, self._model.chunk_rows, _MAX_PICKS, fitting))

    def start(self, plan: Plan, settings: SamplerSettings, seeds: Sequence[int]) -> None:
        """Begins a plan, with a seed for each pick. The one before must have been drained."""
        request = self._prepare(plan, settings, self._lists(plan, settings, seeds))
        self._guest.request(Frame(FrameKind.GENERATE, request))
        self._busy, self._cancelled = True, False

    def receive(self, watcher: Progress) -> Draw | None:
        """The next step, or None after the last."""
        self._guest.link.allow(self._guest.timeout)
        frame = self._guest.link.receive(FrameKind.TOKENS, FrameKind.DONE, progress=watcher)
        if frame.kind == FrameKind.DONE:
            self._busy = False
            return None
        return self._unpack(frame)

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

    def _prepare(
        self, plan: Plan, settings: SamplerSettings, lists: bytes, trace_words: int = 0
    ) -> bytes:
        """Writes what the first step reads into the guest's memory, and returns the request."""
        guest, model, self._picks = self._guest, self._model, len(plan.picks)
        write_step(
            guest,
            model,
            token_ids=plan.token_ids,
            positions=plan.positions,
            sequences=plan.owners,
            picks=plan.picks,
            blocks=enumerate(plan.block_table),
            routes=enumerate(plan.routes),
            lengths=enumerate(plan.lengths),
        )
        if plan.picks:
            address = self._monitor.address + MONITOR.size + 8 * trace_words
            guest.link.write(address, memoryview(lists))
        leaving = self._leaving_count(settings)
        self.steps_left = min(plan.steps, leaving + 1) if leaving else plan.steps
        return _REQUEST.pack(
            *(model.tensors[name].offset for name in _TENSORS),
            *map(guest.entry_index, _ENTRIES),
            *(model.vocab_size, len(plan.token_ids), self._picks, leaving, len(self._end_ids)),
            self.steps_left,
            *astuple(settings),
        )

    def _unpack(self, frame: Frame) -> Draw:
        ticks, *tokens = frame.unpack(struct.Struct(f"<Q{self._picks}I"))
        if max(tokens, default=0) >= self._model.vocab_size:
            raise ProtocolError(f"token {max(tokens)} is outside the vocabulary")
        self.steps_left = self.steps_left - 1 if set(tokens).isdisjoint(self._end_ids) else 0
        return tokens, ticks / self._guest.package.board.timebase_hz

    def _lists(self, plan: Plan, settings: SamplerSettings, seeds: Sequence[int]) -> bytes:
        leaving = (each for s in plan.picked for each in self._leaving(s.tokens, settings))
        words = np.array([*seeds, *self._end_ids, *leaving], "<u8")
        return words.tobytes() + self._seen(plan, settings)

    def _leaving_count(self, settings: SamplerSettings) -> int:
        return min(self._model.penalty_window, _MAX_LEAVING) if self._seen_words(settings) else 0

    def _leaving(self, tokens: list[int], settings: SamplerSettings) -> list[int]:
        """The token that each of the next steps pushes out of the penalty's window."""
        if not (count := self._leaving_count(settings)):
            return []
        first = len(tokens) - self._model.penalty_window
        return [
            _NONE_LEAVES if at < 0 or tokens[at] in tokens[at + 1 :] else tokens[at]
            for at in range(first, first + count)
        ]

    def _seen_words(self, settings: SamplerSettings) -> int:
        return 0 if settings.repetition_penalty == 1 else -(-self._model.vocab_size // 64)

    def _seen(self, plan: Plan, settings: SamplerSettings) -> bytes:
        seen = np.zeros((len(plan.picks), 64 * self._seen_words(settings)), bool)
        if seen.size:
            window = self._model.penalty_window or self._model.max_length
            for bits, sequence in zip(seen, plan.picked, strict=True):
                bits[sequence.tokens[-window:]] = True
        return np.packbits(seen, bitorder="little").tobytes()
