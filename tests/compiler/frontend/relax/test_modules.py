"""Modules that are not ours, on QEMU."""
# ruff: noqa: E501, N805 (a table of one line a case, and TVMScript's classes)

import numpy as np
import onnx
import onnxruntime
import pytest
import tvm
from onnx import helper
from tvm import relax
from tvm.relax import op
from tvm.relax.frontend import nn
from tvm.relax.frontend.onnx import from_onnx
from tvm.script import ir as I
from tvm.script import relax as R
from tvm.script import tirx as T

import tvm_qwen
from command_line import save_graph

RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.standard_normal(shape, np.float32)


def module_of(body, **inputs):
    builder = relax.BlockBuilder()
    parameters = [relax.Var(k, relax.TensorType(v.shape, str(v.dtype))) for k, v in inputs.items()]
    with builder.function("main", parameters):
        builder.emit_func_output(body(*parameters))
    return builder.get()


def outputs_of(module, folder, inputs, **flags):
    result = tvm_qwen.compile(module, folder / "p", **{"harts": 2} | flags)
    return tvm_qwen.run(result.package, inputs).outputs, result


@pytest.mark.parametrize("keep_params_in_input", [False, True])
def test_a_convolution_from_tvms_own_importer(tmp_path, keep_params_in_input):
    nodes = [
        helper.make_node("Conv", ["x", "filters", "bias"], ["maps"], pads=[1, 1, 1, 1]),
        helper.make_node("Relu", ["maps"], ["active"]),
        helper.make_node("MaxPool", ["active"], ["pooled"], kernel_shape=[2, 2], strides=[2, 2]),
        helper.make_node("Flatten", ["pooled"], ["flat"]),
        helper.make_node("MatMul", ["flat", "w"], ["scores"]),
        helper.make_node("Softmax", ["scores"], ["y"]),
    ]
    constants = {"filters": normal(6, 3, 3, 3), "bias": normal(6), "w": normal(384, 10) / 100}
    ports = {"x": ("float32", [2, 3, 16, 16])}, {"y": ("float32", [2, 10])}
    model = onnx.load(save_graph(tmp_path / "m.onnx", nodes, *ports, constants))
    model.ir_version, inputs = 10, {"x": normal(2, 3, 16, 16)}
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)

    module = from_onnx(model, keep_params_in_input=keep_params_in_input)
    outputs, result = outputs_of(module, tmp_path, inputs)
    np.testing.assert_allclose(outputs["output_0"], expected, atol=1e-6)
    assert result.legalized_operators == ("relax.nn.conv2d", "relax.nn.max_pool2d")
    assert "PARALLEL(conv2d" in (tmp_path / "p/src/kernels.c").read_text()


@I.ir_module
class ByHand:
    @T.prim_func(s_tir=True)
    def both(
        a: T.Buffer((4, 8), "float32"),
        b: T.Buffer((4, 8), "float32"),
        total: T.Buffer((4,), "float32"),
        damped: T.Buffer((4, 8), "float32"),
    ):
        for i, j in T.grid(4, 8):
            with T.sblock("total"):
                row, column = T.axis.remap("SR", [i, j])
                with T.init():
                    total[row] = T.float32(0)
                total[row] = total[row] + a[row, column] * b[row, column]
        for i, j in T.grid(4, 8):
            with T.sblock("damped"):
                row, column = T.axis.remap("SS", [i, j])
                damped[row, column] = T.exp(-a[row, column]) * T.float32(0.123456789)

    @T.prim_func
    def running(x: T.Buffer((4,), "float32"), count: T.int64, out: T.Buffer((4,), "float32")):
        out[0] = x[0]
        for i in range(1, count):
            out[i] = T.max(out[i - 1], x[i])

    @R.function
    def main(x: R.Tensor((4, 8), "float32")):
        cls = ByHand
        pair = R.call_tir(
            cls.both, (x, x), [R.Tensor((4,), "float32"), R.Tensor((4, 8), "float32")]
        )
        peaks = R.call_tir(cls.running, (pair[0], T.int64(4)), out_ty=R.Tensor((4,), "float32"))
        return (peaks, pair[1], x)


