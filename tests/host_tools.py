"""The compilers, make and QEMU, as the tests here call them."""

import shutil
import subprocess
from pathlib import Path

import pytest
import ziglang

from child_processes import script
from tvm_qwen.system import resources

ZIG = f"{Path(ziglang.__file__).with_name('zig')} cc"
GCC = "riscv64-unknown-elf-gcc"


def make_run(project, cc, *variables):
    if not shutil.which(cc.split()[0]):
        pytest.skip(f"needs {cc}")
    command = ["make", "--silent", "--no-print-directory", "run", f"CC={cc}", *variables]
    run = subprocess.run(
        command,
        cwd=project,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=120,
        check=False,
    )
    return run.returncode, run.stdout or run.stderr


def qemu_claiming(folder, version, before=""):
    """The installed QEMU under another version's number, after the shell code `before`."""
    banner = f'[ "$1" = --version ] && echo "QEMU emulator version {version} (a test)" && exit'
    return script(folder / f"qemu-{version}", f'{banner}\n{before}\nexec qemu-system-riscv64 "$@"')


def changed_board(folder, old, new):
    """A copy of qemu-virt with one change to its board.toml."""
    board = shutil.copytree(resources.folder("board") / "qemu_virt", folder / "board")
    text = (board / "board.toml").read_text()
    assert old in text
    (board / "board.toml").write_text(text.replace(old, new))
    return board
