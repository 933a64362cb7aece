"""Each layer of a transformer, in each spelling, against ONNX Runtime and against NumPy."""

from typing import NamedTuple

import numpy as np
import pytest
from onnx_graphs import imported, layer_counts, make_model, normal, run_ours, run_reference

from onnx_node_cases import Case, run_cases


class Layer(NamedTuple):
    body: str
    # The operator that must be recognised in it, and what it must compute.
    operator: str | None
    expected: np.ndarray


INPUTS = {
    "x": normal(0, 2, 6, 7, 10),
    "up": normal(1, 2, 6, 7, 10),
    "k": normal(2, 2, 2, 9, 10),
    "v": normal(3, 2, 2, 9, 10),
    "mask": np.triu(np.full((7, 9), -np.inf, np.float32), 3),
}
ANGLES = np.outer(np.arange(7), 1e4 ** -(np.arange(5) / 5))
CONSTANTS = {
    "w": normal(4, 10),
    "cos": np.cos(np.tile(ANGLES, 2), dtype=np.float32),
    "sin": np.sin(np.tile(ANGLES, 2), dtype=np.float32),
    "half_cos": np.cos(ANGLES, dtype=np.float32),
    "half_sin": np.sin(ANGLES, dtype=np.float32),
    "positions": np.tile(np.arange(7), (2, 1)),
    "eps": np.float32(1e-6),
    "one": np.float32(1),
    "two": np.float32(2),
    "minus_half": np.float32(-0.5),
    "scale": np.float32(10**-0.5),
    "root_scale": np.float32(10**-0.25),
    "last": [-1],
    "start": [0],
    "middle": [5],
    "end": [2**63 - 1],
    "second": [1],
    "third": [2],
    "groups": [2, 2, 3, 9, 10],
    "tiles": [2, 3, 2, 9, 10],
    "heads": [2, 6, 9, 10],
}
x, up, k, v, mask = (value.astype(np.float64) for value in INPUTS.values())


