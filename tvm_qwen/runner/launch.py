"""Starts the machine for a package: QEMU, a process of this machine, or one of the user's."""

import contextlib
import os
import re
import signal
import socket
import subprocess
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import IO

from tvm_qwen.package import native_images
from tvm_qwen.package.checksum import copy_sparse
from tvm_qwen.package.metadata import IMAGE, WEIGHTS
from tvm_qwen.package.package import Package
from tvm_qwen.package.qemu import (
    cpu_arguments,
    cpu_switches,
    extensions_in,
    machine_arguments,
    memory_clash,
    qemu_of,
    user_mode_arguments,
)
from tvm_qwen.runner.boot_flags import DEFAULT_BAUD, BootFlags, command_for, uses_own_machine
from tvm_qwen.runner.cycles import (
    COUNTER,
    CycleSource,
    check_can_count,
    model_source,
    modelled,
    traced_instructions,
)
from tvm_qwen.runner.machine import Machine, ProcessMachine, SerialPort
from tvm_qwen.runner.memory import FileMemory, QtestMemory
from tvm_qwen.runner.qemu import (
    channel_arguments,
    find_qemu,
    find_user_mode,
    naming_arguments,
    qemu_version,
    qemu_version_text,
)
from tvm_qwen.runner.rtl import LONG_SECONDS, CachedMemory, check_extensions, runs_on_rtl
from tvm_qwen.system.errors import InputError, TvmQwenError
from tvm_qwen.system.host_limits import usable_memory
from tvm_qwen.system.process import supervised
from tvm_qwen.system.progress import Progress
from tvm_qwen.system.resources import version_of
from tvm_qwen.system.text import counted, one_line, size_text
from tvm_qwen.target.board import BoardSpec
from tvm_qwen.target.memory_map import placement_in
from tvm_qwen.target.simulator import VERILOG_LIBRARY, lacking_memory, simulator
from tvm_qwen.timing.plugin import plugin_arguments

_MEMORY_ACCESS_SECONDS = 60
_VERSION_SECONDS = 120
_FIRST_QEMU_TO_MAP_READ_ONLY_FILES = (8, 2)


class Launch(BootFlags):
    """All that is asked of one boot."""

    gdb: int | None
    count_instructions: bool
    count_cycles: bool


@dataclass(frozen=True)
class Launcher:
    """One way to get a package running."""

    start: Callable[[contextlib.ExitStack, Package, Launch], Machine]
    # What a report says that the guest ran on.
    tools: Callable[[BootFlags], dict[str, str]] = lambda boot: {}
    # Finds or builds the program that it needs, so that a lack is known before any long work.
    prepare: Callable[[BootFlags, Progress], object] = lambda boot, progress: None
    # Whether it can hold the guest for a debugger.
    debugs: bool = False
    # Where its cycles would come from, for a core and a vector length.
    cycle_source: Callable[[BootFlags, str | None, int | None], CycleSource] = lambda *_: COUNTER


def launcher_for(board: BoardSpec, boot: BootFlags) -> Launcher:
    """The one that the user asks for, or else the platform's own."""
    asked = (name for name in ("machine", "serial") if boot.get(name) is not None)
    if boot.get("memory_delay") is not None and not runs_on_rtl(board, boot):
        raise InputError("--memory-delay is for the RTL that tvm-qwen starts for --target rocket")
    if board.rtl and boot.get("qemu") is not None:
        raise InputError(f"--qemu cannot run the {board.name} board, which is RTL; leave it out")
    return LAUNCHERS[next(asked, "rtl" if board.rtl else board.platform.launcher)]


def start_machine(
    cleanup: contextlib.ExitStack, package: Package, launch: Launch, progress: Progress
) -> Machine:
    """Starts or opens a machine that lasts until `cleanup` closes."""
    launcher = launcher_for(package.board, launch)
    if uses_own_machine(launch):
        _check_memory(package)
    elif not package.metadata.image_id:
        raise InputError(
            f"{package.path} is from a version that runs only on the QEMU that tvm-qwen starts; "
            f"compile the model again for {'--machine' if launch.get('machine') else '--serial'}"
        )
    board = package.board
    if launch["gdb"] is not None and not launcher.debugs:
        raise InputError(f"--gdb needs QEMU's emulation of a board, not the {board.name} board")
    if (launch["count_instructions"] or launch["count_cycles"]) and not board.is_riscv:
        raise InputError(f"counting needs QEMU or a bare-metal core, not the {board.name} board")
    if launch["count_cycles"]:
        check_can_count(package, "cycles")
    elif launch["count_instructions"] and counts_by_hart(package, launch):
        check_can_count(package, "the instructions of several harts on your machine")
    launcher.prepare(launch, progress)
    try:
        return launcher.start(cleanup, package, launch)
    except OSError as error:
        raise TvmQwenError(
            f"cannot start {error.filename or 'the guest'}: {error.strerror}"
        ) from None


