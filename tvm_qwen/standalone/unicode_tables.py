"""Unicode as `tokenizers` knows it.

Its regular expressions, its digits and its normalizer each follow another version of Unicode, and
none need be Python's. So the tables come from asking it about every character.
"""

import functools
import unicodedata
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from tokenizers import Regex, normalizers, pre_tokenizers

from tvm_qwen.system.errors import InputError

# Later planes hold only tags, variation selectors and private use.
_END = 0x40000
_SURROGATES, _HANGUL = range(0xD800, 0xE000), range(0xAC00, 0xD7A4)
_LOWEST_MARK, _HIGHEST_MARK = "\u0334", "\u0345"  # combining classes 1 and 240
_CLASSES = {r"\p{L}": 1, r"\p{N}": 2, r"\s": 4}  # enum tq_class
_DIGIT = 8


@dataclass(frozen=True)
class UnicodeTables:
    """`struct tq_unicode`."""

    runs: list[tuple[int, int, int]]
    decompositions: list[tuple[int, tuple[int, ...]]]
    compositions: list[tuple[int, int, int]]


@functools.cache
def unicode_tables() -> UnicodeTables:
    """Found once in a process."""
    everything = "".join("\0" if c in _SURROGATES else chr(c) for c in range(_END))
    decompose, compose = normalizers.NFD().normalize_str, normalizers.NFC().normalize_str
    combining = np.zeros(_END + 1, np.uint8)
    decompositions, compositions, plain = [], [], []
    for code, character in enumerate(everything):
        if unicodedata.combining(character) and _is_mark(character):
            combining[code] = unicodedata.combining(character)
        parts = unicodedata.decomposition(character)
        if parts and not parts.startswith("<") and (full := decompose(character)) != character:
            decompositions.append((code, tuple(map(ord, full.ljust(4, "\0")))))
            if compose(character) == character:
                first, second = (int(part, 16) for part in parts.split())
                compositions.append((first, second, code))
        elif not combining[code] and code not in _HANGUL:
            plain.append(character)
    # A mark that Python does not know would change places with its neighbour.
    rest = _HIGHEST_MARK.join(plain)
    if decompose(rest) != rest:
        raise InputError(
            "tokenizers normalizes by a later Unicode than this Python's "
            f"{unicodedata.unidata_version}; export with a later Python"
        )
    properties = np.stack([_classes(everything), combining], axis=1)
    starts = [0, *np.flatnonzero(np.diff(properties, axis=0).any(axis=1)) + 1]
    runs = [(int(at), int(properties[at, 0]), int(properties[at, 1])) for at in starts]
    return UnicodeTables(runs, decompositions, sorted(compositions))


def _is_mark(character: str) -> bool:
    probe = _HIGHEST_MARK + character + _LOWEST_MARK
    return not normalizers.NFD().normalize_str(probe).startswith(_HIGHEST_MARK)


def _classes(everything: str) -> NDArray[np.uint8]:
    classes = np.zeros(_END + 1, np.uint8)
    for pattern, bit in _CLASSES.items():
        matches = pre_tokenizers.Split(Regex(f"{pattern}+"), "removed", invert=True)
        for _, (start, end) in matches.pre_tokenize_str(everything):
            classes[start:end] |= bit
    # Runs of digits and of other characters take turns, and U+0000 is no digit.
    for _, (start, end) in pre_tokenizers.Digits().pre_tokenize_str(everything)[1::2]:
        classes[start:end] |= _DIGIT
    return classes
