"""Starts the process that a package runs in: QEMU, or for the host board the image itself."""

import contextlib
import os
import re
import socket
import subprocess
import tempfile
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from tvm_qwen.package import native_images
from tvm_qwen.package.boot_options import device_tree_clash, machine_arguments, qemu_of
from tvm_qwen.package.checksum import copy_sparse
from tvm_qwen.package.metadata import IMAGE, WEIGHTS
from tvm_qwen.package.package import Package
from tvm_qwen.package.qemu_cpu import cpu_arguments, cpu_switches, extensions_in
from tvm_qwen.runner.memory import FileMemory, GuestMemory, QtestMemory
from tvm_qwen.runner.placement import naming_arguments
from tvm_qwen.runner.qemu import channel_arguments, find_qemu, qemu_version
from tvm_qwen.system.errors import InputError, TvmQwenError
from tvm_qwen.system.escaping import one_line
from tvm_qwen.system.host_limits import usable_memory
from tvm_qwen.system.process import describe_exit, supervised
from tvm_qwen.system.text import size_text
from tvm_qwen.target.device_tree import placement_in

_LOG_BYTES = 4096
_MEMORY_ACCESS_SECONDS = 60
_VERSION_SECONDS = 120
_FIRST_QEMU_TO_MAP_READ_ONLY_FILES = (8, 2)


@dataclass(frozen=True)
class Machine:
    """A running process, and the ways to reach the guest inside it."""

    name: str
    command: list[str]
    process: subprocess.Popen[bytes]
    serial: socket.socket
    memory: GuestMemory
    log_file: IO[bytes]
    # What the CPU was asked for, such as "zba=on", and the extension that needs it.
    switches: Mapping[str, str] = field(default_factory=dict)

    def log(self) -> str:
        """The start of what the process has printed, which is where the cause of a failure is."""
        text = os.pread(self.log_file.fileno(), _LOG_BYTES, 0).decode(errors="replace")
        return "\n".join(map(one_line, text.strip().splitlines()))

    def lacking_extension(self) -> str | None:
        """The extension that QEMU would not start with, if that is why it has ended."""
        refused = re.search(r"can't apply global \S*riscv-cpu\.(\w+=\w+):", self.log())
        return self.switches.get(refused[1]) if refused else None

    def exit_text(self) -> str:
        """How the process ended, once its sockets say that it has."""
        try:
            return f"{self.name} {describe_exit(self.process.wait(timeout=2))}"
        except subprocess.TimeoutExpired:
            return f"{self.name} stopped answering"


def start_machine(
    cleanup: contextlib.ExitStack,
    package: Package,
    *,
    qemu: str | os.PathLike[str] | None,
    timeout: float | None,
    gdb: int | None,
    count_instructions: bool,
) -> Machine:
    """Starts a machine that lasts until `cleanup` closes."""
    needed, available = package.memory_map.used_bytes, usable_memory()
    if needed > available:
        raise TvmQwenError(
            f"{package.path} needs {size_text(needed)} of memory, but this machine allows "
            f"{size_text(available)}; compile it with smaller shapes, a lower --max-length "
            "or --numerics int8"
        )
    try:
        if package.board.isa != "host":
            return _start_qemu(cleanup, package, find_qemu(qemu), timeout, gdb, count_instructions)
        if gdb is not None or count_instructions:
            raise InputError("--gdb and counting instructions need QEMU, not the host board")
        return _start_native(cleanup, package)
    except OSError as error:
        raise TvmQwenError(
            f"cannot start {error.filename or 'the guest'}: {error.strerror}"
        ) from None


def _start_qemu(
    cleanup: contextlib.ExitStack,
    package: Package,
    qemu: str,
    timeout: float | None,
    gdb: int | None,
    count: bool,
) -> Machine:
    if gdb is not None and not 0 < gdb < 65536:
        raise InputError(f"--gdb {gdb}: give a port from 1 to 65535")
    folder, names = package.path.absolute(), qemu_of(package.board)
    version = qemu_version(qemu, min(timeout or _VERSION_SECONDS, _VERSION_SECONDS))
    if clash := device_tree_clash(package.memory_map, placement_in(version)):
        raise InputError(f"{package.path}: QEMU {'.'.join(map(str, version)) or qemu} {clash}")
    features = (*package.metadata.cpu_features, *extensions_in((folder / IMAGE).read_bytes()))
    switches = cpu_switches(features, package.vlen, version)

    serial, their_serial = map(cleanup.enter_context, socket.socketpair())
    memory, their_memory = map(cleanup.enter_context, socket.socketpair())
    memory.settimeout(min(timeout or _MEMORY_ACCESS_SECONDS, _MEMORY_ACCESS_SECONDS))
    inherited = [their_serial.fileno(), their_memory.fileno()]

    # A private mapping keeps the guest's stores out of the package. Older versions of QEMU open
    # the file for writing all the same, so they get a copy of one that is read-only.
    ram, ram_options = str(folder / WEIGHTS), "share=off,reserve=off"
    if not os.access(ram, os.W_OK, effective_ids=True):
        if version >= _FIRST_QEMU_TO_MAP_READ_ONLY_FILES:
            ram_options += ",readonly=on,rom=off"
        else:
            inherited.append(_copy_of_ram(cleanup, folder))
            ram, ram_options = f"/dev/fd/{inherited[-1]}", "share=on"

    image = str(folder / IMAGE)
    command = [
        qemu,
        *machine_arguments(package.metadata, image, ram, ram_options, count_instructions=count),
        *cpu_arguments(names, switches),
        *naming_arguments(version),
        *channel_arguments(their_serial.fileno(), their_memory.fileno(), gdb),
    ]
    log = _nameless_file(cleanup)
    process = cleanup.enter_context(supervised(command, pass_fds=inherited, stdout=log, stderr=log))
    their_serial.close()
    their_memory.close()
    return Machine("QEMU", command, process, serial, QtestMemory(memory), log, switches)


def _start_native(cleanup: contextlib.ExitStack, package: Package) -> Machine:
    folder = package.path.absolute()
    if not native_images.was_built_here(folder / IMAGE):
        raise InputError(
            f"{package.path / IMAGE} is a native program that was not compiled by this user on "
            "this machine, so it will not be run; compile the model again with --target host"
        )
    serial, theirs = map(cleanup.enter_context, socket.socketpair())
    ram, log = _copy_of_ram(cleanup, folder), _nameless_file(cleanup)
    command = [str(folder / IMAGE), "shared", f"/dev/fd/{ram}"]
    process = cleanup.enter_context(
        supervised(command, pass_fds=[ram], stdin=theirs, stdout=theirs, stderr=log)
    )
    theirs.close()
    memory = FileMemory(ram, package.memory_map.ram.address)
    return Machine("the host image", command, process, serial, memory, log)


def _copy_of_ram(cleanup: contextlib.ExitStack, folder: Path) -> int:
    descriptor = _nameless_file(cleanup).fileno()
    copy_sparse(folder / WEIGHTS, descriptor)
    return descriptor


def _nameless_file(cleanup: contextlib.ExitStack) -> IO[bytes]:
    """A file that nothing can leave behind, and that needs no disk where the system allows."""
    if hasattr(os, "memfd_create"):
        return cleanup.enter_context(os.fdopen(os.memfd_create("tvm-qwen"), "r+b"))
    return cleanup.enter_context(tempfile.TemporaryFile())
