"""The options of ONNX Runtime's own operators, for which onnx has no node cases."""

import numpy as np
import onnx
import pytest
from onnx_graphs import imported, make_model, normal, run_ours, run_reference
from onnxruntime.capi.onnxruntime_pybind11_state import get_all_operator_schema

from onnx_node_cases import Case, run_cases
from tvm_qwen.compiler.frontend.onnx.converters import find
from tvm_qwen.runner.faults import GuestError
from tvm_qwen.system.errors import InputError

RNG = np.random.default_rng(0)
X, SCALE, BIAS = normal(0, 2, 3, 40), normal(1, 40), normal(2, 40)
ANGLES = normal(3, 12, 8)
TABLES = {"cos": np.cos(ANGLES), "sin": np.sin(ANGLES)}
COUNTING = """
    sums = ReduceSum<keepdims=0>(mask, axis)
    last = Sub(sums, one)
    total = ReduceMax<keepdims=0>(sums)
"""


def codes(*shape):
    return RNG.integers(256, size=shape, dtype=np.uint8)


def attention(options="", *, tokens, cached, lengths, total, width=16, packed=False, ids=None):
    batch = len(lengths)
    inputs = {"q": normal(4, batch, tokens, (8 if packed else 4) * width)}
    if not packed:
        inputs |= {name: normal(ord(name), batch, tokens, 2 * width) for name in "kv"}
    inputs |= {f"p{name}": normal(ord(name) + 1, batch, 2, cached, width) for name in "kv"}
    inputs["last"] = np.int32(lengths) - 1
    operands = 'q, "", ""' if packed else "q, k, v"
    inputs |= {} if ids is None else {"ids": np.array(ids)}
    body = (
        f"y, keys, values = com.microsoft.GroupQueryAttention<num_heads=4, kv_num_heads=2{options}>"
        f"({operands}, pk, pv, last, total, cos, sin{', ids' if ids else ''})"
    )
    return body, inputs, {"total": np.int32(total), **TABLES}


def total_from_mask(width, **sizes):
    """As onnxruntime-genai writes it for graph capture."""
    body, inputs, constants = attention(ROTARY, **sizes)
    del constants["total"]
    inputs["mask"] = np.int32(np.arange(width) <= inputs.pop("last")[:, None])
    return COUNTING + body, inputs, constants | {"axis": np.array([1]), "one": np.int32([1])}


def n_bits(bits, zeros=None, groups=None):
    constants = {"b": codes(5, 3, 2 * bits), "s": normal(5, 15) / 2**bits, "bias": BIAS[:5]}
    constants |= {} if zeros is None else {"z": zeros}
    operator = f"com.microsoft.MatMulNBits<K=40, N=5, bits={bits}, block_size=16>"
    constants |= {} if groups is None else {"g": np.int32(groups)}
    z, g = (name if name in constants else '""' for name in "zg")
    return f"y = {operator}(x, b, s, {z}, {g}, bias)", {"x": X}, constants


