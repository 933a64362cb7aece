"""The delta rule on its own, over a long text whose heads each have a hard case."""

import numpy as np
import pytest

from graphs import SANITIZED, booted, forward, needs_gcc
from tvm_qwen.compiler.graph.function import Origin
from tvm_qwen.compiler.graph.graph import Graph
from tvm_qwen.compiler.graph.ops.delta_rule import DeltaRule, FixedDeltaRule
from tvm_qwen.compiler.graph.ops.recurrence import AFRESH
from tvm_qwen.compiler.graph.shapes import ROWS
from tvm_qwen.models.delta_net import delta_rule
from tvm_qwen.system.errors import TvmQwenError

CASES = ("usual", "slow", "one key", "far columns", "jumps", "far features", "faint", "zeros")
TOKENS, HEADS, KEY_DIM, VALUE_DIM, EPSILON = 4096, len(CASES), 21, 11, 1e-6
COLUMN_SIZES = 10.0 ** np.linspace(-30, 30, VALUE_DIM)


def entry():
    graph = Graph("forward", TOKENS)
    graph.origin = Origin("mixer")
    state = graph.state("memory", (1, HEADS, KEY_DIM, VALUE_DIM), "float32")
    rows = {"q": [KEY_DIM], "k": [KEY_DIM], "v": [VALUE_DIM], "odds": [], "beta": []}
    slots = graph.input("slots", (ROWS, 2), "int32")
    inputs = [graph.input(name, (ROWS, HEADS, *row), "float32") for name, row in rows.items()]
    return graph.finish({"y": graph.apply(DeltaRule(EPSILON), state, slots, *inputs)})


def inputs(tokens=TOKENS):
    rng = np.random.default_rng(0)
    q, k, v = (rng.standard_normal((HEADS, TOKENS, n)) for n in (KEY_DIM, KEY_DIM, VALUE_DIM))
    odds, beta = np.exp(rng.normal(-3, 2, (HEADS, TOKENS))), rng.random((HEADS, TOKENS))
    _, slow, one_key, far_columns, jumps, far_features, faint, zeros = range(HEADS)
    # A decay that is 1 as a float32, of what was written long ago.
    odds[slow], beta[slow, 30:] = 2e-8, 1e-9
    # Nothing is forgotten, and each value is as far from the last as it can be.
    odds[one_key], beta[one_key], k[one_key] = 0, 1, 1
    v[one_key] = 1 + np.abs(v[one_key])
    v[one_key, ::2] *= -1
    v[far_columns] *= COLUMN_SIZES
    v[jumps] *= 2.0 ** rng.integers(-40, 40, (TOKENS, 1))
    odds[jumps] = 2.0 ** rng.integers(0, 60, TOKENS)
    # The queries ask only for what the keys barely hold.
    k[far_features, :, 10:] *= 2.0**-24
    q[far_features, :, :10] *= 2.0**-24
    k[faint] *= 1e-12
    q[faint] *= 1e25
    k[zeros, ::3], v[zeros, ::5], q[zeros, ::7], odds[zeros, ::11] = 0, 0, 0, np.inf
    arrays = {"q": q, "k": k, "v": v, "odds": odds, "beta": beta}
    slots = np.zeros((tokens, 2), np.int32)
    slots[0, 0] = AFRESH
    return {"slots": slots} | {n: x.swapaxes(0, 1)[:tokens].astype("f") for n, x in arrays.items()}


def errors(found):
    """By case: the largest error, as a share of its token's largest result."""
    _, q, k, v, odds, beta = (x.astype(float) for x in inputs().values())
    q, k = (x / np.sqrt((x * x).sum(-1, keepdims=True) + EPSILON) for x in (q, k))
    expected, sizes = delta_rule(q, k, v, 1 / (1 + odds), beta), np.ones((HEADS, VALUE_DIM))
    sizes[CASES.index("far columns")] = COLUMN_SIZES
    shares = np.abs((found - expected) / sizes).max(-1) / (np.abs(expected / sizes).max(-1) + 1e-37)
    return dict(zip(CASES, shares.max(axis=0), strict=True))


def results(guest, arrays, chunk_rows=TOKENS):
    starts = range(0, len(arrays["slots"]), chunk_rows)
    chunks = ({name: x[n : n + chunk_rows] for name, x in arrays.items()} for n in starts)
    return np.concatenate([forward(guest, each, len(each["slots"]))["y"] for each in chunks])


@needs_gcc
def test_integers_neither_drift_nor_overflow_and_refuse_what_is_not_finite():
    with booted(entry(), **SANITIZED) as guest:
        found = errors(results(guest, inputs()))
        assert max(found.values()) < 1e-6, found
        arrays = inputs(2)
        arrays["k"][1, 0, 3] = np.nan
        with pytest.raises(TvmQwenError, match="mixer"):
            results(guest, arrays)


@pytest.mark.parametrize(
    ("flags", "operator"),
    [
        ({"numerics": "fixed"}, FixedDeltaRule),
        ({"numerics": "fixed", "vlen": 128}, FixedDeltaRule),
        ({"numerics": "fixed", "mcpu": "+zve64d"}, FixedDeltaRule),
        ({"numerics": "int4", "activation_bits": 8, "vlen": 128}, DeltaRule),
    ],
    ids=["scalar", "v", "zve64d", "floats"],
)
def test_every_target_gives_the_bits_of_the_definition_in_any_chunks(flags, operator):
    arrays, state = inputs(40), np.zeros((1, HEADS, KEY_DIM, VALUE_DIM), np.float32)
    if operator is FixedDeltaRule:
        state = np.zeros((1, HEADS, VALUE_DIM, KEY_DIM + 1), np.int64)
    expected = operator(EPSILON).fold(state, *arrays.values())
    with booted(entry(), harts=2, **flags) as guest:
        source = (guest.package.path / "src" / "kernels.c").read_text()
        for chunk_rows in (40, 7):
            np.testing.assert_array_equal(results(guest, arrays, chunk_rows), expected)
    if len(flags) > 1:
        assert "__riscv_vse" in source
        assert "tq_multiply_high_wide(" not in source
