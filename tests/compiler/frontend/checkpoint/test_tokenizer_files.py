"""Each line of tokenizers.jsonl edits a stored case's files, where null removes a file or a key.

Its `ids` and `text` are what transformers 5.27's AutoTokenizer then makes of TEXT.
"""

import json
import shutil
from types import SimpleNamespace

import pytest

from checkpoint_files import CHECKPOINTS, Recorder
from tvm_qwen.compiler.frontend.checkpoint.checkpoint import Checkpoint
from tvm_qwen.generation.text import Tokenizer
from tvm_qwen.system.errors import InputError

CASES = CHECKPOINTS.parent / "cases"
VARIANTS, FORMAT_2 = (
    list(map(json.loads, (CASES / name).read_text("utf-8").splitlines()))
    for name in ("tokenizers.jsonl", "tokenizers-format-2.jsonl")
)
GENERIC = {"tokenizer_class": "TokenizersBackend"}
TEXT = "the 12 cat <a> sat<b>  was</s> 猫<|im_start|>user's e\u0301"


@pytest.fixture
def edited(tmp_path):
    def edit(case, files):
        folder = shutil.copytree(CASES / case, tmp_path / case)
        for name, changes in files.items():
            path = folder / name
            if changes is None:
                path.unlink()
            elif isinstance(changes, str):
                path.write_text(changes)
            else:
                values = (json.loads(path.read_bytes()) if path.exists() else {}) | changes
                path.write_text(json.dumps({k: v for k, v in values.items() if v is not None}))
        return Checkpoint.open(folder)

    return edit


def tokenizer_of(checkpoint):
    files = checkpoint.text_files()
    return Tokenizer.of(SimpleNamespace(path=checkpoint.path, read_file=files.get))


@pytest.mark.parametrize("variant", VARIANTS, ids=lambda variant: variant["name"])
def test_tokens_are_those_of_transformers(variant, edited):
    tokenizer = tokenizer_of(edited(variant["case"], variant["files"]))
    assert tokenizer.encode(TEXT, "the text") == variant["ids"]
    assert tokenizer.decode(variant["ids"]) == variant["text"]


@pytest.mark.parametrize("saved", FORMAT_2, ids=lambda saved: saved["name"])
def test_a_file_that_tokenizers_1_saved_gives_that_librarys_tokens(saved, edited):
    definition = json.dumps(saved["definition"])
    checkpoint = edited(
        "no-prefix", {"tokenizer.json": definition, "tokenizer_config.json": GENERIC}
    )
    for tokenizer in (Tokenizer(definition), tokenizer_of(checkpoint)):
        assert tokenizer.encode(TEXT, "the text") == saved["ids"]
        assert tokenizer.decode(saved["ids"]) == saved["text"]


@pytest.mark.parametrize(
    ("case", "name", "contents"),
    [
        ("chat-end", "tokenizer_config.json", '{"a": 1,}'),
        ("chat-end", "special_tokens_map.json", '{"a": 1,}'),
        ("chat-end", "added_tokens.json", {"<a>": "one"}),
        ("chat-end", "chat_template.json", "[]"),
        ("chat-end", "tokenizer.json", {"model": {"type": "Other"}}),
        ("chat-end", "tokenizer_config.json", {"added_tokens_decoder": {"x": {"content": "a"}}}),
        ("chat-end", "tokenizer_config.json", {"added_tokens_decoder": {"290": {}}}),
        ("chat-end", "tokenizer_config.json", {"additional_special_tokens": [3]}),
        ("vocab-merges", "merges.txt", None),
        ("vocab-merges", "merges.txt", "a b c"),
        ("vocab-merges", "merges.txt", "no such"),
        ("vocab-merges", "vocab.json", {"a": -1}),
    ],
)
def test_a_broken_file_is_named(case, name, contents, edited):
    checkpoint = edited(case, {name: contents})
    with pytest.raises(InputError) as refusal:
        checkpoint.text_files()
    assert str(checkpoint.path / name) in str(refusal.value)


@pytest.mark.parametrize(
    ("case", "files", "note"),
    [
        ("chat-end", {"added_tokens.json": {"<a>": 293}}, "'<a>' the id 293, but it gets 290"),
        ("vocab-merges", {"tokenizer_config.json": {"tokenizer_class": "Other"}}, "vocab.json"),
        ("byte-fallback", {"tokenizer.json": None, "tokenizer.model": ""}, "tokenizer.model"),
    ],
)
def test_what_is_not_taken_as_written_gets_a_note(case, files, note, edited):
    progress = Recorder()
    edited(case, files).text_files(progress)
    assert note in progress.notes[0]
