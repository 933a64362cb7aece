"""The tiles in narrow lanes and those for matrix units, against the scalar build's bits."""

import re

import numpy as np
import pytest

from graphs import booted, forward, quantized_weight
from slow_cases import slow_case
from tvm_qwen.compiler.graph.graph import Graph
from tvm_qwen.compiler.graph.ops.indexing import Gather
from tvm_qwen.compiler.graph.ops.matmul import MatMul
from tvm_qwen.compiler.graph.shapes import ROWS
from tvm_qwen.numerics.modes import Grid

# More groups than a tile's buffer holds, and as many rows as the tallest tile has.
DEPTH, COLUMNS, MOST_ROWS = 300, 150, 12


Q4_0, Q8_0, Q6_K, GPTQ = Grid(4, 32), Grid(8, 32), Grid(6, 16), Grid(4, 32, has_zeros=True)
Q4_K, Q5_K = (Grid(bits, 32, has_offsets=True) for bits in (4, 5))


def products(rng, grids):
    """By an ordinary matrix and by a file's own. Some columns are at a limit throughout."""
    graph = Graph("forward", MOST_ROWS)
    x, ids = graph.input("x", (ROWS, DEPTH), "float32"), graph.input("ids", (3,), "int32")
    plain = rng.standard_normal((COLUMNS, DEPTH), np.float32)
    plain[::7], plain[1::7] = 1, -1
    tables = [graph.constant(plain)]
    for n, grid in enumerate(grids):
        weight = quantized_weight(f"file{n}", plain.shape, grid, rng)
        levels, bits = weight.quantized.levels(), grid.bits
        levels[::3], levels[1::5] = -(1 << bits - 1), (1 << bits - 1) - 1
        tables.append(graph.weight(weight))
    outputs = {f"y{n}": graph.apply(MatMul(), x, graph.transpose(t)) for n, t in enumerate(tables)}
    return graph.finish(outputs | {"rows": graph.apply(Gather(), tables[1], ids)})


@pytest.mark.parametrize(
    ("vlen", "mode"),
    [
        (128, {"numerics": "int8"}),
        (256, {"numerics": "int4", "activation_bits": 8}),
        (512, {"numerics": "int4"}),
        slow_case(1024, {"numerics": "int8", "activation_bits": 8, "mtune": "spacemit-x60"}),
        slow_case(512, {"numerics": "int4", "activation_bits": 8, "mtune": "sifive-x280"}),
    ],
)
def test_every_count_of_rows_gives_the_scalar_bits(vlen, mode):
    check_against_scalar(mode, "vl2re", vlen)


@pytest.mark.parametrize(
    ("vlen", "bits", "grids"), [(256, 8, [Q4_K, Q5_K, GPTQ]), (128, None, [Q4_K, Q6_K, GPTQ])]
)
def test_offsets_zero_points_and_short_groups_do_too(vlen, bits, grids):
    check_against_scalar({"numerics": "int8", "activation_bits": bits}, "vnsrl", vlen, grids)


@pytest.mark.parametrize(
    ("vlen", "mode"),
    [
        (512, {"numerics": "int8", "mtune": "sifive-x280"}),
        (1024, {"numerics": "int4", "mtune": "sifive-x390"}),
    ],
)
def test_long_lines_give_the_scalar_bits(vlen, mode):
    check_against_scalar(mode, "vwsubu", vlen)


@pytest.mark.parametrize(
    ("mcpu", "instruction", "vlen", "numerics"),
    [
        ("+xsmtvdot", "vmadot", 256, "int4"),
        ("+zvqdotq", "vqdot", 128, "int8"),
    ],
)
def test_matrix_tiles_give_the_scalar_bits(mcpu, instruction, vlen, numerics):
    check_against_scalar({"numerics": numerics, "activation_bits": 8}, instruction, vlen, mcpu=mcpu)


def check_against_scalar(mode, instruction, vlen, grids=(Q4_0, Q8_0), **flags):
    rng = np.random.default_rng(vlen)
    function, x = products(rng, grids), rng.standard_normal((MOST_ROWS, DEPTH), np.float32)
    x[0], x[2] = 1 - 2**-24, 2**-24 - 1
    inputs = {"x": x, "ids": np.int32([0, 77, COLUMNS - 1])}
    with booted(function, **mode) as scalar, booted(function, vlen=vlen, **mode, **flags) as vector:
        source = vector.package.read_file("src/tiles_riscv64.S").decode()
        assert instruction in source
        buffers = map(int, re.findall(r"li t0, -(\d+)\s+add sp, sp, t0", source))
        assert vector.package.program.kernel_stack_bytes > max(buffers, default=0)
        for rows in range(1, MOST_ROWS + 1):
            expected, found = (forward(guest, inputs, rows) for guest in (scalar, vector))
            for name, values in expected.items():
                assert found[name].tobytes() == values.tobytes(), (name, rows)
