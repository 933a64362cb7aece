"""Tiles, layouts and harts: none may change a bit."""

import re
from pathlib import Path

import numpy as np
import pytest

import tvm_qwen
from graphs import booted, compile_function, forward, run_function
from tvm_qwen.compiler.frontend.model import Model
from tvm_qwen.compiler.frontend.onnx.importer import import_onnx
from tvm_qwen.compiler.graph.graph import Graph
from tvm_qwen.compiler.graph.ops.matmul import MatMul
from tvm_qwen.compiler.graph.shapes import ROWS
from tvm_qwen.compiler.options import CompileOptions
from tvm_qwen.compiler.pipeline import design
from tvm_qwen.kernels.kinds import MatmulTask
from tvm_qwen.kernels.task import build_cases
from tvm_qwen.numerics.formats import FORMATS, INT8, WINOGRAD
from tvm_qwen.numerics.modes import NUMERICS
from tvm_qwen.numerics.packing import Packing
from tvm_qwen.runner.guest import Guest
from tvm_qwen.schedules.choices import Choice, MatmulKey, MatmulPlan, Planner
from tvm_qwen.schedules.tiles.registry import implement, search_sizes
from tvm_qwen.schedules.tiles.tile import TileShape
from tvm_qwen.target.target import Target

ONNX = Path(__file__).parents[1] / "data" / "onnx"
MODES = NUMERICS
# The largest error of A @ B.
ERRORS = {"int8": 0.5, "int4": 8}
RNG = np.random.default_rng(0)
A, B = RNG.standard_normal((67, 301), np.float32), RNG.standard_normal((301, 53), np.float32)


def dense(b, rows, max_rows=1):
    graph = Graph("forward", max_rows)
    a = graph.input("a", (rows, len(b)), "float32")
    return graph.finish({"c": graph.apply(MatMul(), a, graph.constant(b))})


@pytest.mark.parametrize("numerics", MODES)
def test_one_product_in_every_way(numerics):
    function = dense(B, len(A))
    expected = run_function(function, {"a": A}, numerics=numerics)["c"]
    exact = A.astype(np.float64) @ B
    assert np.abs(expected - exact).max() < ERRORS.get(numerics, 1e-4)
    ways = [
        {"matmul_tile": (2, 4), "harts": 4, "matmul_rhs_layout": "original"},
        {"matmul_tile": (3, 6), "harts": 3},
        {"matmul_tile": (1, Packing.usual(FORMATS[numerics]).column_multiple), "harts": 4},
        {"target": "host", "harts": 3},
        {"vlen": 256, "harts": 2},
        {"vlen": 128, "matmul_tile": (9, 38), "matmul_rhs_layout": "original"},
    ]
    if numerics in ("fixed", "int8", "int4"):  # the float modes have only portable tiles
        ways += [
            {"matmul_tile": (1, 8), "matmul_rhs_layout": "original"},
            {"matmul_tile": (13, 2)},  # the columns are held, and the rows pass by
            {"matmul_tile": (9, 10), "harts": 2},  # too large for the registers
        ]
    for flags in ways:
        got = run_function(function, {"a": A}, numerics=numerics, **flags)["c"]
        assert got.tobytes() == expected.tobytes(), flags


@pytest.mark.parametrize(
    ("depth", "flags"),
    [
        (301, {}),
        (256, {}),
        (301, {"matmul_tile": (7, 5)}),
        (144, {"matmul_tile": (2, 29), "matmul_rhs_layout": "original"}),
    ],
)
def test_rockets_float_tile_and_packing(depth, flags):
    function, inputs = dense(B[:depth], len(A)), {"a": A[:, :depth]}
    got = run_function(function, inputs, numerics="fp32", mtune="rocket-rv64", **flags)["c"]
    assert got.tobytes() == FORMATS["fp32"].sums(inputs["a"], B[:depth].T).tobytes()


@pytest.mark.parametrize("numerics", MODES)
def test_blocks_along_the_depth(numerics, tmp_path):
    shape = MatmulKey(numerics, 1, 11, 37, 384, True)
    assert 0 in shape.depth_blocks(Target.of())
    assert (128 in shape.depth_blocks(Target.of())) == (numerics != "int4")
    assert (192 in shape.depth_blocks(Target.of())) == (numerics != "fp32")
    plans = [
        MatmulPlan(3, 4, 8, 3, 2, rows_first=n % 2 == 0, depth_block=depth)
        for n, depth in enumerate([0, *shape.depth_blocks(Target.of())[1:][-2:]])
    ]
    cases = [
        MatmulTask(shape).isolate(f"plan{n}", None, Choice(plan.trace))
        for n, plan in enumerate(plans)
    ]
    options = CompileOptions(numerics=numerics, harts=2)
    package = build_cases(tmp_path / "p", cases, options, options.resolve_toolchain())
    with Guest(package) as guest:
        for each in cases:
            each.load(guest)
            guest.call(each.name)
            assert np.abs(each.result(guest) - each.task.expected()).max() < max(
                1, ERRORS.get(numerics, 0)
            )
            if each is cases[0]:
                whole = each.result(guest)
            assert each.result(guest).tobytes() == whole.tobytes(), each.choice


@pytest.mark.parametrize("tile", [(1, 16), (2, 16), (4, 8)])
def test_every_count_of_lines_in_a_panel_too_wide_for_an_offset(tile):
    graph, rng = Graph("forward"), np.random.default_rng(1)
    inputs, outputs, expected = {}, {}, {}
    for depth in (1, 3, 6, 8, 9):
        # Small whole numbers, whose products are exact.
        a, b = (rng.integers(-99, 99, s).astype(np.float32) for s in ((4, depth), (depth, 300)))
        inputs[f"a{depth}"], expected[f"c{depth}"] = a, a @ b
        x = graph.input(f"a{depth}", a.shape, "float32")
        outputs[f"c{depth}"] = graph.apply(MatMul(), x, graph.constant(b))
    flags = {"matmul_tile": tile, "matmul_rhs_layout": "original"}
    got = run_function(graph.finish(outputs), inputs, **flags)
    for name, right in expected.items():
        np.testing.assert_array_equal(got[name], right)


