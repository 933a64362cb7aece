"""A user's file of plain text, and its first tokens."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tvm_qwen.generation.text import Tokenizer
from tvm_qwen.system.errors import InputError, reading
from tvm_qwen.system.text import decode_text

# A cut changes only the tokens near it.
_SPARE_TOKENS = 256
_CHARACTERS_PER_TOKEN = 8


@dataclass(frozen=True)
class TextFile:
    """`text` is the same however the file was saved: in any UTF, and with any line ends."""

    name: str
    text: str

    @classmethod
    def read(cls, path: str | os.PathLike[str]) -> Self:
        try:
            with reading(path):
                text = decode_text(Path(path).read_bytes())
        except UnicodeDecodeError as error:
            number = error.object[: error.start].count(b"\n") + 1
            raise InputError(f"{path}, line {number}: not UTF-8; save the file as UTF-8") from None
        if "\0" in text:
            raise InputError(f"{path} is not a text file; give plain text")
        # Files that were joined may have a byte order mark on any line.
        text = re.sub(r"\r*\n|\r", "\n", text).replace("\ufeff", "")
        if not text.strip():
            raise InputError(f"{path} holds no text")
        return cls(os.fspath(path), text)

    def first_tokens(self, tokenizer: Tokenizer, count: int) -> list[int]:
        """At most `count`, for which little more of a long text is tokenized than they need."""
        wanted = count + _SPARE_TOKENS
        length = wanted * _CHARACTERS_PER_TOKEN
        while True:
            ids = tokenizer.encode(self.text[:length], self.name)
            if len(ids) >= wanted or length >= len(self.text):
                return ids[:count]
            length *= 2
