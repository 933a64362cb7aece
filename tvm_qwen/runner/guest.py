"""A booted package: write tensors, call entries, read tensors."""

import contextlib
import os
import shlex
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from tvm_qwen.package.metadata import IMAGE
from tvm_qwen.package.package import Package
from tvm_qwen.package.program import Entry, Tensor
from tvm_qwen.runner.link import Link
from tvm_qwen.runner.machine import start_machine
from tvm_qwen.runner.placement import spread_harts
from tvm_qwen.runner.protocol import (
    CALL_REPORT,
    CALL_REQUEST,
    MONITOR,
    CallFlag,
    Frame,
    Kind,
    ProtocolError,
)
from tvm_qwen.system.arrays import Array
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.escaping import one_line
from tvm_qwen.system.progress import SILENT, Progress

_BOOT_SECONDS = 120
_INSTRUCTIONS_PER_SECOND = 10**9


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

    When instructions are counted, that clock runs at one instruction, of any hart, a nanosecond.
    """

    seconds: float
    instructions: int | None = None
    # With `profile`, one for each of the entry's calls.
    profile: tuple[CallTiming, ...] = ()


class Guest:
    """Boots a package on entering a `with` block, and ends its process on leaving.

    `timeout` bounds the boot and each request, in seconds. `gdb` is a port on loopback.
    """

    link: Link

    def __init__(
        self,
        package: Package,
        *,
        qemu: str | os.PathLike[str] | None = None,
        timeout: float | None = None,
        gdb: int | None = None,
        verbose: bool = False,
        count_instructions: bool = False,
        progress: Progress = SILENT,
    ) -> None:
        if timeout is not None and not timeout > 0:
            raise InputError(f"--timeout {timeout}: give a number of seconds above 0")
        self.package, self.timeout = package, timeout
        self._qemu, self._gdb, self._verbose = qemu, gdb, verbose
        self.counts_instructions, self._progress = count_instructions, progress

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as cleanup:
            self._machine = start_machine(
                cleanup,
                self.package,
                qemu=self._qemu,
                timeout=self.timeout,
                gdb=self._gdb,
                count_instructions=self.counts_instructions,
            )
            if self._verbose:
                print(one_line(shlex.join(self._machine.command)), file=sys.stderr)
                cleanup.callback(self._print_log)
            self.link = Link(self._machine, self.package, verbose=self._verbose)
            self._await_boot()
            spread_harts(self.pid, self.package.board.first_hart, self.package.harts)
            self._cleanup = cleanup.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()

    @property
    def pid(self) -> int:
        """The process that the guest runs in, for measuring its memory."""
        return self._machine.process.pid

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
            | CallFlag.COUNT_INSTRUCTIONS * self.counts_instructions
        )
        request = Frame(Kind.CALL, CALL_REQUEST.pack(self.entry_index(entry_name), flags, rows))
        with self.link.to_the_end():
            self.request(request)
            return self._follow(entry, after_call)

    def request(self, frame: Frame) -> None:
        """Begins a request of any kind, and starts its timeout. `link.receive` gets the answer."""
        self.link.allow(self.timeout)
        self.link.send(frame)

    def cancel(self) -> None:
        """Asks a request that polls for this to end early. A signal handler may call it."""
        self.link.send(Frame(Kind.CANCEL))

    def entry_index(self, entry_name: str) -> int:
        """An entry's place in the image's `tq_entries`."""
        return [entry.name for entry in self.package.program.entries].index(entry_name)

    def read_trace(self, words: int) -> list[CallTiming]:
        """The calls that a PAUSED or DONE frame has announced."""
        monitor, width = self.package.memory_map.monitor, 2 + self.package.harts
        if words % width or MONITOR.size + 8 * words > monitor.size:
            raise ProtocolError(f"a trace cannot have {words} words")
        ticks = np.empty((words // width, width), np.uint64)
        self.link.read(monitor.address + MONITOR.size, _bytes_of(ticks))
        rows = (ticks / self._clock_hz).tolist()
        return [CallTiming(start, end, tuple(busy)) for start, end, *busy in rows]

    @property
    def _clock_hz(self) -> int:
        counting = self.counts_instructions
        return _INSTRUCTIONS_PER_SECOND if counting else self.package.board.timebase_hz

    def _await_boot(self) -> None:
        if self._gdb is None:
            self.link.allow(min(self.timeout or _BOOT_SECONDS, _BOOT_SECONDS))
        else:
            self.link.allow(self.timeout)
            attach = ["gdb-multiarch", str(self.package.path / IMAGE), "-ex"]
            attach.append(f"target remote 127.0.0.1:{self._gdb}")
            self._progress.note(f"waiting for a debugger: {one_line(shlex.join(attach))}")
        if self.link.receive(Kind.READY).payload.hex() != self.package.metadata.bundle_id:
            raise InputError(f"{self.package.path} changed while it was starting; run it again")

    def _follow(self, entry: Entry, after_call: Callable[[int], None] | None) -> CallResult:
        timings: list[CallTiming] = []
        progress = _StageCloser(self._progress)
        watcher = SILENT if self._progress is SILENT else progress
        while True:
            frame = self.link.receive(Kind.PAUSED, Kind.DONE, progress=watcher)
            elapsed, call, trace_words = frame.unpack(CALL_REPORT)
            timings += self.read_trace(trace_words)
            if frame.kind == Kind.DONE:
                break
            if call >= len(entry.calls):
                raise ProtocolError(f"it paused after call {call}, which does not exist")
            if after_call:
                with self.link.clock_stopped():
                    after_call(call)
            self.link.send(Frame(Kind.RESUME))
        progress.finish()
        instructions = elapsed if self.counts_instructions else None
        return CallResult(elapsed / self._clock_hz, instructions, tuple(timings))

    def _print_log(self) -> None:
        if log := self._machine.log():
            print(log, file=sys.stderr)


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


def _shape(tensor: Tensor, rows: int | None) -> tuple[int, ...]:
    if rows is None or not tensor.per_row:
        return tensor.shape
    if not 0 <= rows <= tensor.shape[0]:
        raise ValueError(f"{tensor.name} has at most {tensor.shape[0]} rows, not {rows}")
    return (rows, *tensor.shape[1:])


def _bytes_of(array: Array) -> memoryview:
    return array.reshape(-1).view(np.uint8).data
