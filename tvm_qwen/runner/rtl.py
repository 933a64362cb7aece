"""What sets a core's RTL apart from other machines: its caches are real, and it is slow."""

import socket
import struct
from collections.abc import Iterable

from tvm_qwen.runner.boot_flags import BootFlags, uses_own_machine
from tvm_qwen.runner.memory import GuestMemory
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.progress import Progress
from tvm_qwen.target.board import BoardSpec

LONG_SECONDS = 600

# Verilator simulates about 100,000 cycles a second, and Rocket takes 2.5 to 10 for each.
_MACS_PER_SECOND = 20_000
_RANGE = struct.Struct("<QQ")  # address, size
# RV64GC, the parts of it that compilers name on their own, and hints.
_EXTENSIONS = {*"imafdc", "zicsr", "zifencei", "zicntr", "zihpm", "zihintpause"}
_EXTENSIONS |= {"zmmul", "zaamo", "zalrsc", "zca", "zcd", "zihintntl"}


class CachedMemory:
    """RAM that the core may hold lines of. The harness takes them back before each access."""

    def __init__(self, ram: GuestMemory, harness: socket.socket) -> None:
        self._ram, self._harness = ram, harness
        self._replies_owed = 0

    def read(self, address: int, into: memoryview) -> None:
        self._take_back(address, len(into))
        self._ram.read(address, into)

    def write(self, address: int, content: memoryview) -> None:
        self._take_back(address, len(content))
        self._ram.write(address, content)

    def _take_back(self, address: int, size: int) -> None:
        self._harness.sendall(_RANGE.pack(address, size))
        self._replies_owed += 1
        while self._replies_owed:  # Ctrl-C may have cut an earlier request short
            if not self._harness.recv(1):
                raise ConnectionResetError
            self._replies_owed -= 1


def runs_on_rtl(board: BoardSpec, boot: BootFlags) -> bool:
    return board.rtl is not None and uses_own_machine(boot)


def check_extensions(built_for: Iterable[str]) -> None:
    """The trap handler may have such an instruction too, and could then report nothing."""
    if lacking := [name for name in built_for if name not in _EXTENSIONS]:
        raise InputError(
            f"the image is built for {lacking[0]}, but Rocket's RTL has only RV64GC; "
            "compile without the --mcpu, --vlen or feature of the board that adds it"
        )


def is_long(board: BoardSpec, boot: BootFlags, macs: int) -> bool:
    """Whether so many multiply-accumulates are more than anyone would expect to wait for."""
    return runs_on_rtl(board, boot) and macs > LONG_SECONDS * _MACS_PER_SECOND


def note_if_long(
    board: BoardSpec, boot: BootFlags, macs: int, progress: Progress, work: str = "This run"
) -> None:
    if not is_long(board, boot, macs):
        return
    minutes = macs / _MACS_PER_SECOND / 60
    wait = f"{minutes:.0f} minutes" if minutes < 120 else f"{minutes / 60:,.0f} hours"
    progress.note(
        f"{work} will take roughly {wait} on Rocket's RTL, for {macs:,} multiply-accumulates. "
        "`export --kernel` runs one kernel, and `inspect --estimate` runs nothing."
    )
