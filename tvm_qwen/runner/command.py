"""The user's --machine command. A package gives it two paths and two numbers, and no more."""

import re
import shlex
import shutil

from tvm_qwen.package.metadata import IMAGE, WEIGHTS
from tvm_qwen.package.package import Package
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.escaping import one_line

_SHELL_WORDS = re.compile(r"\|\|?|&&?|;|[0-9]?[<>].*")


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
    """Fills in {elf}, {ram_file}, {harts} and {ram_mib}."""
    values = {
        "{elf}": str(package.path.absolute() / IMAGE),
        "{ram_file}": str(package.path.absolute() / WEIGHTS),
        "{harts}": str(package.board.first_hart + package.harts),
        "{ram_mib}": str(-(-package.memory_map.ram.size // 2**20)),
    }
    names = re.compile("|".join(map(re.escape, values)))
    return [names.sub(lambda name: values[name[0]], word) for word in split_command(template)]
