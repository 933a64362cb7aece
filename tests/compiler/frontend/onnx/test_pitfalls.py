"""Kinds of fault that compilers have had. Each case runs on inputs, and folded as constants."""

import functools
import math
import shutil

import numpy as np
import onnx
import pytest
from onnx_graphs import make_model, normal, run_ours

from graphs import SANITIZED
from onnx_node_cases import Case, run_cases
from tvm_qwen.runner.faults import GuestError
from tvm_qwen.system.errors import InputError

MIN, MAX, INF, NAN = -(2**63), 2**63 - 1, math.inf, math.nan
LOWEST = float(np.finfo(np.float32).min)


def f32(value):
    return np.array(value, np.float32)


def i64(value):
    return np.array(value, np.int64)


CASES = {}


def case(name, body, expected, *, rtol=0.0, atol=0.0, fixed=None, **operands):
    """`fixed` holds operands that are constants in both runs."""
    operands = {key: np.asarray(value) for key, value in operands.items()}
    expected = np.asarray(expected)
    model = make_model(body, operands, fixed, {"y": expected.dtype})
    CASES[name] = Case(name, model, operands, {"y": expected}, rtol, atol)


ROW, GRID = f32([0, 1, 2, 3, 4]), normal(0, 2, 3, 4)
case("negative-index", "y = Gather(x, i)", f32([4, 0, 0]), x=ROW, i=[-1, -5, 0])
case("scalar-index", "y = Gather<axis=-2>(x, i)", GRID[:, -1], x=GRID, i=np.int32(-1))
case("no-indices", "y = Gather(x, i)", f32([]), x=ROW, i=i64([]))
for start, end, step, picked in [
    (-1, MIN, -1, [4, 3, 2, 1, 0]),
    (MAX, MIN, -2, [4, 2, 0]),
    (MIN, MAX, 1, [0, 1, 2, 3, 4]),
    (1, MAX, MAX, [1]),
    (3, MIN, MIN, [3]),
    (MIN, MIN, -1, [0]),
    (3, 1, 1, []),
]:
    bounds = {"s": [start], "e": [end], "t": [step]}
    case(f"slice:{start}:{end}:{step}", 'y = Slice(x, s, e, "", t)', f32(picked), x=ROW, **bounds)
case("reshape-zero", "y = Reshape(x, s)", GRID.reshape(2, 12), x=GRID, s=[0, -1])
EMPTY = np.zeros((3, 0), np.float32)
case("allowzero", "y = Reshape<allowzero=1>(x, s)", EMPTY.reshape(0, 7), x=EMPTY, s=[0, 7])
case("reshape-to-scalar", "y = Reshape(x, s)", f32(3), x=f32([[3]]), s=i64([]))
case("expand-rank", "y = Expand(x, s)", np.tile(ROW, (2, 1, 1)), x=ROW, s=[2, 1, 1])
case("expand-shorter", "y = Expand(x, s)", GRID, x=GRID, s=[1])
case(
    "where-rank", "y = Where(c, a, b)", [[[1, 2]], [[7, 7]]], c=[[[True]], [[False]]], a=[1, 2], b=7
)
case("omitted-minimum", 'y = Clip(x, "", m)', f32([0, 1, 2, 2, 2]), x=ROW, m=f32(2))
case("empty-sum", "y = ReduceSum<keepdims=0>(x, a)", f32([0, 0, 0]), x=EMPTY, a=[1])
case("empty-concat", "y = Concat<axis=1>(a, b, a)", GRID[0], a=EMPTY, b=GRID[0])
case("empty-matmul", "y = MatMul(a, b)", np.zeros((3, 3), np.float32), a=EMPTY, b=EMPTY.T)
case("rank-0", "s = Add(a, b) y = ReduceMax(s)", f32(5), a=f32(2), b=f32(3))

