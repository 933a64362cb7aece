"""A board on a serial port, or anything behind a pty. Someone else has started its guest."""

import contextlib
import errno
import os

from tvm_qwen.package.metadata import IMAGE
from tvm_qwen.package.package import Package
from tvm_qwen.runner.machine import Machine
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.escaping import one_line

_BITS_PER_BYTE = 10  # with the start and stop bits
_IN_USE = "another program has it open; close that first"
_REASONS = {
    errno.EAGAIN: _IN_USE,
    errno.EBUSY: _IN_USE,
    errno.EACCES: "permission denied; join the group that owns it, which is often dialout",
}


class SerialPort(Machine):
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
