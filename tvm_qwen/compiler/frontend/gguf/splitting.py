"""What each value of `tokenizer.ggml.pre` stands for: a GGUF file holds only the name."""

from dataclasses import dataclass, replace

from tvm_qwen.generation.tokenizer_format import (
    BYTES,
    GPT2_WORDS,
    QWEN35_WORDS,
    QWEN_WORDS,
    Definition,
    in_turn,
    split_by,
)

_LLAMA3_WORDS = QWEN_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"


def _cased_words(ending: str, number: str) -> str:
    """A capital letter after a small one starts another word."""
    return (
        rf"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}|{number}"
        r"| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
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
_QWEN, _LLAMA3 = Splitting(_by(QWEN_WORDS)), Splitting(_by(_LLAMA3_WORDS))
_GPT4O = Splitting(_by(_cased_words(_CONTRACTION, r"\p{N}{1,3}")))
_TEKKEN = Splitting(_by(_cased_words("", r"\p{N}")), whole_words=True, adds_bos=True)


def _named(names: str, splitting: Splitting) -> dict[str, Splitting]:
    return dict.fromkeys(names.split(), splitting)


SPLITTINGS = {
    **_named("qwen2 deepseek-r1-qwen f2llmv2", replace(_QWEN, normalizer={"type": "NFC"})),
    "qwen35": Splitting(_by(QWEN35_WORDS), {"type": "NFC"}),
    **_named("kormo domyn-edge megrez stablelm2 hunyuan solar-open grok-2", _QWEN),
    **_named(
        "llama-bpe llama3 llama-v3 falcon3 falcon-h1 midm-2.0 lfm2 jina-v5-nano",
        replace(_LLAMA3, whole_words=True, adds_bos=True),
    ),
    **_named("smaug-bpe dbrx chatglm-bpe", _LLAMA3),
    **_named("glm4 glm5", replace(_LLAMA3, whole_words=True)),
    **_named(
        "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2", _DIGITS_APART
    ),
    **_named(
        "gpt-2 phi-2 gigachat a.x-4.0 mellum modern-bert roberta-bpe exaone4 mpt olmo jais "
        "trillion granite-docling jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code",
        Splitting(BYTES),
    ),
    **_named("tekken pixtral nemotron-3.5-embed", _TEKKEN),
    **_named("gpt-4o llama4 kanana2 talkie minimax-m2", _GPT4O),
    "inkling2": replace(_GPT4O, whole_words=True),
    "deepseek-coder": Splitting(
        _by(
            r"[\r\n]",
            r"\s?\p{L}+",
            r"\s?\p{P}+",
            "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+",
            r"\p{N}",
        )
    ),
    "default": Splitting(_by(r"[\p{P}$+<=>^~|]+", GPT2_WORDS, r"\p{N}+", "[0-9]{3}")),
}
