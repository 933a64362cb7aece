"""What `bench` measured."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from tvm_qwen.system.text import counted, duration_text, size_text

HEADER = ("pass", "build", "time", "spread", "x floor", "x rival", "error", "memory")


@dataclass(frozen=True)
class Kernel:
    """A MatMul or Softmax that one pass calls `calls` times."""

    stage: str
    name: str
    calls: int
    macs: int
    # The part of it that the rival and our float builds really ran, and that the others did.
    timed_as: str
    timed_in_integers_as: str = ""


@dataclass(frozen=True)
class Build:
    """One contender. Its times and errors are in the order of the result's kernels."""

    name: str
    # For one call at real size, in each round.
    seconds: tuple[tuple[float, ...], ...]
    # The largest difference from float64, over the largest result.
    errors: tuple[float, ...]
    tolerance: float
    # The most that its guest's process held.
    memory_bytes: int
    kernels_from_records: int

    @property
    def is_right(self) -> bool:
        return all(error <= self.tolerance for error in self.errors)


@dataclass(frozen=True)
class BenchResult:
    kernels: tuple[Kernel, ...]
    # The first is the rival that `times_rival` compares with.
    builds: tuple[Build, ...]
    floor_ns: float
    harts: int
    measured_on: Mapping[str, str]

    @property
    def stages(self) -> list[str]:
        return list(dict.fromkeys(kernel.stage for kernel in self.kernels))

    def figures(self, stage: str, build: Build) -> dict[str, Any]:
        """One pass: each kernel's fastest round, since noise only adds time, times its calls."""
        own = [n for n, kernel in enumerate(self.kernels) if kernel.stage == stage]

        def weighted(of: Build) -> list[list[float]]:
            return [[self.kernels[n].calls * s for s in of.seconds[n]] for n in own]

        seconds, rival = (sum(map(min, weighted(of))) for of in (build, self.builds[0]))
        times = list(map(sum, zip(*weighted(build), strict=True)))
        macs = sum(self.kernels[n].calls * self.kernels[n].macs for n in own)
        return {
            "pass": stage,
            "build": build.name,
            "seconds": seconds,
            "spread": (max(times) - min(times)) / seconds,
            "times_floor": macs * self.floor_ns * 1e-9 / seconds,
            "times_rival": rival / seconds,
            "error": max(build.errors[n] for n in own),
            "is_right": build.is_right,
            "memory_bytes": build.memory_bytes,
            "kernels_from_records": build.kernels_from_records,
        }

    @property
    def results(self) -> list[dict[str, Any]]:
        return [self.figures(stage, build) for stage in self.stages for build in self.builds]

    def table(self) -> list[tuple[str, ...]]:
        """Rows under HEADER."""
        return [
            (
                row["pass"],
                row["build"],
                duration_text(row["seconds"]),
                f"{row['spread']:.0%}",
                f"{row['times_floor']:.2f}x",
                f"{row['times_rival']:.2f}x",
                f"{row['error']:.1e}",
                size_text(row["memory_bytes"]),
            )
            for row in self.results
        ]

    @property
    def method(self) -> list[str]:
        """What the figures are, and are not."""
        cut = sum(kernel.timed_as != kernel.name for kernel in self.kernels)
        sizes = (
            f"{cut} of them ran as a slice, scaled to real size; --full runs them whole."
            if cut
            else "All ran at real size."
        )
        qemu, host = self.measured_on["qemu"], self.measured_on["host"]
        machine = f"QEMU {qemu} on {host}" if qemu else host
        tuned = [build for build in self.builds if build.name.endswith(" tuned")]
        recorded = ", ".join(f"{build.kernels_from_records} in {build.name}" for build in tuned)
        return [
            f"The model was not run whole, but as its {len(self.kernels)} distinct heavy kernels.",
            "A time sums these MatMuls and Softmaxes, on seeded data, weighted by their calls.",
            sizes,
            f"Kernels from tuning records: {recorded}.",
            "Error is against float64, relative to the largest result.",
            "Memory is the peak of the process that ran these kernels.",
            f"FMA floor {self.floor_ns:.2f} ns; {counted(self.harts, 'hart')}; {machine}.",
        ]

    def to_json(self) -> dict[str, Any]:
        kernels = [
            vars(kernel) | {"seconds": {b.name: b.seconds[n] for b in self.builds}}
            for n, kernel in enumerate(self.kernels)
        ]
        return {
            "results": self.results,
            "kernels": kernels,
            "floor_ns": self.floor_ns,
            "harts": self.harts,
            "measured_on": self.measured_on,
            "method": " ".join(self.method),
        }
