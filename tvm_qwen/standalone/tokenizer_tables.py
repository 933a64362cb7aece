"""A tokenizer as the tables of language/tq_tokenizer.h, or the reason why it has none."""

import json
import unicodedata
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import Any, NoReturn

import numpy as np

from tvm_qwen.generation.text import Tokenizer
from tvm_qwen.generation.tokenizer_format import QWEN_WORDS, split_by
from tvm_qwen.package.c_source import render
from tvm_qwen.standalone.unicode_tables import unicode_tables
from tvm_qwen.system.errors import InputError

_NO_TOKEN = 0xFFFFFFFF
_MAX_IDS = 1 << 23
_UNSUPPORTED = ("dropout", "continuing_subword_prefix", "end_of_word_suffix", "ignore_merges")

_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = [byte for byte in range(256) if byte not in _VISIBLE]
BYTE_LETTERS = {b: chr(b) for b in _VISIBLE} | {b: chr(256 + n) for n, b in enumerate(_INVISIBLE)}
"""The character that stands for each byte in a byte-level vocabulary."""
_BYTES = {letter: byte for byte, letter in BYTE_LETTERS.items()}


def tokenizer_tables(tokenizer: Tokenizer) -> bytes:
    """The C source of the tables."""
    definition = tokenizer.definition()
    model = definition["model"]
    _check_model(model)
    normalizes = _normalizes(definition["normalizer"])
    pattern, splits_digits = _splitting(definition["pre_tokenizer"])
    decoders = [step["type"] for step in _steps(definition["decoder"], "decoders")]
    if decoders != ["ByteLevel"]:
        _refuse(f"the decoder {' + '.join(decoders) or 'none'}")

    vocab = model["vocab"]
    added = [_added_token(token, normalizes) for token in definition["added_tokens"]]
    names = {id_: name for name, id_ in vocab.items()} | {t["id"]: t["content"] for t in added}
    count = max(names, default=0) + 1
    if count > _MAX_IDS:
        _refuse(f"the id {count - 1}")
    spellings = [_spelling(names.get(id_, "")) for id_ in range(count)]
    pairs = {
        (vocab[left], vocab[right]): (rank, vocab[left + right])
        for rank, (left, right) in enumerate(model["merges"])
    }
    merges = sorted(pairs.items())
    lefts = [left for (left, _), _ in merges]
    return render(
        "standalone",
        "tokenizer_tables.c",
        unicode=unicode_tables(),
        normalizes=normalizes,
        pattern=pattern,
        splits_digits=splits_digits,
        splits_special_tokens=tokenizer.splits_special_tokens,
        **_added_tables(added, tokenizer),
        **_ids_around(tokenizer),
        byte_ids=[vocab.get(BYTE_LETTERS[byte], _NO_TOKEN) for byte in range(256)],
        first_merge=np.searchsorted(lefts, np.arange(count + 1)).tolist(),
        merges=[(right, *result) for (_, right), result in merges],
        first_byte=[0, *accumulate(map(len, spellings))],
        spellings=b"".join(spellings),
    ).encode()


def _added_tables(added: list[dict[str, Any]], tokenizer: Tokenizer) -> dict[str, object]:
    tokens = sorted(added, key=lambda token: -len(token["content"].encode()))
    texts = [token["content"].encode() for token in tokens]
    rows = []
    for token, (start, end) in zip(
        tokens, pairwise([0, *accumulate(map(len, texts))]), strict=True
    ):
        flags = token["special"], token["id"] in tokenizer.reserved, token["normalized"]
        rows.append((start, end - start, token["id"], *map(int, flags)))
    return {"added": rows, "added_texts": b"".join(texts)}


def _ids_around(tokenizer: Tokenizer) -> dict[str, object]:
    """What the tokenizer adds to a prompt, and how much of that comes before it."""
    around, sample = (tokenizer.encode(text, "a prompt") for text in ("", "a b 1"))
    leading = sum(around[: count + 1] == sample[: count + 1] for count in range(len(around)))
    return {"ids_around": around, "leading_count": leading}


def _refuse(what: str) -> NoReturn:
    raise InputError(
        f"the board's tokenizer cannot reproduce this tokenizer.json, which has {what}; it does "
        "byte-level BPE with the splitting of Qwen, SmolLM2 or GPT-2"
    )


def _check_model(model: dict[str, Any]) -> None:
    if model["type"] != "BPE":
        _refuse(f"the model {model['type']}")
    lacks_bytes = not _BYTES.keys() <= model["vocab"].keys()
    for name in (*_UNSUPPORTED, *(("byte_fallback", "unk_token") if lacks_bytes else ())):
        if model.get(name):
            _refuse(f"BPE with {name}")


def _steps(part: dict[str, Any] | None, key: str) -> Iterator[dict[str, Any]]:
    if part and part["type"] == "Sequence":
        for step in part[key]:
            yield from _steps(step, key)
    elif part:
        yield part


def _normalizes(normalizer: dict[str, Any] | None) -> bool:
    kinds = [step["type"] for step in _steps(normalizer, "normalizers")]
    for kind in kinds:
        if kind != "NFC":
            _refuse(f"the normalizer {kind}")
    return bool(kinds)


def _splitting(pre_tokenizer: dict[str, Any] | None) -> tuple[str, bool]:
    """The name of the pattern, and whether each digit is set apart first."""
    steps = list(_steps(pre_tokenizer, "pretokenizers"))
    digits = steps[:1] == [{"type": "Digits", "individual_digits": True}]
    match steps[digits:]:
        case [{"type": "ByteLevel", "add_prefix_space": False, "use_regex": True}]:
            return "GPT2", digits
        case [split, {"type": "ByteLevel", "add_prefix_space": False, "use_regex": False}] if (
            split == split_by(QWEN_WORDS)
        ):
            return "QWEN", digits
    _refuse(f"the pre-tokenizer {json.dumps(steps):.400}")


def _added_token(token: dict[str, Any], normalizes: bool) -> dict[str, Any]:
    name = f"the added token {token['content']!r:.60}"
    for option in ("single_word", "lstrip", "rstrip"):
        if token[option]:
            _refuse(f"{name} with {option}")
    if (
        normalizes
        and token["normalized"]
        and not unicodedata.is_normalized("NFC", token["content"])
    ):
        _refuse(f"{name}, which NFC changes")
    return token


def _spelling(name: str) -> bytes:
    """An added token may have characters that stand for no byte, and is then plain text."""
    try:
        return bytes(map(_BYTES.__getitem__, name))
    except KeyError:
        return name.encode()
