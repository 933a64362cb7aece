import shutil

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file

import tvm_qwen
from checkpoint_files import Recorder, copy_of, edit_json
from gguf_files import converted, gguf_name, save
from tvm_qwen.compiler.frontend.model import open_checkpoint
from tvm_qwen.compiler.frontend.source import with_defaults
from tvm_qwen.models.families import read_family
from tvm_qwen.numerics.modes import WeightUse, mode_of
from tvm_qwen.system.errors import InputError
from tvm_qwen.validation.rounding import ModeRounding

SIZES = {"hidden_size": 64, "intermediate_size": 96, "head_dim": 16, "moe_intermediate_size": 32}
FLAGS = {"harts": 1, "max_length": 48, "chunk_rows": 8}


def widened(name, tmp_path, **sizes):
    """A stored checkpoint's kind of model, with seeded rows that are whole blocks."""
    folder, random = copy_of(name, tmp_path), np.random.default_rng(0)
    edit_json(folder / "config.json", SIZES | sizes)
    tensors = {}
    for key, shape in read_family(folder / "config.json").config().weight_shapes().items():
        values = random.standard_normal(shape, np.float32) / 8 + (len(shape) == 1)
        if len(shape) == 3:
            tensors |= {key.replace("experts", f"experts.{n}"): v for n, v in enumerate(values)}
        else:
            tensors[key] = values
    save_file(tensors, folder / "model.safetensors")
    parts = converted(name, folder)
    shutil.rmtree(folder)
    return parts


@pytest.mark.parametrize("name", ["llama", "qwen3-moe"])
@pytest.mark.parametrize("kind", ["Q4_0", "Q8_0"])
def test_integers_and_scales_multiply_out_to_the_weights(name, kind, tmp_path):
    parts = widened(name, tmp_path)
    model = open_checkpoint(save(tmp_path / "q.gguf", *parts, lambda _: kind))
    exact = open_checkpoint(save(tmp_path / "f.gguf", *parts))
    assert "model.embed_tokens.weight" in model.quantized_types
    for key in model.quantized_types:
        given, type_ = model.weights[key].quantized, gguf.GGMLQuantizationType[kind]
        expected = gguf.dequantize(gguf.quantize(exact.load(key), type_), type_)
        assert (given.bits, given.levels().dtype) == (int(kind[1]), np.int8)
        np.testing.assert_array_equal(given.levels() * given.scales().repeat(32, -1), expected)
        np.testing.assert_array_equal(model.load(key), expected)


# Where a block has its FP16 numbers, in bytes. Any other bytes will do.
HALVES = {"Q4_1": (0, 2), "Q5_0": (0,), "Q5_1": (0, 2), "Q4_K": (0, 2), "Q5_K": (0, 2)}
HALVES |= {"Q6_K": (208,)}
MIXED = {"token_embd": "Q6_K", "attn_q": "Q4_K", "attn_k": "Q5_K", "attn_v": "Q5_0"}
MIXED |= {"ffn_gate": "Q4_1", "ffn_up": "Q5_1", "ffn_down": "Q6_K"}


