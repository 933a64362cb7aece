import json
import re

import numpy as np
import pytest

from checkpoint_files import ABSENT, CHECKPOINTS, NAMES, Recorder, changed, copy_of, edit_json
from tvm_qwen.compiler.frontend.checkpoint.checkpoint import Checkpoint
from tvm_qwen.compiler.frontend.checkpoint.generation_defaults import GenerationDefaults
from tvm_qwen.models.families import read_family
from tvm_qwen.models.layers import Attention, Block, Experts
from tvm_qwen.system.errors import InputError

ROPE_CASES = [json.loads(line) for line in (CHECKPOINTS / "rope.jsonl").read_text().splitlines()]


def stored_fields(name):
    return json.loads((CHECKPOINTS / name / "config.json").read_text())


def rope_of(config):
    return config.find(Attention)[0].rope


@pytest.fixture
def read(tmp_path):
    def read_changed(name, changes):
        path = tmp_path / "config.json"
        path.write_text(json.dumps(changed(stored_fields(name), changes)))
        return read_family(path).config()

    return read_changed


@pytest.mark.parametrize("name", NAMES)
def test_transformers_4_spellings_mean_the_same(name, read):
    fields = stored_fields(name)
    scaling = fields["rope_parameters"]
    theta, kind = scaling.pop("rope_theta"), scaling.pop("rope_type")
    older = {
        "rope_theta": theta,
        "rope_scaling": None if kind == "default" else scaling | {"type": kind},
        "num_experts": fields.get("num_local_experts", ABSENT),
        "torch_dtype": fields["dtype"],
    }
    newer = dict.fromkeys(["rope_parameters", "num_local_experts", "dtype", "layer_types"], ABSENT)
    assert read(name, older | newer) == read(name, {})


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
def test_windows_files_mean_the_same(encoding, tmp_path):
    folder = copy_of("qwen3", tmp_path)
    for path in [*folder.glob("*.json"), *folder.glob("*.jinja")]:
        path.write_text(path.read_text("utf-8"), encoding, newline="\r\n")
    resaved, original = Checkpoint.open(folder), Checkpoint.open(CHECKPOINTS / "qwen3")
    assert resaved.config == original.config
    assert resaved.generation_defaults == original.generation_defaults
    assert resaved.text_files() == {
        name: (original.path / name).read_bytes()
        for name in ["tokenizer.json", "tokenizer_config.json", "chat_template.jinja"]
    }


@pytest.mark.parametrize(
    ("name", "field", "value"),
    [
        ("qwen3", "model_type", "gpt2"),
        ("qwen3", "architectures", ["Qwen3ForSequenceClassification"]),
        ("qwen3", "auto_map", {"AutoModelForCausalLM": "mine.Model"}),
        ("qwen3", "hidden_act", "gelu"),
        ("qwen3", "is_causal", False),
        ("qwen3", "mlp_bias", True),
        ("qwen3", "partial_rotary_factor", 0.5),
        ("qwen3", "rope_theta", 5.0),
        ("qwen3", "rope_scaling", {"type": "dynamic", "factor": 2}),
        ("qwen3", "rope_scaling", {"type": "linear", "rope_type": "yarn", "factor": 2}),
        ("qwen3", "rope_scaling", {"type": "linear", "factor": 0.5}),
        ("qwen3", "rope_parameters", {"full_attention": {"rope_theta": 5}}),
        ("qwen3", "layer_types", ["full_attention", "linear_attention"]),
        ("qwen3", "layer_types", ["full_attention", "sliding_attention"]),
        ("qwen3", "layer_types", ["full_attention"]),
        ("qwen3", "head_dim", 17),
        ("qwen3", "num_key_value_heads", 4),
        ("qwen3", "num_hidden_layers", 10**9),
        ("qwen3", "hidden_size", ABSENT),
        ("qwen3", "hidden_size", True),
        ("qwen3", "hidden_size", 64.5),
        ("qwen3-moe", "mlp_only_layers", [float("inf")]),
        ("qwen3-moe", "mlp_only_layers", [float("nan")]),
        ("qwen3", "rms_norm_eps", float("nan")),
        ("qwen3", "tie_word_embeddings", "false"),
        ("llama", "rope_interleaved", True),
        ("llama", "sliding_window", 8),
        ("qwen3-moe", "num_experts", 6),
        ("qwen3-moe", "num_experts_per_tok", 6),
        ("qwen3-moe", "num_local_experts", 10**6),
    ],
)
def test_field_is_refused_by_name(name, field, value, read):
    with pytest.raises(InputError, match=rf'config\.json: .*"{field}'):
        read(name, {field: value})


@pytest.mark.parametrize("name", ["yarn", "llama3-rope", "qwen3-moe", "sliding-window"])
def test_any_value_in_any_field_is_read_or_refused(name, read):
    junk = [None, True, -1, 0, 2.5, 1e30, 10**400, float("inf"), "\x1b[2J", [], [[]], {"a": {}}]
    fields = stored_fields(name)
    rope = fields["rope_parameters"]
    edits = [{field: value} for field in fields for value in junk]
    edits += [{"rope_parameters": rope | {field: value}} for field in rope for value in junk]
    messages = []
    for changes in edits:
        try:
            tables = rope_of(read(name, changes)).tables(3)
        except InputError as error:
            messages.append(str(error))
        else:
            assert np.isfinite(tables).all(), changes
    assert all(message.isprintable() for message in messages)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "cut short"),
        (b'{\n"a"}', "line 2, column 4"),
        (b"[]", "one JSON object"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"a": 1, "a": 2}', '"a" is given twice'),
        (b'{"a": "\xe9"}', "not UTF-8"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=range(7),
)
def test_unreadable_file_is_refused(data, cause, tmp_path):
    (tmp_path / "config.json").write_bytes(data)
    with pytest.raises(InputError, match=rf"config\.json.*{re.escape(cause)}"):
        read_family(tmp_path / "config.json").config()


