"""The compiler options for a board, in the dialects of zig, clang and GCC."""

import re
from collections.abc import Collection, Sequence
from string import ascii_lowercase

from tvm_qwen.target.board import BoardSpec
from tvm_qwen.target.cpu import MATRIX_FEATURES, Cpu
from tvm_qwen.target.platforms import BARE_METAL, Dialect, Words

INCLUDE_FLAGS = ("-Icrt_runtime/include", "-Iboard", "-Isrc")

_EVERYWHERE = (
    "-std=gnu11",
    "-O2",
    "-g",
    "-Wall",
    "-Werror",
    # The numerics mode decides which operations fuse, and fmaf and sqrtf are single instructions.
    "-ffp-contract=off",
    "-fno-math-errno",
    # Arenas hold tensors of one type after another.
    "-fno-strict-aliasing",
    "-ffunction-sections",
    "-fdata-sections",
)
# A reduction sets its total in its first round, which GCC takes for a "maybe".
_QUIET = Words(zig="-fno-sanitize=all", gcc="-Wno-maybe-uninitialized")
# Only our own kernels use the vector unit, so all that reports a missing one runs without it.
_LLVM_SCALAR = "-fno-vectorize -fno-slp-vectorize -mno-implicit-float"
_NO_IMPLICIT_VECTORS = Words(
    zig=_LLVM_SCALAR, clang=_LLVM_SCALAR, gcc="-fno-tree-vectorize -mstringop-strategy=scalar"
)
# A table of addresses would need patching in a position-independent program.
_NO_TABLES = Words(every="-fno-jump-tables", gcc="-fno-tree-switch-conversion")
# Compilers lack these, or have only drafts. Our tiles spell out their encodings.
_UNNAMED = {"zig": ("zvqdotq",), "clang": ("zvqdotq",), "gcc": MATRIX_FEATURES}
_LETTER_ORDER = "mafdqcbvh"

# Each lets the compiler change a result's bits. GCC also takes --name for -fname.
_LOOSE_FLOATS = re.compile(
    r"(-f|--)(fast-math|unsafe-math-optimizations|associative-math|reciprocal-math"
    r"|finite-math-only|no-signed-zeros|no-honor-(nans|infinities|infinites)|approx-func"
    r"|single-precision-constant|fp-contract=(?!off).*|fp-model=(?!strict).*"
    r"|fp-eval-method=(?!source).*|denormal-fp-math(-f32)?=(?!ieee(,ieee)?$).*)"
    r"|-Ofast|--optimize=fast|-mfpmath=(?!sse$).*|-m(recip(=(?!none).*)?|daz-ftz|reassociate)"
    r"|-menable-(no-nans|no-infs|unsafe-fp-math)|--?enable-(unsafe|no-.*)-fp-math"
    r"|-cl-(fast-relaxed-math|unsafe-math-optimizations|finite-math-only|mad-enable"
    r"|no-signed-zeros|single-precision-constant|denorms-are-zero)"
)


def loosens_floats(option: str) -> bool:
    """Whether a compiler's option gives up IEEE 754, alone or in a list such as -Wp,A,B."""
    parts = option.split(",") if option.startswith("-W") else [option.removeprefix("-Xclang=")]
    return any(map(_LOOSE_FLOATS.fullmatch, parts))


def compile_flags(dialect: Dialect, board: BoardSpec, cpu: Cpu) -> list[str]:
    """For compiling and for linking alike."""
    return _flags_on(board.platform.flags, dialect, board, cpu)


def library_flags(dialect: Dialect, board: BoardSpec, cpu: Cpu) -> list[str]:
    """For code that links into firmware or a Linux program alike, at any address.

    An older linker cannot read a newer compiler's debug information.
    """
    platform = BARE_METAL.flags if board.is_riscv else Words(every="-fPIC -fno-stack-protector")
    return [*lenient(_flags_on(platform, dialect, board, cpu)), "-g0", *_NO_TABLES.of(dialect)]


def _flags_on(platform: Words, dialect: Dialect, board: BoardSpec, cpu: Cpu) -> list[str]:
    return [
        *(_riscv_flags if board.is_riscv else _native_flags)(dialect, cpu),
        *_emulation_flags(board, cpu),
        *_EVERYWHERE,
        *_QUIET.of(dialect),
        *platform.of(dialect),
        *(f"-DBOARD_{k}={v if v < 4096 else hex(v)}" for k, v in _macros(board).items()),
    ]


