"""The parts of a tokenizer.json in the format 1.0 that we run, and its format 2.0 in those."""

from typing import Any

Definition = dict[str, Any]
"""The contents of a tokenizer.json, or a part of them."""

BYTES = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
# Marks count as letters.
QWEN35_WORDS = QWEN_WORDS.replace(r"\p{L}+", r"[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")


def split_by(pattern: str) -> Definition:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}


def in_turn(steps: list[Definition]) -> Definition:
    return steps[0] if len(steps) == 1 else {"type": "Sequence", "pretokenizers": steps}


def in_first_format(definition: Definition) -> Definition:
    """tokenizers 1 writes format 2.0. Raises ValueError for a use of it that 1.0 cannot state."""
    if definition.get("version") != "2.0":
        return definition
    try:
        return _converted(definition)
    except (AttributeError, LookupError, TypeError, RecursionError) as error:
        raise ValueError(f"this use of format 2.0 is not supported: {error!r}") from None


def _converted(definition: Definition) -> Definition:
    model = dict(definition["model"])
    is_bytes = model.pop("byte_level", False)
    steps = _piece_steps(definition.get("piece_normalizer"))
    if splitter := _plain_patterns(definition.get("pre_tokenizer")):
        steps += splitter.get("pretokenizers", [splitter])
    if is_bytes:
        steps.append(BYTES | {"use_regex": False})
    return {
        "version": "1.0",
        "added_tokens": definition.get("added_tokens", []),
        "normalizer": _plain_patterns(definition.get("normalizer")),
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": steps},
        "post_processor": _template(definition.get("post_processor")),
        "decoder": _plain_patterns(definition.get("decoder")),
        "model": model,
    }


def _piece_steps(step: Definition | None) -> list[Definition]:
    match step:
        case None:
            return []
        case {"type": "Metaspace", "replacement": mark, "prepend": scheme}:
            marks = {"type": "Metaspace", "replacement": mark, "prepend_scheme": scheme}
            words = [{"type": "WhitespaceSplit"}] * (step["whitespace_match"] == "any_unicode")
            return [*words, marks | {"split": False}]
        case {"type": "PrefixSpace"}:
            space = {"replacement": " ", "prepend_scheme": "always", "split": False}
            return [{"type": "Metaspace", **space}]
    raise LookupError(step)


def _plain_patterns(part: Any) -> Any:
    """Format 2.0 names each regular expression's syntax, and leaves out a Split's defaults."""
    match part:
        case {"Regex": {"pattern": pattern}}:
            return {"Regex": pattern}
        case {"type": "Split", "pattern": pattern}:
            return split_by("") | part | {"pattern": _plain_patterns(pattern)}
        case dict():
            return {name: _plain_patterns(value) for name, value in part.items()}
        case list():
            return list(map(_plain_patterns, part))
    return part


def _template(processor: Definition | None) -> Definition | None:
    if processor is None:
        return None
    single, special = [], {}
    for index, piece in enumerate(processor["single"]):
        if "seq" in piece:
            single.append({"Sequence": {"id": piece["seq"], "type_id": 0}})
        else:
            name, ids = str(index), piece["ids"]
            single.append({"SpecialToken": {"id": name, "type_id": 0}})
            special[name] = {"id": name, "ids": ids, "tokens": [name] * len(ids)}
    pair = [{"Sequence": {"id": name, "type_id": 0}} for name in "AB"]
    return {"type": "TemplateProcessing", "single": single, "pair": pair, "special_tokens": special}
