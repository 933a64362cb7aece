"""A family from a plugin, with the example that the manual shows."""

from pathlib import Path

import numpy as np
import pytest

import tvm_qwen
from checkpoint_files import CHECKPOINTS, copy_of, edit_tensors
from family_files import Expected
from tvm_qwen.compiler.extensions import Extensions
from tvm_qwen.compiler.frontend.model import open_checkpoint
from tvm_qwen.models.decoder import NumpyModel
from tvm_qwen.models.families.llama import Llama
from tvm_qwen.package.fitted import read_fitted
from tvm_qwen.system.errors import InputError

PLUGIN = Path(__file__).parents[2] / "examples" / "olmo_family.py"
OLMO = CHECKPOINTS.with_name("olmo")
EXPECTED = Expected(OLMO)
FLAGS = {"plugin": PLUGIN, "harts": 1, "max_length": 72, "chunk_rows": 8}


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    return tvm_qwen.compile(OLMO, tmp_path_factory.mktemp("olmo") / "p", **FLAGS).package


def test_the_package_gives_transformers_logits_and_tokens_without_the_plugin(package):
    logits = tvm_qwen.run(package, {"input_ids": EXPECTED.ids[None]}).outputs["logits"][0]
    assert EXPECTED.error(logits) < 1e-4
    sampling = tvm_qwen.Sampling(greedy=True, max_new_tokens=24)
    (answer,) = tvm_qwen.generate(package, EXPECTED.prompts[:1], sampling)
    assert list(answer.token_ids) == EXPECTED.tokens[0]


def test_its_layers_are_validated_against_the_plugins_reference(cli, package):
    words = "validate", package.path, "--reference", OLMO
    assert cli(*words).refused('"olmo"', "--plugin", "FAMILIES", "ONNX")
    found = cli(*words, "--plugin", PLUGIN, "--per-layer", "--json")
    assert found.json["verdict"] == "PASS"
    assert "model.layers.1.post_attention_layernorm" in found.out


def test_its_gguf_file_gives_the_same_logits(cli):
    path, families = OLMO / "model.gguf", Extensions.of([PLUGIN]).families
    logits = NumpyModel(open_checkpoint(path, families=families)).forward(EXPECTED.ids)
    assert EXPECTED.error(logits) < 1e-4
    assert cli("inspect", path).refused('"olmo"', "--plugin", "FAMILIES", "ONNX")


def test_it_is_calibrated_and_validated_in_four_bits(tmp_path):
    flags = FLAGS | {"numerics": "int4", "max_length": 8, "target": "host"}
    package = tvm_qwen.compile(tvm_qwen.load(OLMO, **flags), tmp_path / "p").package
    assert "model.layers.1.mlp.up_proj.weight" in read_fitted(package)
    assert tvm_qwen.validate(package, reference=OLMO, plugin=PLUGIN).verdict == "PASS"


def test_a_fault_in_its_code_is_named_by_line(cli, tmp_path):
    text = PLUGIN.read_text().replace('how="mean"', "how=1 / 0")
    (tmp_path / "plugin.py").write_text(text)
    line = text[: text.index("1 / 0")].count("\n") + 1
    outcome = cli("inspect", OLMO, "--plugin", tmp_path / "plugin.py")
    assert outcome.refused(f"plugin.py, line {line}: build raised ZeroDivisionError")


def test_a_family_replaces_ours_and_may_leave_tensors_out(tmp_path):
    class TextOnly(Llama):
        @staticmethod
        def weight_key(stored):
            return None if stored.startswith("visual.") else stored

    folder = copy_of("llama3-rope", tmp_path)
    edit_tensors(folder, lambda _: {"visual.patches.weight": np.ones(3, np.float32)})
    with pytest.raises(InputError, match="unexpected"):
        open_checkpoint(folder)
    assert isinstance(open_checkpoint(folder, families=[TextOnly]).family, TextOnly)
