"""A board's tile that has a layout of its own, or a set-up."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
import ziglang

import tvm_qwen
from command_line import CHECKPOINT
from slow_cases import slow_case
from tvm_qwen import InputError, TvmQwenError

EXAMPLE = Path(__file__).parents[2] / "examples" / "matrix_unit"
SIZES = {"max_length": 40, "chunk_rows": 6}
BYTES = {"numerics": "int8", "activation_bits": 8}
IDS = {"input_ids": np.arange(37)[None] * 7}


def bits(output, **flags):
    package = tvm_qwen.compile(CHECKPOINT, output, **SIZES, **flags).package
    return tvm_qwen.run(package, IDS).outputs["logits"].tobytes()


def assert_kernel_passes(package, project):
    kernel = max(tvm_qwen.inspect(package).kernels, key=lambda each: each.macs).kernel
    tvm_qwen.export(package, project, kernel=kernel, rows=5, columns=9)
    make = ["make", "-sC", project, "run", f"CC={Path(ziglang.__file__).with_name('zig')} cc"]
    assert f"PASS {kernel}" in subprocess.check_output(make, stdin=subprocess.DEVNULL, text=True)


def test_the_example_matrix_unit(tmp_path):
    own = bits(tmp_path / "own", target=str(EXAMPLE), harts=2, **BYTES)
    assert own == bits(tmp_path / "ours", harts=1, **BYTES)
    validation = tvm_qwen.validate(tmp_path / "own", reference=CHECKPOINT, per_layer=True)
    assert validation.verdict == "PASS"
    assert_kernel_passes(tmp_path / "own", tmp_path / "project")


def test_the_example_needs_its_set_up(tmp_path):
    board = shutil.copytree(EXAMPLE, tmp_path / "board")
    tile = board / "tiles" / "int8_a8_4x4x8.c"
    tile.write_text(tile.read_text().partition("static void mswitch")[0])
    with pytest.raises(TvmQwenError, match="tile_int8_a8_4x4x8"):
        bits(tmp_path / "p", target=str(board), harts=1, **BYTES)


@pytest.mark.parametrize(
    ("flags", "tiles"),
    [
        (
            {"numerics": "int4", "activation_bits": 8},
            ["int4-a8:3x8x4", "int4-a8:1x8x4", "int8-a8:2x4x1", "fixed:2x4x8"],
        ),
        slow_case({"numerics": "int4"}, ["int4:2x3x16", "int8:2x2x8"]),
        slow_case({"numerics": "fp32", "cache_bits": 16}, ["fp32:2x4x4"]),
    ],
    ids=lambda each: each[0] if isinstance(each, list) else "",
)
def test_a_first_draft_in_any_layout(flags, tiles, tmp_path):
    board = tvm_qwen.new_board(tmp_path / "board", tiles=tiles)
    own = bits(tmp_path / "own", target=board, harts=2, **flags)
    assert own == bits(tmp_path / "ours", harts=1, **flags)
    validation = tvm_qwen.validate(tmp_path / "own", reference=CHECKPOINT, per_layer=True, max_kl=1)
    assert validation.verdict == "PASS"
    assert_kernel_passes(tmp_path / "own", tmp_path / "project")


@pytest.mark.parametrize(
    ("tiles", "message"),
    [
        (["int8-a8:4x4x3"], "K is one of 1, 2, 4"),
        (["int4-zero-g16:4x4x32"], "at most a group"),
        (["int4-a8:4x3x4"], "multiple of 2"),
        (["int8-a8:4x4x8", "int8-a8:1x4x4"], "same K"),
        (["int4-a8:4x4x4", "int4-a8:1x8x4"], "same N"),
    ],
)
def test_layouts_that_cannot_be(tiles, message, tmp_path):
    with pytest.raises(InputError, match=message):
        tvm_qwen.inspect(CHECKPOINT, target=tvm_qwen.new_board(tmp_path / "board", tiles=tiles))
