"""What an image runs on, apart from its instruction set."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

Isa = Literal["riscv64", "host"]
# From reset in machine mode, as a supervisor-mode payload of firmware, or as a Linux process.
Boot = Literal["reset", "sbi", "linux"]
Dialect = Literal["zig", "clang", "gcc"]


@dataclass(frozen=True, kw_only=True)
class Words:
    """Options for the C compiler: those of every dialect, and then each one's own."""

    every: str = ""
    zig: str = ""
    clang: str = ""
    gcc: str = ""

    def of(self, dialect: Dialect) -> list[str]:
        return f"{self.every} {getattr(self, dialect)}".split()


@dataclass(frozen=True, kw_only=True)
class Platform:
    # An operating system loads the image, and gives it threads and standard streams. So RAM keeps
    # no room for code, there is no UART, and no emulated machine confines the image.
    is_hosted: bool
    # For compiling and linking alike, and what follows the objects when linking.
    flags: Words
    link_flags: Words
    # The folders and files of board/ that every board on it is built with. A later one's file wins.
    sources: tuple[str, ...] = ()
    # A row of runner.launch.LAUNCHERS.
    launcher: str
    # The file that QEMU boots before the image.
    firmware: str | None = None
    # An exported project's first choice of compiler, and its `make run` if that is not a boot.
    make_cc: str
    make_run: str | None = None


BARE_METAL = Platform(
    is_hosted=False,
    flags=Words(
        every="-mcmodel=medany -ffreestanding -fbuiltin -fno-pic -fno-stack-protector "
        "-fomit-frame-pointer",
        # A large frame touches each page on its way down, so that it cannot step over the guard.
        # clang's driver passes this on only for Linux, though its back end can do it anywhere.
        zig="-target riscv64-freestanding-none -Xclang -fstack-clash-protection",
        clang="--target=riscv64-unknown-elf -Xclang -fstack-clash-protection",
        gcc="-fstack-clash-protection",
    ),
    link_flags=Words(every="-nostdlib -static -T board/link.ld", clang="-fuse-ld=lld", gcc="-lgcc"),
    sources=("riscv64", "stack_check"),
    launcher="qemu",
    make_cc="riscv64-unknown-elf-gcc",
)
SBI = replace(
    BARE_METAL,
    flags=replace(BARE_METAL.flags, every=f"{BARE_METAL.flags.every} -DBOARD_SBI=1"),
    sources=(*BARE_METAL.sources, "sbi"),
    firmware="opensbi-riscv64-generic-fw_dynamic.bin",
)
HOST = Platform(
    is_hosted=True,
    flags=Words(every="-pthread"),
    link_flags=Words(every="-lm"),
    sources=("posix",),
    launcher="native",
    make_cc="cc",
    make_run="build/model.elf private weights.bin",
)
LINUX = Platform(
    is_hosted=True,
    flags=Words(
        every="-pthread -DBOARD_LINUX=1",
        zig="-target riscv64-linux-musl",
        clang="--target=riscv64-linux-gnu",
    ),
    link_flags=Words(every="-static -lm", clang="-fuse-ld=lld"),
    sources=(*HOST.sources, "riscv64_linux", "riscv64/riscv64.h", "riscv64/tq_emulate.c"),
    launcher="linux",
    make_cc="riscv64-linux-gnu-gcc",
    make_run=f"$(EMULATOR) {HOST.make_run}",
)

# By the `isa` and `boot` of board.toml.
PLATFORMS: Mapping[tuple[Isa, Boot], Platform] = {
    ("riscv64", "reset"): BARE_METAL,
    ("riscv64", "sbi"): SBI,
    ("riscv64", "linux"): LINUX,
    ("host", "reset"): HOST,
}
