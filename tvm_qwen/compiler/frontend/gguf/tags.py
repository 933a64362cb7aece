"""Picks one of a repository's GGUF files by a tag such as Q4_K_M, as llama.cpp's `-hf` does."""

import re
from collections.abc import Iterable
from pathlib import Path

from tvm_qwen.compiler.frontend.gguf.parts import parts_of
from tvm_qwen.models.fields import is_below

_DEFAULT_TAGS = ("Q4_K_M", "Q8_0")
# What lies beside a model: a vision projector, calibration data, or a head that drafts tokens.
_NO_MODEL = re.compile(r"mmproj|imatrix|(mtp|dflash|eagle3|dspark)-")
_TYPE = re.compile(r"\b(?:[IT]?Q|B?F|MXFP|NVFP)\d\w*")


def models_among(names: Iterable[str]) -> list[str]:
    """The first file of each GGUF model."""
    paths = (Path(name) for name in sorted(names) if name.endswith(".gguf") and is_below(name))
    return [str(p) for p in paths if parts_of(p)[0] == p and not _NO_MODEL.search(p.name)]


def choose(models: list[str], tag: str) -> str | None:
    """The first whose path has the tag as a whole word, so that F16 does not find BF16."""
    for each in [tag] if tag else _DEFAULT_TAGS:
        word = re.compile(rf"(^|[-./]){re.escape(each)}([-./]|$)", re.IGNORECASE)
        if found := next(filter(word.search, models), None):
            return found
    return None if tag else next(iter(models), None)


def tags_of(models: list[str]) -> list[str]:
    """For each model a tag that chooses it: the type that it is named for, or else its path."""

    def tag(name: str) -> str:
        types: list[str] = _TYPE.findall(name.upper())
        return next((each for each in reversed(types) if choose(models, each) == name), name)

    return list(map(tag, models))
