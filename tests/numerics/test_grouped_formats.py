"""`int4`, 8-bit activations, and weights that a file has already quantised."""

import numpy as np
import pytest

import tvm_qwen
from checkpoint_files import CHECKPOINTS
from graphs import quantized_weight, run_function
from tvm_qwen.compiler.graph.graph import Graph
from tvm_qwen.compiler.graph.ops.indexing import Gather
from tvm_qwen.compiler.graph.ops.matmul import ExpertMatMul, MatMul
from tvm_qwen.compiler.graph.ops.packing import Pack
from tvm_qwen.compiler.graph.shapes import TensorType
from tvm_qwen.compiler.options import CompileOptions
from tvm_qwen.numerics.formats import FORMATS, GROUPED, INT8
from tvm_qwen.numerics.modes import MODES, Grid, WeightUse
from tvm_qwen.numerics.packing import Packing
from tvm_qwen.system.errors import InputError

GRIDS = [Grid(4, 32), Grid(8, 32), Grid(4, 16), Grid(4, 32, True), Grid(4, 128, True)]
GRIDS += [Grid(4, 64, has_offsets=True), Grid(5, 32, has_offsets=True), Grid(6, 16)]


@pytest.mark.parametrize("format", [*GROUPED, INT8], ids=repr)
@pytest.mark.parametrize("depth", [64, 128, 192, 448])
def test_every_layout_unpacks_to_the_rounded_weights(format, depth):
    weights, rng = format.weights, np.random.default_rng(depth)
    depth *= max(1, weights.group // 64)
    columns = rng.uniform(-1, 1, (2, 16, depth)).astype(np.float32) * 2**weights.scaling.bits
    columns[0, 0, :32] = 0
    importance = rng.random((2, 1, depth), np.float32)
    levels, rounded = weights.quantize(columns, importance), weights.rounded(columns, importance)
    assert np.linalg.norm(rounded - columns) < 1.3 * 2**-weights.bits * np.linalg.norm(columns)
    for packing in Packing.usual(format), *(Packing.of_depth(format, k) for k in (1, 2, 4, 8, 16)):
        stream = packing.rhs
        packed = stream.pack(levels, 8)
        assert packed.shape == (2, 2, stream.lines(depth), *stream.line_shape(8))
        np.testing.assert_array_equal(stream.unpack(packed), rounded)
        picks = np.array([13, 0, 7])
        np.testing.assert_array_equal(stream.vectors(packed[1], picks), rounded[1, picks])


@pytest.mark.parametrize(
    ("hidden", "inner", "kv", "layers"), [(576, 1536, 192, 30), (960, 2560, 320, 32)]
)
def test_int4_is_no_larger_than_q4_0_with_a_q8_0_embedding(hidden, inner, kv, layers):
    layer = [(hidden, hidden), (kv, hidden), (inner, hidden)] * 2 + [(hidden, inner)]
    ours = theirs = 0
    for numerics, bits, shapes in (("int4", 4.5, layer * layers), ("int8", 8.5, [(49152, hidden)])):
        for shape in shapes:
            packed = Pack(Packing.usual(FORMATS[numerics]), "rhs", 64).type(
                TensorType(shape, "float32")
            )
            ours += 4 * (np.prod(packed.shape) + shape[0])  # with each column's shift
            theirs += np.prod(shape) * bits / 8
    assert ours <= theirs


@pytest.mark.parametrize("flags", [{}, {"activation_bits": 8, "vlen": 256}])
def test_a_files_integers_and_scales_are_kept_exactly(flags):
    """A row with one element is exact at any width, and so reads weights back."""
    graph, rng, depth = Graph("forward"), np.random.default_rng(0), 208
    picks = np.array([0, 15, 16, 37, 101, 130, 207])
    # Once scaled, this is a multiple of 127 and of 2047, which a group's largest becomes.
    size = 127 * 2047 / 2**18
    inputs = {
        "x": np.eye(depth, dtype=np.float32)[picks] * size,
        "ids": np.array([3, 0, 18], np.int32),
        "chosen": rng.integers(3, size=(len(picks), 1), dtype=np.int32),
    }
    x, ids, chosen = (graph.input(name, v.shape, str(v.dtype)) for name, v in inputs.items())
    outputs, expected = {}, {}
    for n, grid in enumerate(GRIDS):
        tied, table = (quantized_weight(f"{kind}{n}", (19, depth), grid, rng) for kind in "mt")
        outputs[f"product{n}"] = graph.apply(MatMul(), x, graph.transpose(graph.weight(tied)))
        expected[f"product{n}"] = tied.load().T[picks] * size
        for each in (tied, table):
            outputs[each.name] = graph.apply(Gather(), graph.weight(each), ids)
            expected[each.name] = each.load()[inputs["ids"]]
    experts = quantized_weight("experts", (3, 19, depth), GRIDS[0], rng)
    rows, stacked = graph.reshape(x, (len(picks), 1, depth)), graph.transpose(graph.weight(experts))
    outputs["experts"] = graph.apply(ExpertMatMul(), rows, stacked, chosen)
    expected["experts"] = experts.load()[inputs["chosen"], :, picks[:, None]] * size

    got = run_function(graph.finish(outputs), inputs, numerics="int8", **flags)
    for name, right in expected.items():
        # 16-bit activations have another largest value.
        is_inexact = name in ("product1", "product6", "product7") and "activation_bits" not in flags
        np.testing.assert_allclose(got[name], right, 2**-15 if is_inexact else 2**-23, err_msg=name)


@pytest.mark.parametrize(
    ("mode", "use", "name"),
    [
        ("int4", WeightUse(), "int4"),
        ("int4", WeightUse(is_vocabulary=True), "int8"),
        ("int4-a8", WeightUse(is_vocabulary=True, is_multiplied=False), "int8-a8"),
        ("int4", WeightUse(is_multiplied=False), None),
        ("int8", WeightUse(is_vocabulary=True, is_multiplied=False), None),
        ("int4", WeightUse(Grid(4, 32), is_vocabulary=True), "int4-f16"),
        ("int4", WeightUse(Grid(8, 32)), "int4"),
        ("int8", WeightUse(Grid(8, 32)), "int8-f16"),
        ("int8", WeightUse(Grid(8, 32, True)), "int8-offset"),
        ("int8", WeightUse(Grid(8, 24)), "int8"),
        ("int8", WeightUse(Grid(4, 32, has_offsets=True)), "int4-offset"),
        ("int8", WeightUse(Grid(3, 64)), "int4-f16"),
        ("int8", WeightUse(Grid(6, 16)), "int8-f16-g16"),
        ("int4", WeightUse(Grid(6, 16)), "int4"),
        ("int4-a8", WeightUse(Grid(6, 16), is_vocabulary=True), "int8-g16-a8"),
        ("int8-a8", WeightUse(Grid(4, 64, True)), "int4-zero-a8"),
        ("fixed", WeightUse(Grid(4, 32)), "fixed"),
    ],
)
def test_which_format_a_weight_gets(mode, use, name):
    (found,) = (each for each in MODES if each.format.name == mode)
    assert found.format_for(use) is FORMATS.get(name)


@pytest.mark.parametrize(
    ("family", "flags", "formats"),
    [
        ("qwen3-moe", {"numerics": "int4"}, {"int4", "int8"}),
        ("llama", {"numerics": "int4", "activation_bits": 8}, {"int4-a8", "int8-a8"}),
    ],
)
def test_a_model_passes_layer_by_layer(family, flags, formats, tmp_path):
    model, sizes = CHECKPOINTS / family, {"max_length": 16, "chunk_rows": 3}
    package = tvm_qwen.compile(model, tmp_path / "p", harts=2, **sizes, **flags).package
    used = {tile.numerics for kernel in tvm_qwen.inspect(package).kernels for tile in kernel.tiles}
    assert {name for name in used if name.startswith("int")} == formats
    # Four bits cost these seeded weights far more than trained ones, and that is not the question.
    assert tvm_qwen.validate(package, reference=model, per_layer=True, max_kl=1).verdict == "PASS"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"activation_bits": 8}, "goes with --numerics int8 or int4, not fixed"),
        ({"numerics": "int4", "activation_bits": 4}, "give 8"),
        ({"numerics": "int4-a8"}, "choose from"),
    ],
)
def test_flags_that_name_no_mode(flags, message):
    with pytest.raises(InputError, match=message):
        CompileOptions(**flags)
