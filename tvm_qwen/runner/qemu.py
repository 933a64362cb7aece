"""Finds QEMU, and joins it to the runner."""

import os
import re
import shutil
import subprocess

from tvm_qwen.runner.faults import GuestError
from tvm_qwen.system.errors import InputError, TvmQwenError, os_errors
from tvm_qwen.system.process import supervised

PROGRAM = "qemu-system-riscv64"


def find_qemu(qemu: str | os.PathLike[str] | None = None) -> str:
    """The program that --qemu names, or else the one on the PATH."""
    if found := shutil.which(os.fspath(qemu or PROGRAM)):
        return found
    if qemu:
        raise InputError(f"--qemu {qemu}: there is no such program")
    raise TvmQwenError(
        f"{PROGRAM} was not found; install it (on Debian and Ubuntu, "
        "`sudo apt install qemu-system-riscv`, or `qemu-system-misc` on older releases), "
        "or give its path with --qemu"
    )


def qemu_version(program: str, timeout: float | None = None) -> tuple[int, ...]:
    """Such as (7, 2, 22), or () if the program does not say."""
    with supervised(
        [program, "--version"], stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    ) as run:
        try:
            banner = run.communicate(timeout=timeout)[0]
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