def _emulation_flags(board: BoardSpec, cpu: Cpu) -> list[str]:
    may_meet_qemu = board.qemu or board.platform.is_hosted
    if not (may_meet_qemu and cpu.vlen) or {*MATRIX_FEATURES}.isdisjoint(cpu.features):
        return []
    return [f"-DTQ_EMULATES_{name.upper()}={name in cpu.features:d}" for name in MATRIX_FEATURES]


def _native_flags(dialect: Dialect, cpu: Cpu) -> list[str]:
    if dialect == "zig":
        return [f"-mcpu={cpu.model or 'baseline'}"]
    return [f"-march={cpu.model}"] if cpu.model else []


def _riscv_flags(dialect: Dialect, cpu: Cpu) -> list[str]:
    flags = ["-mabi=lp64d"]
    if cpu.vlen:
        flags += [f"-DTQ_VLEN={cpu.vlen}", *_NO_IMPLICIT_VECTORS.of(dialect)]
    features = [name for name in cpu.features if name not in _UNNAMED[dialect]]
    if dialect == "zig":
        mcpu = "+".join([cpu.model or "generic_rv64", *features])
        mcpu = "-".join([mcpu, *cpu.removed])
        # zig takes -mtune for -mcpu, and would add the core's extensions.
        tune = ["-Xclang=-tune-cpu", f"-Xclang={cpu.tune}"] if cpu.tune else []
        return [f"-mcpu={mcpu}", *tune, *flags]
    # Here -march alone decides the extensions, and a core only the tuning.
    if (core := cpu.tune or cpu.model) not in (None, "generic_rv64", "baseline_rv64"):
        flags.append(f"-mtune={core}".replace("_", "-"))
    singles = {name for name in cpu.features if len(name) == 1} - {"i"}
    letters = "".join(sorted(singles, key=(_LETTER_ORDER + ascii_lowercase).index))
    named = sorted((f for f in features if len(f) > 1), key=lambda f: (f[:2] != "zi", f))
    return ["-march=" + "_".join([f"rv64i{letters}", *named]), *flags]


def stack_check_flags(dialect: Dialect, files: Collection[str]) -> list[str]:
    """Has each function call tq_stack_check.S, if that is among the `files` of the build."""
    if not any(name.endswith("tq_stack_check.S") for name in files):
        return []
    return ["-DTQ_CHECKS_STACK", "-p" if dialect == "gcc" else "-finstrument-function-entry-bare"]


def lenient(flags: Sequence[str]) -> list[str]:
    """For a user's code, where a warning is no error unless their own options say so."""
    first = flags.index("-Werror")
    return [*flags[:first], *flags[first + 1 :]]


def _macros(board: BoardSpec) -> dict[str, int]:
    """What the board's C knows of board.toml."""
    macros = {} if board.platform.is_hosted else {"FIRST_HART": board.first_hart}
    optional = {
        "PAGING": board.paging,
        "FIRMWARE_BYTES": board.ram.firmware_bytes,
        "UART_DIVISOR": board.uart and board.uart.divisor,
    }
    macros |= {
        name: int(value) for name, value in optional.items() if isinstance(value, int) and value
    }
    if uart := board.uart:
        macros |= {"UART": uart.address, "UART_STRIDE": uart.stride, "UART_WIDTH": uart.width}
        if line := uart.interrupt:
            macros |= {
                "PLIC": line.plic,
                "UART_INTERRUPT": line.source,
                "LEAD_PLIC_CONTEXT": line.context,
            }
    return macros


def link_flags(dialect: Dialect, board: BoardSpec, cpu: Cpu) -> list[str]:
    """What follows the objects on the linker's command line."""
    # Debug sections are most of the file, and none of what is loaded.
    flags = ["-Wl,--gc-sections", "-Wl,--compress-debug-sections=zlib"]
    if dialect == "gcc" and board.is_riscv:
        # GCC finds libgcc by the exact name of a stock architecture.
        flags.append("-march=rv64imafdc" if "c" in cpu.features else "-march=rv64imafd")
    if dialect == "zig" and board.is_riscv and board.platform.is_hosted:
        # zig builds libc for the last CPU named, and libc runs before the check of the cores.
        flags.append("-mcpu=generic_rv64+m+a+f+d" + "+c" * ("c" in cpu.features))
    return [*flags, *board.platform.link_flags.of(dialect)]
