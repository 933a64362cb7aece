"""Checkpoints that GPTQModel, AutoAWQ, MLX, llm-compressor or bitsandbytes has quantised."""

import json
import re
import shutil

import ml_dtypes
import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file, save_file

import tvm_qwen
from checkpoint_files import ABSENT, CHECKPOINTS, Recorder, copy_of, edit_json, edit_tensors
from family_files import FAMILIES
from tvm_qwen.compiler.frontend.checkpoint.checkpoint import Checkpoint
from tvm_qwen.compiler.frontend.checkpoint.quantized import read_method
from tvm_qwen.compiler.frontend.checkpoint.tensors import tensors_in
from tvm_qwen.models.decoder import EMBEDDING, NumpyModel
from tvm_qwen.models.families import read_family
from tvm_qwen.system.errors import InputError

CASES, MATRICES = CHECKPOINTS.parent / "cases", CHECKPOINTS.parent / "quantized"
METHODS = ["gptq", "awq", "fp8", "compressed-tensors", "mlx", "bitsandbytes"]
UP = "model.layers.0.mlp.up_proj"
FLAGS = {"target": "host", "harts": 1, "max_length": 48, "chunk_rows": 8}


def copied(name, tmp_path, changes=None):
    """`changes` has fields of quantization_config by their dotted paths."""
    folder = shutil.copytree(CASES / name, tmp_path / name)
    config = json.loads((folder / "config.json").read_text())
    for path, value in (changes or {}).items():
        for top in config.keys() & {"quantization_config", "quantization"}:
            place, (*sections, field) = config[top], path.split(".")
            for section in sections:
                place = place.setdefault(section, {})
            place[field] = value
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def multiplied_out(given, depth):
    def spread(blocks):
        return blocks.repeat(given.block, -1)[..., :depth]

    values = given.levels() * spread(given.scales()) + spread(given.zero_values())
    if given.order is None:
        return values
    return np.take_along_axis(values, np.argsort(given.order), -1)


