"""The conversation with a running machine: frames, memory, deadlines, and every way it can end."""

import contextlib
import math
import sys
import time
from collections.abc import Iterator
from itertools import accumulate

from tvm_qwen.package.metadata import IMAGE
from tvm_qwen.package.package import Package
from tvm_qwen.package.program import Entry
from tvm_qwen.runner.faults import GuestError, describe_place, fault_error, find_call, refusal_error
from tvm_qwen.runner.machine import Machine
from tvm_qwen.runner.memory import FrameMemory
from tvm_qwen.runner.protocol import HELLO_REQUEST, MONITOR, Frame, FrameKind, ProtocolError
from tvm_qwen.runner.session import Session
from tvm_qwen.runner.version_1 import PlainSession
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.progress import SILENT, Progress
from tvm_qwen.system.text import one_line, size_text
from tvm_qwen.target.board import Region

_PROGRESS_SECONDS = 0.2
_SILENT_SECONDS = 120.0
_LONG_TRANSFER_SECONDS = 1
_LEFT_BUSY = "waiting for the guest to finish an earlier run's request"


class Link:
    """Exchanges frames with a guest. After a `GuestError`, every use raises that error again.

    Where the guest's RAM is out of reach, it must also be heard from every `timeout` seconds.
    """

    def __init__(
        self,
        machine: Machine,
        package: Package,
        *,
        timeout: float | None,
        verbose: bool,
        progress: Progress,
    ) -> None:
        self._machine, self._package = machine, package
        machine.is_paced = package.board.paced_input
        self._verbose, self._progress = verbose, progress
        self._session: Session | PlainSession = (
            Session(machine, self._show_text)
            if package.metadata.image_id
            else PlainSession(machine)
        )
        self._frames = FrameMemory(self._ask_and_judge, package.memory_map.ram.address)
        self._allowed = self._deadline = math.inf
        self._timeout, self._silence = timeout, math.inf
        self._failure: GuestError | None = None
        self._has_booted = False
        self._started = 0.0
        self._pace: Pace | None = None

    def greet(self, seconds: float | None) -> None:
        """Waits for the guest to boot, or to leave an earlier host's work. Checks who it is."""
        package, is_remote = self._package, self._machine.memory is None
        self.allow(self._timeout if is_remote else seconds)
        if is_remote:
            self._silence = seconds or math.inf
        if package.metadata.image_id:
            self.send(Frame(FrameKind.HELLO, HELLO_REQUEST.pack(is_remote)))
            found, expected = self.receive(FrameKind.DONE), package.metadata.image_id
        else:
            found, expected = self.receive(FrameKind.READY), package.metadata.bundle_id
        if is_remote:
            self._silence = self._timeout or _SILENT_SECONDS
        if found.payload.hex() != expected:
            raise InputError(
                f"{self._machine.name} runs the image of another package ({found.payload[:4].hex()}"
                f", not {expected[:8]}); start it with {package.path / IMAGE}"
                if is_remote
                else f"{package.path} changed while it was starting; run it again"
            )

    def allow(self, seconds: float | None) -> None:
        """Sets how long the guest has, from now, for all that is awaited from it."""
        self._allowed = math.inf if seconds is None else seconds
        self._started, self._pace = time.monotonic(), None
        self._deadline = self._started + self._allowed

    @contextlib.contextmanager
    def clock_stopped(self) -> Iterator[None]:
        """Does not hold the block's time against the guest."""
        start, deadline, self._deadline = time.monotonic(), self._deadline, math.inf
        try:
            yield
        finally:
            self._deadline = deadline + time.monotonic() - start

    @contextlib.contextmanager
    def to_the_end(self) -> Iterator[None]:
        """For a request whose answer, if left unread, would pass for that of the next."""
        try:
            yield
        except BaseException:
            self._failure = self._failure or GuestError("the guest was left midway through a call")
            raise

    def send(self, frame: Frame) -> None:
        """Begins a request, or ends a pause."""
        if self._session.is_waiting:  # Ctrl-C cut a READ or a WRITE short
            self.receive(FrameKind.DONE)
        with self._watching():
            self._session.send(frame)

    def cancel(self) -> None:
        """Asks the guest to end a stream early."""
        with self._watching():
            self._session.cancel()

    def receive(self, *kinds: int, progress: Progress = SILENT) -> Frame:
        """Waits for the next frame, which must be of one of `kinds`."""
        with self._watching():
            frame = self._next_frame(progress)
            if frame.kind == FrameKind.FAULT:
                raise self._fault(frame)
            self._has_booted = True
            if frame.kind == FrameKind.REFUSED:
                raise refusal_error(frame)
            if frame.kind not in kinds:
                raise ProtocolError(f"{frame} was not expected")
            return frame

    def ask(self, request: Frame) -> bytes:
        """The answer to a request about RAM, which does not count against the deadline."""
        with self.clock_stopped():
            self.send(request)
            return self.receive(FrameKind.DONE).payload

    def read(self, address: int, into: memoryview) -> None:
        """Fills `into` from the guest's RAM."""
        if self._machine.memory is None:
            self._follow("Receiving", self._frames.read(address, into), len(into))
            return
        with self._watching():
            self._machine.memory.read(address, into)

    def write(self, address: int, content: memoryview) -> None:
        """Writes to the guest's RAM."""
        for memory in self._package.memory_map.memories:
            if memory.read_only and memory.extent.overlaps(Region(address, len(content))):
                raise InputError(f"{address:#x} lies in {memory.name}, which is read-only")
        if self._machine.memory is None:
            self._follow("Sending", self.writing(address, content), len(content))
            return
        with self._watching():
            self._machine.memory.write(address, content)

    def writing(self, address: int, content: memoryview) -> Iterator[int]:
        """Writes by frames, and yields the bytes done after each."""
        return self._frames.write(address, content)

    def _ask_and_judge(self, request: Frame) -> tuple[bytes, bool]:
        before = self._session.repeats
        return self.ask(request), self._session.repeats == before

    def _follow(self, stage: str, transfer: Iterator[int], size: int) -> None:
        start = time.monotonic()
        for done in transfer:
            if time.monotonic() - start > _LONG_TRANSFER_SECONDS:
                self._progress.advance(stage, done, size, size_text(size))

    def _next_frame(self, progress: Progress) -> Frame:
        began = shown = time.monotonic()
        has_explained = False
        while True:
            now, silent_until = time.monotonic(), max(began, self._session.heard_at) + self._silence
            left = min(self._deadline, silent_until) - now
            patience = min(left, 3600 if progress is SILENT else _PROGRESS_SECONDS)
            if frame := self._session.poll(max(0, patience)):
                if self._verbose and frame.payload:
                    print(f"guest: {frame} {frame.payload[:40].hex()}", file=sys.stderr)
                return frame
            if left <= 0:
                raise self._timed_out(is_silent=now >= silent_until)
            if time.monotonic() - shown >= _PROGRESS_SECONDS:
                shown = time.monotonic()
                self._show(progress)
                if self._session.position and not (self._has_booted or has_explained):
                    self._progress.note(_LEFT_BUSY)
                    has_explained = True

    def _timed_out(self, *, is_silent: bool) -> GuestError:
        machine, seconds = self._machine, self._silence if is_silent else self._allowed
        message = f"the run timed out after {seconds:g} s"
        if machine.memory is not None:
            return GuestError(message + self._place())
        if not is_silent and self._session.position and not self._has_booted:
            return GuestError(f"{message}, {_LEFT_BUSY}; give it longer, or reset the board")
        if not is_silent and self._session.position:
            return GuestError(f"{message}; the guest was last at work{self._place()}")
        what = "only noise" if self._session.damaged and not self._has_booted else "no answer"
        return GuestError(
            f"{message} with {what} from {machine.name}: {machine.checklist}; "
            "if it is only slow, give a longer --timeout"
        )

    def _fault(self, frame: Frame) -> GuestError:
        error = fault_error(frame, self._package)
        if self._machine.outlives_the_run:
            return GuestError(f"{error}; the guest has stopped, so reset the board")
        return error

    def _position(self) -> tuple[int, int] | None:
        """The entry and call under way. Finding them does not disturb the guest."""
        if self._machine.memory is None:
            return self._session.position
        words = bytearray(MONITOR.size)
        memory = self._machine.memory_behind_caches or self._machine.memory
        memory.read(self._package.memory_map.monitor.address, memoryview(words))
        entry, call = MONITOR.unpack(words)
        return entry, call

    def _show(self, progress: Progress) -> None:
        if progress is SILENT or not (position := self._position()):
            return
        program, (entry, index) = self._package.program, position
        if call := find_call(program, entry, index):
            if self._pace is None or self._pace.entry is not program.entries[entry]:
                self._pace = Pace(program.entries[entry], self._started)
            done = self._pace.done(index, time.monotonic())
            progress.advance("Running", done, self._pace.total, one_line(call.module or call.node))

    def _show_text(self, text: bytes) -> None:
        for line in text.decode(errors="replace").splitlines() if self._verbose else ():
            print(f"machine: {one_line(line)}", file=sys.stderr)

    def _place(self) -> str:
        if not self._has_booted:
            return " before the guest had booted"
        with contextlib.suppress(OSError):
            if position := self._position():
                return describe_place(find_call(self._package.program, *position))
        return ""

    @contextlib.contextmanager
    def _watching(self) -> Iterator[None]:
        if self._failure:
            raise self._failure
        try:
            yield
        except OSError:
            self._failure = GuestError(self._machine.ending(self._place()))
            raise self._failure from None
        except (GuestError, ProtocolError) as error:
            self._failure = GuestError(str(error))
            raise self._failure from None


class Pace:
    """How far a guest is through an entry that began at `start`, given the call that it is in."""

    def __init__(self, entry: Entry, start: float) -> None:
        self.entry = entry
        self._marks = list(accumulate((call.macs + 1 for call in entry.calls), initial=0))
        self._start = self._since = start
        self._call = 0

    @property
    def total(self) -> int:
        return self._marks[-1]

    def done(self, call: int, now: float) -> int:
        """Multiply-accumulates so far. One call may be a quarter of them, as a head is, so the
        count goes on within it at the rate of those before."""
        if call != self._call:
            self._call, self._since = call, now
        before, elapsed = self._marks[call], self._since - self._start
        within = int(before * (now - self._since) / elapsed) if elapsed else 0
        return min(before + within, self._marks[call + 1] - 1)
