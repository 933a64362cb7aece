"""Paged attention on its own: every plan against float64, and against the bits of the others."""

import numpy as np
import pytest
from tvm import s_tir

import tvm_qwen
from tvm_qwen.compiler.frontend.model import Model
from tvm_qwen.compiler.graph.function import Origin
from tvm_qwen.compiler.graph.graph import Graph
from tvm_qwen.compiler.graph.ops.attention import Attention
from tvm_qwen.compiler.graph.shapes import ROWS
from tvm_qwen.compiler.options import CompileOptions
from tvm_qwen.compiler.pipeline import build, design
from tvm_qwen.runner.guest import Guest
from tvm_qwen.schedules.choices import AttentionKey, Choice
from tvm_qwen.schedules.trace import Trace
from tvm_qwen.system.errors import TvmQwenError

TOKENS, BLOCKS, KV_HEADS, PER_KEY, HEAD_DIM = 100, 9, 2, 3, 21
# By entry: the window, and the decisions. Tiles of two rows pad the three heads.
CASES = {
    "default": (0, {}),
    "padded": (0, {"tile_rows": 2, "key_columns": 4, "run": 2, "heads_first": 0}),
    "by_blocks": (0, {"tile_rows": 1, "value_columns": 4, "run": 1}),
    "window": (34, {"tile_rows": 2}),
}