def counts_by_hart(package: Package, boot: BootFlags) -> bool:
    """Our QEMU has one count of instructions. On a chip, the lead sees only its own."""
    return package.harts > 1 and not uses_own_machine(boot)


def _check_memory(package: Package) -> None:
    needed, available = package.memory_map.used_bytes, usable_memory()
    if needed > available:
        raise TvmQwenError(
            f"{package.path} needs {size_text(needed)} of memory, but this machine allows "
            f"{size_text(available)}; compile it with smaller shapes, a lower --max-length "
            "or --numerics int8"
        )


def _open_port(cleanup: contextlib.ExitStack, package: Package, launch: Launch) -> Machine:
    return SerialPort(
        cleanup, package, os.fspath(launch["serial"] or ""), launch.get("baud") or DEFAULT_BAUD
    )


def _start_command(cleanup: contextlib.ExitStack, package: Package, launch: Launch) -> Machine:
    _check_image_is_ours(package)
    template = launch["machine"] or ""
    command, log = command_for(template, package), _nameless_file(cleanup)
    process = cleanup.enter_context(
        supervised(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log)
    )
    assert process.stdin
    assert process.stdout
    line = process.stdout.fileno(), process.stdin.fileno()
    machine = ProcessMachine(f"--machine {one_line(command[0])}", line, command, process, log)
    ram, hint = package.memory_map.ram, "" if "{elf}" in template else ", which it does not name"
    others = "".join(f", {memory}" for memory in package.memory_map.memories)
    machine.checklist = (
        f"check that the command boots {{elf}}{hint}, on a {package.board.name} with "
        f"{size_text(ram.size)} of RAM at {ram.address:#x}{others}, and that its standard input "
        "and output are the UART; -v shows what it prints"
    )
    return machine


def _start_qemu(cleanup: contextlib.ExitStack, package: Package, launch: Launch) -> Machine:
    qemu, timeout = find_qemu(launch.get("qemu")), launch.get("timeout")
    gdb, count = launch["gdb"], launch["count_instructions"]
    folder, names = package.path.absolute(), qemu_of(package.board)
    version, features = _version_of(qemu, launch), _features_of(package)
    if clash := memory_clash(package.metadata, placement_in(version)):
        raise InputError(f"{package.path}: QEMU {'.'.join(map(str, version)) or qemu} {clash}")
    switches = cpu_switches(features, package.vlen, version)

    serial, their_serial = map(cleanup.enter_context, socket.socketpair())
    memory, their_memory = map(cleanup.enter_context, socket.socketpair())
    memory.settimeout(min(timeout or _MEMORY_ACCESS_SECONDS, _MEMORY_ACCESS_SECONDS))
    inherited = [their_serial.fileno(), their_memory.fileno()]

    # A private mapping keeps the guest's stores out of the package. Older versions of QEMU open
    # the file for writing all the same, so they get a copy of one that is read-only.
    ram, ram_options = str(folder / WEIGHTS), "share=off,reserve=off"
    size = package.memory_map.qemu_ram.size
    is_writable = os.access(ram, os.W_OK, effective_ids=True)
    can_map = is_writable or version >= _FIRST_QEMU_TO_MAP_READ_ONLY_FILES
    if size > package.memory_map.ram.size or not can_map:
        inherited.append(_copy_of_ram(cleanup, folder, size))
        ram, ram_options = f"/dev/fd/{inherited[-1]}", "share=on"
    elif not is_writable:
        ram_options += ",readonly=on,rom=off"

    cycle_source, plugin = COUNTER, []
    if launch["count_cycles"]:
        blocks = _nameless_file(cleanup)
        inherited.append(blocks.fileno())
        cycle_source = modelled(package, features, blocks)
        plugin = plugin_arguments(version, Path(f"/dev/fd/{blocks.fileno()}"))

    image = str(folder / IMAGE)
    command = [
        qemu,
        *machine_arguments(
            package.metadata, image, ram, ram_options, folder=folder, count_instructions=count
        ),
        *cpu_arguments(names, switches),
        *naming_arguments(version),
        *plugin,
        *channel_arguments(their_serial.fileno(), their_memory.fileno(), gdb),
    ]
    log = _nameless_file(cleanup)
    process = cleanup.enter_context(supervised(command, pass_fds=inherited, stdout=log, stderr=log))
    their_serial.close()
    their_memory.close()

    diagnose = partial(_qemu_diagnosis, package, qemu, switches)
    line = serial.fileno(), serial.fileno()
    machine = ProcessMachine("QEMU", line, command, process, log, QtestMemory(memory), diagnose)
    machine.cycle_source = cycle_source
    return machine


