"""Convolutions, pools and their like. scripts/onnx_sweep.py tries many more attributes."""
# ruff: noqa: E501 (a table of one line a case)

import numpy as np
import onnx
import pytest
from onnx_graphs import imported, make_model, normal, run_ours, run_reference
from tvm import relax

import tvm_qwen
from onnx_node_cases import run_cases
from onnx_sweep import DRAWS, described, drawn_cases

X = {"x": normal(0, 1, 4, 6, 6)}
CONSTANTS = {
    "w": normal(1, 4, 2, 3, 3) / 4,
    "v": np.abs(normal(2, 4)),
    "table": normal(3, 36, 5) / 4,
    "twice": np.float32([1, 1, 2, 2]),
    "barely": np.float32([1, 1, 1, 1.1]),
    "codes": np.ones((1, 1, 4), np.int32),
}
NETWORK = """
    a = Conv<group = 2, pads = [1, 1, 1, 1]>(x, w, v)
    b = BatchNormalization(a, v, v, v, v)
    c = Resize<mode = "linear">(b, "", twice)
    d = MaxPool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1>(c)
    e = AveragePool<kernel_shape = [3, 3], strides = [2, 2], pads = [1, 1, 1, 1]>(d)
    f = Flatten(e)
    y = MatMul(f, table)
"""


def test_a_sample_of_the_sweep_is_right():
    cases = [case for operator in DRAWS for case in drawn_cases(operator, 3)]
    outcomes = list(run_cases(cases, as_constants=False))
    assert [described(o.case) for o in outcomes if o.verdict in ("wrong", "crashed")] == []
    assert {o.case.operator for o in outcomes if o.verdict == "right"} == DRAWS.keys()


@pytest.fixture
def network(tmp_path):
    onnx.save(make_model(NETWORK, X, CONSTANTS, opset=21), tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


@pytest.mark.parametrize("numerics", ["fp32", "int8"])
def test_a_network_is_validated_kernel_by_kernel(network, tmp_path, numerics):
    compiled = tvm_qwen.compile(network, tmp_path / "p", harts=2, numerics=numerics)
    assert compiled.legalized_operators == ("AveragePool", "Conv", "MaxPool")
    assert compiled.package.program.entries[0].calls[0].macs == X["x"].size * 2 * 3 * 3
    result = tvm_qwen.validate(compiled.package, X, reference=network, per_layer=True)
    assert (result.verdict, list(result.not_run)) == ("PASS", [])
    assert {"conv2d_0", "d"} <= {name for k in result.kernels for name in (k.kernel, k.node)}


def test_every_stage_of_a_network_is_dumped(network, tmp_path):
    tvm_qwen.compile(network, tmp_path / "p", harts=1, dump_code=["relax", "tir"])
    dumps = [path.read_text() for path in (tmp_path / "p").rglob("relax-*.txt")]
    assert len(dumps) > 1
    assert all("conv2d" in text for text in dumps)


def test_load_shows_relaxs_own_operators(network, tmp_path):
    model = tvm_qwen.load(network, harts=1)
    relax.analysis.well_formed(model.module)
    script = model.module.script()
    assert "R.nn.conv2d(x, w," in script
    assert "call_tir" not in script
    outputs = tvm_qwen.run(tvm_qwen.compile(model, tmp_path / "p").package, X).outputs
    np.testing.assert_allclose(outputs["y"], run_reference(onnx.load(network), X)["y"], atol=1e-5)


@pytest.mark.parametrize(
    ("opset", "call"),
    [
        (7, 'Upsample<mode = "{}", scales = [1.0, 1.0, 1.5, 3.0]>(x)'),
        (9, 'Upsample<mode = "{}">(x, scales)'),
        (10, 'Resize<mode = "{}">(x, scales)'),
        (11, 'Resize<mode = "{}">(x, none, scales)'),
    ],
)
@pytest.mark.parametrize("mode", ["nearest", "linear"])
def test_the_older_forms_of_resize(opset, call, mode):
    constants = {**X, "scales": np.float32([1, 1, 1.5, 3]), "none": np.float32([])}
    model = make_model(f"y = {call.format(mode)}", {}, constants, opset=opset)
    function = imported(model)
    folded = function.weights[function.outputs["y"]].load()
    np.testing.assert_allclose(folded, run_reference(model, {})["y"], atol=1e-6)


def test_a_max_pool_keeps_nan_and_minus_infinity():
    inputs = {"x": np.float32([[[-np.inf, np.nan, 1, 1, np.nan, -np.inf, -np.inf, -3]]])}
    model = make_model("y = MaxPool<kernel_shape = [2], strides = [2], pads = [1, 1]>(x)", inputs)
    expected = [[[-np.inf, np.nan, np.nan, -np.inf, -3]]]
    np.testing.assert_array_equal(run_ours(model, inputs)["y"], expected)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("Conv(x, w)", r"filters \[4, 2, 3, 3\] do not fit"),
        ("Conv<group = 2, kernel_shape = [2, 2]>(x, w)", "filters"),
        ("Conv<group = 2>(x, w, table)", r"bias \[36, 5\] does not fit 4 channels"),
        ("Conv<group = 2, strides = [0, 1]>(x, w)", r"strides \[0, 1\] must be 2 numbers, each 1 or more"),
        ("Conv<group = 2, dilations = [3, 3]>(x, w)", "larger than its padded operand"),
        ('Conv<group = 2, auto_pad = "VALID", pads = [1, 1, 1, 1]>(x, w)', "both pads and auto_pad"),
        ("ConvTranspose<output_padding = [1, 0]>(x, w)", "padded by a whole stride"),
        ("ConvTranspose<pads = [9, 9, 9, 9]>(x, w)", "is not a shape"),
        ("MaxPool<kernel_shape = [2]>(codes)", "element type INT32"),
        ("MaxPool<kernel_shape = [2, 2], pads = [2, 0, 0, 0]>(x)", "only padding"),
        ('MaxPool<kernel_shape = [2, 2], dilations = [2, 2], auto_pad = "SAME_UPPER">(x)', "auto_pad with dilations"),
        ("AveragePool<kernel_shape = [3, 3], strides = [2, 2], ceil_mode = 1, count_include_pad = 1>(x)", "beyond the pads"),
        ("LpPool<kernel_shape = [2, 2], p = 0>(x)", "'p' = 0"),
        ("BatchNormalization<training_mode = 1>(x, v, v, v, v)", "'training_mode' = 1"),
        ("InstanceNormalization(x, v, table)", "does not fit 4 channels"),
        ("GroupNormalization<num_groups = 3>(x, v, v)", "divisible"),
        ("LRN<size = 2>(x)", "'size' = 2"),
        ("SpaceToDepth<blocksize = 4>(x)", "not made of blocks of 4"),
        ("DepthToSpace<blocksize = 3>(x)", "not made of blocks of 3"),
        ('Einsum<equation = "ij,jk">(table, table)', "pairs the extents 5 and 36"),
        ('Einsum<equation = "ijk->i">(table)', "is no equation"),
        ('Resize(x, "", barely)', "changes no extent"),
        ('Resize<antialias = 1>(x, "", twice)', "'antialias' = 1"),
        ('Resize(x, "", table)', "4 scales or 4 sizes"),
    ],
)  # fmt: skip
def test_what_is_refused_is_named(body, message, capfd):
    with pytest.raises(tvm_qwen.InputError, match=message):
        imported(make_model(f"y = {body}", X, CONSTANTS))
    assert capfd.readouterr() == ("", "")
