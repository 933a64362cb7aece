"""Every generated tile against its format's plain loops, and what plans make of the vector ones."""

import itertools
import re

import pytest

import tvm_qwen
from one_matmul import save_model
from tvm_qwen.compiler.codegen.sources import generate_sources
from tvm_qwen.compiler.codegen.tiles import tile_checks
from tvm_qwen.compiler.frontend.model import import_model
from tvm_qwen.compiler.options import CompileOptions
from tvm_qwen.compiler.pipeline import design
from tvm_qwen.measure.c_package import c_package
from tvm_qwen.numerics.formats import BFLOAT, FIXED, FORMATS
from tvm_qwen.numerics.modes import NUMERICS
from tvm_qwen.numerics.packing import Packing
from tvm_qwen.package.program import Call, Entry
from tvm_qwen.runner.guest import Guest
from tvm_qwen.schedules.attention import attention_tile
from tvm_qwen.schedules.choices import MatmulKey, Planner
from tvm_qwen.schedules.tiles.portable import any_panel_prototype
from tvm_qwen.schedules.tiles.registry import implement, packing_for, search_sizes, tiles_for
from tvm_qwen.schedules.tiles.tile import Tile, TileShape
from tvm_qwen.system.errors import TvmQwenError
from tvm_qwen.system.progress import SILENT
from tvm_qwen.target.board import VLENS
from tvm_qwen.target.target import Target
from tvm_qwen.target.toolchain import Toolchain

# test_bfloat.py has the one format whose operands cannot be drawn word by word.
# Long groups share their code with short ones, so a few that are nearest to overflow stand for all.
LONG = ("int4-g64-a8", "int4-f16-g256", "int4-zero-g128", "int8-f16-g128", "int8-g256-a8")
CHECKED = {
    name: format
    for name, format in FORMATS.items()
    if format is not BFLOAT and (format.weights.group <= 32 or name in (*NUMERICS, *LONG))
}
VARIANTS = [format for name, format in CHECKED.items() if name not in NUMERICS]


def check_at_boot(target, sizes, folder, edit=lambda source: source, packing_of=Packing.usual):
    """One image, which puts each (format, rows, columns) through the checks of a board's tile."""
    header, dispatch, assembly, checked = ['#include "tq_model.h"'], ['#include "tiles.h"'], [], []
    for format, rows, columns in sizes:
        packing = packing_of(format)
        narrow, wide = (TileShape(packing, rows, columns, n * columns) for n in (1, 2))
        tiles, sources = zip(*(implement(target, shape) for shape in (narrow, wide)), strict=True)
        assert {(tile.vlen, tile.language) for tile in tiles} == {(target.vlen, "assembly")}
        assembly += sources
        opening = any_panel_prototype(name := f"any_{narrow.name}", packing)
        header += [f"{each};" for each in (narrow.prototype, wide.prototype, opening)]
        chosen = f"panel == {columns} ? {narrow.name} : {wide.name}"
        dispatch.append(f"{opening} {{ ({chosen})(sums, lhs, rhs, lines); }}")
        checked.append((Tile(packing, str, function=name, file="tiles.S"), narrow))
    hooks = [f"void {t.function}_{h}(void)" for t, _ in checked for h in ("setup", "teardown")]
    header += [f"static inline {hook} {{}}" for hook in hooks]
    files = {"tiles.h": header, "dispatch.c": dispatch, "tiles.S": map(edit, assembly)}
    files = {name: "\n".join([*lines, ""]) for name, lines in files.items()}
    files["tile_checks.c"] = tile_checks(checked)
    entry = Entry("nothing", 1, (), (), (Call("nothing", "nothing"),))
    toolchain = Toolchain(target.board, vlen=target.vlen)
    package = c_package(folder / "package", toolchain, 1, [(entry, "")], files)
    with Guest(package, timeout=300) as guest:
        guest.call("nothing")


def sizes_to_check(vlen):
    """Each LMUL, full and short of full, and tiles of several passes down and across."""
    lanes = vlen // 32
    sizes = [(1, 8 * lanes), (2, 3 * lanes), (3, lanes + 1), (14, 3)]
    if vlen == 128:  # the same code as at other lengths, on the fewest columns
        sizes += [(13, 4 * lanes), (7, 8 * lanes), (32, 2 * lanes), (2, 13 * lanes + 1)]
    every = [(FORMATS[name], *size) for name in NUMERICS for size in sizes]
    # The variants share `int4`'s code, so each takes one size at each length.
    variants = [format for format in VARIANTS if "offset" not in format.name]
    every += [(format, *sizes[(n + VLENS.index(vlen)) % 4]) for n, format in enumerate(variants)]
    if vlen == 1024:  # host_simd.py's
        every += [(FORMATS["int8"], *size) for size in ((1, 32), (13, 32), (9, 64), (2, 128))]
        every += [(FORMATS["fixed"], *size) for size in ((2, 32), (12, 32))]
    return every


@pytest.mark.parametrize("vlen", VLENS)
def test_vector_tiles_give_the_plain_loops_bits(vlen, tmp_path):
    check_at_boot(Target.of(vlen=vlen), sizes_to_check(vlen), tmp_path)


