"""A tokenizer as the tables of language/tq_tokenizer.h, or the reason why it has none."""

from itertools import accumulate
from typing import Any

import numpy as np

from tvm_qwen.generation.text import Tokenizer
from tvm_qwen.generation.tokenizer_format import Definition
from tvm_qwen.package.c_source import render
from tvm_qwen.standalone.patterns import automaton, classes_in
from tvm_qwen.standalone.tokenizer_steps import Step, encoding_steps, in_order, is_byte_level
from tvm_qwen.standalone.unicode_tables import unicode_tables
from tvm_qwen.system.errors import InputError

_NO_TOKEN = 0xFFFFFFFF
_MAX_IDS = 1 << 23
_UNSUPPORTED = ("dropout", "continuing_subword_prefix", "end_of_word_suffix")
_FALLBACK = {f"<0x{byte:02X}>": byte for byte in range(256)}
_FIRST_SPACE = {"type": "Strip", "content": " ", "start": 1, "stop": 0}

_VISIBLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_INVISIBLE = [byte for byte in range(256) if byte not in _VISIBLE]
BYTE_LETTERS = {b: chr(b) for b in _VISIBLE} | {b: chr(256 + n) for n, b in enumerate(_INVISIBLE)}
"""The character that stands for each byte in a byte-level vocabulary."""
_BYTES = {letter: byte for byte, letter in BYTE_LETTERS.items()}


def tokenizer_tables(tokenizer: Tokenizer) -> bytes:
    """The C source of the tables."""
    definition = tokenizer.definition()
    model, in_bytes = definition["model"], is_byte_level(definition)
    try:
        _check_model(model, in_bytes)
        steps = encoding_steps(definition)
        added = [_as_found(token, tokenizer) for token in definition["added_tokens"]]
        tables = (
            _added_tables(added, steps, tokenizer)
            | _spelling_tables(definition, added, in_bytes)
            | _step_tables(steps)
        )
    except ValueError as error:
        raise InputError(
            f"the board's tokenizer cannot reproduce this tokenizer.json, which has {error}; "
            "`tvm-qwen chat` runs it as it is"
        ) from None
    return render(
        "standalone",
        "tokenizer_tables.c",
        is_byte_level=in_bytes,
        splits_special_tokens=tokenizer.splits_special_tokens,
        **tables,
        **_merge_tables(model, tables["id_count"], in_bytes),
        **_ids_around(tokenizer),
    ).encode()


def _check_model(model: Definition, in_bytes: bool) -> None:
    if model["type"] != "BPE":
        raise ValueError(f"the model {model['type']}")
    for name in _UNSUPPORTED:
        if model.get(name):
            raise ValueError(f"BPE with {name}")
    if model["ignore_merges"] and not in_bytes:
        raise ValueError("ignore_merges without ByteLevel")
    lacks_symbols = not (_BYTES if in_bytes else _FALLBACK).keys() <= model["vocab"].keys()
    if model["byte_fallback"] and in_bytes and lacks_symbols:
        raise ValueError("byte_fallback with ByteLevel")
    if lacks_symbols and model["unk_token"] and model["unk_token"] not in model["vocab"]:
        raise ValueError("an unk_token that is not in its vocabulary")


def _step_tables(steps: list[Step]) -> dict[str, Any]:
    patterns = list(dict.fromkeys(step.pattern for step in steps if step.pattern))
    classes = (name for pattern in patterns for name in classes_in(pattern))
    unicode = unicode_tables(classes, has_nfc=Step("NFC") in steps)
    rows = [
        (step.kind, patterns.index(step.pattern) + 1 if step.pattern else ord(step.character))
        for step in steps
    ]
    return {"steps": rows, "unicode": unicode, "moves": automaton(patterns, unicode.kinds)}


def _as_found(token: Definition, tokenizer: Tokenizer) -> Definition:
    """With the `text` that is looked for."""
    text = tokenizer.normalized(token["content"]) if token["normalized"] else token["content"]
    return token | {"text": text}


