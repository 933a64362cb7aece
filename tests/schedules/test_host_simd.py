"""The tiles for QEMU 10: which targets get them, and their bits against the scalar build's."""

import numpy as np
import pytest

import tvm_qwen
from graphs import booted, forward, quantized_weight
from tvm_qwen.compiler.graph.graph import Graph
from tvm_qwen.compiler.graph.ops.indexing import Gather
from tvm_qwen.compiler.graph.ops.matmul import MatMul
from tvm_qwen.compiler.graph.shapes import ROWS
from tvm_qwen.numerics.formats import FORMATS
from tvm_qwen.numerics.modes import Grid
from tvm_qwen.schedules.tiles.registry import tiles_for
from tvm_qwen.schedules.tiles.tile import TileShape
from tvm_qwen.target.target import Target

DEPTH, COLUMNS, MOST_ROWS = 150, 300, 3
Q4_0, Q8_0 = Grid(4, 32), Grid(8, 32)
Q4_K, Q5_K = (Grid(bits, 32, has_offsets=True) for bits in (4, 5))


@pytest.mark.parametrize("name", ["int4-a8", "int4-f16-a8"])
def test_four_bits_are_multiplied_in_16_on_the_emulator_alone(name, tmp_path):
    tile = tiles_for(Target.of(vlen=1024), FORMATS[name])[0]
    source = tile.source(TileShape(tile.packing, 1, 256, 256))
    assert "vmul.vx" in source.split("e16, m1")[1].split("vsetvli")[0]
    chip = str(tvm_qwen.new_board(tmp_path / "chip").path)
    for other in (Target.of(chip, vlen=1024), Target.of(vlen=1024, mtune="spacemit-x60")):
        assert not any(each.for_emulator for each in tiles_for(other, FORMATS[name]))


@pytest.mark.parametrize(
    ("mode", "grids"),
    [
        ({"numerics": "int4", "activation_bits": 8}, [Q4_0, Q4_K, Grid(4, 16, has_zeros=True)]),
        ({"numerics": "int8"}, [Q4_0, Q8_0, Q5_K, Grid(4, 32, has_zeros=True)]),
        ({"numerics": "int8", "activation_bits": 8, "group_size": 128}, [Grid(4, 128)]),
    ],
)
def test_quantised_weights_give_the_scalar_bits(mode, grids):
    """Some rows and columns are at a limit throughout, which fills a lane."""
    rng, graph = np.random.default_rng(0), Graph("forward", MOST_ROWS)
    x, ids = graph.input("x", (ROWS, DEPTH), "float32"), graph.input("ids", (3,), "int32")
    tables = [graph.constant(rng.standard_normal((COLUMNS, DEPTH), np.float32))]
    for n, grid in enumerate(grids):
        weight = quantized_weight(f"file{n}", (COLUMNS, DEPTH), grid, rng)
        levels, half = weight.quantized.levels(), 1 << grid.bits - 1
        levels[::3], levels[1::5] = -half, half - 1
        tables.append(graph.weight(weight))
    outputs = {f"y{n}": graph.apply(MatMul(), x, graph.transpose(t)) for n, t in enumerate(tables)}
    function = graph.finish(outputs | {"rows": graph.apply(Gather(), tables[1], ids)})
    rows = rng.standard_normal((MOST_ROWS, DEPTH), np.float32)
    rows[0], rows[2] = 1 - 2**-24, 2**-24 - 1
    inputs, found = {"x": rows, "ids": np.int32([0, 77, COLUMNS - 1])}, []
    for vlen in (None, 1024):
        with booted(function, vlen=vlen, **mode) as guest:
            results = forward(guest, inputs, MOST_ROWS)
            found.append({name: values.tobytes() for name, values in results.items()})
            source = guest.package.read_file("src/tiles_riscv64.S").decode()
    assert "vmul.vx" in source
    assert "macc" not in source
    assert found[0] == found[1]
