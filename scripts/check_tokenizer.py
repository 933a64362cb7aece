"""Compares the board's tokenizer with `tokenizers`, under the address and undefined sanitizers.

python scripts/check_tokenizer.py TOKENIZER.json|qwen.tiktoken [--count N] [--every-character]
"""

import argparse
import base64
import random
import resource
import struct
import subprocess
import sys
import tempfile
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import tokenizers
from tokenizers import decoders, normalizers, pre_tokenizers

from tvm_qwen.generation.text import Tokenizer
from tvm_qwen.generation.tokenizer_format import QWEN_WORDS
from tvm_qwen.standalone.language_files import LANGUAGE, TOKENIZER_SOURCES
from tvm_qwen.standalone.tokenizer_tables import BYTE_LETTERS, tokenizer_tables

_NO_ROOM = 0xFFFFFFFF
_WORDS = (
    *("the", " quick", "Hello", " WORLD", "naïve", "x_1", "...", " (", "!\n", "\r\n", "  ", "'"),
    *("'s", "'T", "'re", "'Ve", "'m", "'LL", "'d", "'\u017f", "'l", "3.14", "你好", "👩\u200d💻"),
    *("<|im_start|>", "<|im_end|>", "<|endoftext|>", "<think>", "</think>", "<|im_", "<"),
)
_ALPHABETS = (
    range(0x80),
    range(0x30, 0x3A),
    range(0x61, 0x7B),
    range(0xA0, 0x250),
    range(0x300, 0x370),  # combining marks
    range(0x370, 0x1100),
    range(0x1100, 0x1200),  # Hangul letters
    range(0x1E00, 0x2200),
    range(0x3040, 0x3100),
    range(0x4E00, 0xA000),  # Chinese
    range(0xAC00, 0xD7A4),
    range(0xF900, 0x10000),
    range(0x10000, 0x20000),
    range(0x1F300, 0x1FB00),  # emoji
    range(0xE000, 0x110000),
    [*b"    \t\n\n\r\v\f\x1c\x85\xa0", 0x180E, 0x2003, 0x200B, 0x2028, 0x3000],
    [0xB2, 0xBD, 0x663, 0x2167, 0x3007, 0xFF11, 0x1D7D8, 0x11F50, 0x10D40],  # other numbers
)


