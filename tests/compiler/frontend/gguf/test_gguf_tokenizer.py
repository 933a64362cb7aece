import json
from types import SimpleNamespace

import pytest
import tokenizers
from gguf import TokenType

from checkpoint_files import ABSENT, CHECKPOINTS, Recorder
from gguf_files import converted, save_as_gguf
from tvm_qwen.compiler.frontend.model import open_checkpoint
from tvm_qwen.generation.chat_template import ChatTemplate
from tvm_qwen.generation.text import Tokenizer
from tvm_qwen.system.errors import InputError

TEXT = "<|im_start|>It's 12345 o'clock,  the café  \n\n<think>世界🙂</think><|im_end|>"


@pytest.fixture
def files_with(tmp_path):
    def text_files(progress=None, **keys):
        changes = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
        model = open_checkpoint(save_as_gguf("qwen3", tmp_path / "m.gguf", changes))
        return model.text_files(progress or Recorder())

    return text_files


def tokenizer_in(files):
    return Tokenizer(files["tokenizer.json"].decode())


def test_the_tokenizer_and_template_are_the_checkpoints(files_with):
    files, original = files_with(), open_checkpoint(CHECKPOINTS / "qwen3").text_files()
    ours, theirs = tokenizer_in(files), tokenizer_in(original)
    ids = theirs.encode(TEXT, "text")
    assert ours.encode(TEXT, "text") == ids
    assert ours.decode([*ids, 396]) == theirs.decode(ids)  # 396 only pads the embedding
    assert files["chat_template.jinja"] == original["chat_template.jinja"]
    assert json.loads(files["tokenizer_config.json"]) == {"eos_token": "<|im_end|>"}


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("qwen2", "I|'M| |1|2|3|4|(aB|)\n|é"),
        ("llama-bpe", "I|'M| |123|4|(aB|)\n|e|\u0301"),
        ("smollm", "I|'|M| |1|2|3|4|(|aB|)|\n|e|\u0301"),
        ("tekken", "I|'M| |1|2|3|4|(a|B|)\n|e\u0301"),
        ("megrez", "I|'M| |1|2|3|4|(aB|)\n|e|\u0301"),
        ("gpt-4o", "I'M| |123|4|(a|B|)\n|e\u0301"),
        ("gpt-2", "I|'|M| 1234|(|aB|)|\n|e|\u0301"),
    ],
)
def test_text_is_split_as_its_name_says(pre, words, files_with):
    built = tokenizers.Tokenizer.from_buffer(files_with(pre=pre)["tokenizer.json"])
    text = "I'M 1234(aB)\ne\u0301"
    text = built.normalizer.normalize_str(text) if built.normalizer else text
    pieces = built.pre_tokenizer.pre_tokenize_str(text)
    assert "|".join(text[start:end] for _, (start, end) in pieces) == words


@pytest.mark.parametrize(
    ("keys", "before", "after"),
    [
        ({}, [], []),
        ({"add_bos_token": True, "add_eos_token": True}, [385], [386]),
        ({"pre": "llama-bpe"}, [385], []),
        ({"pre": "llama-bpe", "add_bos_token": False}, [], []),
    ],
)
def test_bos_and_eos_are_added_where_the_file_asks(keys, before, after, files_with):
    tokenizer = tokenizer_in(files_with(bos_token_id=385, **keys))
    assert tokenizer.encode("a", "text") == [*before, tokenizer.id_of("a"), *after]


def test_sentencepiece_joins_by_score_and_falls_back_to_bytes(files_with):
    scores = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -2, "bc": -1, "▁a": -3}
    tokens = ["<unk>", "<s>", *scores, "<0xC3>", "<0xA9>"]
    kinds = [TokenType.UNKNOWN, TokenType.CONTROL, *[TokenType.NORMAL] * 7, *[TokenType.BYTE] * 2]
    files = files_with(
        model="llama",
        tokens=tokens,
        token_type=list(map(int, kinds)),
        scores=list(map(float, [0, 0, *scores.values(), 0, 0])),
        merges=ABSENT,
        bos_token_id=1,
        unknown_token_id=0,
    )
    ids = tokenizer_in(files).encode("abc abé", "text")
    assert [tokens[id_] for id_ in ids] == ["<s>", "▁a", "bc", "▁", "ab", "<0xC3>", "<0xA9>"]
    assert tokenizer_in(files).decode(ids) == "abc abé"


@pytest.mark.parametrize(("key", "value"), [("pre", "chameleon"), ("model", "rwkv")])
def test_an_unknown_tokenizer_is_named_and_left_out(key, value, files_with):
    progress = Recorder()
    assert files_with(progress, **{key: value}) == {}
    assert f'"tokenizer.ggml.{key}" is "{value}"' in progress.notes[0]


