"""Writes tests/data/checkpoints: a small seeded model for each feature of the family.

The folder `qwen3` there is a link to tvm_qwen/demo_model, the built-in demo model.
"""

import copy
import json
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import (
    AutoConfig,
    AutoModelForCausalLM,
    GenerationConfig,
    LlamaConfig,
    PreTrainedTokenizerFast,
)
from transformers.models.llama.modeling_llama import LlamaRotaryEmbedding

from seeded import EAGER, greedy, save_checkpoint, seeded_ids, seeded_model

FOLDER = Path(__file__).parent.parent / "tests" / "data" / "checkpoints"

SMALL = {
    "vocab_size": 101,
    "hidden_size": 42,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 10,
    "max_position_embeddings": 4096,
    "bos_token_id": None,
    "eos_token_id": None,
}
QWEN3 = {"model_type": "qwen3", "rope_theta": 1e6, "tie_word_embeddings": True}
MOE = {
    "model_type": "qwen3_moe",
    "num_hidden_layers": 3,
    "mlp_only_layers": [1],
    "num_experts": 5,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 22,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}

# name: (the prompt's length, the config, options for saving)
CHECKPOINTS: dict[str, tuple[int, dict[str, Any], dict[str, Any]]] = {
    "qwen2": (13, {"model_type": "qwen2"}, {}),
    "llama": (13, {"model_type": "llama", "rms_norm_eps": 1e-3}, {"max_shard_size": "40KB"}),
    "qwen3-moe": (13, MOE | {"norm_topk_prob": True}, {}),
    "qwen3-moe-fused": (13, MOE | {"norm_topk_prob": False}, {"save_original_format": False}),
    "sliding-window": (
        37,
        QWEN3 | {"use_sliding_window": True, "sliding_window": 11, "max_window_layers": 1},
        {},
    ),
    "yarn": (
        77,
        {"model_type": "qwen3", "rope_theta": 1e3, "rope_scaling": YARN, "attention_bias": True},
        {},
    ),
    "llama3-rope": (
        77,
        {"model_type": "llama", "rope_theta": 1e3, "rope_scaling": LLAMA3, "mlp_bias": True},
        {},
    ),
}

ORIGINAL = "original_max_position_embeddings"
REAL_ROPES = [
    {"head_dim": head_dim, "rope_theta": theta, "rope_scaling": scaling}
    for head_dim, theta, scaling in [
        (128, 1e6, None),
        (64, 1e5, None),
        (128, 1e4, {"type": "linear", "factor": 3.0}),
        (128, 1e6, YARN | {ORIGINAL: 32768}),
        (64, 1.5e5, YARN | {ORIGINAL: 4096, "factor": 32.0, "truncate": False, "beta_fast": 16}),
        (64, 1e4, YARN | {ORIGINAL: 4096, "factor": 40.0, "mscale": 1.0, "mscale_all_dim": 0.7}),
        (128, 5e5, LLAMA3 | {ORIGINAL: 8192}),
        (64, 5e5, LLAMA3 | {ORIGINAL: 8192, "factor": 32.0}),
    ]
]

TOKENIZER_TEXT = """\
system user assistant
Hello! What is the capital of France? The capital of France is Paris.
A compiler turns a model into a program, and the program runs on bare metal with no operating
system. Once upon a time there was a small machine that could only think in whole numbers.
"""


def telling_model(config: Any, prompt_length: int) -> Any:
    """The first seed whose greedy tokens vary, and are never decided by a rounding error."""
    for seed in range(1000):
        model = seeded_model(config, seed)
        tokens, logits = greedy(model, seeded_ids(config.vocab_size, prompt_length))
        second, best = np.sort(logits[prompt_length - 1 :])[:, -2:].T
        if len(set(tokens)) >= 10 and (best - second).min() > 0.02:
            return model
    raise RuntimeError(f"No seed gives varied tokens for {config}")


def write_checkpoint(model: Any, folder: Path, prompt_length: int, **options: Any) -> None:
    """Saves the model, and stores what transformers computes from the saved files."""
    save_checkpoint(model, folder, **options)
    saved = AutoModelForCausalLM.from_pretrained(folder, dtype="float32", **EAGER)
    prompt_ids = seeded_ids(model.config.vocab_size, prompt_length)
    tokens, logits = greedy(saved, prompt_ids)
    np.savez(folder / "expected.npz", prompt_ids=prompt_ids, tokens=tokens, logits=logits)


def chatml_tokenizer(template: str, size: int = 384) -> Any:
    """Byte-level BPE with Qwen3's added tokens, so any text can be written."""
    bpe = Tokenizer(models.BPE())
    bpe.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    bpe.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, initial_alphabet=alphabet, show_progress=False)
    bpe.train_from_iterator([TOKENIZER_TEXT], trainer)
    bpe.add_special_tokens(["<|endoftext|>", "<|im_start|>", "<|im_end|>"])
    bpe.add_tokens(["<think>", "</think>"])
    return PreTrainedTokenizerFast(
        tokenizer_object=bpe,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        chat_template=template,
    )


def write_demo_model(folder: Path) -> None:
    tokenizer = chatml_tokenizer((folder / "chat_template.jinja").read_text())
    tokenizer.save_pretrained(folder)
    end_ids = [tokenizer.eos_token_id, tokenizer.pad_token_id]
    # Like Qwen3, it has ids with no text, and lists only the first end id in config.json.
    fields = {"vocab_size": len(tokenizer) + 8, "eos_token_id": end_ids[0]}
    config = AutoConfig.for_model(**SMALL | QWEN3 | fields | {"hidden_size": 44, "head_dim": 18})
    model = telling_model(config, 13)
    model.generation_config = GenerationConfig(
        do_sample=True, temperature=0.6, top_k=20, top_p=0.95, eos_token_id=end_ids
    )
    write_checkpoint(model, folder, 13)


def write_rope_frequencies() -> None:
    """At real models' sizes, where far positions magnify the last bit."""
    cases = []
    for fields in REAL_ROPES:
        config = LlamaConfig(**copy.deepcopy(fields))
        rope = LlamaRotaryEmbedding(config)
        frequencies, factor = rope.inv_freq.tolist(), rope.attention_scaling
        cases.append({"config": fields, "frequencies": frequencies, "attention_factor": factor})
    (FOLDER / "rope.jsonl").write_text("".join(json.dumps(case) + "\n" for case in cases))


def main() -> None:
    write_rope_frequencies()
    write_demo_model(FOLDER / "qwen3")
    for name, (prompt_length, fields, options) in CHECKPOINTS.items():
        model = telling_model(AutoConfig.for_model(**SMALL | fields), prompt_length)
        write_checkpoint(model, FOLDER / name, prompt_length, **options)


if __name__ == "__main__":
    main()
