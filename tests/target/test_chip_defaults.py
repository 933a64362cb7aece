"""A user's board stands for a chip, and gets none of the habits that suit an emulator."""

import os
import re
import tomllib

import numpy as np
import pytest

import hand_model
import tvm_qwen
from command_line import CHECKPOINT
from host_tools import GCC, changed_board, make_run
from tvm_qwen import export
from tvm_qwen.api.cache import package_for
from tvm_qwen.compiler.options import CompileOptions
from tvm_qwen.numerics.formats import FORMATS, WINOGRAD
from tvm_qwen.numerics.packing import Packing
from tvm_qwen.runner.guest import Guest
from tvm_qwen.schedules.choices import MatmulKey, Planner
from tvm_qwen.schedules.tiles.registry import implement, search_sizes, tiles_for
from tvm_qwen.schedules.tiles.tile import TileShape
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.progress import SILENT
from tvm_qwen.target.board import load_board
from tvm_qwen.target.target import Target

RESERVED = re.compile(r"\b[gt]p\b")


def copy(folder, *, qemu=True, **more):
    board = tvm_qwen.new_board(folder, **more).path
    if not qemu:
        (board / "board.toml").write_text((board / "board.toml").read_text().split("[qemu]")[0])
    return str(board)


@pytest.mark.parametrize("vlen", [None, 256])
def test_no_tile_of_a_users_board_computes_in_gp_or_tp(tmp_path, vlen):
    target = Target.of(copy(tmp_path / "chip"), vlen=vlen)
    for format in (*FORMATS.values(), WINOGRAD):
        for rows, columns in search_sizes(target, format)[:: 1 if vlen else 3]:
            _, source = implement(target, TileShape(Packing.usual(format), rows, columns, columns))
            assert not RESERVED.search(source), (format.name, rows, columns)


def test_default_tiles_are_assembly_within_the_psabi_too(tmp_path):
    chip, emulator = Target.of(copy(tmp_path / "chip")), Target.of()
    for format in FORMATS.values():
        default_size = tiles_for(emulator, format)[0].default_size
        for rows, columns in (default_size(rows, 1024) for rows in (1, 2, 64)):
            shape = TileShape(Packing.usual(format), rows, columns, columns)
            assert implement(chip, shape)[0].language == implement(emulator, shape)[0].language
    assert RESERVED.search(implement(emulator, TileShape(Packing.usual(WINOGRAD), 4, 8, 8))[1])


@pytest.mark.parametrize("numerics", ["fixed", "int8"])
def test_a_chips_default_tile_seldom_moves_integers_to_float_registers(tmp_path, numerics):
    key = MatmulKey(numerics, 1, 64, 1024, 1024, constant_rhs=True)

    def moves_a_product(target):
        (plan,) = Planner(target).matmuls([key])
        source = implement(target, plan.tile(Packing.usual(key.format)))[1]
        return source.count("fmv.") / source.count("mul ")

    for chip in Target.of(copy(tmp_path / "chip")), Target.of(mtune="sifive-u74"):
        assert moves_a_product(chip) < moves_a_product(Target.of())


def test_a_model_gives_the_same_bits_without_gp_and_tp(tmp_path):
    flags = {"numerics": "int8", "activation_bits": 8, "cache_bits": 16, "max_length": 32}
    found = []
    for name, target in (("a", "qemu-virt"), ("b", copy(tmp_path / "chip"))):
        package = tvm_qwen.compile(CHECKPOINT, tmp_path / name, target=target, harts=1, **flags)
        tiles = (package.package.path / "src" / "tiles_riscv64.S").read_text()
        assert bool(RESERVED.search(tiles)) == (target == "qemu-virt")
        found.append(tvm_qwen.run(package.package, {"input_ids": np.arange(7)[None]}).outputs)
    assert found[0]["logits"].tobytes() == found[1]["logits"].tobytes()


@pytest.mark.parametrize(
    ("board", "numerics"),
    [
        ({}, "fixed"),
        ({"qemu": False}, "fp32"),
        ({"qemu": False, "tiles": ["int8:4x8"]}, "fp32"),
        ({"qemu": False, "tiles": ["fixed:4x8"]}, "fixed"),
        ({"base": "host"}, "fixed"),
    ],
)
def test_the_default_numerics_follow_the_board(tmp_path, board, numerics):
    target = copy(tmp_path / "chip", **board)
    assert CompileOptions(target=target).flags["numerics"] == numerics
    assert CompileOptions(target=target, numerics="fixed").flags["numerics"] == "fixed"


def test_a_chip_gets_fp32_by_every_way_in(tiny_model, tmp_path, private_cache):
    flags = {"target": copy(tmp_path / "chip", qemu=False), "harts": 1}
    assert tvm_qwen.inspect(tiny_model, **flags).options["numerics"] == "fp32"
    loaded = tvm_qwen.compile(tvm_qwen.load(tiny_model), tmp_path / "package", **flags).package
    assert loaded.options["numerics"] == "fp32"
    assert package_for(tiny_model, SILENT, **flags).options["numerics"] == "fp32"


@pytest.mark.parametrize("cores", [1, 3, 64])
def test_auto_harts_of_a_chip_owe_nothing_to_this_machine(tmp_path, monkeypatch, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cores))
    assert load_board(copy(tmp_path / "a", base="sifive-u", qemu=False)).resolve_harts("auto") == 4
    assert load_board(copy(tmp_path / "b")).resolve_harts("auto") == 1


@pytest.mark.parametrize("base", ["qemu-virt", "qemu-virt-sbi"])
def test_new_board_keeps_a_users_divisor_and_drops_qemus(tmp_path, base):
    settings = tvm_qwen.new_board(tmp_path / "a", base).path / "board.toml"
    assert "divisor" not in tomllib.loads(settings.read_text())["uart"]
    settings.write_text(settings.read_text().replace("[uart]\n", "[uart]\ndivisor = 27\n"))
    assert load_board(copy(tmp_path / "b", base=tmp_path / "a")).spec.uart.divisor == 27


def test_ram_that_qemu_cannot_have_is_named_and_can_still_be_exported(tmp_path):
    board = changed_board(tmp_path, "base = 0x8000_0000", "base = 0x4000_0000")
    package = hand_model.build(tmp_path / "package", board)
    message = "RAM of its virt machine at 0x80000000, but ram.base is 0x40000000"
    with pytest.raises(InputError, match=message), Guest(package, timeout=20):
        pass
    status, output = make_run(export(package, tmp_path / "project"), GCC)
    assert (status, message in output) == (2, True), output


def test_inspect_refuses_the_features_that_compile_refuses(tiny_model, tmp_path):
    with pytest.raises(InputError, match="'znope' is unknown"):
        tvm_qwen.inspect(tiny_model, mcpu="+znope")
    with pytest.raises(InputError, match="'znope' is unknown"):
        tvm_qwen.inspect(tiny_model, target=str(changed_board(tmp_path, '"c"', '"znope"')))
