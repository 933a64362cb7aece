"""Fills each folder of tests/data/families from its recipe.json, or only those that are named.

LLAMA_CPP is a copy of llama.cpp's source, whose converter writes the GGUF files.
"""

import importlib
import json
import os
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from make_test_checkpoints import FOLDER, chatml_tokenizer
from seeded import EAGER, NEW_TOKENS, greedy, save_checkpoint, seeded_ids, seeded_model

FAMILIES = FOLDER.with_name("families")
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
LOGITS_STEP = 5  # keeps the files small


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


def write_expected(folder: Path, prompts: list[list[int]]) -> None:
    saved = AutoModelForCausalLM.from_pretrained(folder, dtype="float32", **EAGER)
    tokens, logits = zip(*(greedy(saved, prompt) for prompt in prompts), strict=True)
    np.savez(
        folder / "expected.npz",
        prompts=json.dumps(prompts),
        tokens=tokens,
        logits=logits[0][:, ::LOGITS_STEP],
        step=LOGITS_STEP,
    )


def write_gguf(folder: Path) -> None:
    source = Path(os.environ["LLAMA_CPP"])
    sys.path[:0] = str(source), str(source / "gguf-py")
    # The converter knows how words are split only for the published vocabularies.
    importlib.import_module("conversion.base").TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    sys.argv[1:] = str(folder), "--outtype", "bf16", "--outfile", str(folder / "model.gguf")
    importlib.import_module("convert_hf_to_gguf").main()


def write_family(folder: Path) -> None:
    torch.set_num_threads(1)  # more only wait for each other at these sizes
    recipe, template = json.loads((folder / "recipe.json").read_text()), "chat_template.jinja"
    text = (folder / template).read_text() if (folder / template).exists() else TEMPLATE
    tokenizer = chatml_tokenizer(text, 268)
    tokenizer.save_pretrained(folder)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    settings = json.loads((path := folder / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(settings | {"tokenizer_class": "GPT2Tokenizer"}, indent=2))

    ids = {"bos_token_id": None, "pad_token_id": None, "eos_token_id": tokenizer.eos_token_id}
    fields = {name: each for name, each in (SMALL | recipe["config"]).items() if each is not None}
    config = AutoConfig.for_model(**ids | fields)
    prompts = prompts_for(config.vocab_size, recipe.get("prompt_length", 45))
    models = (seeded_model(config, seed, signed=True) for seed in range(100))
    model = next((each for each in models if all(is_telling(each, p) for p in prompts)), None)
    if model is None:
        raise RuntimeError(f"No seed gives varied tokens for {folder.name}")
    save_checkpoint(model, folder)
    write_expected(folder, prompts)
    write_gguf(folder)


def main() -> None:
    for name in sys.argv[1:] or [path.parent.name for path in FAMILIES.glob("*/recipe.json")]:
        write_family(FAMILIES / name)


if __name__ == "__main__":
    main()
