"""Text to tokens, and tokens back to text as they come."""

import contextlib
import json
import os
import re
import secrets
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import compress
from typing import Any, Self

import tokenizers

from tvm_qwen.generation.tokenizer_format import in_first_format
from tvm_qwen.package.package import Package
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.schema import SchemaError, json_object

_INCOMPLETE = "\N{REPLACEMENT CHARACTER}"
_MARKER = re.compile(r"<[|\uff5c].+[|\uff5c]>")
_MATCHING = ("single_word", "lstrip", "rstrip", "normalized")


@dataclass(frozen=True)
class MarkedText:
    """A text in which the special tokens are known. Any other that it spells is plain text."""

    text: str
    special: Sequence[tuple[int, int, int]]
    """The start, end and id of each, in order."""

    def spelt(self, spelling: Callable[[int], str]) -> str:
        """With each special token replaced by what `spelling` gives for its id."""
        parts, done = [], 0
        for start, end, id_ in self.special:
            parts += [self.text[done:start], spelling(id_)]
            done = end
        return "".join([*parts, self.text[done:]])


class Tokenizer:
    """A checkpoint's tokenizer.json, without its padding and truncation."""

    def __init__(self, definition: str, *, split_special_tokens: bool = False) -> None:
        """Raises ValueError for a definition that cannot be used."""
        try:
            saved = json.loads(definition)
            if (usable := in_first_format(saved)) is not saved:
                definition = json.dumps(usable)
            self._tokenizer = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # noqa: BLE001 (tokenizers raises nothing narrower)
            raise ValueError(str(error)) from None
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = split_special_tokens
        self.splits_special_tokens = split_special_tokens
        added = self._tokenizer.get_added_tokens_decoder()
        self.special = {id_: token.content for id_, token in added.items() if token.special}
        # What only a template may write. DeepSeek's marks of a turn are not flagged as special.
        markers = {id_: t.content for id_, t in added.items() if _MARKER.fullmatch(t.content)}
        self.reserved = self.special | markers

    @classmethod
    def of(cls, package: Package) -> Self | None:
        """The package's tokenizer, if its checkpoint had one."""
        definition = package.read_file("tokenizer.json")
        if definition is None:
            return None
        split = False
        with contextlib.suppress(InputError):  # the first release packed this file unchecked
            split = read_json(package, "tokenizer_config.json").get("split_special_tokens") is True
        try:
            return cls(definition.decode(), split_special_tokens=split)
        except ValueError as error:
            raise InputError(f"cannot use {package.path / 'tokenizer.json'}: {error}") from None

    def definition(self) -> dict[str, Any]:
        """tokenizer.json as it was understood, with every default spelt out."""
        return dict(json.loads(self._tokenizer.to_str()))

    def id_of(self, token: str) -> int | None:
        id_: int | None = self._tokenizer.token_to_id(token)
        return id_

    def normalized(self, text: str) -> str:
        normalizer = self._tokenizer.normalizer
        return str(normalizer.normalize_str(text)) if normalizer else text

    def encode(self, text: str, name: str, *, add_special_tokens: bool = True) -> list[int]:
        """`add_special_tokens` lets the tokenizer add its own, such as a leading BOS."""
        return list(_encoding(self._tokenizer, text, name, add_special_tokens).ids)

    def find_special(self, text: str) -> list[tuple[int, int, int]]:
        """The start, end and id of each special token that a text spells."""
        found = _encoding(self._tokenizer, text, "the conversation", False)
        return [
            (at, at + len(self.reserved[id_]), id_)
            for id_, span in zip(found.ids, found.offsets, strict=True)
            if id_ in self.reserved and (at := text.find(self.reserved[id_], *span)) >= 0
        ]

    def encode_marked(self, marked: MarkedText, name: str) -> list[int]:
        """The ids of the text, with none added."""
        ids = self.encode(marked.text, name, add_special_tokens=False)
        if [id_ for id_ in ids if id_ in self.reserved] == [id_ for *_, id_ in marked.special]:
            return ids
        # Encoding the stretches between the tokens one by one would give each a leading space.
        plain, aliases = self._aliased
        original = {plain.token_to_id(alias): id_ for id_, alias in aliases.items()}
        found = _encoding(plain, marked.spelt(aliases.__getitem__), name, False)
        return [original.get(id_, id_) for id_ in found.ids]

    @cached_property
    def _aliased(self) -> tuple[tokenizers.Tokenizer, dict[int, str]]:
        """A copy that reads special tokens as text, and knows each by a name that no text has."""
        definition = self.definition()
        for token in definition["added_tokens"]:
            token["special"] = token["id"] in self.reserved
        plain, key = tokenizers.Tokenizer.from_str(json.dumps(definition)), secrets.token_hex()
        plain.encode_special_tokens = True
        aliases = {id_: f"<{key}:{id_}>" for id_ in self.reserved}
        added = self._tokenizer.get_added_tokens_decoder()
        plain.add_tokens(
            [
                tokenizers.AddedToken(alias, **{n: getattr(added[id_], n) for n in _MATCHING})
                for id_, alias in aliases.items()
            ]
        )
        return plain, aliases

    def decode(self, token_ids: Sequence[int]) -> str:
        """Special tokens, and ids that the tokenizer lacks, give no text."""
        return str(self._tokenizer.decode(list(token_ids), skip_special_tokens=True))