class BoardTokenizer:
    """The C, built for this machine."""

    def __init__(self, tokenizer: Tokenizer, folder: Path) -> None:
        tables, self._program = folder / "tables.c", folder / "tokenizer"
        tables.write_bytes(tokenizer_tables(tokenizer))
        sources = [
            Path(__file__).with_name("tokenizer_driver.c"),
            *(LANGUAGE / n for n in TOKENIZER_SOURCES),
        ]
        flags = ["-Wall", "-Werror", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
        subprocess.run(
            ["cc", *flags, f"-I{LANGUAGE}", *sources, tables, "-o", self._program], check=True
        )

    def encode(self, texts: Iterable[bytes], words: int = 0) -> list[list[int] | None]:
        """None where so many `words` of work are too few."""
        return self._ask(struct.pack("<3I", 0, len(text), words) + text for text in texts)

    def decode(self, sequences: Iterable[Sequence[int]]) -> list[str]:
        requests = (struct.pack(f"<{3 + len(ids)}I", 1, 4 * len(ids), 0, *ids) for ids in sequences)
        return ["".join(map(chr, reply or ())) for reply in self._ask(requests)]

    def _ask(self, requests: Iterable[bytes]) -> list[list[int] | None]:
        run = subprocess.run(
            [self._program], input=b"".join(requests), stdout=subprocess.PIPE, check=True
        )
        words = iter(np.frombuffer(run.stdout, "<u4").tolist())
        return [None if n == _NO_ROOM else [next(words) for _ in range(n)] for n in words]


def seeded_text(rng: random.Random) -> str:
    parts = []
    for _ in range(rng.randrange(16)):
        letters = "".join(map(chr, rng.choices(rng.choice(_ALPHABETS), k=rng.randint(1, 5))))
        forms = [rng.choice(_WORDS), letters, unicodedata.normalize("NFD", letters), letters[0] * 9]
        parts += rng.choices(forms, (5, 5, 2, 1))
    return "".join(parts)


def damaged(text: bytes, rng: random.Random) -> bytes:
    """With some bytes replaced, dropped or doubled."""
    forms = ([bytes([byte]), rng.randbytes(1), b"", bytes([byte] * 2)] for byte in text)
    return b"".join(rng.choices(choices, (12, 1, 1, 1))[0] for choices in forms)


def every_character() -> Iterator[bytes]:
    """Each between a letter, a digit, a space and marks, where its classes show."""
    characters = [chr(c) for c in range(0x110000) if not 0xD800 <= c < 0xE000]
    for at in range(0, len(characters), 256):
        yield "".join(f"a{c}s {c}1\u0301{c}\u0323" for c in characters[at : at + 256]).encode()


def wrong_encodings(board: BoardTokenizer, reference: Tokenizer, texts: list[bytes]) -> list[bytes]:
    return [
        text
        for text, ids in zip(texts, board.encode(texts), strict=True)
        if ids != reference.encode(text.decode(errors="replace"), "")
    ]


def differences(board: BoardTokenizer, reference: Tokenizer, count: int) -> list[object]:
    """Among `count` each of seeded texts, damaged ones and sequences of ids."""
    rng = random.Random(0)
    texts = [seeded_text(rng).encode() for _ in range(count)]
    texts += [damaged(text, rng) for text in texts]
    wrong: list[object] = [*wrong_encodings(board, reference, texts)]

    # With too little work the answer is "no room", and never other ids.
    roomy = board.encode(texts)
    for words in (1, 40, 200):
        tight = zip(texts, roomy, board.encode(texts, words), strict=True)
        wrong += [text for text, ids, found in tight if found not in (None, ids)]

    sequences = [[*(ids or ()), rng.randrange(1 << 18)] for ids in roomy[:count]]
    sequences = [[id_ for id_ in ids if rng.random() < 0.9] for ids in sequences]
    decoded = zip(sequences, board.decode(sequences), strict=True)
    return wrong + [ids for ids, text in decoded if text != reference.decode(ids)]


def from_ranks(path: Path) -> str:
    """Qwen's tokenizer.json, from its ranks: a token is the merge of any two that spell it."""
    rows = map(bytes.split, path.read_bytes().splitlines())
    vocab = {"".join(BYTE_LETTERS[b] for b in base64.b64decode(t)): int(rank) for t, rank in rows}
    halves = ((token[:at], token[at:]) for token in vocab for at in range(1, len(token)))
    merges = [(left, right) for left, right in halves if left in vocab and right in vocab]
    built = tokenizers.Tokenizer(tokenizers.models.BPE(vocab, merges))
    built.normalizer, built.decoder = normalizers.NFC(), decoders.ByteLevel()
    built.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(tokenizers.Regex(QWEN_WORDS), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    built.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    built.add_tokens([tokenizers.AddedToken(t, normalized=False) for t in ("<think>", "</think>")])
    return str(built.to_str())


def _seconds(board: BoardTokenizer, text: bytes) -> float:
    before = resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime
    board.encode([text])
    return resource.getrusage(resource.RUSAGE_CHILDREN).ru_utime - before


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--count", type=int, default=10_000)
    parser.add_argument("--every-character", action="store_true")
    args = parser.parse_args()
    is_ranks = args.file.suffix == ".tiktoken"
    reference = Tokenizer(from_ranks(args.file) if is_ranks else args.file.read_text("utf-8"))
    with tempfile.TemporaryDirectory() as folder:
        board = BoardTokenizer(reference, Path(folder))
        wrong = differences(board, reference, args.count)
        if args.every_character:
            wrong += wrong_encodings(board, reference, list(every_character()))
        for unit in (b"a", b"them", b" ", "\u0301\u0323".encode()):
            short, long = (unit * (size // len(unit)) for size in (100_000, 400_000))
            wrong += wrong_encodings(board, reference, [short])
            times = f"{_seconds(board, short):.2f} s for 100 KB, {_seconds(board, long):.2f} s"
            print(f"a word of {unit!r}: {times} for 400 KB")
    for case in wrong[:10]:
        print(f"differs: {case!r:.300}")
    print(f"{len(wrong)} differences in {args.count:,} texts, as many damaged, as many decoded")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
