"""Prompts, and the JSON Lines files that hold many."""

import json
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvm_qwen.system.errors import InputError
from tvm_qwen.system.progress import SILENT, Progress

_KINDS = {"prompt": (str, "a string"), "prompt_ids": (list, "a list of token ids")}
_EXAMPLE = '{"prompt": "..."} or {"prompt_ids": [1, 2, 3]}'


@dataclass(frozen=True)
class Prompt:
    """Text or token ids, and what to call them in a message."""

    content: str | Sequence[int]
    name: str = "the prompt"


def read_prompts(path: str | os.PathLike[str], progress: Progress = SILENT) -> list[Prompt]:
    """One prompt for each line that is not blank, named by its line."""
    prompts, ignored = [], dict[str, None]()
    # Not splitlines(), which also cuts at characters that a JSON string may hold.
    for number, line in enumerate(re.split(r"\r*\n|\r", _read_text(Path(path))), start=1):
        # Files that were joined may have a byte order mark on any line.
        if line.strip().strip("\ufeff"):
            place = f"{path}, line {number}"
            fields = _parse(line.removeprefix("\ufeff"), place)
            prompts.append(Prompt(_take_prompt(fields, place), f"{place}: the prompt"))
            ignored |= dict.fromkeys(fields)
    if not prompts:
        raise InputError(f"{path} holds no prompts; write one a line, as {_EXAMPLE}")
    if ignored:
        progress.note(f"{path}: ignoring {', '.join(map(json.dumps, list(ignored)[:8]))}")
    return prompts


def _read_text(path: Path) -> str:
    try:
        data = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        number = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"{path}, line {number}: not UTF-8; save the file as UTF-8") from None


def _parse(line: str, place: str) -> dict[str, Any]:
    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        for key in _KINDS:
            if sum(name == key for name, _ in pairs) > 1:
                raise InputError(f'{place}: "{key}" is given twice; keep one')
        return dict(pairs)

    try:
        fields = json.loads(line, object_pairs_hook=once_each)
    except json.JSONDecodeError as error:
        raise InputError(
            f"{place}: not JSON at column {error.colno} ({error.msg}); each line must be {_EXAMPLE}"
        ) from None
    except (ValueError, RecursionError):
        raise InputError(f"{place}: a number is too long, or the nesting too deep") from None
    if not isinstance(fields, dict):
        raise InputError(f"{place}: each line must be an object, {_EXAMPLE}")
    return fields


def _take_prompt(fields: dict[str, Any], place: str) -> Any:
    # A table that is saved as JSON Lines has null in its empty cells.
    given = {key: value for key in _KINDS if (value := fields.pop(key, None)) is not None}
    if len(given) != 1:
        raise InputError(f'{place}: give exactly one of "prompt" and "prompt_ids", as {_EXAMPLE}')
    ((key, content),) = given.items()
    kind, description = _KINDS[key]
    if not isinstance(content, kind):
        raise InputError(f'{place}: "{key}" must be {description}')
    return content
