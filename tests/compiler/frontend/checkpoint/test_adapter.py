import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from checkpoint_files import CHECKPOINTS, Recorder, copy_of
from tvm_qwen.compiler.frontend.checkpoint.checkpoint import Checkpoint
from tvm_qwen.system.errors import InputError

QUERY, EMBEDDING = "model.layers.1.self_attn.q_proj", "model.embed_tokens"
RANK = 3


def load_all(folder):
    return {key: weight.load() for key, weight in Checkpoint.open(folder).weights.items()}


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


def pair(module, outputs, inputs, names=("lora_A.weight", "lora_B.weight")):
    """A module's two tensors, and their product."""
    a, b = normal(RANK, inputs), normal(outputs, RANK)
    return {f"{module}.{names[0]}": a, f"{module}.{names[1]}": b}, b.astype(float) @ a


def assert_changed(folder, base, changes):
    actual, expected = load_all(folder), base | changes
    assert actual.keys() == expected.keys()
    for key, values in expected.items():
        np.testing.assert_allclose(actual[key], values, rtol=1e-6, atol=1e-6, err_msg=key)


@pytest.fixture
def adapted(tmp_path):
    def save(name, tensors, **settings):
        folder = copy_of(name, tmp_path)
        config = {"peft_type": "LORA", "r": RANK, "lora_alpha": 6} | settings
        (folder / "adapter_config.json").write_text(json.dumps(config))
        named = {f"base_model.model.{key}": values for key, values in tensors.items()}
        save_file(named, folder / "adapter_model.safetensors")
        return folder

    return save


@pytest.fixture(scope="module")
def tied():
    return load_all(CHECKPOINTS / "qwen3")


@pytest.mark.parametrize(
    ("settings", "scale"),
    [
        ({}, 2),
        ({"use_rslora": True}, 6 / RANK**0.5),
        ({"r": 8, "rank_pattern": {"_proj": 5, "q_proj": RANK}}, 2),
        ({"alpha_pattern": {"layers.0.self_attn.q_proj": 1, r"^model\.layers\.1\..*": 9}}, 3),
        ({"lora_dropout": 0.1, "qalora_group_size": 16, "loftq_config": {}, "later": None}, 2),
    ],
)
def test_scale(settings, scale, adapted, tied):
    key = f"{QUERY}.weight"
    tensors, product = pair(QUERY, *tied[key].shape)
    folder, progress = adapted("qwen3", tensors, **settings), Recorder()
    assert_changed(folder, tied, {key: tied[key] + scale * product})
    Checkpoint.open(folder, progress)
    assert "adapter_config.json" in progress.notes[0]


def test_dora_sets_the_length_of_each_row(adapted, tied):
    key = f"{QUERY}.weight"
    tensors, product = pair(QUERY, *tied[key].shape)
    lengths, merged = np.abs(normal(len(product))), tied[key] + 2 * product
    folder = adapted("qwen3", tensors | {f"{QUERY}.lora_magnitude_vector": lengths}, use_dora=True)
    expected = merged * (lengths / np.linalg.norm(merged, axis=1))[:, None]
    assert_changed(folder, tied, {key: expected})


def test_an_adapted_embedding_leaves_a_tied_head_as_it_was(adapted, tied):
    key = f"{EMBEDDING}.weight"
    names = "lora_embedding_A", "lora_embedding_B"
    tensors, product = pair(EMBEDDING, *tied[key].T.shape, names)
    saved = -tied[key]
    folder = adapted("qwen3", tensors | {f"{EMBEDDING}.base_layer.weight": saved})
    assert_changed(folder, tied, {key: saved + 2 * product.T, "lm_head.weight": saved})


def test_modules_that_were_saved_whole(adapted, tied):
    whole = {
        "lm_head.weight": normal(*tied[f"{EMBEDDING}.weight"].shape),
        "model.norm.weight": normal(*tied["model.norm.weight"].shape),
    }
    assert_changed(adapted("qwen3", whole, modules_to_save=["lm_head", "norm"]), tied, whole)


def test_biases(adapted):
    base = load_all(CHECKPOINTS / "qwen2")
    key = f"{QUERY}.weight"
    tensors, product = pair(QUERY, *base[key].shape)
    own, added = normal(2, len(product))
    tensors |= {f"{QUERY}.base_layer.bias": own, f"{QUERY}.lora_B.bias": added}
    folder = adapted("qwen2", tensors, bias="lora_only", lora_bias=True)
    assert_changed(folder, base, {key: base[key] + 2 * product, f"{QUERY}.bias": own + 2 * added})


def test_one_expert(adapted):
    base, key = load_all(CHECKPOINTS / "qwen3-moe"), "model.layers.2.mlp.experts.up_proj.weight"
    tensors, product = pair("model.layers.2.mlp.experts.1.up_proj", *base[key].shape[1:])
    expected = base[key].copy()
    expected[1] += 2 * product
    assert_changed(adapted("qwen3-moe", tensors), base, {key: expected})


@pytest.mark.parametrize(
    ("settings", "extra", "cause"),
    [
        ({"peft_type": "IA3"}, None, "peft_type"),
        ({"init_lora_weights": "pissa"}, None, "init_lora_weights"),
        ({"alora_invocation_tokens": [1]}, None, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2]]}, None, "layer_replication"),
        ({"rank_pattern": {"(": 2}}, None, "regular expression"),
        ({"r": 4}, None, r"is \[3, \d+\], not \[4, "),
        ({"use_dora": True}, None, "no lora_magnitude_vector"),
        ({}, f"{QUERY}.lora_magnitude_vector", "has no place"),
        ({}, f"{QUERY}.lora_B.bias", "has no place"),
        ({}, "model.layers.9.mlp.up_proj.lora_A.weight", "does not have"),
        ({}, "score.weight", "score.weight"),
    ],
)
def test_what_cannot_be_merged_is_refused_by_name(settings, extra, cause, adapted, tied):
    tensors, _ = pair(QUERY, *tied[f"{QUERY}.weight"].shape)
    folder = adapted("qwen3", tensors | ({extra: normal(2, 2)} if extra else {}), **settings)
    with pytest.raises(InputError, match=f"adapter_(config|model).*{cause}"):
        Checkpoint.open(folder)


@pytest.mark.parametrize(
    ("name", "new_name", "cause"),
    [
        ("adapter_model.safetensors", "adapter_model.bin", "adapter_model.bin is a pickle"),
        ("adapter_model.safetensors", "other", "adapter_model.safetensors is missing"),
        ("adapter_config.json", "other", "adapter_config.json is missing"),
    ],
)
def test_half_an_adapter_is_refused(name, new_name, cause, adapted):
    folder = adapted("qwen3", {})
    (folder / name).rename(folder / new_name)
    with pytest.raises(InputError, match=cause):
        Checkpoint.open(folder)
