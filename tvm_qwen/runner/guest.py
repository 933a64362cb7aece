"""A booted package: write tensors, call entries, read tensors."""

import contextlib
import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self, Unpack

import numpy as np
from numpy.typing import ArrayLike

from tvm_qwen.package.metadata import IMAGE
from tvm_qwen.package.package import Package
from tvm_qwen.package.program import Entry, Tensor
from tvm_qwen.runner.boot_flags import BootFlags, check_boot_flags
from tvm_qwen.runner.cycles import CycleSource
from tvm_qwen.runner.launch import Launch, counts_by_hart, start_machine
from tvm_qwen.runner.link import Link
from tvm_qwen.runner.loader import load_weights
from tvm_qwen.runner.machine import ProcessMachine
from tvm_qwen.runner.protocol import (
    CALL_REPORT,
    CALL_REQUEST,
    MONITOR,
    CallFlag,
    Frame,
    FrameKind,
    ProtocolError,
)
from tvm_qwen.runner.qemu import spread_harts
from tvm_qwen.runner.rtl import note_if_long
from tvm_qwen.system.arrays import Array
from tvm_qwen.system.errors import TvmQwenError
from tvm_qwen.system.progress import SILENT, Progress
from tvm_qwen.system.text import one_line

_COUNTS_PER_SECOND = 10**9


@dataclass(frozen=True)
class CallTiming:
    """One kernel call of a profile, in seconds from the start of its entry."""

    start: float
    end: float
    # How long each hart worked between the two.
    busy: tuple[float, ...]


@dataclass(frozen=True)
class CallResult:
    """What an entry cost, by the guest's clock and without its pauses.

    When it counts, that clock takes a nanosecond for a cycle, or for an instruction of any hart.
    """

    seconds: float
    instructions: int | None = None
    # With `profile`, one for each of the entry's calls.
    profile: tuple[CallTiming, ...] = ()
    cycles: int | None = None
    cycle_source: CycleSource | None = None