def entry(name, window=0, blocks=BLOCKS):
    graph = Graph(name, 2 * TOKENS)
    graph.origin = Origin("attention")
    heads = {"q": KV_HEADS * PER_KEY, "k": KV_HEADS, "v": KV_HEADS}
    inputs = [graph.input(x, (ROWS, n, HEAD_DIM), "float32") for x, n in heads.items()]
    inputs += [graph.input(x, (ROWS,), "int32") for x in ("positions", "sequences")]
    inputs.append(graph.input("table", (2, blocks // 2), "int32"))
    return graph.finish({"y": graph.apply(Attention(name, blocks, window), *inputs)})


def inputs():
    """Two sequences, their rows and their blocks in no order, with scores and values far apart."""
    rng = np.random.default_rng(0)
    q, k, v = (
        rng.standard_normal((2 * TOKENS, n, HEAD_DIM))
        * 2.0 ** rng.integers(*sizes, (2 * TOKENS, n, 1))
        for n, sizes in ((KV_HEADS * PER_KEY, (-12, 5)), (KV_HEADS, (-3, 2)), (KV_HEADS, (-6, 1)))
    )
    sequences, positions = np.divmod(rng.permutation(2 * TOKENS), TOKENS)
    table = rng.permutation(BLOCKS)[:8].reshape(2, 4)
    return [*(x.astype("f") for x in (q, k, v)), positions, sequences, table]


def reference(window, arrays=None):
    q, k, v, positions, sequences, _ = arrays or inputs()
    k, v = (np.repeat(x.astype(float), PER_KEY, axis=1) for x in (k, v))
    age = positions[:, None] - positions
    seen = (sequences[:, None] == sequences) & (age >= 0) & (age < (window or TOKENS))
    scores = np.where(seen, np.einsum("ihd,jhd->hij", q, k) / HEAD_DIM**0.5, -np.inf)
    powers = np.exp(scores - scores.max(axis=-1, keepdims=True))
    return np.einsum("hij,jhd->ihd", powers / powers.sum(axis=-1, keepdims=True), v)


def built(folder, names, **flags):
    options, shape = CompileOptions(harts=2, **flags), AttentionKey("fixed", 1, 1, 1, 1, 32)
    given = {name: (shape, Choice(Trace().deciding(CASES[name][1]))) for name in names}
    build_plan = design(Model([entry(n, CASES[n][0]) for n in names]), options, given=given)
    return build(build_plan, folder / "package", options.resolve_toolchain()).package


def run(guest, name, arrays):
    own = guest.package.program.entry(name)
    for tensor, array in zip(own.inputs, arrays, strict=True):
        guest.write(tensor, array)
    guest.call(name, own.max_rows)
    return guest.read(own.outputs[0])


def results(package, arrays=None):
    with Guest(package, timeout=120) as guest:
        return {
            each.name: run(guest, each.name, arrays or inputs()) for each in package.program.entries
        }


@pytest.fixture(scope="module")
def scalar(tmp_path_factory):
    return built(tmp_path_factory.mktemp("attention"), CASES)


def test_every_plan_gives_the_same_bits(scalar):
    found = results(scalar)
    for name, (window, _) in CASES.items():
        assert np.abs(found[name] - reference(window)).max() < 2e-5, name
    assert found["default"].tobytes() == found["padded"].tobytes() == found["by_blocks"].tobytes()
    tiles = (scalar.path / "src" / "tiles.h").read_text()
    assert all(f"_{tile}(" in tiles for tile in ("3x8_of_8_in_16s", "2x4_of_8", "1x4_of_8"))


def test_vectors_take_every_loop_over_tokens_and_change_no_bit(scalar, tmp_path):
    package = built(tmp_path, ["padded", "window"], vlen=128)
    expected = results(scalar)
    assert all(y.tobytes() == expected[name].tobytes() for name, y in results(package).items())
    source = (package.path / "src" / "kernels.c").read_text()
    assert "_in_32s(" in source
    for function in ("tq_times", "tq_exp_below", "tq_add_wide", "tq_larger", "tq_dequantize"):
        assert f"{function}_" in source
        assert f"{function}(" not in source


@pytest.mark.parametrize(("operand", "at", "index"), [(3, 5, 128), (4, 5, 2), (5, (1, 2), BLOCKS)])
def test_an_index_out_of_range_stops_the_run(scalar, operand, at, index):
    arrays = inputs()
    arrays[operand][at] = index
    with pytest.raises(TvmQwenError, match=f"index.* {index}"), Guest(scalar) as guest:
        run(guest, "default", arrays)


@pytest.mark.parametrize("name", ["default", "by_blocks"])
def test_so_does_a_block_that_is_only_read(scalar, name):
    arrays = inputs()
    arrays[3], arrays[5][0, 0] = np.maximum(arrays[3], 32), BLOCKS
    with pytest.raises(TvmQwenError, match=f"index.* {BLOCKS}"), Guest(scalar) as guest:
        run(guest, name, arrays)


def test_a_users_rule_is_offered_attention():
    def unrolled(function, target):
        if function.attrs["operator"] != "attention":
            return None
        sch = s_tir.Schedule(function)
        sch.unroll(sch.get_loops(sch.get_sblock("value_tile"))[-1])
        sch.parallel(sch.get_loops(sch.get_sblock("result"))[0])
        return sch

    build_plan = design(Model([entry("main")]), CompileOptions(), [unrolled])
    assert build_plan.loops[build_plan.calls.kernels[-1].name].script().count("_in_16s") == 3


def test_the_stack_under_a_window_does_not_grow_with_the_context():
    def stack(window, blocks):
        return design(
            Model([entry("main", window, blocks)]), CompileOptions()
        ).program.kernel_stack_bytes

    assert stack(34, 16) == stack(34, 1024) < stack(0, 16)


def test_a_boards_tile_that_divides_nothing_changes_no_bit(scalar, tmp_path):
    board = tvm_qwen.new_board(tmp_path / "board", tiles=["fixed:2x5"])
    package, expected = built(tmp_path, ["window"], target=str(board.path)), results(scalar)
    assert results(package)["window"].tobytes() == expected["window"].tobytes()
    assert "_2x5_of_35(" in (package.path / "src" / "kernels.c").read_text()


def extreme_inputs():
    """With a key and a value that round up to 2^15, a row of zeros, and keys beyond float16."""
    arrays = q, k, v, *_ = inputs()
    k[0, 0, 3], v[1, 1, 4], k[2], v[3] = 64 - 2**-12, 8 - 2**-15, 0, 0
    q[:, PER_KEY:] *= 2.0**-20
    k[:, 1] *= 2.0**20
    return arrays


def in_16_bits(x):
    step = 2.0 ** (np.frexp(np.abs(x).max(axis=-1, keepdims=True))[1] - 15)
    return np.minimum(np.rint(x / step), 2**15 - 1) * step


@pytest.mark.parametrize(
    ("numerics", "builds"),
    [
        ("fixed", [(CASES, {}), (["padded", "window"], {"vlen": 128}), (["window"], "fixed:2x5")]),
        ("fp32", [(["window"], {"target": "host"}), (["window"], {"vlen": 256})]),
    ],
)
def test_a_16_bit_cache_rounds_as_documented_with_the_same_bits_everywhere(
    numerics, builds, tmp_path
):
    arrays = q, k, v, *addressing = extreme_inputs()
    rounded, bits, sources = [q, in_16_bits(k), in_16_bits(v), *addressing], {}, []
    assert (np.abs(rounded[1] - k) <= 2.0**-15 * np.abs(k).max(axis=-1, keepdims=True)).all()
    for n, (names, flags) in enumerate(builds):
        own = flags
        if isinstance(flags, str):
            own = {"target": str(tvm_qwen.new_board(tmp_path / "board", tiles=[flags]).path)}
        package = built(tmp_path / str(n), names, numerics=numerics, cache_bits=16, **own)
        sources.append((package.path / "src" / "kernels.c").read_text())
        for name, y in results(package, arrays).items():
            window = CASES[name][0]
            error = np.abs(y - reference(window, rounded)).max()
            assert error < 2e-5 < np.abs(y - reference(window, arrays)).max(), name
            assert bits.setdefault(window, y.tobytes()) == y.tobytes(), (name, flags)
    assert "__riscv_vle16" in sources[1]
    assert all(("_int16(" in source) == (numerics == "fixed") for source in sources[:2])
