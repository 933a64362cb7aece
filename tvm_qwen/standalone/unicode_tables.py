"""Unicode as `tokenizers` knows it.

Its regular expressions, its digits and its normalizer each follow another version of Unicode, and
none need be Python's. So the tables come from asking it about every character.
"""

import functools
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from tokenizers import Regex, normalizers, pre_tokenizers

from tvm_qwen.system.errors import InputError

DIGITS = "digits"
"""The class of what the Digits pre-tokenizer sets apart."""
_SPACES = r"\s"
# Later planes hold only tags, variation selectors and private use, so a few stand for the rest.
_SPARSE = 0x40000
_CODES = np.r_[:0xD800, 0xE000 : _SPARSE + 1, 0xE0000:0xE0200, 0xF0000, 0xFFFFE, 0x100000, 0x10FFFE]
_HANGUL = range(0xAC00, 0xD7A4)
_LOWEST_MARK, _HIGHEST_MARK = "\u0334", "\u0345"  # combining classes 1 and 240


@dataclass(frozen=True)
class UnicodeTables:
    """`struct tq_unicode`."""

    kinds: list[set[str]]
    """The classes that hold each kind of character."""
    runs: list[tuple[int, int, int, int]]
    decompositions: list[tuple[int, tuple[int, ...]]]
    compositions: list[tuple[int, int, int]]


def unicode_tables(classes: Iterable[str], *, has_nfc: bool) -> UnicodeTables:
    """Characters are of one kind if no class tells them apart. Raises ValueError."""
    names = sorted({_SPACES, *classes})
    if any(ord(character) >= _SPARSE for character in "".join(names)):
        raise ValueError(f"a pattern with a character past U+{_SPARSE - 1:X}")
    combining, decompositions, compositions = _nfc() if has_nfc else (0 * _CODES, [], [])
    members = np.stack([_members(name) for name in names], axis=1)
    changes = np.diff(members, axis=0).any(axis=1) | (np.diff(combining) != 0)
    starts = np.r_[0, np.flatnonzero(changes) + 1]
    rows, kinds = np.unique(members[starts], axis=0, return_inverse=True)
    columns = _CODES[starts], kinds.ravel(), _members(_SPACES)[starts], combining[starts]
    return UnicodeTables(
        [{name for name, is_in in zip(names, row, strict=True) if is_in} for row in rows],
        list(map(tuple, np.stack(columns, axis=1).tolist())),
        decompositions,
        compositions,
    )


@functools.cache
def _everything() -> str:
    return "".join(map(chr, _CODES.tolist()))


@functools.cache
def _members(name: str) -> NDArray[np.bool_]:
    if name == DIGITS:  # runs of digits and of other characters take turns, and U+0000 is no digit
        runs = pre_tokenizers.Digits().pre_tokenize_str(_everything())[1::2]
    else:
        matches = pre_tokenizers.Split(Regex(f"{name}+"), "removed", invert=True)
        runs = matches.pre_tokenize_str(_everything())
    members = np.zeros(len(_CODES), np.bool_)
    for _, (start, end) in runs:
        members[start:end] = True
    return members


@functools.cache
def _nfc() -> tuple[
    NDArray[np.int64], list[tuple[int, tuple[int, ...]]], list[tuple[int, int, int]]
]:
    """Each character's combining class, the decompositions and the compositions."""
    decompose, compose = normalizers.NFD().normalize_str, normalizers.NFC().normalize_str
    combining = np.zeros(len(_CODES), np.int64)
    decompositions, compositions, plain = [], [], []
    for at, character in enumerate(_everything()):
        code = ord(character)
        if unicodedata.combining(character) and _is_mark(character):
            combining[at] = unicodedata.combining(character)
        parts = unicodedata.decomposition(character)
        if parts and not parts.startswith("<") and (full := decompose(character)) != character:
            decompositions.append((code, tuple(map(ord, full.ljust(4, "\0")))))
            if compose(character) == character:
                first, second = (int(part, 16) for part in parts.split())
                compositions.append((first, second, code))
        elif not combining[at] and code not in _HANGUL:
            plain.append(character)
    # A mark that Python does not know would change places with its neighbour.
    rest = _HIGHEST_MARK.join(plain)
    if decompose(rest) != rest:
        raise InputError(
            "tokenizers normalizes by a later Unicode than this Python's "
            f"{unicodedata.unidata_version}; export with a later Python"
        )
    return combining, decompositions, sorted(compositions)


def _is_mark(character: str) -> bool:
    probe = _HIGHEST_MARK + character + _LOWEST_MARK
    return not normalizers.NFD().normalize_str(probe).startswith(_HIGHEST_MARK)