def bnb4(kind, depth, count, transposed=1):
    constants = {"b": codes(-(-depth * count // 2)), "s": normal(5, -(-depth * count // 16))}
    options = f"K={depth}, N={count}, block_size=16, quant_type={kind}, transB={transposed}"
    return f"y = com.microsoft.MatMulBnb4<{options}>(x, b, s)", {"x": X[..., :depth]}, constants


def simple(call, **constants):
    results = 'y, "", "", total' if call.startswith("Skip") else "y"
    constants |= {"skip": X[::-1], "scale": SCALE, "bias": BIAS}
    return f"{results} = com.microsoft.{call}", {"x": X}, constants


def product(options, a, b):
    inputs = {"a": normal(0, *a), "b": normal(1, *b)}
    return f"y = com.microsoft.FusedMatMul<{options}>(a, b)", inputs, {}


def gemm(activation, options=""):
    call = f'FusedGemm<transB=1, activation="{activation}"{options}>(a, b, c)'
    return f"y = com.microsoft.{call}", {"a": X[0]}, {"b": X[1] / 4, "c": BIAS[:3]}


def bert(call, mask, results="y"):
    constants = {"w": normal(8, 40, 48) / 6, "b": normal(9, 48), "past": normal(10, 2, 2, 2, 2, 8)}
    constants |= {"extra": normal(11, 1, 2, 3, 3), "cache": normal(12, 2, 2, 2, 20)}
    constants |= {
        "b3": normal(13, 120),
        "x8": X8,
        "w8": W8,
        "s": np.float32(0.004),
        "z": X8[0, 0, 0],
    }
    constants |= {"other": X[::-1]}
    return f"{results} = com.microsoft.{call}", {"x": X, "mask": np.int32(mask)}, constants


def embedding(operator, tables, **constants):
    inputs = {"ids": np.int32([[4, 0, 2], [1, 1, 3]]), "kinds": np.int32([[0, 1, 1], [1, 0, 0]])}
    names = ", ".join([*inputs, *tables])
    return f"y, counts = com.microsoft.{operator}({names})", inputs, constants


X8, W8, PADDED = codes(2, 3, 40), codes(40, 48), [[1, 1, 1], [0, 1, 1]]
STEP = {"tokens": 1, "cached": 6, "lengths": [7, 3], "total": 7}
PROMPT = {"tokens": 5, "cached": 0, "lengths": [5], "total": 5}
ROTARY = ", do_rotary=1"
GRAPHS = {
    "gqa-packed": attention(ROTARY, packed=True, **STEP),
    "gqa-partial-interleaved": attention(f"{ROTARY}, rotary_interleaved=1", width=32, **STEP),
    "gqa-window": attention(", local_window_size=2", **PROMPT),
    "gqa-window-step": attention(", local_window_size=2", **STEP),
    "gqa-softcap": attention(", softcap=1.5, scale=0.5", **PROMPT),
    "gqa-roomy-cache": attention(ROTARY, tokens=2, cached=10, lengths=[6], total=6),
    "gqa-prompt-in-roomy-cache": attention(ROTARY, tokens=3, cached=10, lengths=[3], total=3),
    "gqa-counted-step": total_from_mask(7, **STEP),
    "gqa-counted-roomy-step": total_from_mask(9, tokens=1, cached=9, lengths=[5, 3], total=5),
    "gqa-counted-roomy-prompt": total_from_mask(9, tokens=3, cached=9, lengths=[3, 2], total=3),
    "gqa-counted-prompt-ids": total_from_mask(
        9, tokens=2, cached=9, lengths=[2], total=2, ids=[[4, 9]]
    ),
    "gqa-padded-prompt": attention(ROTARY, tokens=5, cached=0, lengths=[5, 3], total=5),
    "gqa-window-0-step": attention(", local_window_size=0", **STEP),
    "gqa-both-ways": attention(", causal=0", tokens=3, cached=0, lengths=[3, 2], total=3),
    "gqa-prompt-ids": attention(
        ROTARY, tokens=2, cached=0, lengths=[2, 2], total=2, ids=[[3, 9], [7, 2]]
    ),
    "gqa-step-ids": attention(ROTARY, ids=[[3], [9]], **STEP),
    "gqa-later-ids": attention(ROTARY, tokens=2, cached=4, lengths=[6], total=6, ids=[[9, 1]]),
    "fused-matmul": product("transA=1, alpha=0.5", (2, 4, 3), (4, 5)),
    "fused-matmul-vector": product("transA=1, transB=1", (4,), (5, 4)),
    "fused-matmul-batches": product(
        "transBatchA=1, transBatchB=1, transB=1", (4, 2, 3, 5), (6, 2, 3, 5)
    ),
    "fused-gemm-tanh": gemm("Tanh"),
    "fused-gemm-hard": gemm("HardSigmoid", ", activation_alpha=0.1, activation_beta=0.4"),
    "integer-to-float": (
        "y = com.microsoft.MatMulIntegerToFloat(a, b, s, t, z, zeros, bias)",
        {"a": X8},
        {"b": W8[:, :40], "s": np.float32(1e-5), "t": SCALE, "z": X8[0, 0, 0], "zeros": X8[1, 1]}
        | {"bias": BIAS},
    ),
    "bert-ends": bert("Attention<num_heads=2>(x, w, b, mask)", [3, 2]),
    "bert-starts": bert('Attention<num_heads=2>(x, w, b, mask, "", extra)', [3, 2, 1, 0]),
    "bert-sizes": bert(
        "Attention<num_heads=2, qkv_hidden_sizes=[12, 12, 24], scale=0.2>(x, w, b, mask)", PADDED
    ),
    "bert-rows": bert(
        "Attention<num_heads=2, mask_filter_value=-2.0>(x, w, b, mask)", normal(0, 2, 3, 3) > 0
    ),
    "gpt2": bert(
        "Attention<num_heads=2, unidirectional=1>(x, w, b, mask, past)",
        [[1, 1, 1, 1, 1], [0, 1, 0, 1, 1]],
        "y, present",
    ),
    "gpt2-padded": bert("Attention<num_heads=2, unidirectional=1>(x, w, b, mask)", PADDED),
    "bert-8-bit": bert("QAttention<num_heads=2>(x8, w8, b, s, s, mask, z, z)", PADDED),
    "multi-head": bert("MultiHeadAttention<num_heads=2>(x, other, x, b3, mask, extra)", PADDED),
    "multi-head-past": bert(
        'MultiHeadAttention<num_heads=2, unidirectional=1>(x, x, x, "", mask, "", cache, cache)',
        [5, 4],
        "y, keys, values",
    ),
    "embedding": embedding(
        "EmbedLayerNormalization",
        ["words", "places", "places", "scale", "bias", "kinds"],
        words=normal(1, 5, 40),
        places=X[0],
        scale=SCALE,
        bias=BIAS,
    ),
    "embedding-8-bit": embedding(
        "QEmbedLayerNormalization<epsilon=1e-5>",
        ["words", "places", "places", "scale", "bias", '""', *"ststszzzzz"],
        words=codes(5, 40),
        places=X8[0],
        scale=X8[1, 0],
        bias=X8[1, 1],
        s=np.float32(0.01),
        t=np.float32(0.02),
        z=np.uint8(120),
    ),
    "4-bit-zeros": n_bits(4, codes(10)),
    "4-bit-float-zeros": n_bits(4, normal(6, 15) + 8),
    "8-bit": n_bits(8),
    "2-bit": n_bits(2),
    "4-bit-groups": n_bits(4, codes(10), RNG.permutation(40) // 16),
    "4-bit-groups-float-zeros": n_bits(4, normal(6, 15) + 8, RNG.permutation(40) // 16),
    "4-bit-uneven-groups": n_bits(4, None, RNG.integers(3, size=40)),
    "fp4": bnb4(0, 40, 6),
    "nf4-odd": bnb4(1, 39, 5),
    "gather-zeros": (
        "y = com.microsoft.GatherBlockQuantized<block_size=16>(b, i, s, z)",
        {"i": np.array([[4, -2, 0]])},
        {"b": codes(5, 24), "s": normal(7, 5, 3), "z": codes(5, 2)},
    ),
    "rotary-3d": simple(
        "RotaryEmbedding<num_heads=2, rotary_embedding_dim=16>(x, at, cos, sin)",
        at=[[3, 1, 4], [1, 5, 9]],
        **TABLES,
    ),
    "rotary-3d-wide-table": simple(
        "RotaryEmbedding<num_heads=2, rotary_embedding_dim=8, interleaved=1>(x, at, wide, wide)",
        at=[4],
        wide=normal(3, 12, 10),
    ),
    "skip-rms-norm": simple("SkipSimplifiedLayerNormalization<epsilon=0.1>(x, skip, scale, bias)"),
    "skip-layer-norm": simple("SkipLayerNormalization(x, skip, scale, bias, bias)"),
    "gelu": simple("Gelu(x)"),
    "bias-gelu": simple("BiasGelu(x, bias)"),
    "fast-gelu": simple("FastGelu(x, bias)"),
    "quick-gelu": simple("QuickGelu(x)"),
}


def model_of(body, inputs, constants):
    results = body.removeprefix(COUNTING).partition(" =")[0]
    names = [name for name in results.split(", ") if name != '""']
    types = {name: "int32" if name == "counts" else "float32" for name in names}
    return make_model(body, inputs, constants, types)


@pytest.fixture(scope="module")
def outcomes():
    cases = []
    for name, (body, inputs, constants) in GRAPHS.items():
        model = model_of(body, inputs, constants)
        cases.append(Case(name, model, inputs, run_reference(model, inputs), 0, 1e-5))
    return {outcome.case.name: outcome for outcome in run_cases(cases, as_constants=False)}


@pytest.mark.parametrize("name", GRAPHS)
def test_an_operator_agrees_with_onnx_runtime(outcomes, name):
    assert outcomes[name].verdict == "right", outcomes[name].detail


@pytest.mark.parametrize("length", [1, 9])
def test_a_sequence_that_does_not_fit_its_cache_stops_the_run(length):
    body, inputs, constants = attention(tokens=2, cached=6, lengths=[length], total=8)
    with pytest.raises(GuestError, match="out of range"):
        run_ours(model_of(body, inputs, constants), inputs)


def test_a_negative_position_stops_the_run():
    body, inputs, constants = attention(ROTARY, ids=[[3], [-2]], **STEP)
    with pytest.raises(GuestError, match="out of range"):
        run_ours(model_of(body, inputs, constants), inputs)


@pytest.mark.parametrize("setting", ["smooth_softmax=1", 'k_quant_type="PER_TENSOR"'])
def test_an_attribute_that_is_idle_by_default_is_refused_at_other_values(setting):
    with pytest.raises(InputError, match=f"{setting.partition('=')[0]}' = .* is not supported"):
        imported(model_of(*attention(f", {setting}", **PROMPT)))


def test_the_backward_pass_of_matmul_bnb4_is_refused():
    with pytest.raises(InputError, match="'transB' = 0 is not supported"):
        imported(model_of(*bnb4(1, 32, 32, transposed=0)))


def test_every_default_that_onnx_runtime_writes_out_is_taken():
    refused = []
    for schema in get_all_operator_schema():
        converter = find(schema.domain, schema.name, schema.since_version)
        # ONNX Runtime reads no standard operator as it was before opset 7.
        if converter and (schema.domain or schema.since_version >= 7):
            known = converter.signature.parameters
            for name, attribute in schema.attributes.items():
                default = onnx.AttributeProto.FromString(attribute._default_value)
                value = default.s.decode() or default.i
                if default.type and name not in known and value not in converter.idle.get(name, ()):
                    refused.append((schema.name, name))
    assert refused == []
