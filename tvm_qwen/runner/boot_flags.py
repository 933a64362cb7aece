"""What a user may say about any boot."""

import os
import re
import shlex
import shutil
from functools import partial
from typing import Annotated, TypedDict

from tvm_qwen.package.metadata import IMAGE, WEIGHTS
from tvm_qwen.package.package import Package
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.options import POSITIVE, Option, Range, check_options, keywords_of
from tvm_qwen.system.text import one_line

DEFAULT_BAUD = 115_200

_SHELL_WORDS = re.compile(r"\|\|?|&&?|;|[0-9]?[<>].*")


_booting = partial(Option, group="booting")


class MachineFlags(TypedDict, total=False):
    """The keyword arguments of every function that boots a package."""

    qemu: Annotated[
        str | os.PathLike[str] | None,
        _booting("default: qemu-system-riscv64, or qemu-riscv64 for Linux", "PATH"),
    ]
    machine: Annotated[
        str | None, _booting("a program whose input and output are the UART", '"COMMAND {elf}"')
    ]
    memory_delay: Annotated[
        int | None,
        _booting("that RAM adds to each access on RTL (default: 0)", "CYCLES", Range(0, 100_000)),
    ]
    timeout: Annotated[float | None, _booting("for the boot and each request", "SECONDS", POSITIVE)]
    # Prints the machine's command line, its text and the guest's frames on standard error.
    verbose: bool


class BootFlags(MachineFlags, total=False):
    """A function that needs only one image can also reach a guest that is already up."""

    serial: Annotated[
        str | os.PathLike[str] | None,
        _booting("a device or pty whose guest already runs model.elf", "PORT"),
    ]
    baud: Annotated[int | None, _booting(f"of --serial (default: {DEFAULT_BAUD})", "N", Range(1))]


def check_boot_flags(
    boot: BootFlags,
    *,
    gdb: int | None = None,
    count_instructions: bool = False,
    count_cycles: bool = False,
) -> None:
    """Refuses what cannot work, and is quick enough to do so before a model is compiled."""
    check_options(BootFlags, boot)
    if unknown := boot.keys() - keywords_of(BootFlags):
        raise TypeError(f"unexpected keyword argument {min(unknown)!r}")
    if boot.get("baud") is not None and boot.get("serial") is None:
        raise InputError("--baud is the rate of a --serial PORT; give that too")
    given = [f"--{name}" for name in ("qemu", "machine", "serial") if boot.get(name) is not None]
    if len(given) > 1:
        raise InputError(f"{' and '.join(given)} each say where the guest runs; give one")
    if (command := boot.get("machine")) is not None:
        split_command(command)
    if gdb is not None and not uses_own_machine(boot):
        raise InputError(f"--gdb needs the QEMU that tvm-qwen starts, so not {given[0]}")
    if count_instructions and count_cycles:
        raise InputError("a run counts one thing; give --count-instructions or --count-cycles")


def uses_own_machine(boot: BootFlags) -> bool:
    """Whether the runner chooses the machine: QEMU, or this one for the host board."""
    return boot.get("machine") is None and boot.get("serial") is None


def split_command(template: str) -> list[str]:
    """The words of a command that can be started. They are quoted as for a shell, but none runs."""
    try:
        words = shlex.split(template)
    except ValueError as error:
        raise InputError(f"--machine {one_line(template)}: {str(error).lower()}") from None
    if not words:
        raise InputError('--machine is empty; give a command such as "spike {elf}"')
    if operator := next(filter(_SHELL_WORDS.fullmatch, words), None):
        raise InputError(
            f"--machine is not run by a shell, so it cannot have {one_line(operator)}; "
            "put that in a script"
        )
    if "{elf}" not in words[0] and not shutil.which(words[0]):
        raise InputError(f"--machine {one_line(words[0])}: there is no such program")
    return words


def command_for(template: str, package: Package) -> list[str]:
    """Fills in its own files and some numbers, which is all that a package may give."""
    memory_map, weights = package.memory_map, package.metadata.weights_file
    ram = memory_map.qemu_ram if package.board.qemu else memory_map.ram
    values = {
        "{elf}": str(package.path.absolute() / IMAGE),
        "{ram_file}": str(package.path.absolute() / WEIGHTS),
        "{harts}": str(package.board.first_hart + package.harts),
        "{ram_mib}": str(-(-ram.size // 2**20)),
        "{weights_file}": str(package.path.absolute() / weights.name),
        "{weights_address}": hex(weights.address),
    }
    names = re.compile("|".join(map(re.escape, values)))
    return [names.sub(lambda name: values[name[0]], word) for word in split_command(template)]
