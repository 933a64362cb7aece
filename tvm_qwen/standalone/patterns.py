"""A pre-tokenizer's regular expressions as one finite automaton, which language/split.c runs.

A state is the ways in which a match may go on, the preferred first, so the automaton finds the
match that backtracking would. No class of characters is parsed: `tokenizers` says what is in it.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

_MAX_STATES = 1000
_ESCAPE = r"\\[pP]\{\w+\}|\\u[0-9a-fA-F]{4}|\\[sSdDwWfnrt]|\\\W"
_CLASS = rf"{_ESCAPE}|\[(?:{_ESCAPE}|[^][\\])+\]|[^][\\(){{}}|?*+^$]"
_PART = re.compile(
    rf"(?P<one>{_CLASS})(?P<repeat>[?*+]|\{{(?P<least>\d\d?)(?:,(?P<most>\d\d?))?\}})?"
    rf"|\(\?(?P<sign>[=!])(?P<ahead>{_CLASS})\)"
    # These pairs of letters would also match a ligature.
    r"|\(\?i:(?P<words>(?:(?!ss|st|f[fil])[a-z'|])+)\)(?P<perhaps>\?)?"
    r"|(?P<open>\((?:\?:)?)|(?P<close>\)\??)|\|"
)


@dataclass(frozen=True)
class One:
    characters: str
    """A regular expression for one character."""


@dataclass(frozen=True)
class Many:
    characters: str


@dataclass(frozen=True)
class Ahead:
    characters: str
    is_wanted: bool


@dataclass(frozen=True)
class Either:
    ways: tuple["Pattern", ...]


Pattern = tuple[One | Many | Ahead | Either, ...]
_State = tuple[Pattern, ...]


def parse(source: str) -> Pattern:
    """Raises ValueError, which quotes what is not understood."""
    groups: list[list[Pattern]] = [[()]]
    at = 0
    while at < len(source):
        part = _PART.match(source, at)
        if part is None:
            raise ValueError(f"{source[at : at + 20]!r} in a pattern")
        at = part.end()
        if part["open"]:
            groups.append([()])
        elif part["close"]:
            group = _either(groups.pop(), is_optional=part["close"] != ")")
            groups[-1][-1] += group
        elif part[0] == "|":
            groups[-1].append(())
        else:
            groups[-1][-1] += _meaning(part)
    return _either(groups[0])


def _either(ways: Sequence[Pattern], *, is_optional: bool = False) -> Pattern:
    return (Either((*ways, ()) if is_optional else tuple(ways)),)


def _meaning(part: re.Match[str]) -> Pattern:
    if part["ahead"]:
        return (Ahead(part["ahead"], part["sign"] == "="),)
    if part["words"]:
        words = [tuple(One(f"(?i:{c})") for c in word) for word in part["words"].split("|")]
        return _either(words, is_optional=bool(part["perhaps"]))
    one = (One(part["one"]),)
    if part["repeat"] in ("*", "+"):
        return (*one * (part["repeat"] == "+"), Many(part["one"]))
    least = int(part["least"] or part["repeat"] != "?")
    rest: Pattern = ()
    for _ in range(least, int(part["most"] or part["least"] or 1)):
        rest = _either([one + rest], is_optional=True)
    return one * least + rest


def classes_in(pattern: Pattern) -> Iterator[str]:
    for part in pattern:
        if isinstance(part, Either):
            for way in part.ways:
                yield from classes_in(way)
        else:
            yield part.characters


def automaton(patterns: Sequence[Pattern], kinds: Sequence[Collection[str]]) -> list[int]:
    """`tq_moves`, for kinds of character that are each given by the classes that hold it.

    State 0 has no way left, and pattern n starts in state n + 1. Raises ValueError.
    """
    states: list[_State] = [(), *((pattern,) for pattern in patterns)]
    numbers = {state: number for number, state in enumerate(states)}
    moves = []
    for number, state in enumerate(states):  # which grows
        for classes in (*kinds, ()):
            following, has_matched = _advance(state, classes)
            if has_matched and number <= len(patterns):
                raise ValueError("a pattern that matches an empty text")
            if following not in numbers:
                numbers[following] = len(states)
                states.append(following)
            moves.append(2 * numbers[following] + has_matched)
        if len(states) > _MAX_STATES:
            raise ValueError(f"patterns of more than {_MAX_STATES:,} states")
    return moves


def _advance(state: _State, classes: Collection[str]) -> tuple[_State, bool]:
    """The state after a character, and whether a match ends before it."""
    following: dict[Pattern, None] = {}
    waiting, seen = list(reversed(state)), set()
    while waiting:
        way = waiting.pop()
        if not way:
            return tuple(following), True  # and the ways that are less preferred end here
        if way in seen:
            continue
        seen.add(way)
        part, rest = way[0], way[1:]
        match part:
            case Either(ways):
                waiting += [each + rest for each in reversed(ways)]
            case Many(characters):
                waiting += [rest, (One(characters), *way)]
            case Ahead(characters, is_wanted) if (characters in classes) == is_wanted:
                waiting.append(rest)
            case One(characters) if characters in classes:
                following[rest] = None
    return tuple(following), False
