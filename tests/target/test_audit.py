"""The audit after linking, and the table of instructions behind it."""

import shutil
import subprocess

import pytest

import hand_model
from host_tools import GCC, ZIG, changed_board
from tvm_qwen.runner.guest import Guest
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.progress import Silent
from tvm_qwen.target.audit import audit
from tvm_qwen.target.board import load_board
from tvm_qwen.target.instructions import decode, outside
from tvm_qwen.target.machine_code import functions_in

BASE = {"m", "a", "f", "d", "c", "zicsr"}
CLZ = 0x6005_1513

# Each is a function. Those named `reached_` run the word of `clz`, and the rest only hold it.
LAYOUTS = {
    "reached_by_name": ".option push; .option arch, +zbb; clz a0, a0; .option pop; ret",
    "reached_as_insn": ".insn i 0x13, 1, a0, a0, 0x600; ret",
    "reached_first": "WORD; ret",
    "reached_in_line": "li a0, 1; WORD; ret",
    "reached_second": "li a0, 1; .word 0xb; WORD; ret",
    "reached_after_a_call": "jal _start; WORD; ret",
    "reached_by_a_short_branch": "beqz a0, 1f; ret; .word -1; 1: WORD; ret",
    "reached_by_a_long_branch": "blt a0, a1, 1f; ret; .fill 700, 4, -1; 1: WORD; ret",
    "reached_by_a_short_jump": "j 2f; 1: WORD; ret; .fill 300, 4, -1; 2: j 1b",
    "reached_by_a_long_jump": "j 2f; 1: WORD; ret; .fill 3000, 4, -1; 2: j 1b",
    "reached_past_a_table": "j 1f; .word -1; 1: li a0, 1; WORD; ret",
    "after_the_return": "ret; WORD",
    "jumped_over": "j 1f; WORD; 1: ret",
    "called_over": "jal t0, 1f; WORD; 1: ret",
    "after_the_last_call": "jal _start; WORD",
    "after_a_trap": "unimp; WORD",
    "padded": "li a0, 1; .balign 64; ret; .balign 64, 0",
    "custom": ".word 0xb, 0x2b, 0xffffffdb, 0x7b, 0xfc000073; ret",
}
UNSIZED = """
.globl _start
_start: ret
reached_with_no_type: li a0, 1; WORD; ret
table: WORD
last: ret
.section .rodata
.fill 4, 4, -1
"""
# As on a board that keeps its constants in the text.
SCRIPT = "SECTIONS { . = 0x80000000; .text : { *(.text) text_end = .; *(.rodata) } }"


class Notes(Silent):
    def __init__(self):
        self.messages = []

    def note(self, message):
        self.messages.append(message)


def compiled(folder, cc, *arguments):
    if not shutil.which(cc.split()[0]):
        pytest.skip(f"needs {cc}")
    subprocess.run([*cc.split(), *arguments, "-o", "out"], cwd=folder, check=True)
    return (folder / "out").read_bytes()


@pytest.mark.parametrize(
    "cc",
    [f"{ZIG} -target riscv64-freestanding-none -mcpu=baseline_rv64", f"{GCC} -march=rv64gc"],
    ids=["zig", "gcc"],
)
def test_code_is_told_from_data(tmp_path, cc):
    functions = "".join(
        f".type {name}, @function\n{name}: {body}\n.size {name}, . - {name}\n"
        for name, body in LAYOUTS.items()
    )
    (tmp_path / "a.S").write_text(f"#define WORD .word {CLZ}\n{functions}{UNSIZED}")
    (tmp_path / "a.ld").write_text(SCRIPT)
    objects = {"a.S": compiled(tmp_path, cc, "-g", "-c", "a.S")}
    (tmp_path / "out").rename(tmp_path / "a.o")
    image = compiled(tmp_path, cc, "-g", "-nostdlib", "-T", "a.ld", "a.o")
    found = {each.name: outside(each.words.values(), BASE) for each in functions_in(image)}
    found.pop("text_end", None)
    reached = [name for name in (*LAYOUTS, "reached_with_no_type") if name.startswith("reached_")]
    assert {name: words for name, words in found.items() if words} == {n: {CLZ} for n in reached}
    audit(image, objects, load_board("qemu-virt"), BASE, lambda: {*BASE, "zbb"}, Silent())