def test_pipelined_tiles_do_too(tmp_path):
    target = Target.of(vlen=128)
    sizes = [each for each in sizes_to_check(128) if each[0] is FIXED]
    assert packing_for(target, FIXED, [16, 3], 48) == Packing.of_depth(FIXED, 1)
    check_at_boot(target, sizes, tmp_path, packing_of=lambda format: packing_for(target, format))


def test_scalar_tiles_of_the_grouped_formats_do_too(tmp_path):
    sizes = [(FORMATS["int4"], *size) for size in ((1, 32), (2, 6))]
    sizes += [(format, rows, 4) for format in VARIANTS for rows in (1, 2)]
    check_at_boot(Target.of(), sizes, tmp_path)


def test_tiles_in_doubles_do_too(tmp_path):
    rocket = Target.of(mtune="rocket-rv64")
    formats = [each for each in CHECKED.values() if each.is_quantized]
    sizes = zip(formats, itertools.cycle([(5, 4), (1, 16), (2, 12)]))
    check_at_boot(rocket, [(format, *size) for format, size in sizes], tmp_path)
    for name in ("int8", "int4"):
        _, tile = default_tiles(rocket, name)
        assert (tile.rows, tile.columns) == (6, 4)
        assert "fmadd.d" in implement(rocket, tile)[1]


def test_the_check_sees_a_wrong_tile(tmp_path):
    def edit(source):
        return source.replace("vsra.vi", "vsrl.vi", 1)

    with pytest.raises(TvmQwenError, match=r"any_tile_int8_2x8_of_8.* is wrong"):
        check_at_boot(Target.of(vlen=128), [(FORMATS["int8"], 2, 8)], tmp_path, edit)


def default_tiles(target, numerics, rows=64, columns=1024):
    shapes = [MatmulKey(numerics, 1, n, columns, 1024, True) for n in (1, rows)]
    plans = Planner(target).matmuls(shapes)
    widths = [plan.tile_columns for plan in plans]
    packing = packing_for(target, FORMATS[numerics], widths, plans[0].panel)
    assert packing == packing_for(target, FORMATS[numerics])
    return [plan.tile(packing) for plan in plans]


@pytest.mark.parametrize("vlen", VLENS)
@pytest.mark.parametrize("numerics", list(CHECKED))
def test_defaults_are_vector_tiles_that_pad_little(numerics, vlen):
    target = Target.of(vlen=vlen)
    searched = search_sizes(target, FORMATS[numerics])
    for rows in (2, 3, 8, 16, 64, 100, 256):
        one, many = default_tiles(target, numerics, rows)
        assert one.rows == 1
        assert one.panel == many.panel
        assert -rows % many.rows <= rows / 8
        for tile in (one, many):
            assert implement(target, tile)[0].vlen == vlen
            assert (tile.rows, tile.columns) in searched
    for heads in () if FORMATS[numerics].is_quantized else (1, 2, 3):
        rows, columns = attention_tile(target, FORMATS[numerics], heads, 32)
        assert rows == heads
        assert 32 % columns == 0


@pytest.mark.parametrize("numerics", ["int8", "int4", "int4-a8", "int8-a8", "fixed"])
def test_integer_tiles_at_1024_bits_keep_to_what_qemu_makes_simd_of(numerics):
    target = Target.of(vlen=1024)
    source = "".join(implement(target, tile)[1] for tile in default_tiles(target, numerics))
    used = set(re.findall(r"(?m)^  (v\S+)", source))
    simd = r"vsetvli|vl\dre8\.v|vs\dr\.v|vmv\.v\.[ix]|v(add|sub|mul|sll|srl|sra)\.v[vxi]"
    assert "vmul.vx" in used
    assert [name for name in used if not re.fullmatch(simd, name)] == []
    assert set(re.findall(r"vsetvli \w+, (\w+), e\d+, (\w+)", source)) == {("zero", "m1")}


def test_a_boards_own_tile_wins_over_vectors(tmp_path):
    board = tvm_qwen.new_board(tmp_path / "board", tiles=["int8:2x8"])
    target = Target.of(str(board.path), vlen=256)
    for tile in default_tiles(target, "int8"):
        assert implement(target, tile)[0].function == "tile_int8_2x8"
    assert search_sizes(target, FORMATS["int8"]) == [(2, 8)]
    assert implement(target, default_tiles(target, "fp32")[0])[0].vlen == 256


def test_scalar_sizes_to_search_fit_the_registers():
    for format in FORMATS.values():
        sizes = search_sizes(Target.of(), format)
        assert {tiles_for(Target.of(), format)[0].default_size(rows, 1024) for rows in (1, 64)} <= {
            *sizes
        }
        assert (8, 48) not in sizes


def test_only_qemu_s_own_board_gets_code_for_qemu_s_speed(tmp_path):
    def tile_and_kernels(board):
        options = CompileOptions(target=board, numerics="int8", vlen=1024)
        made = design(import_model(save_model(tmp_path / "m.onnx"), options), options)
        offsets = made.memory_map.weight_offsets
        sources = generate_sources(made.calls, made.loops, offsets, made.target, SILENT)
        return sources["tiles_riscv64.S"], sources["kernels.c"]

    tile, kernels = tile_and_kernels("qemu-virt")
    assert "macc" not in tile
    assert "__riscv_" not in kernels
    tile, kernels = tile_and_kernels(str(tvm_qwen.new_board(tmp_path / "chip").path))
    assert "macc" in tile
    assert "__riscv_" in kernels