def mixed_file(tmp_path):
    """With seeded blocks of the types that `gguf` cannot write, and of some that it can."""
    metadata, tensors = widened("llama", tmp_path, hidden_size=256, intermediate_size=256)
    kinds, random = (
        {name: MIXED.get(name.split(".")[-2]) for name in tensors},
        np.random.default_rng(0),
    )
    for name in filter(kinds.get, tensors):
        elements, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kinds[name]]]
        rows, depth = tensors[name].shape
        blocks = random.integers(256, size=(rows, depth // elements, size), dtype=np.uint8)
        scale = 2.0 ** (-14 if elements == 256 else -8)
        for at, factor in zip(HALVES[kinds[name]], (1, 8 if elements == 256 else -8), strict=False):
            halves = random.uniform(0.25, 1, blocks.shape[:2]) * scale * factor
            blocks[..., at : at + 2] = halves.astype("<f2")[..., None].view(np.uint8)
        tensors[name] = blocks.reshape(rows, -1)
    return save(tmp_path / "m.gguf", metadata, tensors, lambda name: kinds[name] or "Q8_0")


def test_codes_with_offsets_or_more_bits_multiply_out_too(tmp_path):
    model = open_checkpoint(mixed_file(tmp_path))
    assert set(model.quantized_types.values()) == {*HALVES, "Q8_0"}
    for key, kind in model.quantized_types.items():
        given, right = model.weights[key].quantized, model.load(key)
        levels, half = given.levels(), 1 << int(kind[1]) - 1
        assert -half <= levels.min() < levels.max() == half - 1
        scales, offsets = (x.repeat(given.block, -1) for x in (given.scales(), given.zero_values()))
        np.testing.assert_allclose(levels * scales + offsets, right, 0, 2e-7 * np.abs(right).max())


def test_a_mixed_file_runs_its_own_codes(tmp_path):
    path, progress = mixed_file(tmp_path), Recorder()
    package = tvm_qwen.compile(path, tmp_path / "p", progress=progress, **FLAGS).package
    assert not any("dequantised" in note for note in progress.notes)
    used = {tile.numerics for kernel in tvm_qwen.inspect(package).kernels for tile in kernel.tiles}
    assert used >= {"int4-offset", "int8-offset", "int8-f16", "int8-f16-g16"}
    assert tvm_qwen.validate(package, reference=path, per_layer=True, max_kl=1e-5).verdict == "PASS"


def test_an_older_package_is_held_to_the_rounding_that_it_had(tmp_path):
    model, key = open_checkpoint(mixed_file(tmp_path)), "model.layers.0.mlp.down_proj.weight"

    def rounded(version, use):
        rounding = ModeRounding(mode_of("int8"), version, {key: use}, lambda _: weight.quantized)
        return rounding(weight.load(), key).vectors

    weight = model.weights[key]
    np.testing.assert_array_equal(rounded(2, model.use(key)), rounded(2, WeightUse()))
    assert not np.array_equal(rounded(3, model.use(key)), rounded(3, WeightUse()))


def test_a_scale_that_is_not_finite_is_refused(tmp_path):
    metadata, tensors = widened("llama", tmp_path)
    key = "model.layers.0.mlp.up_proj.weight"
    tensors[gguf_name(key)] = np.full((96, 2 * 18), 255, np.uint8)
    model = open_checkpoint(save(tmp_path / "m.gguf", metadata, tensors, lambda _: "Q4_0"))
    with pytest.raises(InputError, match=r"'blk\.0\.ffn_up\.weight' holds nan"):
        model.weights[key].quantized.scales()


@pytest.mark.parametrize(
    ("kind", "numerics"), [("Q4_0", "int4"), ("Q8_0", "int8"), ("Q5_1", "int8"), ("F16", None)]
)
def test_the_layers_set_the_default_numerics(kind, numerics, tmp_path):
    def types(name):
        return kind if name.startswith("blk.") else "Q8_0"

    path = save(tmp_path / "m.gguf", *widened("qwen3", tmp_path), types)
    assert with_defaults(path, {}).get("numerics") == numerics
    assert with_defaults(tmp_path, {"numerics": "fp32"}) == {"numerics": "fp32"}


def test_tensors_that_lose_their_integers_are_counted(tmp_path):
    def types(name):
        return "Q5_0" if "ffn_down" in name else "Q8_0" if "attn_v" in name else "Q4_0"

    path, progress = save(tmp_path / "m.gguf", *widened("qwen3", tmp_path), types), Recorder()
    assert tvm_qwen.load(path, progress=progress).flags == {"numerics": "int4"}
    assert progress.notes[0].endswith("converted for --numerics int4: 2 of Q8_0, 2 of Q5_0.")


def test_a_q4_0_file_validates_and_then_generates_from_the_cache(cli, tmp_path):
    path = save(tmp_path / "a é.GGUF", *widened("qwen3", tmp_path), lambda _: "Q4_0")
    result = tvm_qwen.validate(path, max_kl=1e-4, **FLAGS).to_json()
    assert result["verdict"] == "PASS"

    flags = [word for name, n in FLAGS.items() for word in (f"--{name.replace('_', '-')}", n)]
    outcome = cli("generate", path, *flags, "--prompt", "Hello", "--max-new-tokens", 2, "--json")
    assert outcome.status == 0
    assert "Compiling" not in outcome.err
