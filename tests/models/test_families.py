"""Every family against transformers. TVM_QWEN_ALL_MODES=1 adds the slow runs on QEMU."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import tvm_qwen
from exported_project import replies
from family_files import FAMILIES, NAMES, Expected, changed_copy, variants
from slow_cases import slow
from tvm_qwen.compiler.frontend.model import open_checkpoint
from tvm_qwen.generation.chat import Chat
from tvm_qwen.generation.chat_template import ChatTemplate, render_prompt
from tvm_qwen.generation.engine import Engine
from tvm_qwen.generation.text import Tokenizer
from tvm_qwen.models.decoder import NumpyModel
from tvm_qwen.runner.forward import logits
from tvm_qwen.runner.guest import Guest
from tvm_qwen.system.text import harmless

GREEDY = tvm_qwen.Sampling(greedy=True, max_new_tokens=24)
BRIEF = replace(GREEDY, max_new_tokens=8)
SIZES = {"max_length": 256, "max_batch": 3, "chunk_rows": 16, "harts": 1}
QUESTIONS = ["What is the capital of France?", "And then?"]

pytestmark = pytest.mark.parametrize("name", NAMES)


def check_logits(package, expected):
    def in_chunks_of(rows):
        with Guest(package) as guest:
            return np.concatenate(list(logits(guest, expected.ids, chunk_rows=rows)))

    whole = in_chunks_of(16)
    assert expected.error(whole) < 1e-4
    assert whole.tobytes() == in_chunks_of(7).tobytes() == in_chunks_of(1).tobytes()


def check_tokens(package, expected):
    def until_an_end(tokens):
        """The stored tokens go on past one, and a GGUF file has more of them."""
        ends = package.extras["language_model"]["defaults"]["end_ids"]
        return tokens[: next((n + 1 for n, token in enumerate(tokens) if token in ends), None)]

    answers = list(map(until_an_end, expected.tokens))
    together = tvm_qwen.generate(package, expected.prompts, GREEDY)
    assert [list(each.token_ids) for each in together] == answers
    with Engine(package) as engine:
        alone = [each for prompt in expected.prompts for each in engine.generate([prompt], GREEDY)]
    assert [list(each.token_ids) for each in alone] == answers


def check_second_turn(package):
    with Engine(package) as engine:
        chat = Chat(engine, BRIEF)
        answers = [chat.ask(question) for question in QUESTIONS]
    with Engine(package) as engine:
        fresh = Chat(engine, BRIEF)
        fresh.messages = chat.messages[:2]
        assert fresh.ask(QUESTIONS[1]).token_ids == answers[1].token_ids


@pytest.mark.parametrize("file", ["", "model.gguf"], ids=["checkpoint", "gguf"])
def test_the_reference_gives_transformers_logits(name, file):
    expected, checkpoint = Expected(name, file and "gguf"), open_checkpoint(FAMILIES / name / file)
    assert expected.error(NumpyModel(checkpoint).forward(expected.ids)) < 1e-4


def test_other_settings_give_transformers_logits(name, tmp_path):
    for variant, changes in variants(name).items():
        checkpoint = open_checkpoint(changed_copy(name, changes, tmp_path))
        expected = Expected(name, variant)
        assert expected.error(NumpyModel(checkpoint).forward(expected.ids)) < 1e-4, variant


@pytest.mark.parametrize("file", ["", "model.gguf"], ids=["checkpoint", "gguf"])
def test_text_gets_transformers_ids(name, file):
    expected = json.loads((FAMILIES / name / "expected-ids.json").read_text())
    files = open_checkpoint(FAMILIES / name / file).text_files()
    tokenizer = Tokenizer(files["tokenizer.json"].decode())
    assert tokenizer.encode(expected["text"], "the text") == expected["text_ids"]
    # After a special token, llama.cpp adds a space for Mistral and strips white space for Phi-3.
    if not (file and name in ("mistral", "phi3")):
        template = ChatTemplate.of(SimpleNamespace(read_file=files.get))
        prompt = render_prompt(template, tokenizer, expected["messages"], think=True)
        assert tokenizer.encode_marked(prompt, "the chat") == expected["chat_ids"]


@pytest.mark.parametrize(
    ("file", "target"), [("", "host"), pytest.param("model.gguf", "qemu-virt", marks=slow)]
)
def test_the_package_gives_transformers_logits_and_tokens(name, file, target, tmp_path):
    model, expected = FAMILIES / name / file, Expected(name, file and "gguf")
    package = tvm_qwen.compile(model, tmp_path / "p", target=target, **SIZES).package
    check_logits(package, expected)
    check_tokens(package, expected)
    check_second_turn(package)


@slow
@pytest.mark.parametrize(
    "flags",
    [
        {"numerics": "fixed", "vlen": 256},
        {"numerics": "fp32", "vlen": 128},
        {"numerics": "fp32-seq"},
        {"numerics": "int8", "cache_bits": 16},
        {"numerics": "int4", "vlen": 256},
    ],
    ids=lambda flags: flags["numerics"],
)
def test_every_layer_is_right_in_every_mode(name, flags, tmp_path):
    package = tvm_qwen.compile(FAMILIES / name, tmp_path / "p", **SIZES | flags).package
    inputs = {"input_ids": Expected(name).ids[None]}
    # So small a model with seeded weights loses more to rounding than a trained one may.
    limit = {"max_kl": 10.0} if flags["numerics"].startswith("int") else {}
    found = tvm_qwen.validate(
        package, inputs=inputs, reference=FAMILIES / name, per_layer=True, **limit
    )
    assert found.verdict == "PASS"


@slow
def test_the_board_chats_as_the_host_does(name, tmp_path):
    package = tvm_qwen.compile(FAMILIES / name, tmp_path / "p", **SIZES).package
    with tvm_qwen.chat(package, BRIEF) as chat:
        expected = [harmless(chat.ask(question).text) for question in QUESTIONS]
    project = tvm_qwen.export(package, tmp_path / "chat", app="chat", sampling=BRIEF)
    turns = replies(project, "\n".join([*QUESTIONS, "/exit\n"]).encode(), "CC=zig cc")
    texts = [text.removesuffix("\n[Cut short by --max-new-tokens.]") for _, text in turns[:2]]
    assert texts == expected