def _version_of(qemu: str, launch: Launch) -> tuple[int, ...]:
    return qemu_version(qemu, min(launch.get("timeout") or _VERSION_SECONDS, _VERSION_SECONDS))


def _features_of(package: Package) -> tuple[str, ...]:
    image = (package.path.absolute() / IMAGE).read_bytes()
    return (*package.metadata.cpu_features, *extensions_in(image))


def _qemu_diagnosis(
    package: Package, qemu: str, switches: dict[str, str], ending: str, printed: str
) -> str | None:
    if re.search(r"load plugin|option 'plugin'|-plugin\b", printed):
        return (
            f"{qemu} cannot load the plugin that counts ({one_line(printed)}); "
            "give --qemu one that was built with plugins, which a static QEMU never is"
        )
    refused = re.search(r"can't apply global \S*riscv-cpu\.(\w+=\w+):", printed)
    if not (extension := refused and switches.get(refused[1])):
        return None
    return (
        f"{package.path} was built for the extension {extension}{_origin(package)}, which the "
        f"CPU of {package.board.name} lacks in this QEMU; compile it without that, or use "
        "another board or a newer QEMU"
    )


def _check_image_is_ours(package: Package) -> None:
    is_confined = not package.board.platform.is_hosted
    if not (is_confined or native_images.was_built_here(package.path.absolute() / IMAGE)):
        raise InputError(
            f"{package.path / IMAGE} is a native program that was not compiled by this user on "
            "this machine, so it will not be run; compile the model again here"
        )


def _start_process(
    cleanup: contextlib.ExitStack,
    package: Package,
    name: str,
    diagnose: Callable[[str, str], str | None],
    emulator: Sequence[str] = (),
    inherited: Sequence[int] = (),
) -> ProcessMachine:
    """Runs a hosted image over a copy of its RAM, which the runner shares."""
    _check_image_is_ours(package)
    folder = package.path.absolute()
    serial, theirs = map(cleanup.enter_context, socket.socketpair())
    ram, log = _copy_of_ram(cleanup, folder), _nameless_file(cleanup)
    command = [*emulator, str(folder / IMAGE), "shared", f"/dev/fd/{ram}"]
    process = cleanup.enter_context(
        supervised(command, pass_fds=[ram, *inherited], stdin=theirs, stdout=theirs, stderr=log)
    )
    theirs.close()
    memory, line = (
        FileMemory(ram, package.memory_map.ram.address),
        (serial.fileno(), serial.fileno()),
    )
    return ProcessMachine(name, line, command, process, log, memory, diagnose)


def _start_native(cleanup: contextlib.ExitStack, package: Package, launch: Launch) -> Machine:
    def diagnose(ending: str, printed: str) -> str | None:
        if not (package.options.get("mcpu") and machine.process.returncode == -signal.SIGILL):
            return None
        origin = _origin(package)
        return f"{ending}: it was built for a CPU{origin} with instructions that this one lacks"

    machine = _start_process(cleanup, package, f"the {package.board.isa} image", diagnose)
    return machine


def _start_linux(cleanup: contextlib.ExitStack, package: Package, launch: Launch) -> Machine:
    if (qemu := find_user_mode(launch.get("qemu"))) is None:
        return _start_native(cleanup, package, launch)
    version, features = _version_of(qemu, launch), _features_of(package)
    switches, blocks = cpu_switches(features, package.vlen, version), _nameless_file(cleanup)
    emulator = [qemu, *user_mode_arguments(features, switches)]
    cycle_source = modelled(package, features, blocks) if launch["count_cycles"] else COUNTER
    if launch["count_cycles"] or launch["count_instructions"]:
        emulator += plugin_arguments(version, Path(f"/dev/fd/{blocks.fileno()}"))
    diagnose = partial(_qemu_diagnosis, package, qemu, switches)
    machine = _start_process(cleanup, package, "QEMU", diagnose, emulator, [blocks.fileno()])
    machine.cycle_source, machine.instruction_source = cycle_source, traced_instructions(blocks)
    return machine