def test_a_file_that_names_no_splitting_says_so(files_with):
    progress = Recorder()
    tokenizer = tokenizer_in(files_with(progress, pre=ABSENT))
    assert tokenizer.decode(tokenizer.encode("a, 1234!", "text")) == "a, 1234!"
    assert "may differ" in progress.notes[0]


@pytest.mark.parametrize("merges", [ABSENT, ["a b c"], ["no such"]])
def test_bad_merges_are_refused(merges, files_with):
    with pytest.raises(InputError, match=r"merges|No tokenizer can be made"):
        files_with(merges=merges)


def with_tokens(path, added, **keys):
    """The model, with the rows that pad its embedding given to these tokens, from the id 390."""
    metadata = converted("qwen3")[0]
    tokens, kinds = (metadata[f"tokenizer.ggml.{key}"] for key in ("tokens", "token_type"))
    for id_, (token, kind) in enumerate(added.items(), start=390):
        tokens[id_], kinds[id_] = token, int(kind)
    keys |= {"tokens": tokens, "token_type": kinds}
    changes = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return open_checkpoint(save_as_gguf("qwen3", path / "m.gguf", changes))


@pytest.mark.parametrize(
    ("added", "keys", "ends"),
    [
        ({"<|user|>": TokenType.CONTROL, "<|end|>": TokenType.CONTROL}, {}, [391]),
        ({"</s>": TokenType.NORMAL}, {}, []),
        ({"</s>": TokenType.CONTROL, "<|file_sep|>": TokenType.CONTROL}, {}, [390, 391]),
        ({"<|eot_id|>": TokenType.NORMAL, "<eos>": TokenType.USER_DEFINED}, {}, [390, 391]),
        (
            dict.fromkeys(["<a>", "<b>"], TokenType.NORMAL),
            {"eos_token_ids": [390, 391]},
            [390, 391],
        ),
        (dict.fromkeys(["<|end|>", "<|return|>", "<|call|>"], TokenType.CONTROL), {}, [391, 392]),
    ],
)
def test_an_end_is_one_special_token(added, keys, ends, tmp_path):
    model = with_tokens(tmp_path, added, **keys)
    assert sorted(id_ for id_ in model.generation_defaults.end_ids if id_ >= 390) == ends
    tokenizer, text = tokenizer_in(model.text_files()), [list(added)[id_ - 390] for id_ in ends]
    assert tokenizer.encode("".join(text), "text") == ends
    assert tokenizer.decode(ends) == ""


def prompt_of(path, source, turns, **keys):
    changes = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    file = save_as_gguf("qwen3", path / "m.gguf", changes | {"tokenizer.chat_template": source})
    package = SimpleNamespace(path=path, read_file=open_checkpoint(file).text_files().get)
    return ChatTemplate.of(package).render([{"role": r, "content": text} for r, text in turns])


@pytest.mark.parametrize("source", ["{{ messages[0].content }}", "{{ bos_token }}Hi"])
def test_a_chat_starts_with_one_bos(source, tmp_path):
    keys = {"bos_token_id": 385, "add_bos_token": True}
    assert prompt_of(tmp_path, source, [("user", "Hi")], **keys) == "<|im_start|>Hi"


# What llama.cpp writes.
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("mistral-v1", " [INST] s\n\nu [/INST]  a </s> [INST] v [/INST]"),
        ("mistral-v3", "[INST] s\n\nu[/INST] a</s>[INST] v[/INST]"),
        (
            "mistral-v7-tekken",
            "[SYSTEM_PROMPT]s[/SYSTEM_PROMPT][INST]u[/INST] a </s>[INST]v[/INST]",
        ),
        ("llama2-sys-bos", "[INST] <<SYS>>\ns\n<</SYS>>\n\nu [/INST] a </s><s>[INST] v [/INST]"),
        ("falcon3", "<|system|>\ns\n<|user|>\nu\n<|assistant|>\n a \n<|user|>\nv\n<|assistant|>\n"),
    ],
)
def test_a_template_may_be_the_name_of_a_format(name, expected, tmp_path):
    turns = [("system", "s"), ("user", "u"), ("assistant", " a "), ("user", "v")]
    assert prompt_of(tmp_path, name, turns) == expected


@pytest.mark.parametrize(("name", "kept"), [("Phi-3.5 Mini", ""), ("Qwen3", " \n")])
def test_phi3s_added_tokens_swallow_the_space_after_them(name, kept, tmp_path):
    path = save_as_gguf("qwen3", tmp_path / "m.gguf", {"general.name": name})
    tokenizer = tokenizer_in(open_checkpoint(path).text_files())
    ids = tokenizer.encode("<|im_start|> \na<|endoftext|> b", "text")
    pieces = ["<|im_start|>", f"{kept}a", "<|endoftext|>", " b"]
    assert ids == [id_ for piece in pieces for id_ in tokenizer.encode(piece, "text")]
