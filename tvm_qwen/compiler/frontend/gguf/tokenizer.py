"""A GGUF file's vocabulary and chat template, as the files that a package carries."""

import json
from dataclasses import dataclass
from typing import Self

from gguf import TokenType

from tvm_qwen.compiler.frontend.checkpoint.text_files import asked_ends, check_definition, with_ends
from tvm_qwen.compiler.frontend.checkpoint.tokenizer_classes import sentencepiece_decoder
from tvm_qwen.compiler.frontend.gguf.chat_formats import CHAT_FORMATS
from tvm_qwen.compiler.frontend.gguf.splitting import SPLITTINGS
from tvm_qwen.generation.chat_template import ADDS_BOS
from tvm_qwen.generation.tokenizer_format import BYTES, Definition
from tvm_qwen.models.fields import Fields
from tvm_qwen.system.progress import SILENT, Progress

# tokenizer_config.json's name: the key of its id
_NAMED = {
    "bos_token": "bos_token_id",
    "eos_token": "eos_token_id",
    "unk_token": "unknown_token_id",
    "pad_token": "padding_token_id",
}
_SENTENCEPIECE_IDS = {"unk_token": 0, "bos_token": 1, "eos_token": 2}
_SPECIAL = (TokenType.CONTROL, TokenType.UNKNOWN)
_SPACE = "▁"
# Phi-3's other added tokens swallow the white space after them. Only the model's name tells.
_PHI3_NAMES, _PHI3_PLAIN = ("phi-3", "phi3"), ("<unk>", "<s>", "<|endoftext|>")
# The converter keeps one end id of a checkpoint's several, so llama.cpp knows the others by name.
_END_KEYS = (
    "eos_token_ids", "eot_token_id", "eom_token_id",
    "fim_pad_token_id", "fim_rep_token_id", "fim_sep_token_id",
)  # fmt: skip
_END_MARKERS = {
    "<|im_end|>", "<|endoftext|>", "<|end_of_text|>", "<|eot_id|>", "<|eom_id|>", "<|eot|>",
    "<|end|>", "<|return|>", "<|call|>", "<|calls|>", "<|flush|>", "<|ifm|im_end|>", "<turn|>",
    "<|tool_response>", "<end_of_turn>", "<end_of_utterance>",
    "<\uff5cend▁of▁sentence\uff5c>",
    "<|fim_pad|>", "<|fim_repo|>", "<|repo_name|>", "<|file_sep|>", "<|plamo:file_separator|>",
}  # fmt: skip
# A vocabulary may have learnt these from its texts, as Qwen's did </s>.
_END_WORDS = {
    "</s>", "<eos>", "[EOS]", "<EOT>", "_<EOT>", "[EOT]", "[e~[",
    "<fim-pad>", "<fim_pad>", "<PAD>", "[PAD]", "<fim-repo>", "<REPO>", "<reponame>",
}  # fmt: skip
# Where a turn has ends of its own like these, <|end|> only closes one of its messages.
_TURN_ENDS = ({"<|return|>", "<|call|>"}, {"<|calls|>", "<|flush|>"})


def _other_end_ids(fields: Fields, tokens: tuple[str, ...], kinds: tuple[int, ...]) -> list[int]:
    """Those besides `eos_token_id`. `fields` are the keys below `tokenizer.ggml`."""
    named = {
        token: id_
        for id_, token in enumerate(tokens)
        if token in _END_MARKERS or (token in _END_WORDS and kinds[id_] != TokenType.NORMAL)
    }
    if any(ends <= named.keys() for ends in _TURN_ENDS):
        named.pop("<|end|>", None)
    return [*(id_ for key in _END_KEYS for id_ in fields.integers(key)), *named.values()]


def _named_ids(fields: Fields, kinds: tuple[int, ...]) -> dict[str, int]:
    """By tokenizer_config.json's names. SentencePiece has ids for those that a file leaves out."""
    usual = _SENTENCEPIECE_IDS if fields.get("model") == "llama" else {}
    ids = {}
    for name, key in _NAMED.items():
        given = [id_ for id_ in fields.integers(key) if 0 <= id_ < len(kinds)]
        if given:
            ids[name] = given[0]
        elif (id_ := usual.get(name, len(kinds))) < len(kinds) and (
            key not in fields or kinds[id_] in _SPECIAL
        ):
            ids[name] = id_
    return ids