class Guest:
    """Boots a package on entering a `with` block, or attaches to it, and lets go on leaving.

    `gdb` is a port on loopback.
    """

    link: Link

    def __init__(
        self,
        package: Package,
        *,
        gdb: int | None = None,
        count_instructions: bool = False,
        count_cycles: bool = False,
        progress: Progress = SILENT,
        **boot: Unpack[BootFlags],
    ) -> None:
        check_boot_flags(
            boot, gdb=gdb, count_instructions=count_instructions, count_cycles=count_cycles
        )
        self.package, self.timeout = package, boot.get("timeout")
        self._launch = Launch(
            **boot, gdb=gdb, count_instructions=count_instructions, count_cycles=count_cycles
        )
        self._verbose = boot.get("verbose", False)
        self.counts_instructions, self.counts_cycles = count_instructions, count_cycles
        self._progress = progress
        # What the latest boot had to send.
        self.weight_bytes_sent = 0

    def __enter__(self) -> Self:
        package, progress = self.package, self._progress
        with contextlib.ExitStack() as cleanup:
            machine = self._machine = start_machine(cleanup, package, self._launch, progress)
            if self._verbose and isinstance(machine, ProcessMachine):
                print(one_line(shlex.join(machine.command)), file=sys.stderr)
                cleanup.callback(_print_log, machine)
            self.link = Link(
                machine, package, timeout=self.timeout, verbose=self._verbose, progress=progress
            )
            self._await_boot()
            if machine.memory is None:
                self._prepare_ram()
            else:
                spread_harts(self.pid, package.board.first_hart, package.harts)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    @property
    def pid(self) -> int:
        """The process that the guest runs in, for measuring its memory."""
        assert isinstance(self._machine, ProcessMachine)
        return self._machine.process.pid

    @property
    def cycle_source(self) -> CycleSource | None:
        """Of a guest that counts cycles."""
        return self._machine.cycle_source if self.counts_cycles else None

    @property
    def _count_source(self) -> CycleSource | None:
        """Of a guest whose counts are known only call by call."""
        return self._machine.instruction_source if self.counts_instructions else self.cycle_source

    @property
    def counting_flags(self) -> int:
        """Those of a request that choose the guest's clock."""
        if self._count_source:
            return self._count_source.flags | CallFlag.PROFILE
        if not self.counts_instructions:
            return 0
        return CallFlag.COUNT_INSTRUCTIONS | CallFlag.LEAD_ALONE * counts_by_hart(
            self.package, self._launch
        )

    def announce(self, macs: int, work: str = "This run") -> None:
        """Tells the user if so many multiply-accumulates will take long on this machine."""
        note_if_long(self.package.board, self._launch, macs, self._progress, work)

    def write(self, tensor: Tensor, array: ArrayLike) -> None:
        """Stores a whole tensor, or the first rows of one that is `per_row`."""
        values = np.asarray(array)
        rows = len(values) if tensor.per_row and values.ndim else None
        if values.shape != _shape(tensor, rows):
            raise ValueError(f"{tensor.name} has the shape {tensor.shape}, not {values.shape}")
        values = values.astype(tensor.dtype, order="C", casting="same_kind", copy=False)
        self.link.write(self.package.metadata.address_of(tensor), _bytes_of(values))

    def read(self, tensor: Tensor, rows: int | None = None) -> Array:
        """Fetches a whole tensor, or the first `rows` of one that is `per_row`."""
        address = self.package.metadata.address_of(tensor)
        values = np.empty(_shape(tensor, rows), tensor.dtype)
        self.link.read(address, _bytes_of(values))
        return values

    def call(
        self,
        entry_name: str,
        rows: int = 1,
        *,
        profile: bool = False,
        after_call: Callable[[int], None] | None = None,
    ) -> CallResult:
        """Runs an entry. `after_call` gets each call's index, while the guest waits for it."""
        entry = self.package.program.entry(entry_name)
        if not 0 <= rows <= entry.max_rows:
            raise ValueError(f"{entry_name} takes at most {entry.max_rows} rows, not {rows}")
        flags = (
            CallFlag.PROFILE * profile
            | CallFlag.STEP * (after_call is not None)
            | self.counting_flags
        )
        request = Frame(
            FrameKind.CALL, CALL_REQUEST.pack(self.entry_index(entry_name), flags, rows)
        )
        with self.link.to_the_end():
            self.request(request)
            return self._follow(entry, after_call)

    def request(self, frame: Frame) -> None:
        """Begins a request of any kind, and starts its timeout. `link.receive` gets the answer."""
        self.link.allow(self.timeout)
        self.link.send(frame)

    def cancel(self) -> None:
        """Asks a request that polls for this to end early."""
        self.link.cancel()

    def entry_index(self, entry_name: str) -> int:
        """An entry's number in the image."""
        return [entry.name for entry in self.package.program.entries].index(entry_name)

    def read_trace(self, words: int) -> list[CallTiming]:
        """The calls that a PAUSED or DONE frame has announced."""
        monitor, width = self.package.memory_map.monitor, 2 + self.package.harts
        if words % width or MONITOR.size + 8 * words > monitor.size:
            raise ProtocolError(f"a trace cannot have {words} words")
        ticks = np.empty((words // width, width), np.uint64)
        self.link.read(monitor.address + MONITOR.size, _bytes_of(ticks))
        if self._count_source:
            ticks = self._count_source.cycles_of(ticks)
        rows = (ticks / self._clock_hz).tolist()
        return [CallTiming(start, end, tuple(busy)) for start, end, *busy in rows]

    def result_of(self, seconds: float, timings: Sequence[CallTiming]) -> CallResult:
        """Of an entry that took `seconds` by the guest's clock."""
        if self._count_source:
            seconds = sum(timing.end - timing.start for timing in timings)
        count = round(seconds * _COUNTS_PER_SECOND)
        counts = self.counts_instructions or self.counts_cycles
        if counts and timings and not count and self.package.board.platform.is_hosted:
            raise TvmQwenError(
                "Linux gives the program no counters; allow them with "
                "`sudo sysctl kernel.perf_event_paranoid=2`"
            )
        return CallResult(
            seconds,
            instructions=count if self.counts_instructions else None,
            profile=tuple(timings),
            cycles=count if self.counts_cycles else None,
            cycle_source=self.cycle_source,
        )

    @property
    def _clock_hz(self) -> int:
        counting = self.counts_instructions or self.counts_cycles
        return _COUNTS_PER_SECOND if counting else self.package.board.timebase_hz

    def _await_boot(self) -> None:
        usual = self._machine.boot_seconds
        if (port := self._launch["gdb"]) is not None:
            attach = ["gdb-multiarch", str(self.package.path / IMAGE), "-ex"]
            attach.append(f"target remote 127.0.0.1:{port}")
            self._progress.note(f"waiting for a debugger: {one_line(shlex.join(attach))}")
            self.link.greet(self.timeout)
        elif self._machine.memory is None:
            self.link.greet(self.timeout or usual)
        else:
            self.link.greet(min(self.timeout or usual, usual))

    def _prepare_ram(self) -> None:
        self.link.ask(Frame(FrameKind.CLEAR))
        self.weight_bytes_sent = load_weights(self.link, self.package, self._progress)
        if self._verbose:
            print(f"weights: {self.weight_bytes_sent:,} bytes sent", file=sys.stderr)

    def _follow(self, entry: Entry, after_call: Callable[[int], None] | None) -> CallResult:
        timings: list[CallTiming] = []
        progress = _StageCloser(self._progress)
        watcher = SILENT if self._progress is SILENT else progress
        while True:
            frame = self.link.receive(FrameKind.PAUSED, FrameKind.DONE, progress=watcher)
            elapsed, call, trace_words = frame.unpack(CALL_REPORT)
            timings += self.read_trace(trace_words)
            if frame.kind == FrameKind.DONE:
                break
            if call >= len(entry.calls):
                raise ProtocolError(f"it paused after call {call}, which does not exist")
            if after_call:
                with self.link.clock_stopped():
                    after_call(call)
            self.link.send(Frame(FrameKind.RESUME))
        progress.finish()
        return self.result_of(elapsed / self._clock_hz, timings)


class _StageCloser:
    """Passes progress on, and can close the stage if a call ran long enough to open one."""

    def __init__(self, progress: Progress) -> None:
        self._progress = progress
        self._open: tuple[str, int] | None = None

    def advance(self, stage: str, done: int, total: int, detail: str = "") -> None:
        self._open = stage, total
        self._progress.advance(stage, done, total, detail)

    def note(self, message: str) -> None:
        self._progress.note(message)

    def finish(self) -> None:
        if self._open:
            stage, total = self._open
            self._progress.advance(stage, total, total)


def _print_log(machine: ProcessMachine) -> None:
    if log := machine.log():
        print(log, file=sys.stderr)


def _shape(tensor: Tensor, rows: int | None) -> tuple[int, ...]:
    if rows is None or not tensor.per_row:
        return tensor.shape
    if not 0 <= rows <= tensor.shape[0]:
        raise ValueError(f"{tensor.name} has at most {tensor.shape[0]} rows, not {rows}")
    return (rows, *tensor.shape[1:])


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
