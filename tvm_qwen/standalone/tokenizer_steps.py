"""A tokenizer's normalizer and pre-tokenizer as the steps of language/tokenizer.c."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass

from tvm_qwen.generation.tokenizer_format import GPT2_WORDS, Definition
from tvm_qwen.standalone.patterns import Many, One, Pattern, parse
from tvm_qwen.standalone.unicode_tables import DIGITS

_MAX_STEPS = 12  # each is a call deeper on the stack


@dataclass(frozen=True)
class Step:
    kind: str
    """An `enum tq_step_kind`, without its prefix."""
    character: str = "\0"
    pattern: Pattern = ()


def in_order(part: Definition | None, key: str) -> list[Definition]:
    """With every Sequence opened."""
    if part and part["type"] == "Sequence":
        return [step for each in part[key] for step in in_order(each, key)]
    return [part] if part else []


def is_byte_level(definition: Definition) -> bool:
    parts = in_order(definition["pre_tokenizer"], "pretokenizers")
    return any(part["type"] == "ByteLevel" for part in parts)


def encoding_steps(definition: Definition) -> list[Step]:
    """Raises ValueError, which names what the board lacks."""
    steps = [
        Step("FIND_ADDED"),
        *map(_normalizing, in_order(definition["normalizer"], "normalizers")),
        Step("FIND_NORMALIZED"),
    ]
    parts = in_order(definition["pre_tokenizer"], "pretokenizers")
    if any(part["type"] == "ByteLevel" for part in parts[:-1]):
        raise ValueError("a pre-tokenizer after ByteLevel")
    for part in parts:
        # What a step puts before a text counts as its start too, wherever that is split later.
        if part.get("prepend_scheme") == "first" and any("PRE" in step.kind for step in steps):
            raise ValueError("Metaspace for the first word, after a step that prepends")
        steps += _splitting(part)
    if len(steps) > _MAX_STEPS:
        raise ValueError(f"more than {_MAX_STEPS} steps of normalizing and splitting")
    return [*steps, Step("MERGE")]


def _normalizing(part: Definition) -> Step:
    match part:
        case {"type": "NFC"}:
            return Step("NFC")
        case {"type": "Prepend", "prepend": mark} if len(mark) == 1:
            return Step("PREPEND", mark)
        case {"type": "Replace", "pattern": {"String": " "}, "content": mark} if len(mark) == 1:
            return Step("MARK_SPACES", mark)
    raise ValueError(f"the normalizer {_described(part)}")


def _splitting(part: Definition) -> Iterator[Step]:
    match part:
        case {"type": "ByteLevel"}:
            if part["add_prefix_space"]:
                yield Step("PREFIX", " ")
            if part["use_regex"]:
                yield Step("SPLIT", pattern=parse(GPT2_WORDS))
        case {"type": "Metaspace", "replacement": mark, "prepend_scheme": scheme}:
            yield Step("MARK_SPACES", mark)
            if scheme != "never":
                yield Step("PREFIX_FIRST" if scheme == "first" else "PREFIX", mark)
            if part["split"]:
                yield Step("SPLIT", pattern=parse("{0}[^{0}]*".format(re.escape(mark))))
        case {"type": "Digits", "individual_digits": is_single}:
            yield Step("SPLIT", pattern=(One(DIGITS),) + (Many(DIGITS),) * (not is_single))
        case {"type": "Split", "pattern": {"Regex": source}, "behavior": "Isolated"}:
            yield Step("SPLIT", pattern=parse(source))
        case {"type": "Split", "pattern": {"Regex": source}, "behavior": "Removed", "invert": True}:
            yield Step("KEEP_MATCHES", pattern=parse(source))
        case {"pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}:
            yield Step("SPLIT", pattern=parse("[^ ]* |[^ ]+"))
        case _:
            raise ValueError(f"the pre-tokenizer {_described(part)}")


def _described(part: Definition) -> str:
    settings = {name: value for name, value in part.items() if name != "type"}
    return f"{part['type']} {json.dumps(settings):.200}" if settings else str(part["type"])