@pytest.mark.parametrize("numerics", ["fixed", "fp32"])
def test_a_whole_model_in_two_ways(numerics):
    function = import_onnx(ONNX / "dynamo-eager-18" / "model.onnx")
    inputs = np.load(ONNX / "inputs.npz")
    other = {"harts": 3, "matmul_tile": (2, 4), "matmul_rhs_layout": "original"}
    first, second = (run_function(function, inputs, numerics=numerics, **f) for f in ({}, other))
    assert first["logits"].tobytes() == second["logits"].tobytes()


@pytest.mark.parametrize(
    ("numerics", "tile", "vlen"),
    [
        ("fixed", (7, 4), None),
        ("int8", (3, 6), None),
        ("fp32", (4, 4), None),
        ("int8", (6, 8), 128),
    ],
)
def test_rows_given_at_run_time_end_in_a_tile_of_their_own(numerics, tile, vlen):
    flags = {"numerics": numerics, "matmul_tile": tile, "vlen": vlen, "harts": 2}
    with booted(dense(B, ROWS, len(A)), **flags) as guest:
        kernels = tvm_qwen.inspect(guest.package.path).kernels
        assert {t.rows for k in kernels for t in k.tiles} == set(range(1, tile[0] + 1))
        whole = forward(guest, {"a": A}, len(A))["c"]
        assert np.abs(whole - A @ B).max() < ERRORS.get(numerics, 1e-4)
        for rows in (*range(1, tile[0] + 2), 65):
            poisoned = np.where(np.arange(len(A))[:, None] < rows, A, np.nan)
            assert forward(guest, {"a": poisoned}, rows)["c"].tobytes() == whole[:rows].tobytes()


@pytest.mark.parametrize(
    ("rows", "target", "heights"),
    [(13, "qemu-virt", [4, 1]), (12, "qemu-virt", [4]), (13, "host", [4])],
)
def test_only_ragged_rows_get_a_short_tile(rows, target, heights):
    options = CompileOptions(target=target, harts=1, matmul_tile=(4, 8))
    kernels = design(Model([dense(B, rows)]), options).calls.kernels
    assert [tile.rows for kernel in kernels for tile in kernel.tiles] == heights


def test_the_default_tile_fits_the_rows_and_the_registers():
    target = Target.of()
    for rows in (5, 9, 10):
        (plan,) = Planner(target).matmuls([MatmulKey("fixed", 1, rows, 1000, 500, True)])
        assert plan.tile_rows == rows
    for m, n in search_sizes(target, WINOGRAD):
        assert (
            implement(target, TileShape(Packing.usual(WINOGRAD), m, n, n))[0].language == "assembly"
        )


def test_fp32_seq_is_the_plain_loop():
    expected = np.zeros((len(A), B.shape[1]), np.float32)
    for k in range(len(B)):
        expected += A[:, k, None] * B[k]
    got = run_function(dense(B, len(A)), {"a": A}, numerics="fp32-seq")["c"]
    assert got.tobytes() == expected.tobytes()


@pytest.mark.parametrize(("numerics", "fuses"), [("fp32", True), ("fp32-seq", False)])
def test_fma_instructions(numerics, fuses, tmp_path):
    package = compile_function(dense(B, 9), tmp_path / "p", numerics=numerics, dump_code=["asm"])
    listing = "".join(
        (package.path / "dump" / name).read_text() for name in ("tiles.s", "kernels.s")
    )
    assert bool(re.search(r"\bfn?m(add|sub)\.s\b", listing)) == fuses
    assert ("fmul.s" in listing) != fuses


def test_no_int8_lane_overflows():
    assert INT8.weights.group * INT8.weights.levels[-1] * INT8.activations.levels[-1] < 2**31
    # Every activation and weight is at its limit, and neighbouring lanes take every pair of signs.
    signs = np.float32([1, 1, 1, -1, -1, 1, -1, -1])
    b = np.tile(signs * np.float32(127 / 128), (4 * INT8.weights.group, 2))
    a = np.repeat(np.float32([[1 - 2**-24], [2**-24 - 1]]), len(b), axis=1)
    for rows in (1, 2):
        got = run_function(dense(b, rows), {"a": a[:rows]}, numerics="int8")["c"]
        np.testing.assert_allclose(got, a[:rows].astype(np.float64) @ b, rtol=2e-7)


def test_default_tiles_are_assembly_and_oversized_ones_are_not():
    def language(format, *shape, board="qemu-virt"):
        return implement(Target.of(board), TileShape(Packing.usual(format), *shape))[0].language

    assert language(WINOGRAD, 4, 8, 16) == language(INT8, 2, 16, 16) == "assembly"
    assert language(WINOGRAD, 9, 10, 10) == language(WINOGRAD, 4, 8, 16, board="host") == "c"


def test_a_matrix_by_its_own_transpose():
    """Its scores need no balance, so both operands are packed into one buffer."""
    graph, a = Graph("forward"), np.float32([[1, 2], [3, 4]])
    x = graph.input("a", a.shape, "float32")
    function = graph.finish({"c": graph.apply(MatMul("scores"), x, graph.transpose(x))})
    np.testing.assert_array_equal(run_function(function, {"a": a})["c"], a @ a.T)