def _linux_tools(boot: BootFlags) -> dict[str, str]:
    qemu = find_user_mode(boot.get("qemu"))
    return {"qemu": f"{qemu_version_text(qemu)} in user mode"} if qemu else {"machine": "Linux"}


def _start_rtl(cleanup: contextlib.ExitStack, package: Package, launch: Launch) -> Machine:
    folder, delay = package.path.absolute(), launch.get("memory_delay") or 0
    if lack := lacking_memory(package.memory_map):
        raise InputError(f"{package.path}: {lack}")
    check_extensions(extensions_in((folder / IMAGE).read_bytes()))
    serial, theirs = map(cleanup.enter_context, socket.socketpair())
    harness, host = map(cleanup.enter_context, socket.socketpair())
    ram = _copy_of_ram(cleanup, folder, package.memory_map.ram_and_above.size)
    log = _nameless_file(cleanup)
    command = [str(simulator()), str(folder / IMAGE), f"/dev/fd/{ram}"]
    if apart := package.metadata.weights_apart:
        command += ["--load", hex(apart.address), str(folder / apart.name)]
    command += ["--memory-delay", str(delay), "--host-socket", str(host.fileno())]
    process = cleanup.enter_context(
        supervised(command, pass_fds=[ram, host.fileno()], stdin=theirs, stdout=theirs, stderr=log)
    )
    theirs.close()
    host.close()
    file, line = FileMemory(ram, package.memory_map.ram.address), (serial.fileno(), serial.fileno())
    memory = CachedMemory(file, harness)
    machine = ProcessMachine("Rocket's simulator", line, command, process, log, memory)
    machine.memory_behind_caches, machine.boot_seconds = file, LONG_SECONDS
    remark = f"Cycles were counted on Rocket's RTL, with {counted(delay, 'cycle')} of memory delay."
    machine.cycle_source = replace(COUNTER, remark=remark)
    return machine


def _rtl_tools(boot: BootFlags) -> dict[str, str]:
    delay = counted(boot.get("memory_delay") or 0, "cycle")
    return {"machine": f"Rocket's RTL {version_of(VERILOG_LIBRARY)}, with {delay} of memory delay"}


LAUNCHERS = {
    "qemu": Launcher(
        _start_qemu,
        tools=lambda boot: {"qemu": qemu_version_text(boot.get("qemu"))},
        prepare=lambda boot, progress: find_qemu(boot.get("qemu")),
        debugs=True,
        cycle_source=lambda boot, *cpu: model_source(*cpu),
    ),
    "rtl": Launcher(_start_rtl, _rtl_tools, prepare=lambda boot, progress: simulator(progress)),
    "native": Launcher(_start_native),
    "linux": Launcher(
        _start_linux,
        _linux_tools,
        prepare=lambda boot, progress: find_user_mode(boot.get("qemu")),
        cycle_source=lambda boot, *cpu: (
            model_source(*cpu) if find_user_mode(boot.get("qemu")) else COUNTER
        ),
    ),
    "machine": Launcher(_start_command, tools=lambda boot: {"machine": str(boot["machine"])}),
    "serial": Launcher(_open_port, tools=lambda boot: {"serial": str(boot["serial"])}),
}


def _origin(package: Package) -> str:
    """The flags that chose the package's CPU, in brackets."""
    given = [f"--{n} {value}" for n in ("mcpu", "vlen") if (value := package.options.get(n))]
    return f" ({one_line(' '.join(given))})" if given else ""


def _copy_of_ram(cleanup: contextlib.ExitStack, folder: Path, size: int | None = None) -> int:
    """`size` makes it longer, to take in the memories above RAM."""
    descriptor = _nameless_file(cleanup).fileno()
    copy_sparse(folder / WEIGHTS, descriptor)
    if size:
        os.ftruncate(descriptor, size)
    return descriptor


def _nameless_file(cleanup: contextlib.ExitStack) -> IO[bytes]:
    """A file that nothing can leave behind, and that needs no disk where the system allows."""
    if hasattr(os, "memfd_create"):
        return cleanup.enter_context(os.fdopen(os.memfd_create("tvm-qwen"), "r+b"))
    return cleanup.enter_context(tempfile.TemporaryFile())
