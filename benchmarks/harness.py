"""What every benchmark needs: timed commands, and figures beside their targets."""

import contextlib
import functools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from seeded_models import ROOT, SeededModels
from tvm_qwen.measure.floor import FmaFloor
from tvm_qwen.measure.host import peak_memory
from tvm_qwen.runner.qemu import find_qemu, qemu_version_text
from tvm_qwen.system.process import supervised

GIB = 2**30

_POLL_SECONDS = 0.05


class NotRunError(Exception):
    """Ends a section that this machine cannot measure."""


class Qemu(NamedTuple):
    path: Path
    version: str
    # Targets are for the installed one.
    is_fetched: bool

    def __str__(self) -> str:
        return f"QEMU {self.version}"


class Race(NamedTuple):
    name: str
    rival: str
    speedup: float


@dataclass(frozen=True)
class Finished:
    """A `tvm-qwen` command, from its start to its exit."""

    result: dict[str, Any]
    seconds: float
    # Of all its processes together.
    peak_bytes: int


def command(*words: object, tree: Path | None = None) -> Finished:
    """`tree` is the source of another version."""
    place: dict[str, Any] = (
        {"cwd": tree, "env": os.environ | {"PYTHONPATH": str(tree)}} if tree else {}
    )
    line = [sys.executable, "-m", "tvm_qwen", *map(str, words), "--json"]
    with tempfile.TemporaryFile() as output:
        start, peak = time.monotonic(), 0
        with supervised(line, stdout=output, **place) as process:
            while process.poll() is None:
                with contextlib.suppress(psutil.Error):
                    family = [process, *psutil.Process(process.pid).children(recursive=True)]
                    peak = max(peak, sum(peak_memory(member.pid) for member in family))
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_SECONDS)
            seconds = time.monotonic() - start
        if process.returncode:
            raise SystemExit(f"tvm-qwen {words[0]} exited with status {process.returncode}")
        output.seek(0)
        return Finished(json.loads(output.read()), seconds, peak)


def required(*words: object) -> Path | None:
    """The program that scripts/require.sh provides. If it cannot, it has said why."""
    line = [str(word) for word in (ROOT / "scripts/require.sh", *words)]
    done = subprocess.run(line, stdout=subprocess.PIPE, text=True, check=False)
    return None if done.returncode else Path(done.stdout.strip())


@dataclass
class Harness:
    models: SeededModels
    scratch: Path
    floor: FmaFloor
    qemu10_folder: Path
    seed: int = 0
    # How often each side runs in a race.
    rounds: int = 3
    # Those on the installed QEMU.
    races: list[Race] = field(default_factory=list)
    missed: list[str] = field(default_factory=list)
    not_run: list[str] = field(default_factory=list)

    @property
    def long_rounds(self) -> int:
        """For a race whose round takes minutes."""
        return max(1, self.rounds - 1)

    @functools.cached_property
    def qemus(self) -> list[Qemu]:
        """The installed one, and QEMU 10 if that is older."""
        installed, newer = Path(find_qemu()), required("qemu10", self.qemu10_folder)
        if newer is None:
            self.skip("the races on QEMU 10", "it is missing")
        paths = dict.fromkeys([installed, newer or installed])
        return [Qemu(path, qemu_version_text(path), path != installed) for path in paths]

    @contextlib.contextmanager
    def compiled(self, model: Path, *flags: object, harts: int = 1) -> Iterator[Finished]:
        """Packages are gigabytes each, so one lasts no longer than it is needed."""
        with tempfile.TemporaryDirectory(dir=self.scratch) as folder:
            yield command("compile", model, "-o", Path(folder, "package"), "--harts", harts, *flags)

    def figure(
        self,
        name: str,
        value: float,
        unit: str = "",
        *,
        at_least: float | None = None,
        at_most: float | None = None,
        note: str = "",
    ) -> None:
        verdict = ""
        if at_least is not None or at_most is not None:
            is_met = value >= at_least if at_least is not None else value <= (at_most or 0)
            target = f">= {at_least:g}" if at_least is not None else f"<= {at_most:g}"
            verdict = f"{target:9} {'met' if is_met else 'MISSED'}"
            self.missed += [] if is_met else [name]
        print(f"  {name:46} {value:9.4g} {unit:9} {verdict:17} {note}".rstrip(), flush=True)

    def race(
        self,
        name: str,
        rival: str,
        qemu: Qemu | None,
        *seconds: Sequence[float],
        at_least: float,
    ) -> None:
        """The median of the rounds' ratios. `seconds` are ours and the rival's, by round."""

        def spread(values: Sequence[float]) -> str:
            return f"{statistics.median(values):.4g} ({min(values):.4g} to {max(values):.4g})"

        ours, theirs = seconds
        ratios = [other / own for own, other in zip(ours, theirs, strict=True)]
        has_target = not (qemu and qemu.is_fetched)
        self.races += [Race(name, rival, statistics.median(ratios))] if has_target else []
        self.figure(
            f"{name}, {qemu}" if qemu else name,
            statistics.median(ratios),
            "x",
            at_least=at_least if has_target else None,
            note=f"{spread(ratios)}; {spread(ours)} s, against {spread(theirs)} s for {rival}",
        )

    def skip(self, name: str, reason: str) -> None:
        """For a target that this machine cannot check, and which is therefore not met."""
        self.not_run.append(name)
        print(f"  {name:46} NOT RUN: {reason}", flush=True)

    def speed(self, name: str, macs: float, seconds: float) -> None:
        """Against the floor at its fastest. FP32 code would have met the noise of the mean."""
        floor, ratio = self.floor, self.floor.speedup(macs, seconds)
        mean = statistics.mean(floor.samples)
        note = (
            f"{seconds:.4g} s, floor {floor.nanoseconds:.1f} ns; "
            f"{ratio * mean / floor.nanoseconds:.1f}x its mean of {mean:.1f} ns"
        )
        self.figure(name, ratio, "x floor", note=note)