def _encoding(
    tokenizer: tokenizers.Tokenizer, text: str, name: str, add_special_tokens: bool
) -> tokenizers.Encoding:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(
            f"{name} is not valid Unicode at character {error.start + 1}; give it as UTF-8"
        ) from None
    try:
        return tokenizer.encode(text, add_special_tokens=add_special_tokens)
    except Exception as error:  # noqa: BLE001 (tokenizers raises nothing narrower)
        raise InputError(f"{name} cannot be tokenized: {error}") from None


class TextStream:
    """Gives an answer's text in pieces, holding back part of a character or of a stop text.

    The text is what the answer adds to the decoded prompt. Special tokens are no part of it, but
    a stop text is looked for as if they were spelt out.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], stop: Sequence[str]) -> None:
        self.text = ""
        self.stopped = False
        self._tokenizer, self._stop = tokenizer, stop
        self._held = ""
        self._shown: list[bool] = []  # for each held character: it is not a special token's
        # Some decoders drop the space before a first token, so each is decoded after others.
        self._context = list(prompt)
        self._pending: list[int] = []
        decoded = tokenizer.decode(prompt)
        self._taken = len(decoded)
        # Token ids may end within a character, which the answer then completes.
        self._cut_prompt = decoded if decoded.endswith(_INCOMPLETE) else None

    def push(self, token: int, *, last: bool = False, end: bool = False) -> str:
        """The text that is now certain. After the `last` token, nothing is held back.

        An `end` token is not spelt out, since it ends the answer by itself.
        """
        new = self._decode(token, last)
        spelt = "" if end else self._tokenizer.special.get(token, "")
        self._held += new + spelt
        self._shown += [True] * len(new) + [False] * len(spelt)
        found = [at for stop in self._stop if (at := self._held.find(stop)) >= 0]
        self.stopped = bool(found)
        cut = min(found) if found else len(self._held) if last else self._start_of_possible_stop()
        piece = "".join(compress(self._held[:cut], self._shown))
        self._held, self._shown = self._held[cut:], self._shown[cut:]
        self.text += piece
        return piece

    def _decode(self, token: int, last: bool) -> str:
        self._pending.append(token)
        text = self._tokenizer.decode(self._context + self._pending)
        whole = not text.endswith(_INCOMPLETE)
        if self._cut_prompt is not None:
            if not (whole or last):
                return ""
            kept = len(os.path.commonprefix([self._cut_prompt, text]))  # noqa: RUF071
            self._context, self._pending = self._context + self._pending, []
            self._cut_prompt, self._taken = None, len(text)
            return text[kept:]
        # A byte token that is no character would turn the byte tokens before it into U+FFFD too.
        if (alone := self._tokenizer.decode(self._pending)).startswith(_INCOMPLETE):
            text = self._tokenizer.decode(self._context) + alone
        new = (text if last else text.rstrip(_INCOMPLETE))[self._taken :]
        self._taken += len(new)
        if new and whole:
            self._context, self._pending = self._pending, []
            self._taken = len(self._tokenizer.decode(self._context))
        return new

    def _start_of_possible_stop(self) -> int:
        for start in range(len(self._held)):
            if any(stop.startswith(self._held[start:]) for stop in self._stop):
                return start
        return len(self._held)


def read_json(package: Package, name: str) -> dict[str, Any]:
    """One of the tokenizer's files. An absent one is empty."""
    try:
        return json_object(package.read_file(name) or b"{}")
    except SchemaError as error:
        raise InputError(f"{package.path / name}: {error}") from None
