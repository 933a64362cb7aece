"""Fills each folder of tests/data that has a recipe.json, or only those that are named.

A recipe has a `config`, and may have a `tokenizer` class, a `prompt_length` and `variants`, which
are changes to the saved config.json. The variant "gguf" says what the converter loses, and
`saved` respells fields as the published checkpoints have them.
LLAMA_CPP is a copy of llama.cpp's source, whose converter writes the GGUF files.
"""

import importlib
import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from make_test_checkpoints import FOLDER
from seeded import EAGER, NEW_TOKENS, greedy, save_checkpoint, seeded_ids, seeded_model
from seeded_tokenizers import write_tokenizer

SMALL = {
    "vocab_size": 277,
    "hidden_size": 22,
    "intermediate_size": 27,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "num_key_value_heads": 1,
    "head_dim": 10,
    "max_position_embeddings": 4096,
}
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TEXT = "Hello!  The capital\n\nof France is 12 km from Zürich. "
LOGITS_STEP, VARIANT_STEP = 5, 61  # keep the files small


def prompts_for(vocab_size: int, length: int) -> list[list[int]]:
    """A long one, a short one, and one that shares a block of the cache with the first."""
    ids = seeded_ids(vocab_size, length)
    return [ids, ids[-3:], ids[:34]]


def is_telling(model: Any, prompt: list[int]) -> bool:
    """Whether its greedy tokens vary, do not end, and are never decided by a rounding error."""
    tokens, logits = greedy(model, prompt)
    second, best = np.sort(logits[-NEW_TOKENS:])[:, -2:].T
    is_ended = model.config.eos_token_id in tokens
    return len(set(tokens)) >= 8 and not is_ended and bool((best - second).min() > 0.005)


def write_expected(folder: Path, prompts: list[list[int]], path: Path, step: int) -> None:
    saved = AutoModelForCausalLM.from_pretrained(folder, dtype="float32", **EAGER)
    tokens, logits = zip(*(greedy(saved, prompt) for prompt in prompts), strict=True)
    np.savez(
        path,
        prompts=json.dumps(prompts),
        tokens=tokens,
        logits=logits[0][:, ::step],
        step=step,
    )


def change_config(folder: Path, changes: dict[str, Any]) -> None:
    config = json.loads((path := folder / "config.json").read_text())
    path.write_text(json.dumps(config | changes, indent=2) + "\n")


def write_variant(folder: Path, prompts: list[list[int]], name: str, changes: Any) -> None:
    with tempfile.TemporaryDirectory() as temporary:
        copy = Path(shutil.copytree(folder, temporary, dirs_exist_ok=True))
        change_config(copy, changes)
        write_expected(copy, prompts, folder / f"expected-{name}.npz", VARIANT_STEP)


def write_token_ids(folder: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(folder)
    messages = [{"role": role, "content": TEXT} for role in ("user", "assistant", "user")]
    chat = tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    ids = {"text": TEXT, "text_ids": tokenizer.encode(TEXT), "messages": messages, "chat_ids": chat}
    (folder / "expected-ids.json").write_text(json.dumps(ids) + "\n")


def write_gguf(folder: Path) -> None:
    source = Path(os.environ["LLAMA_CPP"])
    sys.path[:0] = str(source), str(source / "gguf-py")
    # The converter knows how words are split only for the published vocabularies.
    importlib.import_module("conversion.base").TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    sys.argv[1:] = str(folder), "--outtype", "bf16", "--outfile", str(folder / "model.gguf")
    # So it reads config.json as it is. This transformers renames layers that it knows by name.
    with mock.patch("conversion.base.AutoConfig", None):
        importlib.import_module("convert_hf_to_gguf").main()


def write_family(folder: Path) -> None:
    torch.set_num_threads(1)  # more only wait for each other at these sizes
    recipe, template = json.loads((folder / "recipe.json").read_text()), "chat_template.jinja"
    text = (folder / template).read_text() if (folder / template).exists() else TEMPLATE
    tokenizer = write_tokenizer(folder, recipe.get("tokenizer", "GPT2Tokenizer"), text)

    ids = {"bos_token_id": None, "pad_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    fields = {name: each for name, each in (SMALL | recipe["config"]).items() if each is not None}
    config = AutoConfig.for_model(**ids | fields)
    prompts = prompts_for(config.vocab_size, recipe.get("prompt_length", 45))
    models = (seeded_model(config, seed, signed=True) for seed in range(100))
    model = next((each for each in models if all(is_telling(each, p) for p in prompts)), None)
    if model is None:
        raise RuntimeError(f"No seed gives varied tokens for {folder.name}")
    save_checkpoint(model, folder)
    change_config(folder, recipe.get("saved", {}))
    write_expected(folder, prompts, folder / "expected.npz", LOGITS_STEP)
    for name, changes in recipe.get("variants", {}).items():
        write_variant(folder, prompts, name, changes)
    write_gguf(folder)
    (folder / "tokenizer.model").unlink(missing_ok=True)  # only the converter reads it
    write_token_ids(folder)


def main() -> None:
    recipes = {path.parent.name: path for path in FOLDER.parent.rglob("recipe.json")}
    for name in sys.argv[1:] or recipes:
        write_family(recipes[name].parent)


if __name__ == "__main__":
    main()
