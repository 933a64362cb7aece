"""Prompts, and the JSON Lines files that hold many."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from tvm_qwen.generation.text_file import read_pieces
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.progress import SILENT, Progress
from tvm_qwen.system.schema import SchemaError, decode, json_object, require

MAX_FILE_BYTES = 128 << 20
_EXAMPLE = '{"prompt": "..."} or {"prompt_ids": [1, 2, 3]}'


@dataclass(frozen=True)
class Prompt:
    """Text or token ids, and what to call them in a message."""

    content: str | Sequence[int]
    name: str = "the prompt"
    settled: int | None = None
    """How many of its tokens the next prompt will begin with. Recurrent state is kept there."""


class _Line(msgspec.Struct):
    # A table that is saved as JSON Lines has null in its empty cells.
    prompt: str | None = None
    prompt_ids: list[Any] | None = None


def read_prompts(path: str | os.PathLike[str], progress: Progress = SILENT) -> list[Prompt]:
    """One prompt for each line that is not blank, named by its line."""
    text = "".join(read_pieces(path, MAX_FILE_BYTES, ", the limit for prompts; split the file"))
    prompts, names = [], dict[str, None]()
    # Not splitlines(), which also cuts at characters that a JSON string may hold.
    for number, line in enumerate(re.split(r"\r*\n|\r", text), start=1):
        # Files that were joined may have a byte order mark on any line.
        if line.strip().strip("\ufeff"):
            place = f"{path}, line {number}"
            try:
                fields = json_object(line.removeprefix("\ufeff"), object_pairs_hook=_once_each)
                content = _content(decode(_Line, fields))
            except SchemaError as error:
                raise InputError(f"{place}: {error}; each line must be {_EXAMPLE}") from None
            prompts.append(Prompt(content, f"{place}: the prompt"))
            names |= dict.fromkeys(fields)
    if not prompts:
        raise InputError(f"{path} holds no prompts; write one a line, as {_EXAMPLE}")
    if ignored := [json.dumps(name) for name in names if name not in _Line.__struct_fields__]:
        progress.note(f"{path}: ignoring {', '.join(ignored[:8])}")
    return prompts


def _once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for key in _Line.__struct_fields__:
        require(sum(name == key for name, _ in pairs) <= 1, f'"{key}" is given twice')
    return dict(pairs)


def _content(line: _Line) -> str | list[int]:
    given = [value for value in (line.prompt, line.prompt_ids) if value is not None]
    require(len(given) == 1, 'give exactly one of "prompt" and "prompt_ids"')
    return given[0]
