"""The settings of Gemma 3, SmolLM3, Mistral and Granite that their stored models do not show."""

import json
import re

import numpy as np
import pytest

from checkpoint_files import ABSENT, Recorder, changed, edit_tensors
from family_files import FAMILIES, Expected, changed_copy
from gguf_files import save
from tvm_qwen.compiler.frontend.gguf.files import GgufFiles
from tvm_qwen.compiler.frontend.model import open_checkpoint
from tvm_qwen.models.decoder import NumpyModel
from tvm_qwen.models.families import read_family
from tvm_qwen.models.layers import Attention
from tvm_qwen.system.errors import InputError

FULL, SLIDING = "full_attention", "sliding_attention"


def stored_fields(name):
    return json.loads((FAMILIES / name / "config.json").read_text())


def config_of(fields, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(fields))
    return read_family(tmp_path / "config.json").config()


def changed_gguf(name, changes, tmp_path):
    files = GgufFiles.open(FAMILIES / name / "model.gguf")
    keys = {key: value for key, value in files.metadata.values.items() if key[:5] != "GGUF."}
    tensors = {key: tensor.read() for key, tensor in files.tensors.items()}
    return open_checkpoint(save(tmp_path / "m.gguf", keys | changes, tensors))


@pytest.mark.parametrize(
    ("nesting", "tower"),
    [("language_model.model.", "vision_tower."), ("model.language_model.", "model.vision_tower.")],
)
def test_gemmas_text_model_is_taken_from_beside_its_vision_tower(nesting, tower, tmp_path):
    def nest(tensors):
        nested = {key.replace("model.", nesting, 1): values for key, values in tensors.items()}
        return dict.fromkeys(tensors, ABSENT) | nested | {f"{tower}bias": np.ones(3, np.float32)}

    folder, progress, expected = (
        changed_copy("gemma3", {}, tmp_path),
        Recorder(),
        Expected("gemma3"),
    )
    config_of({"model_type": "gemma3", "text_config": stored_fields("gemma3")}, folder)
    (folder / "generation_config.json").unlink()
    edit_tensors(folder, nest)

    checkpoint = open_checkpoint(folder, progress)

    assert expected.error(NumpyModel(checkpoint).forward(expected.ids)) < 1e-4
    assert checkpoint.generation_defaults.end_ids == (1,)
    assert "only the text model" in progress.notes[0]


def test_a_larger_gemma_leaves_out_the_sizes_that_have_their_defaults(tmp_path):
    text = {"hidden_size": 2560, "num_hidden_layers": 12, "sliding_window": 1024}
    text["rope_scaling"] = {"rope_type": "linear", "factor": 8.0}
    config = config_of({"model_type": "gemma3", "text_config": text}, tmp_path)
    layers = config.find(Attention)
    assert (config.vocab_size, config.tied, config.max_positions) == (262208, True, 131072)
    assert {(a.heads, a.kv_heads, a.head_dim, a.scale) for a in layers} == {(8, 4, 256, 1 / 16)}
    kinds = [(a.window, a.rope.theta, bool(a.rope.scaling)) for a in layers]
    assert kinds == [*[(1024, 1e4, False)] * 5, (None, 1e6, True)] * 2


@pytest.mark.parametrize(
    ("name", "field", "value", "label"),
    [
        ("gemma3", "attn_logit_softcapping", 50.0, ""),
        ("gemma3", "final_logit_softcapping", -1, ""),
        ("gemma3", "use_bidirectional_attention", True, ""),
        ("gemma3", "hidden_activation", "silu", ""),
        ("gemma3", "sliding_window", None, ""),
        ("gemma3", "rope_parameters", {"rope_theta": 5}, ".rope_theta"),
        ("gemma3", "rope_parameters", {FULL: {"rope_type": "dynamic"}}, f".{FULL}.rope_type"),
        ("gemma3", "rope_parameters", {SLIDING: {"rope_type": "linear"}}, f".{SLIDING}.factor"),
        ("smollm3", "no_rope_layers", [1, 0], ""),
        ("smollm3", "layer_types", [SLIDING] * 4, ""),
        ("mistral", "attention_bias", True, ""),
        ("mistral", "sliding_window", 0, ""),
        ("granite", "logits_scaling", 0, ""),
        ("granite4", "num_local_experts", 32, ""),
        ("granite4", "layer_types", ["attention", "mamba"], ""),
        ("granite4", "layer_types", None, ""),
    ],
)
def test_a_field_is_refused_by_name(name, field, value, label, tmp_path):
    with pytest.raises(InputError, match=re.escape(f'"{field}{label}" is')):
        config_of(stored_fields(name) | {field: value}, tmp_path)


def test_a_refusal_says_whether_the_field_is_the_text_models(tmp_path):
    whole = {"model_type": "gemma3", "text_config": {"rope_local_base_freq": 0}}
    with pytest.raises(InputError, match=r'"text_config\.rope_local_base_freq" is 0'):
        config_of(whole, tmp_path)
    with pytest.raises(InputError, match='"architectures" is'):
        config_of(whole | {"architectures": ["Gemma3ForSequenceClassification"]}, tmp_path)


def test_a_mistral_that_names_no_window_has_transformers_default(tmp_path):
    config = config_of(changed(stored_fields("mistral"), {"sliding_window": ABSENT}), tmp_path)
    assert [layer.window for layer in config.find(Attention)] == [4096, 4096]


def test_a_window_that_a_llama_file_states_is_honoured(tmp_path):
    model = changed_gguf("mistral", {"llama.attention.sliding_window": 13}, tmp_path)
    expected = Expected("mistral")
    assert expected.error(NumpyModel(model).forward(expected.ids)) < 1e-4


@pytest.mark.parametrize(
    ("key", "value", "windows"),
    [
        ("sliding_window", ABSENT, [None] * 6),
        ("sliding_window_pattern", 3, [11, 11, None] * 2),
        ("sliding_window_pattern", [False, True] * 3, [None, 11] * 3),
    ],
)
def test_which_of_gemmas_layers_slide_in_a_gguf_file(key, value, windows, tmp_path):
    model = changed_gguf("gemma3", {f"gemma3.attention.{key}": value}, tmp_path)
    assert [layer.window for layer in model.config.find(Attention)] == windows


def test_gemmas_turn_ends_an_answer_from_a_gguf_file():
    assert open_checkpoint(FAMILIES / "gemma3" / "model.gguf").generation_defaults.end_ids == (1, 6)


def test_a_granite_file_may_turn_rope_off(tmp_path):
    model = changed_gguf("granite", {"granite.rope.scaling.finetuned": False}, tmp_path)
    assert [layer.rope for layer in model.config.find(Attention)] == [None, None]
