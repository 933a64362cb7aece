"""Every generated tile against its format's plain loops, and what plans make of the vector ones."""

import shutil

import pytest

from tvm_qwen.compiler.codegen.tiles import tile_checks
from tvm_qwen.measure.c_package import c_package
from tvm_qwen.package.program import Call, Entry
from tvm_qwen.runner.guest import Guest
from tvm_qwen.schedules.formats import FORMATS
from tvm_qwen.schedules.tiles.portable import any_panel_prototype
from tvm_qwen.schedules.tiles.registry import implement
from tvm_qwen.schedules.tiles.tile import Tile, TileShape
from tvm_qwen.system.errors import TvmQwenError
from tvm_qwen.target.board import VLENS
from tvm_qwen.target.target import Target
from tvm_qwen.target.toolchain import Toolchain


@pytest.fixture
def agnostic_qemu(tmp_path):
    """Fills with ones whatever the specification leaves open."""
    options = " ".join(f"-global riscv-cpu.rvv_{x}_all_1s=true" for x in ("ta", "ma"))
    path = tmp_path / "qemu"
    path.write_text(f'#!/bin/sh\nexec {shutil.which("qemu-system-riscv64")} "$@" {options}\n')
    path.chmod(0o755)
    return path


def check_at_boot(target, sizes, folder, qemu, edit=lambda source: source):
    """One image, which puts each (format, rows, columns) through the checks of a board's tile."""
    header, dispatch, assembly, checked = ['#include "tq_model.h"'], ['#include "tiles.h"'], [], []
    for format, rows, columns in sizes:
        narrow, wide = (TileShape(format, rows, columns, n * columns) for n in (1, 2))
        tiles, sources = zip(*(implement(target, shape) for shape in (narrow, wide)), strict=True)
        assert {tile.vlen for tile in tiles} == {target.vlen}
        assembly += sources
        opening = any_panel_prototype(name := f"any_{narrow.name}", format)
        header += [f"{each};" for each in (narrow.prototype, wide.prototype, opening)]
        chosen = f"panel == {columns} ? {narrow.name} : {wide.name}"
        dispatch.append(f"{opening} {{ ({chosen})(sums, lhs, rhs, lines); }}")
        checked.append((Tile(format, str, function=name, file="tiles.S"), narrow))
    files = {"tiles.h": header, "dispatch.c": dispatch, "tiles.S": map(edit, assembly)}
    files = {name: "\n".join([*lines, ""]) for name, lines in files.items()}
    files["tile_checks.c"] = tile_checks(checked)
    entry = Entry("nothing", 1, (), (), (Call("nothing", "nothing"),))
    toolchain = Toolchain(target.board, vlen=target.vlen)
    package = c_package(folder / "package", toolchain, 1, [(entry, "")], files)
    with Guest(package, qemu=qemu, timeout=300) as guest:
        guest.call("nothing")


def sizes_to_check(vlen):
    """Each LMUL, full and short of full, and tiles of several passes down and across."""
    lanes = vlen // 32
    sizes = [(1, 8 * lanes), (2, 4 * lanes), (1, 5 * lanes + 1), (14, 3), (3, lanes + 1)]
    if vlen == 128:  # the same code as at other lengths, on the fewest columns
        sizes += [(13, 4 * lanes), (7, 8 * lanes), (32, 2 * lanes), (2, 19 * lanes + 2)]
    every = [(format, *size) for format in FORMATS.values() for size in sizes]
    if vlen == 1024:  # host_simd.py's
        every += [(FORMATS["int8"], *size) for size in ((1, 32), (13, 32), (1, 64), (9, 64))]
        every += [(FORMATS["fixed"], *size) for size in ((2, 32), (12, 32))]
    return every


@pytest.mark.parametrize("vlen", VLENS)
def test_vector_tiles_give_the_plain_loops_bits(vlen, tmp_path, agnostic_qemu):
    check_at_boot(Target.of(vlen=vlen), sizes_to_check(vlen), tmp_path, agnostic_qemu)


def test_the_check_sees_a_wrong_tile(tmp_path, agnostic_qemu):
    def edit(source):
        return source.replace("vsra.vi", "vsrl.vi", 1)

    with pytest.raises(TvmQwenError, match=r"any_tile_int8_2x8_of_8.* is wrong"):
        check_at_boot(Target.of(vlen=128), [(FORMATS["int8"], 2, 8)], tmp_path, agnostic_qemu, edit)
