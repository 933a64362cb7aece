"""Small tokenizers of the classes that real checkpoints have."""

import json
from pathlib import Path
from typing import Any

import sentencepiece
import transformers

from make_test_checkpoints import TOKENIZER_TEXT, chatml_tokenizer

# By class: what SentencePiece's trainer is told, and what tokenizer_config.json says.
_SENTENCEPIECE: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "GemmaTokenizer": (
        {
            **{f"{name}_id": id_ for id_, name in enumerate(("pad", "eos", "bos", "unk"))},
            **{f"{name}_piece": f"<{name}>" for name in ("eos", "bos")},
            "control_symbols": ["<mask>", "<start_of_turn>", "<end_of_turn>"],
            "add_dummy_prefix": False,
        },
        {},
    ),
    # `legacy` contradicts the file, which shows whether a family believes the class.
    "LlamaTokenizer": ({"control_symbols": ["[INST]", "[/INST]"]}, {"legacy": True}),
}


def write_tokenizer(folder: Path, kind: str, template: str) -> Any:
    if kind == "GPT2Tokenizer":
        tokenizer, settings = chatml_tokenizer(template, 268), dict[str, Any]()
    else:
        options, settings = _SENTENCEPIECE[kind]
        _train_sentencepiece(folder / "tokenizer.model", options)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            (folder / name).unlink(missing_ok=True)
        tokenizer = getattr(transformers, kind).from_pretrained(folder, add_bos_token=True)
        tokenizer.add_tokens(options["control_symbols"], special_tokens=True)
        tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    saved = json.loads((path := folder / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(saved | settings | {"tokenizer_class": kind}, indent=2))
    return tokenizer


def _train_sentencepiece(path: Path, options: dict[str, Any]) -> None:
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter(TOKENIZER_TEXT.splitlines()),
            model_writer=file,
            model_type="bpe",
            vocab_size=307,
            byte_fallback=True,
            character_coverage=0.98,
            normalization_rule_name="identity",
            remove_extra_whitespaces=False,
            minloglevel=2,
            **options,
        )