@pytest.mark.parametrize(
    ("name", "changes", "windows"),
    [
        ("sliding-window", {}, [None, 11]),
        ("sliding-window", {"layer_types": ["sliding_attention", "full_attention"]}, [11, None]),
        ("sliding-window", {"layer_types": None, "max_window_layers": 0}, [11, 11]),
        ("sliding-window", {"layer_types": None, "use_sliding_window": False}, [None, None]),
        ("sliding-window", {"layer_types": None, "sliding_window": None}, [None, None]),
        ("qwen3-moe", {"use_sliding_window": True, "sliding_window": 5}, [5, 5, 5]),
    ],
)
def test_windows(name, changes, windows, read):
    assert [layer.window for layer in read(name, changes).find(Attention)] == windows


def test_sparse_layers_follow_the_step_and_the_dense_list(read):
    changes = {"num_hidden_layers": 6, "decoder_sparse_step": 2, "mlp_only_layers": [3]}
    layers = read("qwen3-moe", changes).find(Block)
    assert [index for index, layer in enumerate(layers) if isinstance(layer.mlp[1], Experts)] == [
        1,
        5,
    ]


@pytest.mark.parametrize("name", ["qwen3", "yarn", "llama3-rope"])
@pytest.mark.parametrize("extra", [{"attn_factor": 0.9}, {"mrope_section": [3, 3, 3]}])
def test_rope_fields_that_transformers_ignores_change_nothing(name, extra, read):
    rope = stored_fields(name)["rope_parameters"]
    assert read(name, {"rope_parameters": rope | extra}) == read(name, {})


@pytest.mark.parametrize("names", [["FSDPLlamaForCausalLM"], ["LLaMAForCausalLM"], ["LlamaModel"]])
def test_the_model_type_decides_the_architecture(names, read):
    assert read("llama", {"architectures": names}) == read("llama", {})


def test_yarn_extends_the_length_limit(read):
    assert read("yarn", {"max_position_embeddings": 80}).max_positions == 4 * 64


@pytest.mark.parametrize("case", ROPE_CASES)
def test_rope_frequencies_match_transformers_at_real_sizes(case, read):
    rope = rope_of(read("llama", case["config"] | {"rope_parameters": ABSENT}))
    expected = np.array(case["frequencies"], np.float32)
    # torch's own powers are not always correctly rounded.
    np.testing.assert_array_max_ulp(rope.frequencies(), expected, maxulp=1)
    assert (rope.frequencies() != expected).sum() <= 2
    assert rope.attention_factor == pytest.approx(case["attention_factor"], rel=1e-12)
    assert [(t.shape, t.dtype) for t in rope.tables(5)] == [((5, len(expected)), np.float32)] * 2


def test_generation_defaults_have_every_end_id():
    defaults = Checkpoint.open(CHECKPOINTS / "qwen3").generation_defaults
    assert defaults == GenerationDefaults(True, 0.6, 20, 0.95, 1.0, (386, 384))


def test_generation_defaults_fall_back_to_the_config(tmp_path):
    folder = copy_of("qwen3", tmp_path)
    (folder / "generation_config.json").unlink()
    defaults = Checkpoint.open(folder).generation_defaults
    assert defaults == GenerationDefaults(False, 1.0, 50, 1.0, 1.0, (386,))


def test_generation_settings_that_mean_off(tmp_path):
    folder = copy_of("qwen3", tmp_path)
    edit_json(folder / "generation_config.json", {"temperature": 0, "top_k": -1, "min_p": 0})
    progress = Recorder()
    defaults = Checkpoint.open(folder, progress).generation_defaults
    assert (defaults.do_sample, defaults.temperature, defaults.top_k) == (False, 1.0, 0)
    assert progress.notes == []


def test_generation_settings_that_are_not_applied_are_named(tmp_path):
    folder = copy_of("qwen3", tmp_path)
    edit_json(folder / "generation_config.json", {"min_p": 0.1, "num_beams": 4})
    progress = Recorder()
    Checkpoint.open(folder, progress)
    assert "min_p, num_beams" in progress.notes[0]


@pytest.mark.parametrize(
    "setting",
    [
        {"exponential_decay_length_penalty": [2, 3.0]},
        {"guidance_scale": 1.5},
        {"top_h": 0.4},
        {"token_healing": True},
        {"encoder_repetition_penalty": 1.2},
        {"watermarking_config": {"bias": 2.0}},
        {"penalty_alpha": 0.6},
        {"max_new_tokens": 3},
        {"cache_implementation": "quantized"},
    ],
)
def test_every_setting_that_changes_an_answer_is_kept_by_name(setting, tmp_path):
    folder = copy_of("qwen3", tmp_path)
    idle = {"length_penalty": 2.0, "max_length": 20, "use_cache": False}
    edit_json(folder / "generation_config.json", idle | setting)
    assert Checkpoint.open(folder).generation_defaults.not_applied == tuple(setting)


@pytest.mark.parametrize(
    ("field", "value"),
    [("top_p", 1.5), ("temperature", -1), ("repetition_penalty", 0), ("eos_token_id", ["2"])],
)
def test_bad_generation_setting_is_refused_by_name(field, value, tmp_path):
    folder = copy_of("qwen3", tmp_path)
    edit_json(folder / "generation_config.json", {field: value})
    with pytest.raises(InputError, match=rf'generation_config\.json: "{field}"'):
        Checkpoint.open(folder)