A, B = [7, -7, 7, -7, MIN, MIN], [2, 2, -2, -2, -1, 3]
case("div-signs", "y = Div(a, b)", [3, -3, -3, 3, MIN, -3074457345618258602], a=A, b=B)
case("mod-signs", "y = Mod(a, b)", [1, 1, -1, -1, 0, 1], a=A, b=B)
case("fmod-signs", "y = Mod<fmod=1>(a, b)", [1, -1, 1, -1, 0, -2], a=A, b=B)
case("div-by-constant", "y = Div(a, b)", [-3, 3], a=[7, -7], fixed={"b": -2})
case("fmod-float", "y = Mod<fmod=1>(a, b)", f32([-1.5, 1]), a=f32([-7.5, 2**100]), b=f32([2, -3]))
BIG = 2**53 + 1
case("big-add", "y = Add(a, b)", [BIG + 2, MIN], a=[BIG, MAX], b=[2, 1])
case("big-div", "y = Div(a, b)", [BIG], a=[3 * BIG], b=[3])
case("big-equal", "y = Equal(a, b)", [False, True], a=[BIG - 1, BIG], fixed={"b": BIG})
case("big-sum", "y = ReduceSum<keepdims=0>(a)", BIG + 2, a=[BIG, 1, 1])
case("big-power", "y = Pow(a, b)", [3**39, -(3**39), 0, -1], a=[3, -3, 2, -1], b=[39, 39, -1, -3])
case("big-range", "y = Range(a, b, c)", [BIG, BIG + 1], a=BIG, b=BIG + 2, c=1)
case("big-matmul", "y = MatMul(a, b)", [[BIG + 6]], a=[[BIG, 2]], b=[[1], [3]])
case(
    "limit-literals",
    "m = Max(a, l) y = Min(m, h)",
    [MIN, MAX],
    a=[MIN, MAX],
    fixed={"l": MIN, "h": MAX},
)
U64 = np.array([2**64 - 1, 2**63], np.uint64)
case("unsigned-literal", "y = Div(a, b)", np.uint64([1, 0]), a=U64, fixed={"b": U64[0]})
case("unsigned-minimum", "y = ReduceMin<keepdims=0>(a)", U64[1], a=U64)
case(
    "narrow-wraps", "s = Add(a, a) y = Div(s, b)", np.int8([-28]), a=np.int8([100]), b=np.int8([2])
)
case("unused-division", "bad = Div(a, b) y = Add(a, b)", [1], a=[1], b=[0])
case("cast-truncates", "y = Cast<to=6>(x)", np.int32([1, -1, 0]), x=f32([1.9, -1.9, -0.5]))
case(
    "cast-to-bool",
    "b = Cast<to=9>(x) y = Cast<to=7>(b)",
    [1, 0, 1, 1],
    x=f32([0.5, -0.0, NAN, 256]),
)
case("wide-to-bool", "y = Cast<to=9>(x)", [True, False, True], x=[256, 0, 2**32])
case("cast-chain", "n = Cast<to=3>(x) y = Cast<to=7>(n)", [44, -1], x=[300, 255])
case(
    "negative-base",
    "y = Pow(a, b)",
    f32([-8, 16, -0.5, NAN, 1, -INF]),
    a=f32([-2, -2, -2, -2, -2, -0.0]),
    b=f32([3, 4, -1, 0.5, 0, -1]),
)

