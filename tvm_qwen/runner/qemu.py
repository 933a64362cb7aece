"""Finds QEMU, joins it to the runner, and places its threads."""

import contextlib
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tvm_qwen.runner.faults import GuestError
from tvm_qwen.system.errors import InputError, TvmQwenError, os_errors
from tvm_qwen.system.process import run_to_end

PROGRAM = "qemu-system-riscv64"
USER_MODE = "qemu-riscv64"
_DEBIAN_PACKAGES = {
    PROGRAM: "`sudo apt install qemu-system-riscv`, or `qemu-system-misc` on older releases",
    USER_MODE: "`sudo apt install qemu-user`",
}

# QEMU 11.2 always names its threads, and rejects the option. Its early builds say 11.1.50.
_FIRST_QEMU_WITHOUT_DEBUG_THREADS = (11, 1, 50)


def find_qemu(qemu: str | os.PathLike[str] | None = None, usual: str = PROGRAM) -> str:
    """The program that --qemu names, or else the one on the PATH."""
    if found := shutil.which(os.fspath(qemu or usual)):
        return found
    if qemu:
        raise InputError(f"--qemu {qemu}: there is no such program")
    raise TvmQwenError(
        f"{usual} was not found; install it (on Debian and Ubuntu, {_DEBIAN_PACKAGES[usual]}), "
        "or give its path with --qemu"
    )


def find_user_mode(qemu: str | os.PathLike[str] | None = None) -> str | None:
    """What runs a RISC-V Linux program. None if this machine can, and --qemu names nothing."""
    if not qemu and (sys.platform, platform.machine()) == ("linux", "riscv64"):
        return None
    if qemu and "-system-" in Path(qemu).name:
        raise InputError(f"--qemu {qemu} emulates a whole board; for Linux, give {USER_MODE}")
    return find_qemu(qemu, USER_MODE)


def qemu_version(program: str, timeout: float | None = None) -> tuple[int, ...]:
    """Such as (7, 2, 22), or () if the program does not say."""
    try:
        banner = run_to_end([program, "--version"], b"", timeout, stderr=subprocess.STDOUT).stdout
    except subprocess.TimeoutExpired:
        raise GuestError(
            f"the run timed out after {timeout:g} s before the guest had booted"
        ) from None
    found = re.search(rb"version (\d+(\.\d+)+)", banner)
    return tuple(map(int, found[1].split(b"."))) if found else ()


def channel_arguments(serial: int, memory: int, gdb: int | None) -> list[str]:
    """The options that join QEMU to two inherited sockets, and to a debugger if one is wanted."""
    arguments = [
        *("-chardev", f"socket,id=serial,fd={serial}", "-serial", "chardev:serial"),
        *("-chardev", f"socket,id=memory,fd={memory}"),
        *("-object", "qtest,id=qtest,chardev=memory,log=none"),
    ]
    return arguments if gdb is None else [*arguments, "-gdb", f"tcp:127.0.0.1:{gdb}", "-S"]


def qemu_version_text(qemu: str | os.PathLike[str] | None) -> str:
    program = find_qemu(qemu)
    with os_errors(f"cannot run {program}", TvmQwenError):
        return ".".join(map(str, qemu_version(program))) or "unknown"


def naming_arguments(version: tuple[int, ...]) -> list[str]:
    """Makes QEMU name its threads, so that the harts' can be found."""
    must_ask = () < version < _FIRST_QEMU_WITHOUT_DEBUG_THREADS
    return ["-name", "tvm-qwen,debug-threads=on" if must_ask else "tvm-qwen"]


def spread_harts(pid: int, first_hart: int, harts: int, *, one_each: bool = False) -> None:
    """Deals the allowed cores out among the harts, where there are enough and the system can.

    Linux often wakes a sleeping hart on the core of the one that rang it, and takes tens of
    milliseconds to move it, which is as long as a whole kernel.
    With `one_each`, guests that take turns run on the very same cores, and so meet the same noise.
    """
    if not hasattr(os, "sched_setaffinity") or (harts == 1 and not one_each):
        return
    with contextlib.suppress(OSError):
        cores = sorted(os.sched_getaffinity(pid))
        if harts > len(cores):
            return
        if one_each:
            cores = cores[-harts:]
        for thread in Path(f"/proc/{pid}/task").iterdir():
            if named := re.match(r"CPU (\d+)/", (thread / "comm").read_text()):
                hart = int(named[1]) - first_hart
                if 0 <= hart < harts:
                    os.sched_setaffinity(int(thread.name), cores[hart::harts])
