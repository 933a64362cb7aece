"""An LFM2 with no attention at all, whose template rewrites the last answer as Qwen's do."""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest

import tvm_qwen
from checkpoint_files import ABSENT, edit_json, edit_tensors
from family_files import FAMILIES
from tvm_qwen.compiler.graph.ops.recurrence import Convolve
from tvm_qwen.generation.chat import Chat
from tvm_qwen.generation.engine import Engine

GREEDY = tvm_qwen.Sampling(greedy=True, max_new_tokens=6)
QUESTIONS = ["What is the capital of France?", "And then?", "Why?"]
TEMPLATE = Path(tvm_qwen.__file__).with_name("demo_model") / "chat_template.jinja"


def without_attention(tensors):
    """Layer 1 takes a copy of layer 0's convolution. All of them gain biases."""
    random, changes = np.random.default_rng(0), {}
    for key, tensor in tensors.items():
        if ".self_attn." in key:
            changes[key] = ABSENT
        elif ".conv." in key:
            for each in dict.fromkeys((key, key.replace(".0.", ".1."))):
                bias = random.normal(0, 0.1, len(tensor)).astype(tensor.dtype)
                changes |= {each: tensor.copy(), each.replace("weight", "bias"): bias}
    return changes


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    folder = Path(shutil.copytree(FAMILIES / "lfm2", tmp_path_factory.mktemp("lfm2") / "model"))
    edit_json(folder / "config.json", {"layer_types": ["conv"] * 3, "conv_bias": True})
    edit_tensors(folder, without_attention)
    shutil.copy(TEMPLATE, folder)
    return folder


@pytest.fixture(scope="module")
def package(model):
    flags = {"max_length": 256, "chunk_rows": 8, "harts": 1, "numerics": "fp32-seq"}
    return tvm_qwen.compile(model, model.with_name("package"), target="host", **flags).package


def fresh(package, prompt):
    return tvm_qwen.generate(package, [prompt], GREEDY)[0].token_ids


def test_per_layer_holds_the_state_to_its_definition(model, package, monkeypatch):
    def validate():
        inputs = {"input_ids": np.arange(11)[None]}
        return tvm_qwen.validate(package, inputs=inputs, reference=model, per_layer=True)

    def with_other_state(self, *operands):
        state, results = scan(self, *operands)
        return 2 * state, results

    assert validate().verdict == "PASS"
    scan = Convolve.scan
    monkeypatch.setattr(Convolve, "scan", with_other_state)
    assert [each.node for each in validate().kernels if each.departs] == [
        "model.layers.0.conv.conv"
    ]


def test_a_turn_goes_on_from_before_the_answer_that_the_template_rewrites(package):
    with Engine(package) as engine:
        chat = Chat(engine, GREEDY, think=False)
        first = chat.ask(QUESTIONS[0])
        next(abandoned := chat.stream(QUESTIONS[1]))
        abandoned.close()
        last = chat.ask(QUESTIONS[2])
    with Engine(package) as engine:
        again = Chat(engine, GREEDY, think=False)
        again.messages = chat.messages[:4]
        assert again.ask(QUESTIONS[2]).token_ids == last.token_ids
    assert last.cached_tokens > first.prompt_tokens


def test_tokens_drawn_past_an_end_leave_no_trace(package):
    prompt = [5, 6, 7, 8]
    answer = fresh(package, prompt)
    with Engine(package) as engine:
        said = list(
            engine.stream([prompt], replace(GREEDY, max_new_tokens=20), end_ids=answer[2:3])
        )
        longer = [*prompt, *(token.token_id for token in said)]
        (completion,) = engine.generate([longer], GREEDY)
    assert (completion.cached_tokens, completion.token_ids) == (3, fresh(package, longer))


def test_the_library_reuses_its_state_and_gives_the_hosts_tokens(package, tmp_path):
    project = tvm_qwen.export(package, tmp_path / "project", app="library", think=False)
    source = Path(__file__).with_name("recurrent_turns.c")
    for command in ["make", "-s", "CC=cc"], ["cc", "-Iinclude", source, "build/libmodel.a"]:
        subprocess.run(command, cwd=project, check=True, timeout=200)
    lines = subprocess.check_output(["./a.out", *QUESTIONS], cwd=project, timeout=60).splitlines()
    numbers = [tuple(map(int, line.split())) for line in lines]
    reused, answers = tuple(each[0] for each in numbers), tuple(each[1:] for each in numbers)

    with tvm_qwen.chat(package, GREEDY, think=False) as chat:
        turns = [chat.ask(question) for question in QUESTIONS]
    prompt = [5, 6, 7, 8, 9, 10]
    longer = [*prompt, *answers[3]]
    prompts = [prompt, prompt, longer, [*longer[:3], 11, *longer[4:]]]
    assert answers == (*(each.token_ids for each in turns), *(fresh(package, p) for p in prompts))
    assert 0 == reused[0] < reused[1] < turns[0].prompt_tokens < reused[2]
    assert reused[3:] == (0, 5, 11, 0)