ODD = np.nextafter(f32(1), f32(2))
case("all-24-bits", "y = Mul(x, c)", f32([ODD, 2 * ODD]), x=f32([1, 2]), fixed={"c": ODD})
case(
    "no-regrouping",
    "s = Add(x, c) y = Sub(s, c)",
    f32([0, 2**25]),
    x=f32([1, 2**25]),
    fixed={"c": f32(2**25)},
)
case(
    "no-factoring",
    "p = Mul(a, c) q = Mul(b, c) y = Add(p, q)",
    f32([NAN]),
    a=f32([3e38]),
    b=f32([-3e38]),
    c=f32([2]),
)
case(
    "nan-stays", "d = Sub(x, x) y = Mul(d, z)", f32([NAN, 0]), x=f32([INF, 1]), fixed={"z": f32(0)}
)
case("nan-compares", "l = Less(x, z) y = Not(l)", [True, False], x=f32([NAN, -1]), z=f32(0))
case("nan-is-unequal", "y = Equal(x, x)", [False, True], x=f32([NAN, 1]))
case(
    "masks",
    "m = Add(x, mask) y = Softmax(m)",
    f32([[0.5, 0.5, 0], [1 / 3] * 3, [NAN] * 3]),
    x=np.ones((3, 3), np.float32),
    mask=f32([[0, 0, -INF], [LOWEST] * 3, [-INF] * 3]),
)
case(
    "infinite-literal",
    "y = Where(c, x, m)",
    f32([1, -INF]),
    c=[True, False],
    x=f32(1),
    fixed={"m": f32(-INF)},
)
ONES = np.ones((1, 1, 2, 2), np.float32)
case(
    "masked-row",
    "y = Attention(x, x, x, mask)",
    f32([[[[1, 1], [0, 0]]]]),
    x=ONES,
    mask=[[True, False], [False, False]],
)
TAILS = f32([-200, -100, -87, -20, 20, 200])
SIGMOIDS = f32([1 / (1 + math.exp(-x)) for x in TAILS.tolist()])
case("sigmoid-tails", "y = Sigmoid(x)", SIGMOIDS, rtol=2e-7, x=TAILS)
ANGLES = f32([1e4, -1e7, 1e20, 3e38, math.pi])
case("large-angles", "y = Sin(x)", f32([math.sin(x) for x in ANGLES.tolist()]), rtol=2e-7, x=ANGLES)

for lhs, rhs in [((5,), (5,)), ((5,), (2, 5, 3)), ((2, 3, 5), (5,)), ((2, 1, 3, 5), (4, 5, 7))]:
    a, b = normal(1, *lhs), normal(2, *rhs)
    case(f"matmul:{lhs}:{rhs}", "y = MatMul(a, b)", a @ b, atol=2e-6, a=a, b=b)
# The NaNs are dead by the time that the product runs, so its padded tiles take over their memory.
case(
    "stale-padding",
    "n = Log(x) t = Transpose(n) s = IsNaN(t) c = Cast<to=1>(s) r = ReduceMax(c) "
    "ar = Mul(a, r) br = Mul(b, r) y = MatMul(ar, br)",
    np.full((5, 7), 3, np.float32),
    x=np.full((64, 64), -1, np.float32),
    a=np.ones((5, 3), np.float32),
    b=np.ones((3, 7), np.float32),
)
FLAGS = np.array([[True, False, True], [False, False, True]])
case(
    "booleans-move",
    "t = Transpose(a) c = Concat<axis=0>(t, t) g = Gather(c, i) w = Where(g, no, g) y = Xor(w, g)",
    FLAGS.T[[2, 0]],
    a=FLAGS,
    i=[5, 0],
    fixed={"no": False},
)
case(
    "narrow-literals",
    "m = Max(a, low) n = Neg(m) y = Sub(n, low)",
    np.int8([0, 1, -127]),
    a=np.int8([-128, 127, -1]),
    fixed={"low": np.int8(-128)},
)
case(
    "round-trip",
    "f = Cast<to=1>(x) y = Cast<to=7>(f)",
    [2**24, -(2**53)],
    x=[2**24 + 1, -BIG],
)
case(
    "equal-tables",
    "y = RotaryEmbedding(x, t, t)",
    f32([[[[NAN, INF]]]]),
    x=f32([[[[3e38, 3e38]]]]),
    t=f32([[[2]]]),
)
case(
    "constant-branch",
    "y = If<then_branch = a () => (float[5] p) { p = Neg(x) },"
    " else_branch = b () => (float[5] q) { q = Abs(x) }>(c)",
    -ROW,
    x=ROW,
    c=True,
)
case(
    "repeated-places",
    'a = ScatterND(x, i, u) y = ScatterND<reduction="add">(a, i, u)',
    f32([[0, 0], [11, 14], [6, 8]]),
    x=np.zeros((3, 2), np.float32),
    i=[[1], [-1], [1]],
    u=f32([[1, 2], [3, 4], [5, 6]]),
)
case(
    "scatter-into-a-corner",
    'y = ScatterElements<axis=1, reduction="max">(x, i, u)',
    [[1, 2, 9], [4, 5, 6]],
    x=[[1, 2, 3], [4, 5, 6]],
    i=np.int32([[-1, 2]]),
    u=[[9, 7]],
)
case(
    "codes-of-zeros",
    "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)",
    f32([0, 0]),
    x=f32([0, 0]),
)
case(
    "four-bit-codes",
    "q = QuantizeLinear<output_dtype=22>(x, s) y = DequantizeLinear(q, s)",
    f32([-16, 0, 4, 14, -16]),
    x=f32([-99, 1, 3, INF, NAN]),
    s=f32(2),
)
case(
    "sums-past-float32",
    "y = MatMulInteger(a, b, rows, column)",
    np.int32([[-255 * 255 * 301], [-254 * 255 * 301]]),
    a=np.full((2, 301), 255, np.uint8),
    b=np.full((301, 1), -128, np.int8),
    rows=np.uint8([0, 1]),
    column=np.int8([127]),
)

