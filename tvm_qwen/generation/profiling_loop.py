"""The host's end of the PROFILE_STEP request: the token loop a step at a time, with its costs."""

import struct
from collections.abc import Sequence
from dataclasses import dataclass

from tvm_qwen.generation.sampling import SamplerSettings
from tvm_qwen.generation.scheduler import Plan
from tvm_qwen.generation.token_loop import Draw, TokenLoop
from tvm_qwen.package.language_model import LanguageModel
from tvm_qwen.package.package import Package
from tvm_qwen.package.program import Call, Entry
from tvm_qwen.runner.forward import EntryRun
from tvm_qwen.runner.guest import CallResult, CallTiming, Guest
from tvm_qwen.runner.protocol import CALL_REPORT, CallFlag, Frame, FrameKind, ProtocolError
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.progress import Progress

_OPTIONS = struct.Struct("<II")  # flags, words for the trace
_TRACER = "crt_runtime/serve_trace.c"
# The runtime's own part of a step, which the guest times as it does a model's kernels.
_AFTER_THE_MODEL = Entry(
    "token_loop", 1, (), (), tuple(Call(name, name, name) for name in ("sampler", "token_loop"))
)


@dataclass(frozen=True)
class ProfiledStep:
    """One pass through the model, with the sampling and the sending of its tokens."""

    # No row of it belongs to a prompt.
    is_decoding: bool
    rows: int
    runs: tuple[EntryRun, ...]


def check_profiling(package: Package) -> None:
    if _TRACER not in package.metadata.files:
        raise InputError(
            f"{package.path} is from a version whose token loop cannot be profiled; compile it "
            "again, or use `tvm-qwen run --profile`"
        )


class ProfilingLoop(TokenLoop):
    """Runs only the first step of each plan, so that the guest is idle while its trace is read."""

    def __init__(self, guest: Guest, model: LanguageModel, steps: list[ProfiledStep]) -> None:
        super().__init__(guest, model)
        self._steps = steps
        self._plan = Plan()

    def max_batch(self, settings: SamplerSettings, reserved_words: int = 0) -> int:
        return super().max_batch(settings, reserved_words + 2 + self._guest.package.harts)

    def start(self, plan: Plan, settings: SamplerSettings, seeds: Sequence[int]) -> None:
        lists = self._lists(plan, settings, seeds)
        trace_words = self._monitor_words - len(lists) // 8
        flags = CallFlag.PROFILE | self._guest.counting_flags
        request = self._prepare(plan, settings, lists, trace_words)
        self._guest.request(
            Frame(FrameKind.PROFILE_STEP, request + _OPTIONS.pack(flags, trace_words))
        )
        self._plan, self._busy, self.steps_left = plan, True, 1
        self._timings: list[CallTiming] = []

    def receive(self, watcher: Progress) -> Draw | None:
        link = self._guest.link
        link.allow(self._guest.timeout)
        while self._busy:
            frame = link.receive(
                FrameKind.PAUSED, FrameKind.TOKENS, FrameKind.DONE, progress=watcher
            )
            if frame.kind == FrameKind.TOKENS:
                self._tokens, _ = self._unpack(frame)
                continue
            self._timings += self._guest.read_trace(frame.unpack(CALL_REPORT)[-1])
            if frame.kind == FrameKind.DONE:
                self._busy = False
                self._steps.append(self._profiled())
                sampler = self._timings[-len(_AFTER_THE_MODEL.calls)]
                return self._tokens, sampler.end - sampler.start
            link.send(Frame(FrameKind.RESUME))
        return None

    def cancel(self) -> None:
        """The guest stops after this step anyway."""

    def _profiled(self) -> ProfiledStep:
        plan, entry = self._plan, self._guest.package.program.entry
        rows, picks = len(plan.token_ids), len(plan.picks)
        parts = [(entry("decode" if rows == 1 else "prefill"), rows)]
        if picks:
            parts.append((entry("decode_head" if picks == 1 else "prefill_head"), picks))
        parts.append((_AFTER_THE_MODEL, 1))
        if len(self._timings) != sum(len(part.calls) for part, _ in parts):
            raise ProtocolError(f"a step cannot have {len(self._timings)} calls")
        timings = iter(self._timings)
        runs = (
            EntryRun(part, count, self._result([next(timings) for _ in part.calls]))
            for part, count in parts
        )
        return ProfiledStep(plan.is_decoding, rows, tuple(runs))

    def _result(self, timings: Sequence[CallTiming]) -> CallResult:
        """With times that count from the entry's own start."""
        start, seconds = timings[0].start, timings[-1].end - timings[0].start
        own = tuple(CallTiming(t.start - start, t.end - start, t.busy) for t in timings)
        return self._guest.result_of(seconds, own)
