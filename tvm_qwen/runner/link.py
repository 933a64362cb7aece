"""The conversation with a running machine: frames, memory, deadlines, and every way it can end."""

import contextlib
import math
import select
import signal
import sys
import time
from collections.abc import Iterator

from tvm_qwen.package.package import Package
from tvm_qwen.runner.faults import GuestError, describe_place, fault_error, find_call, refusal_error
from tvm_qwen.runner.machine import Machine
from tvm_qwen.runner.pace import Pace
from tvm_qwen.runner.protocol import MONITOR, Frame, Kind, ProtocolError, take_frame
from tvm_qwen.system.escaping import one_line
from tvm_qwen.system.progress import SILENT, Progress

_PROGRESS_SECONDS = 0.2


class Link:
    """Exchanges frames with a guest. After a `GuestError`, every use raises that error again."""

    def __init__(self, machine: Machine, package: Package, *, verbose: bool) -> None:
        self._machine, self._package, self._verbose = machine, package, verbose
        self._received = bytearray()
        # Unlike select, poll takes descriptors above 1,023.
        self._poll = select.poll()
        self._poll.register(machine.serial, select.POLLIN)
        self._allowed = self._deadline = math.inf
        self._failure: GuestError | None = None
        self._has_booted = False
        self._started = 0.0
        self._pace: Pace | None = None

    def allow(self, seconds: float | None) -> None:
        """Sets how long the guest has, from now, for all that is awaited from it."""
        self._allowed = math.inf if seconds is None else seconds
        self._started, self._pace = time.monotonic(), None
        self._deadline = self._started + self._allowed

    @contextlib.contextmanager
    def clock_stopped(self) -> Iterator[None]:
        """Does not hold the block's time against the guest."""
        start = time.monotonic()
        yield
        self._deadline += time.monotonic() - start

    @contextlib.contextmanager
    def to_the_end(self) -> Iterator[None]:
        """For a request whose answer, if left unread, would pass for that of the next."""
        try:
            yield
        except BaseException:
            self._failure = self._failure or GuestError("the guest was left midway through a call")
            raise

    def send(self, frame: Frame) -> None:
        """Sends a frame in one system call, so a signal handler may use this too."""
        with self._watching():
            self._machine.serial.sendall(frame.encode())

    def receive(self, *kinds: int, progress: Progress = SILENT) -> Frame:
        """Waits for the next frame, which must be of one of `kinds`."""
        with self._watching():
            while (frame := take_frame(self._received)) is None:
                self._wait(progress)
            self._has_booted = True
            if self._verbose:
                print(f"guest: {frame} {frame.payload[:40].hex()}", file=sys.stderr)
            if frame.kind == Kind.FAULT:
                raise fault_error(frame, self._package)
            if frame.kind == Kind.REFUSED:
                raise refusal_error(frame)
            if frame.kind not in kinds:
                raise ProtocolError(f"{frame} was not expected")
            return frame

    def read(self, address: int, into: memoryview) -> None:
        """Fills `into` from the guest's RAM."""
        with self._watching():
            self._machine.memory.read(address, into)

    def write(self, address: int, content: memoryview) -> None:
        """Writes to the guest's RAM."""
        with self._watching():
            self._machine.memory.write(address, content)

    def _wait(self, progress: Progress) -> None:
        remaining = self._deadline - time.monotonic()
        if remaining <= 0:
            raise GuestError(f"the run timed out after {self._allowed:g} s{self._place()}")
        patience = min(remaining, 3600 if progress is SILENT else _PROGRESS_SECONDS)
        if not self._poll.poll(patience * 1000):
            self._show(progress)
        elif chunk := self._machine.serial.recv(65536):
            self._received += chunk
        else:
            raise ConnectionResetError

    def _position(self) -> tuple[int, int]:
        """The entry and call under way. Reading them does not disturb the guest."""
        words = bytearray(MONITOR.size)
        self._machine.memory.read(self._package.memory_map.monitor.address, memoryview(words))
        entry, call = MONITOR.unpack(words)
        return entry, call

    def _show(self, progress: Progress) -> None:
        if progress is SILENT:
            return
        program, (entry, index) = self._package.program, self._position()
        if call := find_call(program, entry, index):
            if self._pace is None or self._pace.entry is not program.entries[entry]:
                self._pace = Pace(program.entries[entry], self._started)
            done = self._pace.done(index, time.monotonic())
            progress.advance("Running", done, self._pace.total, one_line(call.module or call.node))

    def _place(self) -> str:
        if not self._has_booted:
            return " before the guest had booted"
        with contextlib.suppress(OSError):
            return describe_place(find_call(self._package.program, *self._position()))
        return ""

    def _ending(self) -> str:
        """Why the machine has gone."""
        ending, log = self._machine.exit_text() + self._place(), self._machine.log()
        package, mcpu = self._package, self._package.options.get("mcpu")
        given = [f"--{n} {value}" for n in ("mcpu", "vlen") if (value := package.options.get(n))]
        origin = f" ({one_line(' '.join(given))})" if given else ""
        is_native = package.board.isa == "host"
        if is_native and mcpu and self._machine.process.returncode == -signal.SIGILL:
            return f"{ending}: it was built for a CPU{origin} with instructions that this one lacks"
        if extension := self._machine.lacking_extension():
            return (
                f"{package.path} was built for the extension {extension}{origin}, which the CPU of "
                f"{package.board.name} lacks in this QEMU; compile it without that, or use "
                "another board or a newer QEMU"
            )
        return f"{ending}:\n{log}" if log else ending

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        if self._failure:
            raise self._failure
        try:
            yield
        except OSError:
            self._failure = GuestError(self._ending())
            raise self._failure from None
        except (GuestError, ProtocolError) as error:
            self._failure = GuestError(str(error))
            raise self._failure from None
