"""A GGUF file's vocabulary and chat template, as the files that a package carries."""

import json
from dataclasses import dataclass
from typing import Self

from gguf import TokenType

from tvm_qwen.compiler.frontend.checkpoint.fields import Fields
from tvm_qwen.compiler.frontend.checkpoint.text_files import asked_ends, check_definition, with_ends
from tvm_qwen.compiler.frontend.checkpoint.tokenizer_classes import (
    BYTES,
    Definition,
    sentencepiece_decoder,
)
from tvm_qwen.compiler.frontend.gguf.splitting import SPLITTINGS
from tvm_qwen.system.progress import Progress

# tokenizer_config.json's name: the key of its id
_NAMED = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "pad_token": "padding_token_id",
}
_END_KEYS = ("eos_token_id", "eot_token_id", "eom_token_id")
# The converter keeps one end id of a checkpoint's several. llama.cpp finds the rest by name too.
_END_TOKENS = ("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>")
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
_SPACE = "▁"


@dataclass(frozen=True)
class Vocabulary:
    metadata: Fields
    fields: Fields
    """Those below `tokenizer.ggml`."""
    tokens: tuple[str, ...]
    kinds: tuple[int, ...]

    @classmethod
    def read(cls, metadata: Fields, vocab_size: int) -> Self:
        fields = metadata.below("tokenizer.ggml")
        tokens = fields.texts("tokens")
        if len(tokens) > vocab_size:
            raise fields.error("tokens", f"the embedding has only {vocab_size} rows")
        kinds = fields.integers("token_type") or (TokenType.NORMAL,) * len(tokens)
        if len(kinds) != len(tokens):
            raise fields.error("token_type", f"there are {len(tokens)} tokens")
        return cls(metadata, fields, tokens, kinds)

    @property
    def end_ids(self) -> list[int]:
        given = [id_ for key in _END_KEYS for id_ in self.fields.integers(key)]
        named = (self.tokens.index(token) for token in _END_TOKENS if token in self.tokens)
        return given + [id_ for id_ in named if self.kinds[id_] == TokenType.CONTROL]

    def text_files(self, progress: Progress) -> dict[str, bytes]:
        """None where there is no vocabulary, or one whose rules are not known."""
        names = {
            name: self.tokens[id_]
            for name, key in _NAMED.items()
            for id_ in self.fields.integers(key)
            if 0 <= id_ < len(self.tokens)
        }
        if not (definition := self._definition(names, progress)):
            return {}
        check_definition(definition, self.fields.path)
        texts = {"tokenizer.json": definition, "tokenizer_config.json": json.dumps(names, indent=2)}
        if self.metadata.get("tokenizer.chat_template"):
            texts["chat_template.jinja"] = self.metadata.text("tokenizer.chat_template")
        return {name: text.encode() for name, text in texts.items()}

    def _definition(self, names: dict[str, str], progress: Progress) -> str | None:
        fields = self.fields
        if "tokenizer.huggingface.json" in self.metadata:
            return self.metadata.text("tokenizer.huggingface.json")
        if not self.tokens:
            return None
        model, pre = fields.text("model"), str(fields.get("pre") or "default")
        if model == "llama":
            rules, adds_bos = self._sentencepiece(names), True
        elif model == "gpt2" and pre in SPLITTINGS:
            rules, adds_bos = self._byte_level(pre), SPLITTINGS[pre].adds_bos
            if pre == "default":
                progress.note(
                    f"{fields.path} does not say how text is split into words, so llama.cpp's "
                    "default is used. Token ids may differ from those the model was trained on."
                )
        else:
            unknown = "pre" if model == "gpt2" else "model"
            problem = "that tokenizer cannot be reproduced, so the package takes only token ids"
            progress.note(str(fields.error(unknown, problem)))
            return None

        first, last = asked_ends(fields, names, adds_bos)
        definition = {"version": "1.0", "added_tokens": self._added_tokens(first + last), **rules}
        return json.dumps(with_ends(definition, first, last) if first or last else definition)

    def _ids(self) -> dict[str, int]:
        """Padding is left out, so it gives no text. A repeated token keeps its first id."""
        ids: dict[str, int] = {}
        for id_, (token, kind) in enumerate(zip(self.tokens, self.kinds, strict=True)):
            if token and kind != TokenType.UNUSED:
                ids.setdefault(token, id_)
        return ids

    def _added_tokens(self, ends: list[str]) -> list[Definition]:
        plain = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
        return [
            {"id": id_, "content": token, **plain, "special": special}
            for id_, (token, kind) in enumerate(zip(self.tokens, self.kinds, strict=True))
            if token
            and ((special := kind in _SPECIAL or token in ends) or kind == TokenType.USER_DEFINED)
        ]

    def _byte_level(self, pre: str) -> Definition:
        splitting, merges = (
            SPLITTINGS[pre],
            [each.split(" ") for each in self.fields.texts("merges")],
        )
        if "merges" not in self.fields or any(len(merge) != 2 for merge in merges):
            raise self.fields.error("merges", "each merge must be two tokens and one space")
        model = {"type": "BPE", "ignore_merges": splitting.whole_words, "vocab": self._ids()}
        return {
            "normalizer": splitting.normalizer,
            "pre_tokenizer": splitting.pre_tokenizer,
            "decoder": BYTES,
            "model": model | {"merges": merges},
        }

    def _sentencepiece(self, names: dict[str, str]) -> Definition:
        """SentencePiece joins the two neighbours that make the token of the best score."""
        scores = self.fields.numbers("scores") or (0,) * len(self.tokens)
        if len(scores) != len(self.tokens):
            raise self.fields.error("scores", f"there are {len(self.tokens)} tokens")
        ids = self._ids()
        pieces = [token for token, id_ in ids.items() if self.kinds[id_] == TokenType.NORMAL]
        merges = [
            [token[:cut], token[cut:]]
            for token in sorted(pieces, key=lambda token: -scores[ids[token]])
            for cut in reversed(range(1, len(token)))
            if token[:cut] in ids and token[cut:] in ids
        ]
        space = self.fields.flag("add_space_prefix", True)
        steps: list[Definition] = [{"type": "Prepend", "prepend": _SPACE}] if space else []
        steps.append({"type": "Replace", "pattern": {"String": " "}, "content": _SPACE})
        unknown = {"unk_token": names.get("unk_token"), "fuse_unk": True, "byte_fallback": True}
        return {
            "normalizer": {"type": "Sequence", "normalizers": steps},
            "pre_tokenizer": None,
            "decoder": sentencepiece_decoder(space),
            "model": {"type": "BPE", **unknown, "vocab": ids, "merges": merges},
        }