@pytest.mark.parametrize(
    ("line", "extensions"),
    [
        ("sh1add a0, a1, a2", "zba"),
        ("andn a0, a1, a2", "zbb"),
        ("andn a0, a1, a2", "zbkb"),
        ("bseti a0, a1, 63", "zbs"),
        ("clmul a0, a1, a2", "zbc"),
        ("czero.eqz a0, a1, a2", "zicond"),
        ("fadd.h fa0, fa1, fa2", "zfh"),
        ("fround.d fa0, fa1", "zfa"),
        ("c.lbu a0, 1(a1)", "zcb"),
        ("c.zext.w a0", "zcb zba"),
        ("amocas.w a0, a1, (a2)", "zacas"),
        ("cbo.zero (a0)", "zicboz"),
        ("vsetvli a0, a1, e32, m4, ta, ma", "v"),
        ("vfmacc.vf v8, fa0, v16, v0.t", "zve64d"),
        ("vlsseg3e64.v v8, (a0), a1", "v"),
        ("vclz.v v8, v16", "zvbb"),
    ],
)
def test_the_table_agrees_with_the_assembler(tmp_path, line, extensions):
    needed = extensions.split()
    (tmp_path / "a.S").write_text(f"f: {line}\n")
    cpu = "+".join(["baseline_rv64", "zve32x", *needed])
    elf = compiled(tmp_path, ZIG, "-target", "riscv64-freestanding", f"-mcpu={cpu}", "-c", "a.S")
    (word,) = functions_in(elf)[0].words.values()
    assert decode(word).mnemonic == line.split()[0]
    assert not outside([word], {*BASE, *needed})
    for name in needed:
        assert outside([word], {*BASE, *needed} - {name}) == {word}


def test_only_a_vendors_extension_excuses_an_unknown_encoding():
    unknown = 0xFE00_0033
    assert outside([unknown, CLZ], BASE) == {unknown, CLZ}
    assert outside([unknown, CLZ], {*BASE, "xtheadba"}) == {CLZ}
    assert outside([0x4501], BASE - {"c"}) == {0x4501}


def test_a_flag_of_cc_that_adds_an_extension_fails_the_compile(tmp_path):
    message = r"function \w+ \(\S+\.c\) uses \S+ \(0x\w+ at 0x8\w+\), which needs zba, outside"
    with pytest.raises(InputError, match=message):
        hand_model.build(tmp_path / "package", cc=f"{ZIG} -mcpu=baseline_rv64+zba")
    assert not (tmp_path / "package").exists()


def test_a_boards_own_code_is_refused_or_in_version_1_warned_of(tmp_path):
    board = changed_board(tmp_path, "format_version = 3", "format_version = 1")
    devices, opening = board / "devices.c", "void tq_board_power_off(int status) {"
    # With x0 as its result, this is harmless where the CPU has it.
    word = f'{opening} __asm__ volatile(".word {CLZ & ~0xF80}");'
    devices.write_text(devices.read_text().replace(opening, word))
    message = "the function tq_board_power_off (board/devices.c) uses clz"
    notes = Notes()
    with Guest(hand_model.build(tmp_path / "old", board, progress=notes), timeout=60) as guest:
        hand_model.check_affine(guest)
    assert [message in note for note in notes.messages] == [True]

    generated = f'void tq_check_board_tiles(void) {{ __asm__ volatile(".word {CLZ}"); }}'
    with pytest.raises(InputError, match="function tq_check_board_tiles uses clz"):
        hand_model.build(tmp_path / "old", board, sources={"more.c": generated})

    toml = board / "board.toml"
    toml.write_text(toml.read_text().replace("format_version = 1", "format_version = 2"))
    with pytest.raises(InputError) as refusal:
        hand_model.build(tmp_path / "new", board)
    assert message in str(refusal.value)


@pytest.mark.parametrize("mcpu", ["sifive-p670", "-c+zca+zcb+zcmp+b+xtheadmemidx"])
def test_what_a_core_or_an_extension_implies_is_allowed(built, mcpu):
    image = (built(mcpu=mcpu).path / "model.elf").read_bytes()
    assert outside((word for each in functions_in(image) for word in each.words.values()), BASE)
