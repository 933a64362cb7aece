"""Compares the board's tokenizer with `tokenizers`, under the address and undefined sanitizers.

python scripts/check_tokenizer.py FILE [--count N] [--every-character]

The file is a tokenizer.json, a GGUF file or qwen.tiktoken.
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

from tvm_qwen.compiler.frontend.gguf.files import GgufFiles
from tvm_qwen.compiler.frontend.gguf.tokenizer import Vocabulary
from tvm_qwen.generation.text import MarkedText, TextStream, Tokenizer
from tvm_qwen.generation.tokenizer_format import QWEN_WORDS
from tvm_qwen.standalone.language_files import LANGUAGE, TOKENIZER_SOURCES
from tvm_qwen.standalone.template_pieces import FENCE
from tvm_qwen.standalone.tokenizer_tables import BYTE_LETTERS, tokenizer_tables

_NO_ROOM = 0xFFFFFFFF
_ENCODE_PROMPT, _ENCODE_FENCED, _DETOKENIZE, _SPELL = range(4)
_WORDS = (
    *("12345", "camelCase", "/", "▁", " ", "\ufffd", "<0x41>"),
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
    range(0xE0000, 0xE0200),  # tags and variation selectors
    [*b"    \t\n\n\r\v\f\x1c\x85\xa0", 0x180E, 0x2003, 0x200B, 0x2028, 0x3000],
    [0xB2, 0xBD, 0x663, 0x2167, 0x3007, 0xFF11, 0x1D7D8, 0x11F50, 0x10D40],  # other numbers
)


class BoardTokenizer:
    """The C, built for this machine. Tokenizers that take turns in a folder share its code."""

    def __init__(self, tokenizer: Tokenizer, folder: Path) -> None:
        tables, code, self._program = (folder / n for n in ("tables.c", "code.o", "tokenizer"))
        tables.write_bytes(tokenizer_tables(tokenizer))
        sanitizers = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
        compiler = ["cc", "-Wall", "-Werror", *sanitizers, f"-I{LANGUAGE}"]
        if not code.exists():
            driver = Path(__file__).with_name("tokenizer_driver.c")
            sources = [LANGUAGE / name for name in TOKENIZER_SOURCES]
            subprocess.run([*compiler, "-r", driver, *sources, "-o", code], check=True)
        subprocess.run([*compiler, code, tables, "-o", self._program], check=True)

    def encode(
        self, texts: Iterable[bytes], words: int = 0, task: int = _ENCODE_PROMPT
    ) -> list[list[int] | None]:
        """None where so many `words` of work are too few."""
        return self._ask(struct.pack("<3I", task, len(text), words) + text for text in texts)

    def decode(self, sequences: Iterable[Sequence[int]], task: int) -> list[list[int]]:
        requests = (struct.pack(f"<{3 + len(s)}I", task, 4 * len(s), 0, *s) for s in sequences)
        return [reply or [] for reply in self._ask(requests)]

    def _ask(self, requests: Iterable[bytes]) -> list[list[int] | None]:
        run = subprocess.run(
            [self._program], input=b"".join(requests), stdout=subprocess.PIPE, check=True
        )
        words = iter(np.frombuffer(run.stdout, "<u4").tolist())
        return [None if n == _NO_ROOM else [next(words) for _ in range(n)] for n in words]


def seeded_text(rng: random.Random, added: Sequence[str]) -> str:
    parts = []
    for _ in range(rng.randrange(16)):
        letters = "".join(map(chr, rng.choices(rng.choice(_ALPHABETS), k=rng.randint(1, 5))))
        forms = [rng.choice(_WORDS), letters, unicodedata.normalize("NFD", letters), letters[0] * 9]
        parts += rng.choices([*forms, rng.choice(added or [""])], (6, 5, 2, 1, 2))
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
    added = [token["content"] for token in reference.definition()["added_tokens"]]
    texts = [seeded_text(rng, added).encode() for _ in range(count)]
    texts += [damaged(text, rng) for text in texts]
    wrong: list[object] = [*wrong_encodings(board, reference, texts)]

    # With too little work the answer is "no room", and never other ids.
    roomy = board.encode(texts)
    for words in (1, 40, 200):
        tight = zip(texts, roomy, board.encode(texts, words), strict=True)
        wrong += [text for text, ids, found in tight if found not in (None, ids)]

    chats = [_seeded_chat(rng, reference, added) for _ in range(count * bool(reference.reserved))]
    fenced = (chat.spelt(lambda id_: FENCE + reference.reserved[id_] + FENCE) for chat in chats)
    found = board.encode((t.encode(errors="surrogateescape") for t in fenced), task=_ENCODE_FENCED)
    wrong += [
        c for c, ids in zip(chats, found, strict=True) if ids != reference.encode_marked(c, "")
    ]

    whole = [[id_ for id_ in ids or () if id_ not in reference.special] for ids in roomy[:count]]
    spelt = (bytes(text).decode(errors="replace") for text in board.decode(whole, _SPELL))
    wrong += [ids for ids, text in zip(whole, spelt, strict=True) if text != reference.decode(ids)]

    sequences = [[*(ids or ()), rng.randrange(1 << 18)] for ids in roomy[:count]]
    sequences = [[id_ for id_ in ids if rng.random() < 0.9] for ids in sequences]
    decoded = zip(sequences, board.decode(sequences, _DETOKENIZE), strict=True)
    return wrong + [s for s, text in decoded if "".join(map(chr, text)) != _streamed(reference, s)]


def _seeded_chat(rng: random.Random, reference: Tokenizer, added: Sequence[str]) -> MarkedText:
    """A template's tokens, among messages that may spell some too."""
    text, special = "", []
    for id_, name in rng.choices(sorted(reference.reserved.items()), k=3):
        text += rng.choice(["", " ", seeded_text(rng, added)]) + name
        special.append((len(text) - len(name), len(text), id_))
        text += rng.choice(["", "\n", " a"])
    return MarkedText(text, special)


def _streamed(reference: Tokenizer, ids: Sequence[int]) -> str:
    stream = TextStream(reference, reference.encode("a", "", add_special_tokens=False), ())
    return "".join(stream.push(id_, last=at == len(ids) - 1) for at, id_ in enumerate(ids))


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


def from_gguf(path: Path) -> str:
    vocabulary = Vocabulary.read(GgufFiles.open(path).metadata, sys.maxsize)
    return vocabulary.text_files()["tokenizer.json"].decode()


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
    read = {".tiktoken": from_ranks, ".gguf": from_gguf}.get(args.file.suffix)
    reference = Tokenizer(read(args.file) if read else args.file.read_text("utf-8"))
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
    print(f"{len(wrong)} differences in {args.count:,} texts, and as many of each other kind")
    return bool(wrong)


if __name__ == "__main__":
    sys.exit(main())