def softmax(scores, axis=-1):
    powers = np.exp(scores - scores.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def attention(kv_head):
    scores = np.einsum("bhqd,bhkd->bhqk", x, k[:, kv_head]) / np.sqrt(10) + mask
    return np.einsum("bhqk,bhkd->bhqd", softmax(scores), v[:, kv_head])


def rope(first, second):
    turned = (x[..., first] + 1j * x[..., second]) * np.exp(1j * ANGLES)
    result = np.empty_like(x)
    result[..., first], result[..., second] = turned.real, turned.imag
    return result


def rms_norm(values, statistic):
    return values / np.sqrt((statistic**2).mean(-1, keepdims=True) + 1e-6)


def repeated(axis, shape):
    return " ".join(
        f"{n}5 = Unsqueeze({n}, {axis}) {n}6 = Expand({n}5, {shape}) {n}r = Reshape({n}6, heads)"
        for n in "kv"
    )


VARIANCE = "m = ReduceMean(s, last) e = Add(eps, m)"
NORMED = rms_norm(x, x) * CONSTANTS["w"]
HALVES = "low = Slice(x, start, middle, last) high = Slice(x, middle, end, last)"
TURN = "r = Concat<axis=-1>(n, low) a = Mul(x, cos) b = Mul(sin, r) y = Add(b, a)"
KEYS = "kt = Transpose<perm=[0,1,3,2]>(kr)"
MIX = "m = Add(s, mask) p = Softmax(m) y = MatMul(p, vr)"
EAGER = f"{KEYS} qk = MatMul(x, kt) s = Mul(qk, scale) {MIX}"
GROUPED = attention(np.arange(6) // 3)

LAYERS = {
    "rms-reciprocal": Layer(
        f"s = Pow(x, two) {VARIANCE} r = Sqrt(e) i = Reciprocal(r) n = Mul(x, i) y = Mul(w, n)",
        "rms_norm",
        NORMED,
    ),
    "rms-divide": Layer(
        f"s = Mul(x, x) {VARIANCE} r = Sqrt(e) n = Div(x, r) y = Mul(n, w)", "rms_norm", NORMED
    ),
    "rms-power": Layer(
        f"s = Mul(x, x) {VARIANCE} i = Pow(e, minus_half) n = Mul(i, x) y = Mul(n, w)",
        "rms_norm",
        NORMED,
    ),
    "rms-operator": Layer("y = RMSNormalization<epsilon=1e-6>(x, w)", "rms_norm", NORMED),
    "not-rms": Layer(
        f"s = Mul(up, up) {VARIANCE} r = Sqrt(e) y = Div(x, r)", None, rms_norm(x, up)
    ),
    "rope": Layer(f"{HALVES} n = Neg(high) {TURN}", "rope", rope(np.s_[:5], np.s_[5:])),
    "rope-operator": Layer(
        "y = RotaryEmbedding(x, half_cos, half_sin, positions)", "rope", rope(np.s_[:5], np.s_[5:])
    ),
    "rope-interleaved": Layer(
        "y = com.microsoft.RotaryEmbedding<interleaved=1>(x, start, half_cos, half_sin)",
        "rope",
        rope(np.s_[::2], np.s_[1::2]),
    ),
    "not-rope": Layer(
        f"{HALVES} n = Neg(low) {TURN}",
        None,
        x * CONSTANTS["cos"] + np.concatenate([-x[..., :5], x[..., :5]], -1) * CONSTANTS["sin"],
    ),
    "swiglu": Layer(
        "s = Sigmoid(x) g = Mul(s, x) y = Mul(up, g)", "swiglu", x * up / (1 + np.exp(-x))
    ),
    "softmax": Layer("y = Softmax(x)", "softmax", softmax(x)),
    "softmax-inner-axis": Layer("y = Softmax<axis=1>(x)", "softmax", softmax(x, 1)),
    "attention-eager": Layer(f"{repeated('third', 'groups')} {EAGER}", "mixing", GROUPED),
    "attention-sdpa": Layer(
        f"{repeated('third', 'groups')} {KEYS} qs = Mul(x, root_scale) ks = Mul(kt, root_scale)"
        f" s = MatMul(qs, ks) {MIX}",
        "mixing",
        GROUPED,
    ),
    "attention-operator": Layer("y = Attention(x, k, v, mask)", "mixing", GROUPED),
    "attention-heads-in-turn": Layer(
        f"{repeated('second', 'tiles')} {EAGER}", "mixing", attention(np.arange(6) % 2)
    ),
}


@pytest.fixture(scope="module")
def outcomes():
    """Each layer against each reference, all in one package."""
    cases = []
    for name, (body, _, expected) in LAYERS.items():
        model = make_model(body, INPUTS, CONSTANTS)
        cases.append(Case(f"{name}:numpy", model, INPUTS, {"y": expected.astype("f")}, 0, 1e-5))
        cases.append(Case(f"{name}:runtime", model, INPUTS, run_reference(model, INPUTS), 0, 1e-5))
    return {outcome.case.name: outcome for outcome in run_cases(cases, as_constants=False)}


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_is_recognised_and_right(outcomes, name):
    body, operator, _ = LAYERS[name]
    found = layer_counts(imported(make_model(body, INPUTS, CONSTANTS)))
    assert found[operator] == 1 if operator else not found.keys() & {"rms_norm", "rope", "swiglu"}
    for outcome in (outcomes[f"{name}:numpy"], outcomes[f"{name}:runtime"]):
        assert outcome.verdict == "right", outcome.detail


def test_a_softmax_between_two_weights_is_not_attention():
    body = "s = MatMul(x, a) p = Softmax(s) y = MatMul(p, a)"
    assert (
        layer_counts(imported(make_model(body, INPUTS, {"a": normal(0, 10, 10)})))["general"] == 2
    )


def test_scores_and_probabilities_can_still_be_outputs():
    outputs = dict.fromkeys(["y", "qk", "p", "kr"], "float32")
    model = make_model(LAYERS["attention-eager"].body, INPUTS, CONSTANTS, outputs)
    actual = run_ours(model, INPUTS)
    for name, expected in run_reference(model, INPUTS).items():
        np.testing.assert_allclose(actual[name], expected, 0, 1e-5, strict=True)