RUNS = {
    "inputs": {"as_constants": False},
    "constants": {"as_constants": True},
    "sanitized": {"as_constants": False, "numerics": "fp32", **SANITIZED},
}


@functools.cache
def outcomes(run):
    return {each.case.name: each for each in run_cases(list(CASES.values()), **RUNS[run])}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("run", RUNS)
def test_pitfall(run, name):
    if "cc" in RUNS[run] and not shutil.which("gcc"):
        pytest.skip("needs gcc for its sanitizers")
    outcome = outcomes(run)[name]
    assert outcome.verdict == "right", outcome.detail


@pytest.mark.parametrize(
    ("body", "operands", "cause"),
    [
        ("Gather(a, b)", {"a": i64([1, 2]), "b": i64([0, 2])}, "index 2"),
        ("GatherND(a, b)", {"a": i64([[1, 2], [3, 4]]), "b": i64([[1, -3]])}, "index -3"),
        ("ScatterND(a, b, a)", {"a": i64([1, 2]), "b": i64([[0], [2]])}, "index 2"),
        ("Div(a, b)", {"a": i64([1, 2]), "b": i64([1, 0])}, "by zero"),
        ("Mod(a, b)", {"a": i64([1, 2]), "b": i64(0)}, "by zero"),
    ],
)
def test_a_bad_value_stops_the_run_or_the_compiler_by_name(body, operands, cause):
    body, outputs = f"[culprit] y = {body}", {"y": "int64"}
    with pytest.raises(GuestError, match=f"{cause}.*culprit"):
        run_ours(make_model(body, operands, outputs=outputs), operands)
    with pytest.raises(InputError, match=f"culprit.*{cause}"):
        run_ours(make_model(body, {}, operands, outputs), {})


@pytest.mark.parametrize(
    "body", ["y = Gather(one, i)", "wide = Expand(x, shape) y = GatherElements(wide, i)"]
)
def test_an_index_is_checked_even_if_all_elements_are_alike(body):
    inputs = {"x": f32(1), "i": i64([3])}
    with pytest.raises(GuestError, match="index 3"):
        run_ours(make_model(body, inputs, {"one": f32([1]), "shape": [3]}), inputs)


def test_names_stay_text():
    names = ["x:0", "x_0", "int", "rows", "*/ #error", 'a"b\\', "a\nb", "名前", "??/", "x#1", "9"]
    inputs = {name: f32([2**place, 0]) for place, name in enumerate(names)}
    model = make_model("", inputs, outputs={f"{name}'": "float32" for name in names})
    for name, previous in zip(names, ["x:0", *(f"{name}'" for name in names)], strict=False):
        model.graph.node.append(onnx.helper.make_node("Add", [previous, name], [f"{name}'"], name))
    results = run_ours(model, inputs)
    assert [results[f"{name}'"][0] for name in names] == [2 << n for n in range(len(names))]


def test_an_output_may_be_an_input_a_constant_or_another_output():
    outputs = dict.fromkeys(["x", "c", "y", "z"], "float32")
    model = make_model("y = Neg(x) z = Identity(y)", {"x": ROW}, {"c": GRID}, outputs)
    expected = {"x": ROW, "c": GRID, "y": -ROW, "z": -ROW}
    np.testing.assert_equal(run_ours(model, {"x": ROW}), expected)
