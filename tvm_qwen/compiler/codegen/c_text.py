"""The model's own names, made safe for C."""

import re
from collections.abc import Iterable

C_TYPES = {
    "bool": "uint8_t",
    "float16": "uint16_t",
    "bfloat16": "uint16_t",
    "float32": "float",
    "float64": "double",
} | {f"{sign}int{bits}": f"{sign}int{bits}_t" for sign in ("", "u") for bits in (8, 16, 32, 64)}

_MAX_LENGTH = 120


def comment(text: str) -> str:
    """A comment that no text can end, continue or reorder."""
    plain = re.sub(r"[^\w .,:;#=+\-/\[\]()]", "_", text[:_MAX_LENGTH], flags=re.ASCII)
    return f"/* {plain} */"


def identifiers(prefix: str, names: Iterable[str]) -> list[str]:
    """Distinct identifiers. The prefix keeps them clear of keywords and macros."""
    taken: dict[str, None] = {}
    for name in names:
        identifier = prefix + re.sub(r"\W", "_", name[:_MAX_LENGTH], flags=re.ASCII)
        while identifier in taken:
            identifier += f"_{len(taken)}"
        taken[identifier] = None
    return list(taken)
