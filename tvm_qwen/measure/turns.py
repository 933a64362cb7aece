"""Times rival builds in short turns, so that a host's noise falls on all of them alike."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from tvm_qwen.measure.bench_result import Build
from tvm_qwen.measure.floor import FmaFloor
from tvm_qwen.measure.host import peak_memory
from tvm_qwen.measure.slices import Specimen, describe, expected, work
from tvm_qwen.package.package import Package
from tvm_qwen.runner.guest import Guest
from tvm_qwen.runner.placement import spread_harts
from tvm_qwen.system.progress import Progress

# In a round each build runs a kernel this often, and the fastest run is its time.
_TURNS = 5
# A slice with more work than this lasts a second, and averages the noise out by itself.
_LONG_WORK = 2 << 30


@dataclass
class Contender:
    name: str
    package: Package
    specimens: Sequence[Specimen]
    tolerance: float
    # For each kernel: its time in each round, and its error.
    seconds: list[list[float]] = field(default_factory=list)
    errors: list[float] = field(default_factory=list)

    def result(self, guest: Guest) -> Build:
        recorded = sum(bool(s.plan and s.plan.recorded) for s in self.specimens)
        times, errors = tuple(map(tuple, self.seconds)), tuple(self.errors)
        return Build(self.name, times, errors, self.tolerance, peak_memory(guest.pid), recorded)


def interleave(
    contenders: Sequence[Contender],
    guests: Sequence[Guest],
    floor: FmaFloor,
    rounds: int,
    progress: Progress,
) -> None:
    """A round visits every kernel, so that no slow spell of the host holds all the runs of one."""
    lanes, kernels = list(zip(contenders, guests, strict=True)), contenders[0].specimens
    for contender, guest in lanes:
        contender.seconds = [[] for _ in kernels]
        spread_harts(guest.pid, guest.package.board.first_hart, guest.package.harts, one_each=True)
    for done in range(rounds):
        for n, kernel in enumerate(kernels):
            steps = done * len(kernels) + n, rounds * len(kernels)
            progress.advance("Timing", *steps, describe(kernel.shape))
            for contender, guest in lanes:
                contender.specimens[n].load(guest)
                contender.seconds[n].append(math.inf)
            if done == 0:
                _check(lanes, n)
            for turn in range(_TURNS if work(kernel.slice) < _LONG_WORK else 1):
                first = (done + turn) % len(lanes)
                for contender, guest in lanes[first:] + lanes[:first]:
                    times = contender.seconds[n]
                    times[-1] = min(times[-1], contender.specimens[n].seconds(guest))
            floor.sample()
    progress.advance("Timing", rounds * len(kernels), rounds * len(kernels))


def _check(lanes: Sequence[tuple[Contender, Guest]], kernel: int) -> None:
    """Notes each error from a run that is not timed, since QEMU translates the code in it."""
    rights = {part: expected(part) for part in {c.specimens[kernel].slice for c, _ in lanes}}
    for contender, guest in lanes:
        specimen = contender.specimens[kernel]
        specimen.seconds(guest)
        right = rights[specimen.slice]
        error = np.abs(specimen.result(guest) - right).max() / np.abs(right).max()
        contender.errors.append(float(error) if np.isfinite(error) else math.inf)
