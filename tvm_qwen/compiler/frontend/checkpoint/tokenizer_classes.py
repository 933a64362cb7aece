"""What a `tokenizer_class` of transformers says that the tokenizer's files may not."""

from collections.abc import Mapping
from dataclasses import dataclass

from tvm_qwen.generation.tokenizer_format import (
    BYTES,
    QWEN35_WORDS,
    QWEN_WORDS,
    Definition,
    in_turn,
    split_by,
)
from tvm_qwen.models.family import Family
from tvm_qwen.models.fields import Fields

_END = "<|endoftext|>"


@dataclass(frozen=True)
class ByteLevelClass:
    """BPE over bytes, which can also be built from vocab.json and merges.txt."""

    special_tokens: Mapping[str, str]
    normalizer: Definition | None
    pre_tokenizers: tuple[Definition, ...]
    plain_special_tokens: bool = False

    def fits(self, saved: Definition) -> bool:
        return any(step["type"] == "ByteLevel" for step in _pre_tokenizers(saved))

    def configure(self, saved: Definition, config: Fields) -> Definition:
        """The file's own way to split words is kept: the model was trained with it."""
        if "add_prefix_space" not in config:
            return saved
        space = {"add_prefix_space": config.flag("add_prefix_space")}
        before = _pre_tokenizers(saved)
        steps = [step | space if step["type"] == "ByteLevel" else step for step in before]
        return saved if steps == before else saved | {"pre_tokenizer": in_turn(steps)}

    def build(self, vocab: dict[str, int], merges: list[list[str]], config: Fields) -> Definition:
        definition: Definition = {
            "version": "1.0",
            "added_tokens": [],
            "normalizer": self.normalizer,
            "pre_tokenizer": in_turn(list(self.pre_tokenizers)),
            "decoder": BYTES,
            "model": {"type": "BPE", "vocab": vocab, "merges": merges},
        }
        return self.configure(definition, config)


@dataclass(frozen=True)
class SentencePieceClass:
    """BPE over characters, with a mark for each space and tokens for the bytes of the rest."""

    special_tokens: Mapping[str, str]
    plain_special_tokens: bool = False

    def fits(self, saved: Definition) -> bool:
        return bool(saved["model"].get("byte_fallback"))

    def configure(self, saved: Definition, config: Fields) -> Definition:
        """The config says which texts get a space before them, whatever an older file does."""
        space = config.flag("add_prefix_space", True)
        scheme = "never" if not space else "always" if config.flag("legacy") else "first"
        marks = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
        decoder = sentencepiece_decoder(space)
        return saved | {"normalizer": None, "pre_tokenizer": marks, "decoder": decoder}


class GemmaClass(SentencePieceClass):
    """Never puts a space before a text."""

    def configure(self, saved: Definition, config: Fields) -> Definition:
        marks = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
        decoder = sentencepiece_decoder(adds_space=False)
        return saved | {"normalizer": marks, "pre_tokenizer": None, "decoder": decoder}


def sentencepiece_decoder(adds_space: bool) -> Definition:
    decoders: list[Definition] = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
    ]
    if adds_space:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    return {"type": "Sequence", "decoders": decoders}


TokenizerClass = ByteLevelClass | SentencePieceClass


def _qwen(words: str, *, plain_special_tokens: bool) -> ByteLevelClass:
    special = dict.fromkeys(("eos_token", "unk_token", "pad_token"), _END)
    steps = split_by(words), BYTES | {"use_regex": False}
    return ByteLevelClass(special, {"type": "NFC"}, steps, plain_special_tokens)


_CLASSES: dict[str, TokenizerClass] = {
    "GPT2Tokenizer": ByteLevelClass(
        dict.fromkeys(("bos_token", "eos_token", "unk_token"), _END), None, (BYTES,)
    ),
    "Qwen2Tokenizer": _qwen(QWEN_WORDS, plain_special_tokens=True),
    "Qwen3_5Tokenizer": _qwen(QWEN35_WORDS, plain_special_tokens=False),
    "GemmaTokenizer": GemmaClass(
        {f"{name}_token": f"<{name}>" for name in ("bos", "eos", "unk", "pad", "mask")}
    ),
    "LlamaTokenizer": SentencePieceClass(
        {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    ),
}


def tokenizer_class(config: Fields, family: Family) -> TokenizerClass | None:
    """None for a class that takes its tokenizer.json as it is."""
    name = family.tokenizer_class(config.get("tokenizer_class"))
    return _CLASSES.get(str(name).removesuffix("Fast"))


def _pre_tokenizers(definition: Definition) -> list[Definition]:
    step = definition.get("pre_tokenizer")
    return list(step.get("pretokenizers", [step])) if step else []