@pytest.mark.parametrize("path", sorted(MATRICES.iterdir()), ids=lambda path: path.stem)
def test_a_matrix_is_what_its_own_library_dequantises(path, tmp_path):
    with safe_open(path, "numpy") as file:
        (tmp_path / "config.json").write_text(file.metadata()["config"])
    stored = {tensor.key: tensor for tensor in tensors_in(path)}
    probe, expected = (stored.pop(key).read() for key in ("probe", "expected"))
    any_model = read_family(CASES / "gptq" / "config.json").config()

    [(key, weight)] = read_method(tmp_path / "config.json").weights(stored, any_model).items()

    assert key == "layer.weight"
    assert (weight.quantized is None) == bool(re.search("fp|nf4", path.stem))
    ways = [weight.read()]
    if given := weight.quantized:
        assert -(1 << given.bits - 1) <= given.levels().min()
        assert given.levels().max() < 1 << given.bits - 1
        ways.append(multiplied_out(given, weight.shape[-1]))
    for values in ways:
        np.testing.assert_allclose(probe @ values.T, expected, 0, 1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("name", METHODS)
def test_a_case_gives_the_logits_of_transformers(name):
    model, [ids] = (
        NumpyModel(Checkpoint.open(CASES / name)),
        np.load(CASES / name / "inputs.npz").values(),
    )
    [expected] = np.load(CASES / name / "expected.npz")["logits"]
    logits = model.logits(model.hidden_states(ids[0], np.arange(ids.size), 0 * ids[0]))
    np.testing.assert_allclose(logits, expected, 0, 1e-4 * np.abs(expected).max())


@pytest.mark.parametrize("name", METHODS)
def test_the_config_alone_tells_how_the_weights_are_quantised(name):
    opened, outlined = Checkpoint.open(CASES / name), Checkpoint.outline(CASES / name)
    assert [*map(outlined.use, opened.weights)] == [*map(opened.use, opened.weights)]


@pytest.mark.parametrize(("name", "kind"), [("mlx", None), ("fp8", "7 of FP8")])
def test_only_codes_that_are_not_evenly_spaced_are_converted(name, kind):
    progress = Recorder()
    assert tvm_qwen.load(CASES / name, progress=progress).flags == {"numerics": "int8"}
    assert [note.rpartition(": ")[2] for note in progress.notes] == [f"{kind}."] * bool(kind)


def packed(codes, bits):
    """Along the last axis."""
    fields = codes.reshape(*codes.shape[:-1], -1, 32 // bits).astype(np.uint32)
    return (fields << np.arange(0, 32, bits, np.uint32)).sum(-1, np.uint32)


def seeded_mixture(tmp_path, config, quantize):
    """In shards. `quantize(module, shape, random)` gives a matrix's tensors and its values."""
    folder, random = copy_of("qwen3-moe", tmp_path), np.random.default_rng(0)
    sizes = {"hidden_size": 64, "head_dim": 16, "num_hidden_layers": 1, "mlp_only_layers": []}
    edit_json(folder / "config.json", sizes | {"moe_intermediate_size": 64} | config)
    tensors, weights = {}, {}
    for key, shape in read_family(folder / "config.json").config().weight_shapes().items():
        made = quantize(key.removesuffix(".weight"), shape, random) if shape[1:] else None
        weights[key] = made[1] if made else random.normal(len(shape) == 1, 0.2, shape).astype("f4")
        tensors |= made[0] if made else {key: weights[key]}
    (folder / "model.safetensors").unlink()
    files = {key: f"{n % 2}.safetensors" for n, key in enumerate(tensors)}
    for name in set(files.values()):
        save_file({k: t.copy() for k, t in tensors.items() if files[k] == name}, folder / name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))
    return folder, weights


def as_autogptq(module, shape, random):
    """Act-order with zero points. Values have 8 bits, and queries and the vocabulary are left."""
    if len(shape) == 3:
        names = (module.replace("experts", f"experts.{n}") for n in range(shape[0]))
        parts, values = zip(*(as_autogptq(name, shape[1:], random) for name in names), strict=True)
        return {key: tensor for part in parts for key, tensor in part.items()}, np.stack(values)
    if not module.endswith("_proj") or "q_proj" in module:
        return None
    (rows, depth), bits = shape, 8 if "v_proj" in module else 4
    codes, groups = random.integers(1 << bits, size=shape), random.permutation(depth) // 32
    zeros = random.integers(1 << bits, size=(depth // 32, rows))
    scales = np.float16(random.uniform(0.2, 0.4, zeros.shape) / (1 << bits))
    tensors = {
        "qweight": packed(codes, bits).T.view(np.int32),
        "qzeros": packed((zeros - 1) % (1 << bits), bits).view(np.int32),
        "scales": scales,
        "g_idx": np.int32(groups),
        "bias": np.zeros(rows, np.float16),
    }
    values = np.float32(codes - zeros[groups].T) * scales[groups].T
    return {f"{module}.{name}": tensor for name, tensor in tensors.items()}, values


def as_mlx(module, shape, random):
    bits = 8 if module.endswith(".gate") else 4
    codes = random.integers(1 << bits, size=shape)
    spans, shares = random.uniform(0.3, 0.7, (2, *shape[:-1], shape[-1] // 32))
    spans *= random.choice([-1, 1], spans.shape)
    scales, biases = np.float16(spans / (1 << bits)), np.float16(-spans * shares)
    values = np.float32(codes) * scales.repeat(32, -1) + biases.repeat(32, -1)
    name = module.replace("experts", "switch_mlp")
    tensors = {"weight": packed(codes, bits), "scales": scales, "biases": biases}
    return {f"{name}.{part}": tensor for part, tensor in tensors.items()}, values


RULES = {r"-:.*\.q_proj": {}, r"+:.*\.v_proj": {"bits": 8}}
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "desc_act": True, "sym": False}
MLX = {"model.layers.0.mlp.gate": {"bits": 8, "group_size": 32}}
MIXTURES = {
    "gptq": ({"quantization_config": GPTQ | {"dynamic": RULES}}, as_autogptq),
    "mlx": ({"quantization": MLX | {"bits": 4, "group_size": 32}}, as_mlx),
}


@pytest.mark.parametrize("name", MIXTURES)
def test_experts_shards_and_settings_for_some_modules(name, tmp_path):
    folder, weights = seeded_mixture(tmp_path, *MIXTURES[name])
    model = Checkpoint.open(folder)
    for key, values in weights.items():
        np.testing.assert_array_equal(model.load(key), values)
    assert any(".experts." in key for key in model.quantized_types)
    for key in model.quantized_types:
        values = multiplied_out(model.weights[key].quantized, weights[key].shape[-1])
        np.testing.assert_allclose(values, weights[key], 0, 1e-5)


def test_act_order_runs_on_its_own_integers_and_validates(tmp_path, private_cache):
    folder, _ = seeded_mixture(tmp_path, *MIXTURES["gptq"])
    progress = Recorder()
    result = tvm_qwen.validate(folder, per_layer=True, max_kl=1e-3, progress=progress, **FLAGS)
    assert result.verdict == "PASS"
    assert not any("dequantised" in note for note in progress.notes)


def test_groups_of_uneven_sizes_are_dequantised(tmp_path):
    folder, name = copied("gptq", tmp_path), "model.layers.0.mlp.down_proj"
    before = Checkpoint.open(folder).load(f"{name}.weight")
    edit_tensors(folder, lambda _: {f"{name}.g_idx": np.int32(np.arange(256) >= 100)})
    after = Checkpoint.open(folder).weights[f"{name}.weight"]
    assert after.quantized is None
    assert np.flatnonzero((after.load() != before).any(axis=0)).tolist() == [*range(100, 128)]


def test_an_adapter_is_merged_into_the_dequantised_weight(tmp_path):
    folder, random = copied("awq", tmp_path), np.random.default_rng(0)
    a, b = random.normal(size=(2, 128)).astype("f4"), random.normal(size=(256, 2)).astype("f4")
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    save_file(
        {f"{UP}.lora_A.weight": a, f"{UP}.lora_B.weight": b}, folder / "adapter_model.safetensors"
    )
    base, model = Checkpoint.open(CASES / "awq"), Checkpoint.open(folder)
    key = f"{UP}.weight"
    np.testing.assert_allclose(model.load(key), base.load(key) + 2 * b @ a, 0, 1e-5)
    assert [each for each in model.quantized_types if not model.weights[each].quantized] == [key]


def test_fused_experts_in_fp8_with_blocks_cut_short(tmp_path):
    folder, random = copy_of("qwen3-moe-fused", tmp_path), np.random.default_rng(0)
    config = {"quant_method": "fp8", "weight_block_size": [7, 9], "activation_scheme": "static"}
    stored, expected = load_file(folder / "model.safetensors"), {}
    for key in [key for key in stored if ".experts." in key]:
        experts, rows, depth = stored[key].shape
        stored[key] = stored[key].astype(ml_dtypes.float8_e4m3fn)
        scales = random.random((experts, -(-rows // 7), -(-depth // 9)), np.float32)
        stored |= {f"{key}_scale_inv": scales, f"{key}_activation_scale": np.ones(experts, "f4")}
        expected[key] = np.float32(stored[key]) * np.kron(scales, np.ones((7, 9)))[:, :rows, :depth]
    save_file(stored, folder / "model.safetensors")
    edit_json(folder / "config.json", {"quantization_config": config})
    model = Checkpoint.open(folder)
    for key, values in expected.items():
        module, name = key.rsplit(".", 1)
        halves = [model.load(f"{module}.{half}_proj.weight") for half in name.split("_")[:-1]]
        np.testing.assert_allclose(np.concatenate(halves, axis=1), values, 1e-6)


WEIGHTS = "config_groups.group_0.weights"


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        *(("gptq", "quant_method", value) for value in ("hqq", "fp8", None, 4)),
        *(("gptq", "bits", value) for value in (8, 3, 5, "4", True, None)),
        *(("gptq", "group_size", value) for value in (64, -1, 0, [128])),
        ("gptq", "checkpoint_format", "marlin"),
        ("gptq", "pack_dtype", "int16"),
        ("gptq", "rotation", "hadamard"),
        ("gptq", "dynamic", {"+:(": {}}),
        ("awq", "quant_method", "gptq"),
        ("awq", "bits", 8),
        ("awq", "group_size", 32),
        ("awq", "version", "gemv"),
        ("awq", "backend", "llm-awq"),
        *(("fp8", "weight_block_size", value) for value in ([64, 128], [128], [0, 128], "128")),
        ("fp8", "fmt", "e3m4"),
        ("fp8", "quant_method", "awq"),
        ("compressed-tensors", "format", "nvfp4-pack-quantized"),
        ("compressed-tensors", "sparsity_config.format", "sparse-24-bitmask"),
        ("compressed-tensors", "transform_config", {"config_groups": {"u": {}}}),
        ("compressed-tensors", "config_groups", {}),
        ("compressed-tensors", f"{WEIGHTS}.num_bits", 8),
        ("compressed-tensors", f"{WEIGHTS}.group_size", 64),
        ("compressed-tensors", f"{WEIGHTS}.strategy", "tensor"),
        ("compressed-tensors", f"{WEIGHTS}.symmetric", False),
        ("compressed-tensors", f"{WEIGHTS}.actorder", "group"),
        *(("mlx", "bits", value) for value in (7, 8)),
        ("mlx", "mode", "mxfp4"),
        ("mlx", "quant_method", "unknown"),
        ("bitsandbytes", "bnb_4bit_quant_type", "fp4"),
        ("bitsandbytes", "load_in_4bit", False),
    ],
)
def test_a_config_that_is_unknown_or_does_not_fit_is_refused_by_its_field(
    name, field, value, tmp_path
):
    with pytest.raises(InputError, match=re.escape(f'"quantization_config.{field}" is ')):
        Checkpoint.open(copied(name, tmp_path, {field: value}))


@pytest.mark.parametrize(
    ("name", "part", "tensor", "message"),
    [
        ("gptq", "qzeros", ABSENT, "there is no tensor '.*up_proj.qzeros'"),
        ("gptq", "g_idx", np.full(128, -1, np.int32), "names group -1, of 1 groups"),
        ("gptq", "bias", np.ones(256, np.float16), "unexpected: '.*up_proj.bias'"),
        ("gptq", "weight", np.ones((256, 128), np.float16), "both codes and a weight"),
        ("awq", "scales", np.full((1, 256), np.inf, np.float16), "scales' holds inf"),
        ("awq", "qweight", np.zeros(4, np.int32), "no matrix"),
        ("bitsandbytes", "weight.quant_state.bitsandbytes__nf4", np.uint8([123]), "is damaged"),
        ("bitsandbytes", "weight.absmax", np.ones(3, np.float32), r"is \[3\], not \[512\]"),
    ],
)
def test_a_damaged_tensor_is_named(name, part, tensor, message, tmp_path):
    edit_tensors(folder := copied(name, tmp_path), lambda _: {f"{UP}.{part}": tensor})
    with pytest.raises(InputError, match=message):
        Checkpoint.open(folder).load(f"{UP}.weight")


@pytest.mark.parametrize("source", sorted(FAMILIES.iterdir()), ids=lambda path: path.name)
def test_what_mlx_does_to_a_family_s_other_tensors_is_undone(source, tmp_path):
    folder = shutil.copytree(source, tmp_path / "model")

    def as_mlx_saves(tensors):
        changes = {k: t.swapaxes(1, 2).copy() for k, t in tensors.items() if t.shape[1:-1] == (1,)}
        if source.name == "qwen3_5":
            norms = [k for k in tensors if k.endswith("norm.weight") and "linear_attn" not in k]
            changes |= {key: np.float32(tensors[key]) + 1 for key in norms}
        return changes

    edit_tensors(folder, as_mlx_saves)
    edit_json(folder / "config.json", {"quantization": {"bits": 4, "group_size": 64}})
    original, model = Checkpoint.open(source), Checkpoint.open(folder)
    for key in original.weights:
        np.testing.assert_allclose(model.load(key), original.load(key), 0, 1e-6)


def test_a_tied_head_with_other_codes_than_the_embedding_is_refused(tmp_path):
    def head(tensors):
        names = ("weight", "scales", "biases")
        return {f"lm_head.{n}": tensors[f"model.embed_tokens.{n}"][::-1].copy() for n in names}

    edit_tensors(folder := copied("mlx", tmp_path), head)
    with pytest.raises(InputError, match="ties them"):
        Checkpoint.open(folder).weights[EMBEDDING].quantized.levels()


@pytest.mark.parametrize("name", METHODS)
def test_codes_with_no_config_are_refused_by_that_field(name, tmp_path):
    fields = dict.fromkeys(("quantization_config", "quantization"), ABSENT)
    edit_json((folder := copied(name, tmp_path)) / "config.json", fields)
    with pytest.raises(InputError, match='"quantization_config" is missing'):
        Checkpoint.open(folder)


def test_mlx_s_two_fields_must_agree(tmp_path):
    edit_json((folder := copied("mlx", tmp_path)) / "config.json", {"quantization": {"bits": 8}})
    with pytest.raises(InputError, match="Keep one"):
        Checkpoint.open(folder).load(EMBEDDING)
