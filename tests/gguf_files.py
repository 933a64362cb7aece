"""Writes the stored checkpoints as GGUF files, as llama.cpp's converter lays them out."""

import json
import re

import gguf
import numpy as np

from checkpoint_files import CHECKPOINTS, changed
from tvm_qwen.compiler.frontend.checkpoint.checkpoint import Checkpoint

_MODULES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "self_attn.o_proj": "attn_output",
    "mlp.gate": "ffn_gate_inp",
    **{f"self_attn.{each}_proj": f"attn_{each}" for each in "qkv"},
    **{f"self_attn.{each}_norm": f"attn_{each}_norm" for each in "qk"},
    **{f"mlp.{each}_proj": f"ffn_{each}" for each in ("gate", "up", "down")},
    **{f"mlp.experts.{each}_proj": f"ffn_{each}_exps" for each in ("gate", "up", "down")},
}


def gguf_name(key):
    layer, module, kind = re.fullmatch(r"(?:model\.)?(?:layers\.(\d+)\.)?(.*)\.(\w+)", key).groups()
    return f"{f'blk.{layer}.' if layer else ''}{_MODULES[module]}.{kind}"


def converted(name, folder=None):
    """A checkpoint's metadata and tensors, to change and then to give to `save`."""
    folder = folder or CHECKPOINTS / name
    config = json.loads((folder / "config.json").read_text())
    architecture, rope = config["model_type"].replace("_", ""), config["rope_parameters"]
    size = config["head_dim"]
    keys = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config["intermediate_size"],
        "attention.head_count": config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": rope["rope_theta"],
        "expert_count": config.get("num_local_experts"),
        "expert_used_count": config.get("num_experts_per_tok"),
        "expert_feed_forward_length": config.get("moe_intermediate_size"),
        "expert_weights_norm": None if config.get("norm_topk_prob", True) else False,
    }
    tensors = {}
    for key, weight in Checkpoint.open(folder).weights.items():
        values = weight.load()
        if architecture == "llama" and re.search(r"\.[qk]_proj", key):
            heads = values.reshape(-1, size, *values.shape[1:])
            order = [pair + half for pair in range(size // 2) for half in (0, size // 2)]
            values = heads[:, order].reshape(values.shape)
        tensors[gguf_name(key)] = values
    if rope["rope_type"] == "llama3":
        tensors["rope_freqs.weight"] = _llama3_divisors(rope, size)
    elif rope["rope_type"] != "default":
        keys["rope.scaling.type"], keys["rope.scaling.factor"] = rope["rope_type"], rope["factor"]
        keys["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    metadata = {f"{architecture}.{key}": value for key, value in keys.items() if value is not None}
    return {"general.architecture": architecture} | metadata | _vocabulary(folder, config), tensors


def _llama3_divisors(rope, size):
    wavelengths = 2 * np.pi * rope["rope_theta"] ** (np.arange(0, size, 2) / size)
    turns = rope["original_max_position_embeddings"] / wavelengths
    kept = np.interp(turns, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
    return np.float32(1 / ((1 - kept) / rope["factor"] + kept))


def _vocabulary(folder, config):
    if not (folder / "tokenizer.json").exists():
        return {"tokenizer.ggml.model": "none"}
    saved = json.loads((folder / "tokenizer.json").read_text())
    tokens = {id_: (f"[PAD{id_}]", gguf.TokenType.UNUSED) for id_ in range(config["vocab_size"])}
    tokens |= {id_: (text, gguf.TokenType.NORMAL) for text, id_ in saved["model"]["vocab"].items()}
    for added in saved["added_tokens"]:
        kind = gguf.TokenType.CONTROL if added["special"] else gguf.TokenType.USER_DEFINED
        tokens[added["id"]] = added["content"], kind
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": "gpt-2",
        "tokenizer.ggml.tokens": [text for text, _ in tokens.values()],
        "tokenizer.ggml.token_type": [int(kind) for _, kind in tokens.values()],
        "tokenizer.ggml.merges": [" ".join(pair) for pair in saved["model"]["merges"]],
        "tokenizer.ggml.eos_token_id": config["eos_token_id"],
        "tokenizer.chat_template": (folder / "chat_template.jinja").read_text(),
    }


def save(path, metadata, tensors, types=lambda name: "F32", **options):
    """`types` names each matrix's type. A tensor that is given as bytes is written as it is."""
    metadata = changed(metadata, {})
    writer = gguf.GGUFWriter(path, metadata.pop("general.architecture"), **options)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in changed(tensors, {}).items():
        is_matrix = values.ndim > 1 and "ffn_gate_inp" not in name
        kind = gguf.GGMLQuantizationType[types(name) if is_matrix else "F32"]
        stored = values if values.dtype == np.uint8 else gguf.quantize(values, kind)
        writer.add_tensor(name, stored, raw_dtype=kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def save_as_gguf(name, path, changes=None, tensors=None, **options):
    metadata, stored = converted(name)
    return save(path, metadata | (changes or {}), stored | (tensors or {}), **options)
