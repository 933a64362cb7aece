import json
from pathlib import Path

import pytest

from check_tokenizer import BoardTokenizer, differences, wrong_encodings
from tvm_qwen.compiler.frontend.gguf.splitting import SPLITTINGS
from tvm_qwen.generation.text import Tokenizer
from tvm_qwen.generation.tokenizer_format import BYTES, in_turn, split_by
from tvm_qwen.standalone.tokenizer_tables import BYTE_LETTERS, tokenizer_tables
from tvm_qwen.system import resources
from tvm_qwen.system.errors import InputError

CASES = Path(__file__).parents[1] / "data" / "cases"
DEMO = json.loads((resources.ROOT / "demo_model" / "tokenizer.json").read_text())
QWEN = json.loads((CASES / "added-tokens" / "tokenizer.json").read_text())
PIECES = json.loads((CASES / "byte-fallback" / "tokenizer.json").read_text())
DIGITS = {"type": "Digits", "individual_digits": True}
AROUND = {"type": "BertProcessing", "cls": ["first", 7], "sep": ["last", 9]}


def after(step):
    return {"type": "Sequence", "pretokenizers": [step, DEMO["pre_tokenizer"]]}


def with_every_pair(definition):
    """Any two characters' bytes merge, so a word that ends in the wrong place gives other ids."""
    letters = list(BYTE_LETTERS.values())
    firsts, lasts = [*range(0x80), *range(0xC2, 0xF5)], range(0xC0)
    merges = [[BYTE_LETTERS[left], BYTE_LETTERS[right]] for left in lasts for right in firsts]
    vocab = {name: id_ for id_, name in enumerate([*letters, *map("".join, merges)])}
    added = [t | {"id": len(vocab) + n} for n, t in enumerate(definition["added_tokens"])]
    model = definition["model"] | {"vocab": vocab, "merges": merges}
    return definition | {"model": model, "added_tokens": added}


def with_added(definition, *tokens):
    plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    old = definition["added_tokens"]
    first = 1 + max([*definition["model"]["vocab"].values(), *(token["id"] for token in old)])
    new = [
        plain | {"id": id_, "content": content} | dict.fromkeys(flags, True)
        for id_, (content, *flags) in enumerate(tokens, first)
    ]
    return definition | {"added_tokens": old + new}


def split_as(name, *, keeps_only_matches=False, **changes):
    """Some words are tokens that no merge makes."""
    definition = with_every_pair(DEMO) | {"added_tokens": []}
    vocab = definition["model"]["vocab"]
    vocab |= {word: len(vocab) + n for n, word in enumerate(["the", "Ġquick", "123", "Hello"])}
    definition["model"]["ignore_merges"] = SPLITTINGS[name].whole_words
    *splits, last = SPLITTINGS[name].pre_tokenizer["pretokenizers"]
    inverted = {"behavior": "Removed", "invert": True} if keeps_only_matches else {}
    steps = in_turn([*(split | inverted for split in splits), last | changes])
    return with_added(definition | {"pre_tokenizer": steps}, *STRIPPING)


def pieces(normalizers, pre_tokenizer, without=(), **model):
    """SentencePiece's kind, in which any two letters merge, and so do runs of spaces."""
    letters = [*"▁abcehlmostuxé中\n"]
    merges = [[left, right] for left in letters for right in letters] + [["▁▁", "▁▁"], ["▁t", "he"]]
    names = [name for name in PIECES["model"]["vocab"] if name[0] == "<" and name not in without]
    names = dict.fromkeys([*names, *letters, *map("".join, merges)])
    model |= {"vocab": {name: id_ for id_, name in enumerate(names)}, "merges": merges}
    normalizer = {"type": "Sequence", "normalizers": normalizers}
    definition = PIECES | {"normalizer": normalizer, "pre_tokenizer": pre_tokenizer}
    return with_added(definition | {"model": PIECES["model"] | model}, *STRIPPING)


def metaspace(scheme, split=False):
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}


STRIPPING = (
    ("<|user|>", "special", "rstrip"),
    ("<mask>", "special", "lstrip"),
    ("<mask>s", "normalized"),
    ("<m", "lstrip", "rstrip"),
    ("\n\n\n",),
    ("a b", "normalized"),
)
MARK = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
PREPEND = {"type": "Prepend", "prepend": "▁"}
AT_SPACES = split_by("") | {"pattern": {"String": " "}, "behavior": "MergedWithPrevious"}
KINDS = {
    "demo": DEMO,
    "qwen": with_every_pair(QWEN),
    "digits": with_every_pair(DEMO) | {"pre_tokenizer": after(DIGITS), "post_processor": AROUND},
    "llama3": split_as("llama3"),
    "qwen3.5": split_as("qwen35"),
    "o200k": split_as("gpt-4o", keeps_only_matches=True),
    "tekken": split_as("tekken"),
    "many-patterns": split_as("default", add_prefix_space=True),
    "llama2": pieces([PREPEND, MARK], None),
    "first": pieces([], metaspace("first"), without=["<0xE4>", "<0xCC>"]),
    "always": pieces([], metaspace("always", split=True), without=["<0xE4>"], fuse_unk=False),
    "never": pieces([], in_turn([AT_SPACES, metaspace("never")])),
    "gemma3": pieces([MARK], AT_SPACES)
    | {"decoder": {"type": "Sequence", "decoders": PIECES["decoder"]["decoders"][:3]}},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tokenizers")


@pytest.mark.parametrize("kind", KINDS)
def test_it_equals_tokenizers_under_sanitizers(kind, folder):
    reference = Tokenizer(json.dumps(KINDS[kind]), split_special_tokens=kind == "digits")
    board = BoardTokenizer(reference, folder)
    assert differences(board, reference, 150) == []
    assert wrong_encodings(board, reference, [b"the" * 3000, b" " * 999, b"\xff" * 999]) == []
    assert board.encode([b"a" * 100], words=50) == [None]


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"normalizer": {"type": "Lowercase"}}, "the normalizer Lowercase"),
        ({"pre_tokenizer": after({"type": "Whitespace"})}, "the pre-tokenizer .*Whitespace"),
        ({"decoder": {"type": "Fuse"}}, "the decoder Fuse"),
        ({"model": DEMO["model"] | {"dropout": 0.1}}, "BPE with dropout"),
        (with_added(DEMO, ("<a>", "single_word")), "'<a>' with single_word"),
        (with_added(KINDS["llama2"], ("<a>", "special", "normalized")), "'<a>', which the norm"),
        (pieces([], None, ignore_merges=True), "ignore_merges without ByteLevel"),
        (pieces([PREPEND], metaspace("first")), "Metaspace for the first word"),
        ({"pre_tokenizer": in_turn([BYTES, DIGITS])}, "after ByteLevel"),
        ({"pre_tokenizer": after(split_by("a|b*"))}, "matches an empty text"),
        ({"pre_tokenizer": after(split_by("a++b"))}, r"'\+b' in a pattern"),
        ({"pre_tokenizer": after(split_by("(?<=a)b"))}, "<=a.b' in a pattern"),
        ({"pre_tokenizer": after(split_by("(ab)*c"))}, r"'\*c' in a pattern"),
        ({"pre_tokenizer": after(split_by("[ab]*a[ab]{12}"))}, "more than 1,000 states"),
    ],
)
def test_what_it_cannot_reproduce_is_refused_by_name(change, name):
    with pytest.raises(InputError, match=name):
        tokenizer_tables(Tokenizer(json.dumps(DEMO | change)))