def test_a_module_written_by_hand(tmp_path):
    x = normal(4, 8)
    outputs, result = outputs_of(ByHand, tmp_path, {"x": x})
    assert (list(outputs), result.legalized_operators) == (["output_0", "output_1", "output_2"], ())
    np.testing.assert_allclose(outputs["output_0"], np.maximum.accumulate((x * x).sum(1)), 1e-6)
    # Seven digits of the constant would miss this.
    powers = np.exp(-x, dtype=np.float64).astype(np.float32)
    np.testing.assert_array_equal(outputs["output_1"], powers * np.float32(0.123456789))
    np.testing.assert_array_equal(outputs["output_2"], x)


X, V, N = normal(3, 4, 6), normal(6), np.array([[2, 0], [-1, 1]])
VALUES = X.astype(np.float64)
CENTRED = VALUES - VALUES.mean(-1, keepdims=True)
SCATTERED = VALUES.copy()
SCATTERED[2, 0], SCATTERED[2, 1] = VALUES[0, 0], VALUES[0, 1]
# Each in Relax, and its value.
CALLS = {
    "permute": (lambda x, v, n: op.permute_dims(x), VALUES.T),
    "slice": (lambda x, v, n: op.strided_slice(x, [1, -1], [3, 1], [-9, 99], [-2, 3]), VALUES[:, 3::-2, 1::3]),
    "split": (lambda x, v, n: op.split(x, [1, 4], 2)[1], VALUES[..., 1:4]),
    "concat": (lambda x, v, n: op.concat([x, x], -2), np.concatenate([VALUES] * 2, 1)),
    "take": (lambda x, v, n: op.take(x, n, 1), VALUES[:, N]),
    "take_clip": (lambda x, v, n: op.take(x, n, 1, "clip"), VALUES.take(N, 1, mode="clip")),
    "take_wrap": (lambda x, v, n: op.take(x, n * relax.const(7, "int64"), 1, "wrap"), VALUES.take(N * 7, 1, mode="wrap")),
    "extents": (lambda x, v, n: op.shape_to_tensor(op.shape_of(x)), np.array(X.shape)),
    "fma": (lambda x, v, n: op.ewise_fma(x, x, x), VALUES * VALUES + VALUES),
    "atan2": (lambda x, v, n: op.atan2(x, v), np.arctan2(VALUES, V)),
    "batch_norm": (lambda x, v, n: op.nn.batch_norm(x, v, v, v, v * v, 2, 0.5, training=False)[0], (VALUES - V) / np.sqrt(V * V + 0.5) * V + V),
    "batch_norm_training": (lambda x, v, n: op.nn.batch_norm(x, v, v, v, v * v, 2, 0.5, training=True)[0], (VALUES - VALUES.mean((0, 1))) / np.sqrt(VALUES.var((0, 1)) + 0.5) * V + V),
    "layer_norm_far_from_zero": (lambda x, v, n: op.nn.layer_norm(op.astype(n, "float32") + relax.const(1e5), *[op.ones([2], "float32")] * 2, -1, 0.0, center=False), np.array([[1, -1], [-1, 1]])),
    "scatter": (lambda x, v, n: op.scatter_nd(x, n, op.strided_slice(op.take(x, relax.const(0), 0), [0], [0], [2])), SCATTERED),
    "vector": (lambda x, v, n: op.matmul(x, v), VALUES @ V),
    "integers": (lambda x, v, n: op.matmul(n, n), N @ N),
    "softmax": (lambda x, v, n: op.nn.softmax(x, 1), np.exp(VALUES) / np.exp(VALUES).sum(1)[:, None]),
    "log_softmax": (lambda x, v, n: op.nn.log_softmax(x), VALUES - np.log(np.exp(VALUES).sum(-1))[..., None]),
    "rms_norm": (lambda x, v, n: op.nn.rms_norm(x, v, -1, 0.5), VALUES / np.sqrt((VALUES**2).mean(-1)[..., None] + 0.5) * V),
    "layer_norm": (lambda x, v, n: op.nn.layer_norm(x, v, v, -1, 0.5), CENTRED / np.sqrt(VALUES.var(-1)[..., None] + 0.5) * V + V),
    "sum": (lambda x, v, n: op.sum(x, [0, 2]), VALUES.sum((0, 2))),
    "mean": (lambda x, v, n: op.mean(x), VALUES.mean()),
    "variance": (lambda x, v, n: op.variance(x, 1), VALUES.var(1)),
    "argmin": (lambda x, v, n: op.argmin(x, 0), VALUES.argmin(0)),
    "cumsum": (lambda x, v, n: op.cumsum(x, 1), VALUES.cumsum(1)),
    "silu": (lambda x, v, n: op.nn.silu(x), VALUES / (1 + np.exp(-VALUES))),
    "sinh": (lambda x, v, n: op.sinh(x), np.sinh(VALUES)),
    "trunc": (lambda x, v, n: op.trunc(x), np.trunc(VALUES)),
    "clip": (lambda x, v, n: op.clip(x, -0.25, 1.0), VALUES.clip(-0.25, 1)),
    "where": (lambda x, v, n: op.where(op.greater(x, v), x, op.zeros_like(x)), (X > V) * VALUES),
    "tril": (lambda x, v, n: op.tril(x), np.tril(VALUES)),
    "pad": (lambda x, v, n: op.nn.pad(v, [1, 2]), np.pad(V, [1, 2])),
    "arange": (lambda x, v, n: op.arange(2, 9, 3), np.arange(2, 9, 3)),
    "double": (lambda x, v, n: op.astype(x, "float64") * relax.const(0.1, "float64"), VALUES * 0.1),
    "half": (lambda x, v, n: op.nn.relu(op.astype(x, "float16")), np.maximum(X.astype("float16"), 0)),
}  # fmt: skip


