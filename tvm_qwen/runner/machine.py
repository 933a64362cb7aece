"""What a guest runs on, as the runner sees it: bytes to and from a UART, and perhaps its RAM."""

import abc
import contextlib
import errno
import math
import os
import select
import subprocess
import time
from collections.abc import Callable, Sequence
from typing import IO

from tvm_qwen.package.metadata import IMAGE
from tvm_qwen.package.package import Package
from tvm_qwen.runner.cycles import COUNTER, CycleSource
from tvm_qwen.runner.memory import GuestMemory
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.process import describe_exit
from tvm_qwen.system.text import one_line

_LOG_BYTES = 4096
_XON = b"\x11"
# After this, a line that can lose bytes is taken to have lost the one that awaits its XON.
_XON_SECONDS = 0.5

_BITS_PER_BYTE = 10  # with the start and stop bits
_IN_USE = "another program has it open; close that first"
_REASONS = {
    errno.EAGAIN: _IN_USE,
    errno.EBUSY: _IN_USE,
    errno.EACCES: "permission denied; join the group that owns it, which is often dialout",
}


class Machine(abc.ABC):
    """A UART on two descriptors. `read` and `write` raise `OSError` once the machine has gone."""

    # Only a machine that boots from weights.bin, and whose line loses nothing, has this short cut.
    memory: GuestMemory | None = None
    # The same without disturbing the guest, where caches make that differ. It may be out of date.
    memory_behind_caches: GuestMemory | None = None
    cycle_source: CycleSource = COUNTER
    # Where instructions too are known only call by call.
    instruction_source: CycleSource | None = None
    # What a byte takes on the line, where that is known.
    seconds_per_byte = 0.0
    # How long the guest has for its first answer, unless the user says.
    boot_seconds = 120.0
    # What the user can look into, if the guest does not answer.
    checklist = ""
    outlives_the_run = False
    # The line holds one byte, so each waits for the guest's XON to the one before.
    is_paced = False

    def __init__(self, name: str, incoming: int, outgoing: int) -> None:
        self.name, self._incoming, self._outgoing = name, incoming, outgoing
        self._unsent = bytearray()
        self._held_until = -math.inf
        os.set_blocking(incoming, False)
        os.set_blocking(outgoing, False)

    @abc.abstractmethod
    def ending(self, place: str) -> str:
        """Why the machine has gone. `place` is words for where the guest was."""

    @property
    def is_writing(self) -> bool:
        return bool(self._unsent)

    def write(self, content: bytes) -> None:
        """Never waits, as the guest may be writing too. `read` sends what is left."""
        self._unsent += content
        self._flush()

    def read(self, seconds: float) -> bytes:
        """What has come, or nothing if `seconds` pass first."""
        deadline = time.monotonic() + seconds
        while True:
            # Unlike select, poll takes descriptors above 1,023.
            events, poll = {self._incoming: select.POLLIN}, select.poll()
            now, wake = time.monotonic(), deadline
            if self._unsent and now < self._held_until:
                wake = min(deadline, self._held_until)
            elif self._unsent:
                events[self._outgoing] = events.get(self._outgoing, 0) | select.POLLOUT
            for descriptor, mask in events.items():
                poll.register(descriptor, mask)
            ready = dict(poll.poll(max(0, wake - now) * 1000))
            if not ready and wake == deadline:
                return b""
            if ready.get(self._incoming, 0) & ~select.POLLOUT:
                if not (received := os.read(self._incoming, 65536)):
                    raise ConnectionResetError
                if self.is_paced and _XON in received:
                    received, self._held_until = received.replace(_XON, b""), -math.inf
                if received:
                    return received
            self._flush()

    def _flush(self) -> None:
        if not self._unsent or time.monotonic() < self._held_until:
            return
        with contextlib.suppress(BlockingIOError):
            part = self._unsent[:1] if self.is_paced else self._unsent
            del self._unsent[: os.write(self._outgoing, part)]
            if self.is_paced:
                self._held_until = math.inf if self.memory else time.monotonic() + _XON_SECONDS


class ProcessMachine(Machine):
    """An emulator or a simulator that the runner has started.

    `diagnose` gets how it ended and what it printed, and may know better words for that.
    """

    def __init__(
        self,
        name: str,
        line: tuple[int, int],
        command: Sequence[str],
        process: subprocess.Popen[bytes],
        log_file: IO[bytes],
        memory: GuestMemory | None = None,
        diagnose: Callable[[str, str], str | None] = lambda ending, printed: None,
    ) -> None:
        super().__init__(name, *line)
        self.command, self.process, self.memory, self._log_file = command, process, memory, log_file
        self._diagnose = diagnose

    def log(self) -> str:
        """The start of what the process has printed, which is where the cause of a failure is."""
        text = os.pread(self._log_file.fileno(), _LOG_BYTES, 0).decode(errors="replace")
        return "\n".join(map(one_line, text.strip().splitlines()))

    def ending(self, place: str) -> str:
        try:
            ending = f"{self.name} {describe_exit(self.process.wait(timeout=2))}{place}"
        except subprocess.TimeoutExpired:
            ending = f"{self.name} stopped answering{place}"
        log = self.log()
        return self._diagnose(ending, log) or (f"{ending}:\n{log}" if log else ending)


class SerialPort(Machine):
    """A board on a serial port, or anything behind a pty. Someone else has started its guest."""

    boot_seconds = 15.0
    outlives_the_run = True

    def __init__(
        self, cleanup: contextlib.ExitStack, package: Package, port: str, baud: int
    ) -> None:
        import serial

        name = f"--serial {one_line(port)}"
        try:
            device = cleanup.enter_context(serial.Serial(port, baud, exclusive=True))
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno else "it is not a serial port"
            raise InputError(f"{name}: {_REASONS.get(error.errno or 0, reason)}") from None
        except (ValueError, OverflowError):
            raise InputError(f"{name} cannot run at --baud {baud}") from None
        super().__init__(name, device.fileno(), device.fileno())
        self.seconds_per_byte = _BITS_PER_BYTE / baud
        self.checklist = (
            f"check that the board is on and runs {package.path / IMAGE}, that this is its UART, "
            f"and that it is set to {baud} baud (--baud); reset it if it hangs"
        )

    def ending(self, place: str) -> str:
        return f"{self.name} was disconnected{place}"
