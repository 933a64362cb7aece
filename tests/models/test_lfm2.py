import json
from pathlib import Path

import pytest

from checkpoint_files import ABSENT, changed
from family_files import FAMILIES
from tvm_qwen.models.families.lfm2 import Lfm2
from tvm_qwen.models.fields import Fields
from tvm_qwen.system.errors import InputError

SAVED = json.loads((FAMILIES / "lfm2" / "config.json").read_text())


def config_with(**changes):
    return Lfm2(Fields(Path("config.json"), changed(SAVED, changes))).config()


def test_the_first_published_spelling_gives_the_same_model():
    older = {"block_ff_dim": 31, "intermediate_size": 99, "tie_embedding": True}
    left_out = dict.fromkeys(("layer_types", "rope_parameters", "conv_L_cache", "norm_eps"), ABSENT)
    assert config_with(**older, **left_out, tie_word_embeddings=False) == config_with()


@pytest.mark.parametrize(
    ("changes", "width"),
    [({}, 27), ({"block_ffn_dim_multiplier": None}, 20), ({"block_auto_adjust_ff_dim": False}, 31)],
)
def test_the_mlp_is_as_wide_as_transformers_makes_it(changes, width):
    shapes = config_with(**changes).weight_shapes()
    assert shapes["model.layers.0.feed_forward.w1.weight"] == (width, 30)


@pytest.mark.parametrize(
    ("name", "value"), [("layer_types", ["conv", "mamba", "conv"]), ("conv_L_cache", 0)]
)
def test_a_bad_field_is_refused_by_name(name, value):
    with pytest.raises(InputError, match=name):
        config_with(**{name: value})