@pytest.fixture(scope="module")
def computed(tmp_path_factory):
    inputs = {"x": X, "v": V, "n": N}
    module = module_of(lambda *xs: relax.Tuple([call(*xs) for call, _ in CALLS.values()]), **inputs)
    outputs, _ = outputs_of(module, tmp_path_factory.mktemp("calls"), inputs)
    return dict(zip(CALLS, outputs.values(), strict=True))


@pytest.mark.parametrize("name", CALLS)
def test_an_operator_of_relax(computed, name):
    expected = CALLS[name][1]
    assert computed[name].shape == expected.shape
    np.testing.assert_allclose(computed[name], expected, rtol=2e-6, atol=1e-6)


def test_a_module_that_tvm_has_fused_already(tmp_path):
    w = normal(6, 5)
    module = module_of(lambda x: op.nn.relu(op.matmul(x, relax.const(w)) + relax.const(1.0)), x=X)
    steps = relax.transform
    fused = tvm.transform.Sequential(
        [
            steps.ConvertToDataflow(),
            steps.LegalizeOps(),
            steps.AnnotateTIROpPattern(),
            steps.FuseOps(),
        ]
    )(module)
    for each in (fused, steps.FuseTIR()(fused)):
        outputs, _ = outputs_of(each, tmp_path, {"x": X})
        np.testing.assert_allclose(outputs["output_0"], np.maximum(X @ w + 1, 0), atol=1e-5)


class Perceptron(nn.Module):
    def __init__(self):
        self.layer = nn.Linear(6, 5)

    def forward(self, x):
        return nn.op.relu(self.layer(x))


def test_a_module_from_tvms_own_layers(tmp_path):
    module, _ = Perceptron().export_tvm({"forward": {"x": nn.spec.Tensor(X.shape, "float32")}})
    weights = {"layer.weight": normal(5, 6), "layer.bias": normal(5)}
    bound = relax.transform.BindParams("forward", weights)(module)
    outputs, _ = outputs_of(bound, tmp_path, {"x": X})
    expected = np.maximum(X @ weights["layer.weight"].T + weights["layer.bias"], 0)
    np.testing.assert_allclose(outputs["output_0"], expected, atol=1e-5)


def symbolic():
    builder = relax.BlockBuilder()
    x = relax.Var("x", relax.TensorType([tvm.tirx.Var("n", "int64")], "float32"))
    with builder.function("main", [x]):
        builder.emit_func_output(x + x)
    return builder.get()


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (symbolic, r"'x'.*extent n is symbolic"),
        (tvm.IRModule, "no Relax function 'main'"),
        (lambda: module_of(op.sort, x=X), r"LegalizeOps can lower relax\.sort"),
        (lambda: module_of(op.unique, x=X), "not known before it runs"),
        (lambda: module_of(lambda x: op.exp(op.astype(x, "float64")), x=X), "no `exp` for float64"),
        (
            lambda: module_of(lambda x: relax.call_dps_packed("f", [x], x.ty), x=X),
            "call_dps_packed is not supported",
        ),
        (lambda: module_of(op.shape_of, x=X), "'output_0' is not a tensor"),
    ],
)
def test_what_cannot_be_compiled_is_named(module, message, tmp_path):
    with pytest.raises(tvm_qwen.InputError, match=message):
        tvm_qwen.compile(module(), tmp_path / "p")
    assert not list(tmp_path.iterdir())
