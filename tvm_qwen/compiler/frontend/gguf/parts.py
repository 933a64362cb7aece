"""Tells a GGUF file, and the other parts of a split one, by their names."""

import re
from pathlib import Path

_PART = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE | re.DOTALL)


def is_gguf(path: Path) -> bool:
    return path.suffix.lower() == ".gguf" and not path.is_dir()


def parts_of(path: Path) -> list[Path]:
    """Every file of the model that `path` is one of, the first one first."""
    match = _PART.fullmatch(path.name)
    if not match or not 1 <= int(match[2]) <= int(match[3]):
        return [path]
    stem, _, count, suffix = match.groups()
    return [path.with_name(f"{stem}-{n + 1:05}-of-{count}{suffix}") for n in range(int(count))]
