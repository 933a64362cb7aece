"""Makes a seeded model of a real Qwen3's or Qwen3.5's shapes, as a BF16 checkpoint or in ONNX."""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, Qwen3_5TextConfig, Qwen3Config

from onnx_export import export_dynamo
from seeded import OFFSET_NORMS, round_to_bf16, save_checkpoint, seeded_ids, seeded_model

END_IDS = (151645, 151643)
LARGEST_LOGIT = 20
RESIDUAL_OUTLIERS = {35: 300, 277: 60, 913: 20}  # channel: gain
KEY_OUTLIER, KEY_GAIN = 51, 64


def end_ids(vocabulary: int) -> list[int]:
    return [token % vocabulary for token in END_IDS]


def qwen3_config(hidden_size: int, layers: int = 28, vocabulary: int = 151936) -> Any:
    return Qwen3Config(
        vocab_size=vocabulary,
        hidden_size=hidden_size,
        intermediate_size=3 * hidden_size,
        num_hidden_layers=layers,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=40960,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        tie_word_embeddings=True,
        eos_token_id=end_ids(vocabulary)[0],
    )


def qwen3_5_config(layers: int = 24, vocabulary: int = 248320) -> Any:
    return Qwen3_5TextConfig(
        vocab_size=vocabulary,
        hidden_size=1024,
        intermediate_size=3584,
        num_hidden_layers=layers,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        max_position_embeddings=262144,
        rope_parameters={"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
        tie_word_embeddings=True,
        eos_token_id=end_ids(vocabulary)[0],
    )


CONFIGS: dict[str, Callable[..., Any]] = {
    "0.6b": partial(qwen3_config, 1024),
    "1.7b": partial(qwen3_config, 2048),
    "3.5-0.8b": qwen3_5_config,
}


def amplify(norm: Any, channels: int | slice, gain: float) -> None:
    offset = int(type(norm).__name__ in OFFSET_NORMS)
    norm.weight[channels] = (norm.weight[channels] + offset) * gain - offset


def plant_outliers(model: Any) -> None:
    """As in the trained model: a few huge residual channels from an early layer, and huge keys."""
    layers = model.model.layers
    early = layers[len(layers) // 10]
    for channel, gain in RESIDUAL_OUTLIERS.items():
        early.mlp.down_proj.weight[channel] *= gain
        amplify(model.model.norm, channel, 1 / gain)
    pairs = len(model.model.rotary_emb.inv_freq)
    for attention in [layer.self_attn for layer in layers if hasattr(layer, "self_attn")][:1]:
        for channel in (KEY_OUTLIER % pairs, KEY_OUTLIER % pairs + pairs):  # RoPE mixes the pair
            amplify(attention.k_norm, channel, KEY_GAIN)
            amplify(attention.q_norm, channel, 1 / KEY_GAIN)


def scale_logits(model: Any) -> None:
    ids = torch.tensor([seeded_ids(model.config.vocab_size, 64)])
    largest = float(model(ids, use_cache=False).logits.abs().max())
    # Rounded, so that this machine's last bits do not reach the weights.
    amplify(model.model.norm, slice(None), round(LARGEST_LOGIT / largest, 1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=CONFIGS, default="0.6b")
    parser.add_argument("--layers", type=int, help="in place of the real model's")
    parser.add_argument("--vocabulary", type=int, help="likewise")
    parser.add_argument("--positions", type=int, default=256, help="of the ONNX export")
    parser.add_argument("--checkpoint", type=Path, metavar="FOLDER")
    parser.add_argument("--onnx", type=Path, metavar="FILE")
    args = parser.parse_args()
    if not (args.checkpoint or args.onnx):
        parser.error("give --checkpoint, --onnx or both")

    given = {name: size for name in ("layers", "vocabulary") if (size := getattr(args, name))}
    model = seeded_model(CONFIGS[args.size](**given))
    plant_outliers(model)
    scale_logits(model)
    round_to_bf16(model)
    ends = end_ids(model.config.vocab_size)
    model.generation_config = GenerationConfig(
        do_sample=True, temperature=0.6, top_k=20, top_p=0.95, eos_token_id=ends
    )
    if args.checkpoint:
        save_checkpoint(model, args.checkpoint)
    if args.onnx:
        export_dynamo(model, args.positions, args.onnx)


if __name__ == "__main__":
    main()
