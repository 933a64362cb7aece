import json
from pathlib import Path

import pytest

from check_tokenizer import BoardTokenizer, differences, wrong_encodings
from tvm_qwen.generation.text import Tokenizer
from tvm_qwen.standalone.tokenizer_tables import tokenizer_tables
from tvm_qwen.system import resources
from tvm_qwen.system.errors import InputError

CASES = Path(__file__).parents[1] / "data" / "cases"
DEMO = json.loads((resources.ROOT / "demo_model" / "tokenizer.json").read_text())
QWEN = json.loads((CASES / "added-tokens" / "tokenizer.json").read_text())
DIGITS = {"type": "Digits", "individual_digits": True}
AROUND = {"type": "BertProcessing", "cls": ["first", 7], "sep": ["last", 9]}


def after(step):
    return {"type": "Sequence", "pretokenizers": [step, DEMO["pre_tokenizer"]]}


def with_every_pair(definition):
    """Any two bytes merge, so a word that ends in the wrong place gives other ids."""
    letters = [name for name in definition["model"]["vocab"] if len(name) == 1]
    merges = [[left, right] for left in letters for right in letters]
    vocab = {name: id_ for id_, name in enumerate([*letters, *map("".join, merges)])}
    added = [t | {"id": len(vocab) + n} for n, t in enumerate(definition["added_tokens"])]
    model = definition["model"] | {"vocab": vocab, "merges": merges}
    return definition | {"model": model, "added_tokens": added}


@pytest.mark.parametrize(
    ("definition", "split_special_tokens"),
    [
        (DEMO, False),
        (with_every_pair(QWEN), False),
        (with_every_pair(DEMO) | {"pre_tokenizer": after(DIGITS), "post_processor": AROUND}, True),
    ],
    ids=["demo", "qwen", "digits"],
)
def test_it_equals_tokenizers_under_sanitizers(definition, split_special_tokens, tmp_path):
    reference = Tokenizer(json.dumps(definition), split_special_tokens=split_special_tokens)
    board = BoardTokenizer(reference, tmp_path)
    assert differences(board, reference, 400) == []
    assert wrong_encodings(board, reference, [b"the" * 33_000, b"\xff" * 999]) == []
    assert board.encode([b"a" * 100], words=50) == [None]


@pytest.mark.parametrize(
    ("change", "name"),
    [
        ({"normalizer": {"type": "Lowercase"}}, "the normalizer Lowercase"),
        ({"pre_tokenizer": after({"type": "Whitespace"})}, "the pre-tokenizer .*Whitespace"),
        ({"decoder": {"type": "Fuse"}}, "the decoder Fuse"),
        ({"model": DEMO["model"] | {"ignore_merges": True}}, "BPE with ignore_merges"),
        ({"added_tokens": [DEMO["added_tokens"][0] | {"lstrip": True}]}, "endoftext.* lstrip"),
        (json.loads((CASES / "byte-fallback" / "tokenizer.json").read_text()), "byte_fallback"),
    ],
)
def test_what_it_cannot_reproduce_is_refused_by_name(change, name):
    with pytest.raises(InputError, match=name):
        tokenizer_tables(Tokenizer(json.dumps(DEMO | change)))
