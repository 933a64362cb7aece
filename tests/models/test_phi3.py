"""What is Phi-3's own. The seeded model switches its RoPE tables beyond 41 tokens."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import tvm_qwen
from checkpoint_files import edit_json
from family_files import FAMILIES, Expected
from tvm_qwen.compiler.frontend.checkpoint.tokenizer_classes import tokenizer_class
from tvm_qwen.generation.engine import Engine
from tvm_qwen.models.families import read_family
from tvm_qwen.models.fields import Fields
from tvm_qwen.system.errors import InputError

PHI3, EXPECTED = FAMILIES / "phi3", Expected("phi3")
# transformers' greedy text from 34 tokens on, so any longer start of it is a prompt for the rest.
TEXT = EXPECTED.prompts[2] + EXPECTED.tokens[2]
FACTORS = {"short_factor": [1.0, 1.1, 1.3], "long_factor": [1.7, 4.1, 23.0]}
# A prompt's tokens, the new ones, and those that the run before it leaves to be reused.
TURNS = [(34, 3, 0), (38, 4, 36), (41, 1, 40), (42, 3, 0), (47, 5, 44), (36, 12, 0), (50, 8, 47)]


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    sizes = {"max_length": 64, "max_batch": 4, "chunk_rows": 16, "cache_blocks": 5, "harts": 1}
    return tvm_qwen.compile(PHI3, tmp_path_factory.mktemp("phi3"), target="host", **sizes).package


@pytest.fixture
def family_with(tmp_path):
    def read(changes):
        edit_json(path := Path(shutil.copy(PHI3 / "config.json", tmp_path)), changes)
        return read_family(path)

    return read


def greedy(count):
    return tvm_qwen.Sampling(greedy=True, max_new_tokens=count)


def test_each_sequence_of_a_batch_switches_at_its_own_time(package):
    lengths = [34, 42, 39, 41, 36]
    answers = tvm_qwen.generate(package, [TEXT[:n] for n in lengths], greedy(12))
    assert [list(each.token_ids) for each in answers] == [TEXT[n : n + 12] for n in lengths]


def test_validate_follows_each_sequence_to_its_side_of_the_switch(package):
    inputs = {"input_ids": np.array([TEXT[:45]])}
    assert tvm_qwen.validate(package, inputs=inputs, reference=PHI3).verdict == "PASS"


def test_the_engine_reuses_a_prefix_only_on_its_side_of_the_switch(package):
    with Engine(package) as engine:
        answers = [next(engine.generate([TEXT[:n]], greedy(new))) for n, new, _ in TURNS]
    assert [list(each.token_ids) for each in answers] == [TEXT[n : n + new] for n, new, _ in TURNS]
    # It keeps the blocks of both sides, so the last short prompt finds those of the first.
    assert [each.cached_tokens for each in answers] == [0, 36, 40, 0, 44, 35, 47]


def test_a_library_reuses_a_prefix_only_on_its_side_of_the_switch(package, tmp_path):
    project = tvm_qwen.export(package, tmp_path / "library", app="library")
    source = Path(__file__).with_name("prompts_in_turn.c")
    for command in (
        ["make", "-s", "CC=cc", "CFLAGS=-O0"],
        ["cc", "-Iinclude", source, "build/libmodel.a"],
    ):
        subprocess.run(command, cwd=project, check=True, timeout=120)
    prompts = (" ".join(map(str, [new, *TEXT[:n]])) for n, new, _ in TURNS)
    output = subprocess.check_output(["./a.out", "weights.bin", *prompts], cwd=project, timeout=60)
    expected = [[reused, *TEXT[n : n + new]] for n, new, reused in TURNS]
    assert [list(map(int, line.split())) for line in output.splitlines()] == expected


@pytest.mark.parametrize("kind", ["longrope", "su", "yarn"])
def test_microsofts_own_spelling_gives_the_same_model(kind, family_with):
    published = {
        "auto_map": {"AutoModelForCausalLM": "microsoft/Phi--modeling_phi3.Phi3ForCausalLM"},
        "rope_parameters": None,
        "rope_scaling": {"type": kind, **FACTORS},
        "partial_rotary_factor": 0.75,
    }
    assert family_with(published).config() == family_with({}).config()


@pytest.mark.parametrize(
    ("field", "value", "named"),
    [
        ("auto_map", {"AutoModelForCausalLM": "mine.Phi"}, "auto_map"),
        ("rope_parameters", {"rope_type": "dynamic"}, "rope_type"),
        (
            "rope_parameters",
            {"rope_type": "longrope", **FACTORS, "long_factor": [2]},
            "long_factor",
        ),
        ("rope_parameters", {"type": "su", **FACTORS, "short_factor": [1, 0, 1]}, "short_factor"),
        ("rope_parameters", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("original_max_position_embeddings", 1, "original_max"),
    ],
)
def test_a_field_is_refused_by_name(field, value, named, family_with):
    with pytest.raises(InputError, match=named):
        family_with({"partial_rotary_factor": 0.75, field: value}).config()


def test_llamas_tokenizer_class_does_not_change_the_file(family_with):
    config = Fields(Path(), {"tokenizer_class": "LlamaTokenizerFast"})
    assert tokenizer_class(config, family_with({})) is None
