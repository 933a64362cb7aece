import dataclasses
import re

import gguf
import numpy as np
import pytest

from checkpoint_files import ABSENT, CHECKPOINTS, NAMES, Recorder
from gguf_files import converted, save, save_as_gguf
from tvm_qwen.compiler.frontend.hashes import model_hashes
from tvm_qwen.compiler.frontend.model import open_checkpoint
from tvm_qwen.compiler.frontend.source import resolve
from tvm_qwen.models.decoder import NumpyModel
from tvm_qwen.models.layers import Attention
from tvm_qwen.models.rope import Interpolation
from tvm_qwen.system.errors import InputError


def refusal(path):
    with pytest.raises(InputError) as raised:
        open_checkpoint(resolve(path))
    return str(raised.value)


# The converter drops a sliding window.
@pytest.mark.parametrize("name", sorted(set(NAMES) - {"sliding-window"}))
def test_a_converted_checkpoint_gives_the_logits_of_transformers(name, tmp_path):
    expected = np.load(CHECKPOINTS / name / "expected.npz")
    ids = np.concatenate([expected["prompt_ids"], expected["tokens"][:-1]])
    model = open_checkpoint(save_as_gguf(name, tmp_path / "m.gguf", types=lambda _: "BF16"))

    np.testing.assert_allclose(
        NumpyModel(model).forward(ids), expected["logits"], atol=1e-4, rtol=0
    )
    config = open_checkpoint(CHECKPOINTS / name).config
    ours, theirs = (re.sub(r"Rope\(.*?window", "", repr(each)) for each in (model.config, config))
    assert ours == theirs


def test_llamas_biases_are_put_back_in_order_with_their_rows(tmp_path):
    sizes = {"q": 60, "k": 20, "v": 20}
    biases = {
        f"blk.{layer}.attn_{name}.bias": np.arange(size, dtype=np.float32)
        for layer in (0, 1)
        for name, size in sizes.items()
    }
    model = open_checkpoint(save_as_gguf("llama", tmp_path / "m.gguf", tensors=biases))
    q, k, v = (model.load(f"model.layers.1.self_attn.{name}_proj.bias")[10:20] for name in sizes)
    assert q.tolist() == k.tolist() == [10, 12, 14, 16, 18, 11, 13, 15, 17, 19]
    assert v.tolist() == list(range(10, 20))


@pytest.mark.parametrize(
    ("changes", "scaling"),
    [
        ({"llama.rope.scaling.type": "linear", "llama.rope.scaling.factor": 4.0}, Interpolation(4)),
        ({"llama.rope.scale_linear": 2.0}, Interpolation(2)),
        ({"llama.rope.scaling.type": "none", "llama.rope.scaling.factor": 4.0}, None),
        ({"llama.use_parallel_residual": True, "llama.tensor_data_layout": "original"}, None),
        ({"llama.attention.sliding_window": 2**20, "llama.logit_scale": 1.0}, None),
        ({"llama.expert_count": 0, "llama.attention.causal": True}, None),
    ],
)
def test_linear_scaling_and_idle_keys(changes, scaling, tmp_path):
    model = open_checkpoint(save_as_gguf("llama", tmp_path / "m.gguf", changes))
    assert model.config.find(Attention)[0].rope.scaling == scaling


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("general.architecture", "mamba"),
        ("general.type", "adapter"),
        ("llama.block_count", ABSENT),
        ("llama.attention.head_count", [6, 3]),
        ("llama.attention.head_count_kv", 4),
        ("llama.attention.value_length", 12),
        ("llama.attention.causal", False),
        ("llama.attention.scale", 0.5),
        ("llama.attention.sliding_window", -8),
        ("llama.rope.dimension_count", 4),
        ("llama.rope.scaling.type", "longrope"),
        ("llama.expert_count", 8),
        ("llama.a_key_of_next_year", 1),
        ("tokenizer.ggml.tokens", ["a"] * 102),
    ],
)
def test_a_key_that_cannot_be_honoured_is_named(key, value, tmp_path):
    assert f'"{key}" is' in refusal(save_as_gguf("llama", tmp_path / "m.gguf", {key: value}))


@pytest.mark.parametrize(
    ("name", "values", "words"),
    [
        ("blk.1.ffn_up.weight", ABSENT, "missing"),
        ("token_embd.weight", ABSENT, "no tensor"),
        ("blk.0.attn_q.weight", np.ones((42, 60), np.float32), "is [42, 60], not [60, 42]"),
        ("blk.1.attn_q_norm.weight", np.ones(10, np.float32), "unexpected"),
        ("rope_factors_long.weight", np.ones(5, np.float32), "unexpected"),
        ("rope_freqs.weight", np.zeros(5, np.float32), "positive"),
    ],
)
def test_a_tensor_that_does_not_fit_is_named(name, values, words, tmp_path):
    message = refusal(save_as_gguf("llama", tmp_path / "m.gguf", tensors={name: values}))
    assert repr(name) in message
    assert words in message


