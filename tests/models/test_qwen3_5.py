"""The other forms that Qwen3.5 comes in, and what is refused. test_families.py runs the model."""

import json
import shutil

import numpy as np
import pytest
from tokenizers import Tokenizer

from checkpoint_files import ABSENT, Recorder, edit_json, edit_tensors
from family_files import FAMILIES, Expected
from gguf_files import save
from tvm_qwen.compiler.frontend.checkpoint.checkpoint import Checkpoint
from tvm_qwen.compiler.frontend.gguf.files import GgufFiles
from tvm_qwen.compiler.frontend.model import open_checkpoint
from tvm_qwen.models.decoder import NumpyModel
from tvm_qwen.models.delta_net import GatedDeltaNet
from tvm_qwen.models.families import read_family
from tvm_qwen.system.errors import InputError

NAME = "qwen3_5"


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(FAMILIES / NAME, tmp_path / NAME)


def error(checkpoint):
    expected = Expected(NAME)
    return expected.error(NumpyModel(checkpoint).forward(expected.ids))


def test_the_text_model_is_taken_from_beside_a_vision_tower(folder):
    text = json.loads((folder / "config.json").read_text())
    whole = {"model_type": "qwen3_5", "tie_word_embeddings": True, "text_config": text}
    (folder / "config.json").write_text(json.dumps(whole | {"vision_config": {"depth": 1}}))

    def nested(tensors):
        moved = {key.replace("model.", "model.language_model."): x for key, x in tensors.items()}
        others = dict.fromkeys(["model.visual.pos_embed.weight", "mtp.fc.weight"], np.ones(2, "f"))
        return dict.fromkeys(tensors, ABSENT) | moved | others

    edit_tensors(folder, nested)
    assert error(Checkpoint.open(folder, progress := Recorder())) < 1e-4
    assert any("vision tower" in note for note in progress.notes)


def test_a_gguf_file_may_have_its_matrices_apart_and_a_block_for_drafts(tmp_path):
    files = GgufFiles.open(FAMILIES / NAME / "model.gguf")
    tensors = {name: tensor.read() for name, tensor in files.tensors.items()}
    for block in ("blk.0", "blk.2"):
        stacked = (tensors.pop(f"{block}.{n}.weight") for n in ("attn_qkv_gate", "ssm_beta_alpha"))
        parts = [*np.split(next(stacked), [-30]), *np.split(next(stacked), 2)]
        for name, part in zip(
            ("attn_qkv", "attn_gate", "ssm_beta", "ssm_alpha"), parts, strict=True
        ):
            tensors[f"{block}.{name}.weight"] = part
    tensors["blk.3.nextn.enorm.weight"] = np.ones(22, "f")
    keys = {name: x for name, x in files.metadata.values.items() if not name.startswith("GGUF.")}
    keys |= {"qwen35.block_count": 4, "qwen35.nextn_predict_layers": 1}
    assert error(open_checkpoint(save(tmp_path / "apart.gguf", keys, tensors))) < 1e-4

    tensors["blk.0.ssm_a"] = np.abs(tensors["blk.0.ssm_a"])
    with pytest.raises(InputError, match=r"blk\.0\.ssm_a"):
        error(open_checkpoint(save(tmp_path / "growing.gguf", keys, tensors)))


def test_without_a_list_every_fourth_layer_attends(folder):
    edit_json(folder / "config.json", {"layer_types": ABSENT, "num_hidden_layers": 5})
    recurrent = read_family(folder / "config.json").config().find(GatedDeltaNet)
    assert [int(layer.path.split(".")[2]) for layer in recurrent] == [0, 1, 2, 4]


def test_marks_stay_in_their_words(folder):
    model = json.loads((folder / "tokenizer.json").read_text())["model"]
    (folder / "tokenizer.json").unlink()
    (folder / "vocab.json").write_text(json.dumps(model["vocab"]))
    (folder / "merges.txt").write_text("".join(f"{a} {b}\n" for a, b in model["merges"]))
    tokenizer = Tokenizer.from_buffer(Checkpoint.open(folder).text_files()["tokenizer.json"])
    words = tokenizer.pre_tokenizer.pre_tokenize_str("नमस्ते 12")
    assert [span for _, span in words] == [(0, 6), (6, 7), (7, 8), (8, 9)]


@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("linear_num_key_heads", 4),
        ("linear_conv_kernel_dim", 0),
        ("layer_types", ["sliding_attention"] * 3),
        ("hidden_act", "gelu"),
    ],
)
def test_a_field_is_refused_by_its_name(folder, field, value):
    edit_json(folder / "config.json", {field: value})
    with pytest.raises(InputError, match=field):
        Checkpoint.open(folder)
