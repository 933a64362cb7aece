"""Times candidates beside the default plans, in one real image."""

import contextlib
import math
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from tvm_qwen.compiler.options import CompileOptions
from tvm_qwen.compiler.records import Record
from tvm_qwen.measure.host import measured_on
from tvm_qwen.measure.slices import SLICE_WORK, KernelSlice, build_slices, sliced
from tvm_qwen.measure.workload import Group, plans_for
from tvm_qwen.runner.guest import Guest
from tvm_qwen.schedules.choices import Chooser
from tvm_qwen.system.errors import TvmQwenError
from tvm_qwen.target.target import Target

Plans = tuple[Any, ...]

# A candidate that is this much slower in each of three rounds is timed no further.
_HOPELESS = 1.3
HANG_SECONDS = 30.0


@dataclass(frozen=True)
class TrialSetup:
    """Where candidates are built and run. It travels to Dask's workers."""

    options: CompileOptions
    qemu: str | None = None
    verbose: bool = False
    timeout: float = HANG_SECONDS


class Outcome(NamedTuple):
    record: Record
    # For each kernel, the share of its quiet runs that beat the default plan's.
    wins: tuple[float, ...]


@dataclass
class _Candidate:
    """For each kernel and round, it has its own seconds and the default's."""

    plans: Plans
    slices: list[KernelSlice]
    pairs: list[list[tuple[float, float]]] = field(default_factory=list)
    error: str | None = None


def time_candidates(
    setup: TrialSetup,
    group: Group,
    batch: Sequence[Plans],
    rounds: int,
    *,
    hopeless: float = _HOPELESS,
) -> list[Outcome]:
    """A host's speed drifts, so only times that were taken side by side are compared."""
    target = setup.options.resolve_target()
    toolchain, harts = setup.options.resolve_toolchain(), target.harts
    parts = [sliced(shape, SLICE_WORK * harts) for shape in group]

    def slices(name: str, plans: Plans) -> list[KernelSlice]:
        kernels = enumerate(zip(group, parts, plans, strict=True))
        return [KernelSlice(f"{name}_{n}", *kernel) for n, kernel in kernels]

    defaults = slices("standard", plans_for(Chooser(target), group))
    candidates = [
        _Candidate(plans, slices(f"candidate{n}", plans)) for n, plans in enumerate(batch)
    ]
    everything = [
        *defaults,
        *(kernel_slice for candidate in candidates for kernel_slice in candidate.slices),
    ]
    with tempfile.TemporaryDirectory(prefix="tvm-qwen-") as folder:
        package = build_slices(Path(folder) / "trial", everything, setup.options, toolchain)
        # A candidate that traps or hangs takes the guest with it, and the others start again.
        while running := [candidate for candidate in candidates if candidate.error is None]:
            guest = Guest(package, qemu=setup.qemu, timeout=setup.timeout, verbose=setup.verbose)
            with guest, contextlib.suppress(_GuestLostError):
                _run(guest, defaults, running, rounds, hopeless)
                break
    tools = measured_on(toolchain, setup.qemu) | {"harts": str(harts)}
    return [_outcome(candidate, target, group, tools) for candidate in candidates]


class _GuestLostError(Exception):
    pass


def _run(
    guest: Guest,
    defaults: Sequence[KernelSlice],
    candidates: Sequence[_Candidate],
    rounds: int,
    hopeless: float,
) -> None:
    def seconds(candidate: _Candidate, kernel: int) -> float:
        try:
            return candidate.slices[kernel].seconds(guest)
        except TvmQwenError as error:
            candidate.error = str(error)
            raise _GuestLostError from None

    for candidate in candidates:
        candidate.pairs = [[] for _ in defaults]
    for kernel, default in enumerate(defaults):
        # The first run of each is not timed, since QEMU translates the code in it.
        default.load(guest)
        default.seconds(guest)
        right = default.result(guest)
        for candidate in candidates:
            # All entries share their output, and a candidate must not inherit the right one.
            guest.write(guest.package.program.entry(default.name).outputs[0], -right - 1)
            seconds(candidate, kernel)
            if candidate.slices[kernel].result(guest).tobytes() != right.tobytes():
                candidate.error = "its output differs from that of the default schedule"
        for _ in range(rounds):
            for candidate in candidates:
                pairs = candidate.pairs[kernel]
                if candidate.error is None and not _is_hopeless(pairs, hopeless):
                    if len(pairs) % 2:
                        pairs.append((seconds(candidate, kernel), default.seconds(guest)))
                    else:
                        pairs.append((default.seconds(guest), seconds(candidate, kernel))[::-1])


def _is_hopeless(pairs: Sequence[tuple[float, float]], ratio: float) -> bool:
    return len(pairs) >= 3 and all(own > ratio * default for own, default in pairs)


def compare(pairs: Sequence[tuple[float, float]]) -> tuple[float, float, float]:
    """From a candidate's times beside the default's: its seconds, its ratio, and its wins.

    Noise only adds time, and can strike one run of a pair and spare the other. So the fastest runs
    of the two sides meet, and then the second fastest, through the quietest third of the rounds.
    """
    own, default = map(sorted, zip(*pairs, strict=True))
    quiet = math.ceil(len(pairs) / 3)
    return own[0], own[0] / default[0], sum(own[n] < default[n] for n in range(quiet)) / quiet


def _outcome(candidate: _Candidate, target: Target, group: Group, tools: dict[str, str]) -> Outcome:
    kernels = [compare(pairs) for pairs in candidate.pairs] if candidate.error is None else []
    seconds, ratios, wins = (tuple(kernel[n] for kernel in kernels) for n in range(3))
    outcome = seconds, ratios, candidate.error, tools
    record = Record("trial", target.isa, group, candidate.plans, *outcome, target.vlen)
    return Outcome(record, wins)
