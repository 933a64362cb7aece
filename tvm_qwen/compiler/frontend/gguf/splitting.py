"""What each value of `tokenizer.ggml.pre` stands for: a GGUF file holds only the name."""

from dataclasses import dataclass

from tvm_qwen.compiler.frontend.checkpoint.tokenizer_classes import (
    BYTES,
    QWEN_WORDS,
    Definition,
    in_turn,
    split_by,
)

_LLAMA3_WORDS = QWEN_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_LEAD, _UPPER, _LOWER = (
    r"[^\r\n\p{L}\p{N}]?",
    r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]",
    r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]",
)
_TEKKEN_WORDS = (
    rf"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*"
    r"|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


@dataclass(frozen=True)
class Splitting:
    pre_tokenizer: Definition
    normalizer: Definition | None = None
    whole_words: bool = False
    """Whether a word that is a token is taken as it is, whatever the merges would make of it."""
    adds_bos: bool = False
    """Where the file does not say."""


def _by(*patterns: str) -> Definition:
    return in_turn([*map(split_by, patterns), BYTES | {"use_regex": False}])


_DIGITS_APART = Splitting(in_turn([{"type": "Digits", "individual_digits": True}, BYTES]))
_LLAMA3 = Splitting(_by(_LLAMA3_WORDS), whole_words=True, adds_bos=True)
SPLITTINGS = {
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), Splitting(_by(QWEN_WORDS), {"type": "NFC"})),
    **dict.fromkeys(("llama-bpe", "llama3", "llama-v3"), _LLAMA3),
    **dict.fromkeys(("smaug-bpe", "dbrx"), Splitting(_by(_LLAMA3_WORDS))),
    **dict.fromkeys(("smollm", "starcoder", "refact"), _DIGITS_APART),
    "gpt-2": Splitting(BYTES),
    "tekken": Splitting(_by(_TEKKEN_WORDS), whole_words=True, adds_bos=True),
    "deepseek-coder": Splitting(
        _by(
            r"[\r\n]",
            r"\s?\p{L}+",
            r"\s?\p{P}+",
            "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
            r"\p{N}",
        )
    ),
    "default": Splitting(_by(r"[\p{P}$+<=>^~|]+", _GPT2_WORDS, r"\p{N}+", "[0-9]{3}")),
}
