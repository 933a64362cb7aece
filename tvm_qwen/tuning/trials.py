"""Measures candidates beside the default, all in one real image."""

import contextlib
import math
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import NamedTuple

from tvm_qwen.compiler.options import CompileOptions
from tvm_qwen.compiler.records import Objective, Record, TargetName
from tvm_qwen.measure import ballast
from tvm_qwen.measure.host import measured_on
from tvm_qwen.measure.slices import KernelSlice, build_slices
from tvm_qwen.package.package import Package
from tvm_qwen.runner.guest import Guest
from tvm_qwen.schedules.choices import Choice
from tvm_qwen.schedules.trace import Trace
from tvm_qwen.system.errors import TvmQwenError, last_line

# A candidate that is this much slower in each of three rounds is timed no further.
_HOPELESS = 1.3
HANG_SECONDS = 30.0


@dataclass(frozen=True)
class TrialSetup:
    """Where candidates are built and run. It travels to Dask's workers."""

    options: CompileOptions
    objective: Objective = "time"
    # What the model reads between two runs of a kernel.
    other_bytes: int = 0
    qemu: str | None = None
    verbose: bool = False
    timeout: float = HANG_SECONDS
    machine: str | None = None

    @property
    def counts(self) -> bool:
        return self.objective == "instructions"

    def cost(self, guest_seconds: float) -> float:
        """A guest that counts takes a nanosecond for an instruction."""
        return round(guest_seconds * 1e9) if self.counts else guest_seconds

    def guest(self, package: Package) -> Guest:
        return Guest(
            package,
            qemu=self.qemu,
            machine=self.machine,
            timeout=self.timeout or None,
            verbose=self.verbose,
            count_instructions=self.counts,
        )


class Outcome(NamedTuple):
    record: Record
    # The share of its quiet runs that beat the default's.
    wins: float


@dataclass
class _Candidate:
    """For each round, it has its own seconds and the default's."""

    trace: Trace
    slice: KernelSlice
    pairs: list[tuple[float, float]] = field(default_factory=list)
    error: str | None = None


def measure(
    setup: TrialSetup, default: KernelSlice, traces: Sequence[Trace], rounds: int
) -> list[Outcome]:
    """A host's speed drifts, so only times that were taken side by side are compared."""
    candidates = [
        _Candidate(trace, replace(default, name=f"candidate{n}", choice=Choice(trace)))
        for n, trace in enumerate(traces)
    ]
    with tempfile.TemporaryDirectory(prefix="tvm-qwen-") as folder:
        _build_and_run(setup, Path(folder) / "trial", default, candidates, rounds)
    target = setup.options.resolve_target()
    tools = measured_on(setup.options.resolve_toolchain(), setup.qemu, setup.machine)
    tools["harts"] = str(target.harts)

    def outcome(candidate: _Candidate) -> Outcome:
        name, error = TargetName.of(target), candidate.error
        record = Record("trial", name, setup.objective, default.shape, candidate.trace)
        if error is not None:
            return Outcome(replace(record, error=error, measured_on=tools), 0)
        seconds, ratio, wins = compare(candidate.pairs)
        return Outcome(
            replace(record, cost=setup.cost(seconds), ratio=ratio, measured_on=tools), wins
        )

    return list(map(outcome, candidates))


def _build_and_run(
    setup: TrialSetup,
    output: Path,
    default: KernelSlice,
    candidates: Sequence[_Candidate],
    rounds: int,
) -> None:
    slices = [default, *(candidate.slice for candidate in candidates)]
    others = [] if setup.counts else ballast.entries(setup.other_bytes)
    toolchain = setup.options.resolve_toolchain()
    try:
        package = build_slices(output, slices, setup.options, toolchain, others)
    except Exception as error:  # TVM and the C compiler fail in many ways
        if not candidates:
            raise
        if len(candidates) == 1:
            _build_and_run(setup, output, default, [], rounds)  # raises if none is to blame
            candidates[0].error = f"it does not compile: {last_line(error)}"
            return
        for half in (candidates[::2], candidates[1::2]):
            _build_and_run(setup, output, default, half, rounds)
        return
    # A candidate that traps or hangs takes the guest with it, and the others start again.
    while running := [candidate for candidate in candidates if candidate.error is None]:
        with setup.guest(package) as guest, contextlib.suppress(_GuestLostError):
            _run(guest, default, running, rounds)
            break


class _GuestLostError(Exception):
    pass


def _run(guest: Guest, default: KernelSlice, candidates: Sequence[_Candidate], rounds: int) -> None:
    def seconds(candidate: _Candidate) -> float:
        try:
            return candidate.slice.seconds(guest)
        except TvmQwenError as error:
            candidate.error = str(error)
            raise _GuestLostError from None

    # QEMU translates the code in the first run of each, which changes its time but not its count.
    default.load(guest)
    first = default.seconds(guest)
    right = default.result(guest)
    wrong = (~right.reshape(-1).view("uint8")).view(right.dtype).reshape(right.shape)
    for candidate in candidates:
        # All entries share their output, and a candidate must not inherit the right one.
        guest.write(guest.package.program.entry(default.name).outputs[0], wrong)
        own = seconds(candidate)
        candidate.pairs = [(own, first)] if guest.counts_instructions else []
        if candidate.slice.result(guest).tobytes() != right.tobytes():
            candidate.error = "its output differs from that of the default schedule"
    if guest.counts_instructions:
        return

    evict = ballast.evictor(guest)

    def cold(run: Callable[..., float], argument: object) -> float:
        evict()
        return run(argument)

    for done in range(rounds):
        running = [c for c in candidates if c.error is None and not _is_hopeless(c.pairs)]
        times: dict[int, float] = {}
        # The default takes each place in turn, and serves all candidates of its round.
        for turn in range(done, done + len(running) + 1):
            n = turn % (len(running) + 1)
            times[n] = cold(seconds, running[n - 1]) if n else cold(default.seconds, guest)
        for n, candidate in enumerate(running, 1):
            candidate.pairs.append((times[n], times[0]))


def _is_hopeless(pairs: Sequence[tuple[float, float]]) -> bool:
    return len(pairs) >= 3 and all(own > _HOPELESS * default for own, default in pairs)


def compare(pairs: Sequence[tuple[float, float]]) -> tuple[float, float, float]:
    """From a candidate's times beside the default's: its seconds, its ratio, and its wins.

    Noise only adds time, and can strike one run of a pair and spare the other. So the fastest runs
    of the two sides meet, and then the second fastest, through the quietest third of the rounds.
    """
    own, default = map(sorted, zip(*pairs, strict=True))
    quiet = math.ceil(len(pairs) / 3)
    return own[0], own[0] / default[0], sum(own[n] < default[n] for n in range(quiet)) / quiet