@dataclass(frozen=True)
class Vocabulary:
    metadata: Fields
    fields: Fields
    """Those below `tokenizer.ggml`."""
    tokens: tuple[str, ...]
    kinds: tuple[int, ...]
    """An end token is a control token here, whatever the file says."""
    names: dict[str, str]
    """The tokens that tokenizer_config.json has names for."""
    end_ids: tuple[int, ...]

    @classmethod
    def read(cls, metadata: Fields, vocab_size: int) -> Self:
        fields = metadata.below("tokenizer.ggml")
        tokens = fields.texts("tokens")
        if len(tokens) > vocab_size:
            raise fields.error("tokens", f"the embedding has only {vocab_size} rows")
        kinds = fields.integers("token_type") or (TokenType.NORMAL,) * len(tokens)
        if len(kinds) != len(tokens):
            raise fields.error("token_type", f"there are {len(tokens)} tokens")
        named_ids = _named_ids(fields, kinds)
        end_ids = [named_ids["eos_token"]] if "eos_token" in named_ids else []
        end_ids += [*fields.integers("eos_token_id"), *_other_end_ids(fields, tokens, kinds)]
        ends = set(end_ids)
        kinds = tuple(
            TokenType.CONTROL if id_ in ends and kind != TokenType.BYTE else kind
            for id_, kind in enumerate(kinds)
        )
        names = {name: tokens[id_] for name, id_ in named_ids.items()}
        return cls(metadata, fields, tokens, kinds, names, tuple(end_ids))

    def text_files(self, progress: Progress = SILENT) -> dict[str, bytes]:
        """None where there is no vocabulary, or one whose rules are not known."""
        if not (definition := self._definition(progress)):
            return {}
        check_definition(definition, self.fields.path)
        config = self.names | ({ADDS_BOS: True} if self._ends()[0] else {})
        texts = {
            "tokenizer.json": definition,
            "tokenizer_config.json": json.dumps(config, indent=2),
        }
        if self.metadata.get("tokenizer.chat_template"):
            template = self.metadata.text("tokenizer.chat_template")
            built_in = CHAT_FORMATS.get(template.strip())
            texts["chat_template.jinja"] = built_in.template() if built_in else template
        return {name: text.encode() for name, text in texts.items()}

    @property
    def _pre(self) -> str:
        return str(self.fields.get("pre") or "default")

    def _ends(self) -> list[list[str]]:
        """The tokens to put before a text, and after it."""
        splitting = SPLITTINGS.get(self._pre)
        usual = self.fields.get("model") == "llama" or bool(splitting and splitting.adds_bos)
        return asked_ends(self.fields, self.names, usual)

    def _definition(self, progress: Progress) -> str | None:
        fields = self.fields
        if "tokenizer.huggingface.json" in self.metadata:
            return self.metadata.text("tokenizer.huggingface.json")
        if not self.tokens:
            return None
        model, pre = fields.text("model"), self._pre
        if model == "llama":
            rules = self._sentencepiece()
        elif model == "gpt2" and pre in SPLITTINGS:
            rules = self._byte_level(pre)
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

        first, last = self._ends()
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
        plain = dict.fromkeys(("single_word", "lstrip", "normalized"), False)
        is_phi3 = any(n in str(self.metadata.get("general.name")).lower() for n in _PHI3_NAMES)
        return [
            {"id": id_, "content": token, **plain, "special": special}
            | {"rstrip": is_phi3 and token not in _PHI3_PLAIN}
            for id_, (token, kind) in enumerate(zip(self.tokens, self.kinds, strict=True))
            if token
            and ((special := kind in _SPECIAL or token in ends) or kind == TokenType.USER_DEFINED)
        ]

    def _byte_level(self, pre: str) -> Definition:
        splitting = SPLITTINGS[pre]
        merges = [each.split(" ") for each in self.fields.texts("merges")]
        if "merges" not in self.fields or any(len(merge) != 2 for merge in merges):
            raise self.fields.error("merges", "each merge must be two tokens and one space")
        model = {"type": "BPE", "ignore_merges": splitting.whole_words, "vocab": self._ids()}
        return {
            "normalizer": splitting.normalizer,
            "pre_tokenizer": splitting.pre_tokenizer,
            "decoder": BYTES,
            "model": model | {"merges": merges},
        }

    def _sentencepiece(self) -> Definition:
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
        unknown = {"unk_token": self.names.get("unk_token"), "fuse_unk": True}
        return {
            "normalizer": {"type": "Sequence", "normalizers": steps},
            "pre_tokenizer": None,
            "decoder": sentencepiece_decoder(space),
            "model": {
                "type": "BPE",
                **unknown,
                "byte_fallback": True,
                "vocab": ids,
                "merges": merges,
            },
        }