def test_tensors_are_read_only_when_they_are_needed(tmp_path):
    tensors = {"output_norm.weight": np.full(42, np.nan, np.float32)}
    model = open_checkpoint(save_as_gguf("llama", tmp_path / "m.gguf", tensors=tensors))
    with pytest.raises(InputError, match=r"'output_norm\.weight' holds nan"):
        model.load("model.norm.weight")
    model.path.write_bytes(b"")
    with pytest.raises(InputError, match="cut short"):
        model.load("lm_head.weight")


def test_a_file_that_is_cut_anywhere_is_refused(tmp_path):
    path = save_as_gguf("qwen3", tmp_path / "m.gguf")
    whole, header = path.read_bytes(), gguf.GGUFReader(path).data_offset
    for size in [*range(0, 40, 3), *range(40, header, 499), header, len(whole) - 40]:
        path.write_bytes(whole[:size])
        assert refusal(path) == f"{path} is cut short or damaged. Download it again."


def test_other_files_are_told_from_gguf(tmp_path):
    path = tmp_path / "m.gguf"
    assert "does not exist" in refusal(path)
    path.write_text("<!doctype html>")
    assert "not a GGUF file" in refusal(path)
    path.write_text("version https://git-lfs.github.com/spec/v1")
    assert "git lfs pull" in refusal(path)
    assert "big-endian" in refusal(save_as_gguf("llama", path, endianess=gguf.GGUFEndian.BIG))


def test_a_split_model_is_found_by_any_part_or_by_its_folder(tmp_path):
    save_as_gguf("qwen2", tmp_path / "m.gguf", split_max_tensors=10, small_first_shard=True)
    parts = sorted(tmp_path.iterdir())
    original = open_checkpoint(CHECKPOINTS / "qwen2")
    assert resolve(tmp_path) == parts[0]
    assert list(model_hashes(parts[0])) == [path.name for path in parts]
    for key, weight in open_checkpoint(parts[2]).weights.items():
        np.testing.assert_array_equal(weight.load(), original.load(key))

    renamed = parts[1].rename(tmp_path / "other.gguf")
    assert f"{parts[1]} is missing" in refusal(parts[0])
    assert "must end in -00002-of-00004.gguf" in refusal(renamed)
    assert "several GGUF files" in refusal(tmp_path)


def test_sampling_and_end_ids_come_from_the_metadata(tmp_path):
    path, progress = tmp_path / "m.gguf", Recorder()
    assert not open_checkpoint(save_as_gguf("qwen3", path)).generation_defaults.do_sample
    sampling = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.1}
    save_as_gguf("qwen3", path, {f"general.sampling.{k}": v for k, v in sampling.items()})

    defaults = open_checkpoint(path, progress).generation_defaults

    original = open_checkpoint(CHECKPOINTS / "qwen3").generation_defaults
    assert defaults == dataclasses.replace(original, not_applied=("min_p",))
    assert "min_p" in progress.notes[0]


@pytest.mark.parametrize("name", ["llama", "qwen2", "qwen3"])
def test_fused_queries_keys_and_values_are_taken_apart(name, tmp_path):
    metadata, tensors = converted(name)
    for key in [key for key in tensors if ".attn_q." in key]:
        parts = [tensors.pop(key.replace("_q.", f"_{part}.")) for part in "qkv"]
        tensors[key.replace("_q.", "_qkv.")] = np.concatenate(parts)
    fused = open_checkpoint(save(tmp_path / "m.gguf", metadata, tensors, lambda _: "BF16"))
    for key, weight in open_checkpoint(CHECKPOINTS / name).weights.items():
        np.testing.assert_array_equal(fused.load(key), weight.load())

    tensors["blk.0.attn_qkv.weight"] = tensors["blk.0.attn_qkv.weight"][1:]
    assert "'blk.0.attn_qkv.weight' is [" in refusal(save(tmp_path / "m.gguf", metadata, tensors))


@pytest.mark.parametrize("name", ["sha256-5f1c", "model.bin", "model.onnx"])
def test_a_file_is_known_by_its_first_bytes(name, tmp_path):
    path = save_as_gguf("qwen2", tmp_path / name)
    assert resolve(path) == resolve(tmp_path) == path
    assert open_checkpoint(path).family.model_type == "qwen2"


@pytest.mark.parametrize(("last_n", "expected"), [(64, (1.5, 64)), (0, (1, 0)), (-1, (1.5, 0))])
def test_the_penalty_has_a_window(last_n, expected, tmp_path):
    keys = {"general.sampling.penalty_repeat": 1.5, "general.sampling.penalty_last_n": last_n}
    found = open_checkpoint(save_as_gguf("qwen3", tmp_path / "m.gguf", keys)).generation_defaults
    assert (found.repetition_penalty, found.penalty_window) == expected
