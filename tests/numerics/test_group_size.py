"""`--group-size`: what it rounds to, on every kind of tile, and where it is refused."""

from pathlib import Path

import numpy as np
import pytest

import tvm_qwen
from graphs import quantized_weight, run_function
from tvm_qwen.compiler.graph.graph import Graph
from tvm_qwen.compiler.graph.ops.indexing import Gather
from tvm_qwen.compiler.graph.ops.matmul import MatMul
from tvm_qwen.compiler.options import CompileOptions
from tvm_qwen.numerics.formats import FORMATS, GROUP_SIZES, GROUPED
from tvm_qwen.numerics.modes import Grid, WeightUse, mode_of
from tvm_qwen.system.errors import InputError

DEMO_MODEL = Path(tvm_qwen.__file__).with_name("demo_model")
# No size of group divides it, and the smaller ones fill a run of scales and begin another.
DEPTH, COLUMNS, ROWS = 600, 40, 5


@pytest.mark.parametrize("format", GROUPED, ids=repr)
def test_a_groups_sum_times_its_rows_scale_fits_32_bits(format):
    rows, weights = format.activations, format.weights
    level = -weights.levels[0] * (2 if weights.field.zero_bits else 1)
    assert weights.group * level * ((1 << rows.scaling.bits) + rows.largest_scale) < 2**31


@pytest.mark.parametrize("size", GROUP_SIZES)
@pytest.mark.parametrize("bits", [None, 8])
@pytest.mark.parametrize("numerics", ["int8", "int4"])
def test_every_quantised_mode_takes_every_size(numerics, bits, size):
    usual, format = mode_of(numerics, bits).format, mode_of(numerics, bits, size).format
    assert (format.weights.group, format.weights.bits) == (size, usual.weights.bits)
    assert format.activations.group == size or format is usual
    assert (format.activations.bits == 8) == (bits == 8)
    assert (format is usual) == (size == usual.weights.group)


@pytest.mark.parametrize(
    ("size", "use", "name"),
    [
        (32, WeightUse(is_vocabulary=True), "int8"),
        (128, WeightUse(is_vocabulary=True), "int8-f16-g128"),
        (32, WeightUse(Grid(4, 32)), "int4-f16"),
        (64, WeightUse(Grid(4, 128, True)), "int4-zero-g64"),
        (128, WeightUse(Grid(8, 32)), "int4-g128"),
    ],
)
def test_which_format_a_weight_of_int4_gets(size, use, name):
    assert mode_of("int4", None, size).format_for(use) is FORMATS[name]


def test_it_is_refused_where_it_has_no_meaning():
    with pytest.raises(InputError, match="--group-size 64 goes with --numerics int8 or int4, not"):
        CompileOptions(numerics="fp32", group_size=64)
    with pytest.raises(InputError, match=r"--group-size 48.*32, 64, 128"):
        CompileOptions(numerics="int4", group_size=48)
    with pytest.raises(InputError, match="already quantised, in blocks of 32; leave it out"):
        mode_of("int4", 8, 128).format_for(WeightUse(Grid(4, 32)))


@pytest.mark.parametrize(
    ("numerics", "bits", "size", "others"),
    [
        ("int4", 8, 128, [{"vlen": 256}, {"vlen": 1024}, {"vlen": 256, "mcpu": "+xsmtvdot"}]),
        ("int8", 8, 256, [{"vlen": 256, "mcpu": "+xsmtvdot"}]),
        ("int8", None, 256, [{"vlen": 128}]),
    ],
)
def test_tiles_agree_at_the_limits_of_a_long_group(numerics, bits, size, others):
    graph, rng = Graph("forward"), np.random.default_rng(size)
    x, plain = (rng.standard_normal((n, DEPTH), np.float32) for n in (ROWS, COLUMNS))
    x[0], x[4], plain[::7], plain[1::7] = 1 - 2**-24, 2**-24 - 1, 1, -1
    width = int(numerics[-1])
    kept = quantized_weight("kept", plain.shape, Grid(width, 256), rng)
    kept.quantized.levels()[::3] = -(1 << width - 1)
    inputs = {"x": x, "ids": np.int32([0, 13, COLUMNS - 1])}
    rows, ids = (graph.input(name, v.shape, str(v.dtype)) for name, v in inputs.items())
    tables = {"plain": graph.constant(plain), "kept": graph.weight(kept)}
    outputs = {n: graph.apply(MatMul(), rows, graph.transpose(t)) for n, t in tables.items()}
    function = graph.finish(outputs | {"rows": graph.apply(Gather(), tables["kept"], ids)})

    mode = {"numerics": numerics, "activation_bits": bits, "group_size": size}
    expected, exact = run_function(function, inputs, **mode), x.astype(np.float64) @ plain.T
    assert np.linalg.norm(expected["plain"] - exact) < 2**-width * np.linalg.norm(exact)
    for flags in others:
        for name, found in run_function(function, inputs, **mode, **flags).items():
            assert found.tobytes() == expected[name].tobytes(), (name, flags)


def test_a_package_keeps_it_and_validates_by_it(tmp_path):
    flags = {"numerics": "int4", "group_size": 64, "max_length": 16, "chunk_rows": 3}
    package = tvm_qwen.compile(DEMO_MODEL, tmp_path / "p", target="host", **flags).package
    found = tvm_qwen.inspect(package)
    assert found.options["group_size"] == 64
    assert "int4-g64" in {tile.numerics for kernel in found.kernels for tile in kernel.tiles}
    # Four bits cost these seeded weights far more than trained ones.
    assert tvm_qwen.validate(package, reference=DEMO_MODEL, max_kl=1).verdict == "PASS"