def _added_tables(
    added: list[Definition], steps: list[Step], tokenizer: Tokenizer
) -> dict[str, Any]:
    marks_spaces = any(
        s.kind == "MARK_SPACES" for s in steps[: steps.index(Step("FIND_NORMALIZED"))]
    )
    rows, texts = [], bytearray()
    for token in sorted(added, key=lambda token: token["text"].encode()):
        name, text = f"the added token {token['content']!r:.60}", token["text"].encode()
        is_reserved = token["id"] in tokenizer.reserved
        if token["single_word"]:
            raise ValueError(f"{name} with single_word")
        # A template's token must be that token whatever a message puts beside it.
        strips_marks = token["normalized"] and marks_spaces and (token["lstrip"] or token["rstrip"])
        if is_reserved and (token["text"] != token["content"] or strips_marks):
            raise ValueError(f"{name}, which the normalizer changes")
        flags = is_reserved, *(token[n] for n in ("special", "normalized", "lstrip", "rstrip"))
        rows.append((len(texts), len(text), token["id"], *map(int, flags)))
        texts += text
    return {"added": rows, "added_texts": bytes(texts)}


def _spelling_tables(
    definition: Definition, added: list[Definition], in_bytes: bool
) -> dict[str, Any]:
    model = definition["model"]
    vocab = model["vocab"]
    names = {id_: name for name, id_ in vocab.items()} | {t["id"]: t["text"] for t in added}
    count = max(names, default=0) + 1
    if count > _MAX_IDS:
        raise ValueError(f"the id {count - 1}")
    ordered = [names.get(id_, "") for id_ in range(count)]
    fallback = _FALLBACK if model["byte_fallback"] and not in_bytes else {}
    decoders = in_order(definition["decoder"], "decoders")
    match decoders:
        case [{"type": "ByteLevel"}] if in_bytes:
            spellings = list(map(_byte_level_spelling, ordered))
        case [
            {"type": "Replace", "pattern": {"String": mark}, "content": " "},
            {"type": "ByteFallback"},
            {"type": "Fuse"},
            *rest,
        ] if fallback and rest in ([], [_FIRST_SPACE]):
            spellings = [
                bytes([fallback[name]]) if name in fallback else name.replace(mark, " ").encode()
                for name in ordered
            ]
        case _:
            raise ValueError(f"the decoder {' + '.join(d['type'] for d in decoders) or 'none'}")
    words = (id_ for name, id_ in vocab.items() if _BYTES.keys() >= set(name))
    return {
        "id_count": count,
        "first_byte": [0, *accumulate(map(len, spellings))],
        "spellings": b"".join(spellings),
        "strips_first_space": _FIRST_SPACE in decoders,
        "byte_ids": [vocab.get(name, _NO_TOKEN) for name in fallback] or [_NO_TOKEN] * 256,
        "whole_words": sorted(words, key=spellings.__getitem__) if model["ignore_merges"] else [],
    }


def _merge_tables(model: Definition, count: int, in_bytes: bool) -> dict[str, object]:
    vocab = model["vocab"]
    codes = _BYTES if in_bytes else {name: ord(name) for name in vocab if len(name) == 1}
    pairs = {
        (vocab[left], vocab[right]): (rank, vocab[left + right])
        for rank, (left, right) in enumerate(model["merges"])
    }
    merges = sorted(pairs.items())
    lefts = [left for (left, _), _ in merges]
    return {
        "letters": sorted((code, vocab[name]) for name, code in codes.items() if name in vocab),
        "unknown_id": vocab.get(model["unk_token"], _NO_TOKEN),
        "fuses_unknowns": model["fuse_unk"],
        "first_merge": np.searchsorted(lefts, np.arange(count + 1)).tolist(),
        "merges": [(right, *result) for (_, right), result in merges],
    }


def _ids_around(tokenizer: Tokenizer) -> dict[str, object]:
    """What the tokenizer adds to a prompt, and how much of that comes before it."""
    around, sample = (tokenizer.encode(text, "a prompt") for text in ("", "a b 1"))
    leading = sum(around[: count + 1] == sample[: count + 1] for count in range(len(around)))
    return {"ids_around": around, "leading_count": leading}


def _byte_level_spelling(name: str) -> bytes:
    """An added token may have characters that stand for no byte, and is then plain text."""
    try:
        return bytes(map(_BYTES.__getitem__, name))
    except KeyError:
        return name.encode()
