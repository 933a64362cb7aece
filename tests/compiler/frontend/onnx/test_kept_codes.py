"""Weights that an ONNX file has quantised keep their integers under `int4`."""

import ml_dtypes
import numpy as np
import pytest
from onnx_graphs import EXPORTS, imported, make_model, normal, run_ours, run_reference

import tvm_qwen
from checkpoint_files import Recorder
from tvm_qwen.compiler.graph.weight_uses import weight_uses
from tvm_qwen.numerics.modes import Grid


def codes(*shape):
    return np.random.default_rng(sum(shape)).integers(0, 256, shape, np.uint8)


def product(name, bits, block, zeros=None, depth=80, groups=None):
    blocks = -(-depth // block)
    constants = {
        f"{name}_b": codes(6, blocks, block * bits // 8),
        f"{name}_s": normal(1, 6 * blocks),
    }
    constants |= {} if zeros is None else {f"{name}_z": zeros}
    constants |= {} if groups is None else {f"{name}_g": np.int32(groups)}
    operator = f"com.microsoft.MatMulNBits<K={depth}, N=6, bits={bits}, block_size={block}>"
    return f"{name} = {operator}(x, {', '.join(constants)})", constants


def lookup(name, data, zeros=None):
    constants = {f"{name}_b": data, f"{name}_s": normal(2, 5, 2)}
    constants |= {} if zeros is None else {f"{name}_z": zeros}
    table, *others = constants
    operator = "com.microsoft.GatherBlockQuantized<block_size=32>"
    return f"{name} = {operator}({table}, i, {', '.join(others)})", constants


INPUTS = {"x": normal(0, 3, 80), "i": np.array([4, -2, 0])}
ZEROS, SHUFFLED = np.arange(18, dtype=np.float32) % 16, normal(4, 80).argsort() // 32
CASES = {
    "shuffled": (product("shuffled", 4, 32, ZEROS, groups=SHUFFLED), Grid(4, 32, True)),
    "plain": (product("plain", 4, 32), Grid(4, 32)),
    "zeros": (product("zeros", 4, 64, codes(6)), Grid(4, 64, True)),
    "short": (product("short", 4, 16, codes(18)), Grid(4, 16, True)),
    "whole": (product("whole", 4, 128, np.arange(6, dtype=np.float32)), Grid(4, 128, True)),
    "two": (product("two", 2, 32), Grid(4, 32)),
    "bytes": (lookup("bytes", codes(5, 32), codes(5, 1)), Grid(4, 32, True)),
    "signed": (lookup("signed", codes(5, 64).astype(ml_dtypes.int4)), Grid(4, 32)),
    "unsigned": (lookup("unsigned", codes(5, 64).astype(ml_dtypes.uint4)), Grid(4, 32, True)),
}


def grids(function):
    return [use.grid for use in weight_uses([function]).values()]


@pytest.mark.parametrize("name", CASES)
def test_the_files_grid_is_known(name):
    (body, constants), grid = CASES[name]
    assert grids(imported(make_model(body, INPUTS, constants, {name: "float32"}))) == [grid]


def test_zero_points_between_codes_give_no_grid():
    body, constants = product("y", 4, 32, normal(3, 18) + 8)
    assert grids(imported(make_model(body, INPUTS, constants))) == [None]


def test_uneven_groups_give_no_grid():
    body, constants = product("y", 4, 32, ZEROS, groups=np.arange(80) % 3)
    assert grids(imported(make_model(body, INPUTS, constants))) == [None]


def test_packed_zero_points_that_onnx_runtime_ignores_are_noted():
    progress = Recorder()
    tvm_qwen.load(EXPORTS.parent / "cases" / "matmul-g-idx", progress=progress)
    assert "g_idx and packed zero points" in progress.notes[0]


def test_int4_computes_with_the_files_own_weights():
    bodies, constants = zip(*(case for case, _ in CASES.values()), strict=True)
    merged = {name: value for each in constants for name, value in each.items()}
    model = make_model("\n".join(bodies), INPUTS, merged, dict.fromkeys(CASES, "float32"))

    ours, expected = run_ours(model, INPUTS, numerics="int4"), run_reference(model, INPUTS)

    for name, values in expected.items():  # rounding to 4 bits again would err by 5%
        np.testing.assert_allclose(ours[name], values, atol=2e-3 * np.abs(values).max(), rtol=0)


def test_a_four_bit_export_stays_that_small():
    path = EXPORTS / "genai-int4" / "model.onnx"
    past = {f"past_key_values.{n}.{k}": (1, 2, 0, 32) for n in (0, 1) for k in ("key", "value")}
    shapes = {"input_ids": (1, 2), "attention_mask": (1, 2), **past}
    found = tvm_qwen.inspect(path, numerics="int4", input_shapes=shapes, harts=1).to_json()
    assert found["weight_bytes"] < 1.2 * sum(each.stat().st_size for each in path.parent.iterdir())
