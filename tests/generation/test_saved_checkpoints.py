"""Checkpoints as people have saved them. The expected values are transformers 5.27's, in FP32."""

import io
import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import tvm_qwen
from tvm_qwen.cli.main import main
from tvm_qwen.generation.text import Tokenizer

CASES = Path(__file__).parents[1] / "data" / "cases"
SMALL = ["--harts", "1", "--max-length", "32"]


@pytest.fixture
def command(capsys, monkeypatch, private_cache):
    def run(*words, stdin=""):
        monkeypatch.setattr("sys.stdin", io.StringIO(stdin))
        return main([*map(str, words)]), *capsys.readouterr()

    return run


@pytest.mark.parametrize(
    ("name", "prompt", "flags"),
    [
        ("added-tokens", " the cat<think>", ["--max-new-tokens", 4]),
        ("stop-special", " the", ["--max-new-tokens", 8, "--stop", "<|im_start|>"]),
        ("byte-fallback", "the 猫", ["--max-new-tokens", 8]),
        ("split-metaspace", "the 12 cat", ["--max-new-tokens", 4]),
        ("vocab-merges", "<|im_start|> the cat", ["--max-new-tokens", 4]),
    ],
)
def test_answers(name, prompt, flags, command):
    _, out, _ = command("generate", CASES / name, "--json", "--prompt", prompt, *flags, *SMALL)
    expected = json.loads((CASES / name / "expected.json").read_text())
    assert {key: json.loads(out)[key] for key in expected} == expected


@pytest.mark.parametrize("name", ["lora", "no-prefix", "yarn-extra-key", "fsdp-name"])
def test_logits(name, command, tmp_path):
    inputs, outputs = CASES / name / "inputs.npz", tmp_path / "out.npz"
    assert command("compile", CASES / name, "-o", tmp_path / "package", *SMALL)[0] == 0
    assert command("run", tmp_path / "package", "-i", inputs, "-o", outputs)[0] == 0
    expected = np.load(CASES / name / "expected.npz")["logits"]
    tolerance = 1e-4 * np.abs(expected).max()
    np.testing.assert_allclose(np.load(outputs)["logits"], expected, rtol=0, atol=tolerance)


def test_a_turn_ends_at_the_tokenizers_end_token(command):
    words = "chat", CASES / "chat-end", "--max-new-tokens", 12, *SMALL
    assert command(*words, stdin="hi\n")[:2] == (0, " the cat sat\n")


def test_a_setting_that_is_not_applied_is_named_once_on_every_run(command, tmp_path):
    model, prompt = CASES / "length-penalty", ["--prompt", " the", "--max-new-tokens", 2]
    for words in [
        ("generate", model, *prompt, *SMALL),
        ("generate", model, *prompt, *SMALL, "--json"),
        ("compile", model, "-o", tmp_path / "package", *SMALL),
        ("generate", tmp_path / "package", *prompt),
    ]:
        status, _, err = command(*words)
        assert (status, err.count("exponential_decay_length_penalty")) == (0, 1)


@pytest.mark.parametrize("output", [[], ["--json"]])
@pytest.mark.parametrize(
    ("name", "flags", "cause"),
    [
        ("byte-fallback", ["the 猫 sat down here"], "first token, 2, is an end token"),
        ("stop-special", [" the", "--stop", " c"], "begins with a --stop text"),
        ("stop-special", [" the cat sat", "--max-new-tokens", 1], "tokens are special"),
    ],
)
def test_an_empty_answer_says_why(name, flags, cause, output, command):
    _, out, err = command("generate", CASES / name, "--prompt", *flags, *output, *SMALL)
    assert (json.loads(out)["text"] if output else out.strip()) == ""
    assert "The answer is empty" in err
    assert cause in err


@pytest.mark.usefixtures("command")
def test_a_huge_text_is_refused_before_it_is_tokenized(monkeypatch):
    encode, huge = Tokenizer.encode, "the cat " * 200_000

    def only_short(self, text, *arguments, **options):
        assert len(text) < 1000
        return encode(self, text, *arguments, **options)

    monkeypatch.setattr(Tokenizer, "encode", only_short)
    model, flags = CASES / "chat-end", {"harts": 1, "max_length": 32}
    refusal = "1,600,000 characters, over the limit of 1,048,576"
    with pytest.raises(tvm_qwen.InputError, match=refusal):
        tvm_qwen.generate(model, [huge], **flags)
    with tvm_qwen.chat(model, **flags) as chat, pytest.raises(tvm_qwen.InputError, match=refusal):
        chat.ask(huge)


def test_compile_names_the_users_broken_file(command, tmp_path):
    folder = shutil.copytree(CASES / "chat-end", tmp_path / "model")
    (folder / "tokenizer_config.json").write_text('{"eos_token": "<|im_end|>",}')
    status, _, err = command("compile", folder, "-o", tmp_path / "package", *SMALL)
    assert status == 2
    assert f"{folder / 'tokenizer_config.json'}: it is cut short, or not JSON at column 28" in err
