"""What every benchmark needs: timed commands, and figures beside their targets."""

import contextlib
import json
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import psutil

from seeded_models import SeededModels
from tvm_qwen.measure.floor import FmaFloor
from tvm_qwen.measure.host import peak_memory
from tvm_qwen.system.process import supervised

GIB = 2**30

_POLL_SECONDS = 0.05


@dataclass(frozen=True)
class Finished:
    """A `tvm-qwen` command, from its start to its exit."""

    result: dict[str, Any]
    seconds: float
    # Of all its processes together.
    peak_bytes: int


def command(*words: object) -> Finished:
    line = [sys.executable, "-m", "tvm_qwen", *map(str, words), "--json"]
    with tempfile.TemporaryFile() as output:
        start, peak = time.monotonic(), 0
        with supervised(line, stdout=output) as process:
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


@dataclass
class Harness:
    models: SeededModels
    scratch: Path
    floor: FmaFloor
    qemu10_folder: Path
    seed: int = 0
    missed: list[str] = field(default_factory=list)
    not_run: list[str] = field(default_factory=list)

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

    def skip(self, name: str, reason: str) -> None:
        """For a target that this machine cannot check, and which is therefore not met."""
        self.not_run.append(name)
        print(f"  {name:46} NOT RUN: {reason}", flush=True)

    def speed(self, name: str, macs: float, seconds: float, at_least: float | None = None) -> None:
        """Against the floor at its fastest. FP32 code would have met the noise of the mean."""
        floor, ratio = self.floor, self.floor.speedup(macs, seconds)
        mean = statistics.mean(floor.samples)
        note = (
            f"{seconds:.4g} s, floor {floor.nanoseconds:.1f} ns; "
            f"{ratio * mean / floor.nanoseconds:.1f}x its mean of {mean:.1f} ns"
        )
        self.figure(name, ratio, "x floor", at_least=at_least, note=note)
