"""Makes a seeded model of a real Qwen3's shapes, as a BF16 checkpoint and as an ONNX export."""

import argparse
from pathlib import Path
from typing import Any

import torch
from transformers import GenerationConfig, Qwen3Config

from onnx_export import export_dynamo
from seeded import round_to_bf16, save_checkpoint, seeded_ids, seeded_model

HIDDEN_SIZES = {"0.6b": 1024, "1.7b": 2048}
VOCABULARY = 151936
END_IDS = (151645, 151643)
LARGEST_LOGIT = 20
RESIDUAL_OUTLIERS = {35: 300, 277: 60, 913: 20}  # channel: gain
KEY_OUTLIER, KEY_GAIN = 51, 64


def end_ids(vocabulary: int) -> list[int]:
    return [token % vocabulary for token in END_IDS]


def qwen3_config(size: str, layers: int, vocabulary: int) -> Any:
    return Qwen3Config(
        vocab_size=vocabulary,
        hidden_size=HIDDEN_SIZES[size],
        intermediate_size=3 * HIDDEN_SIZES[size],
        num_hidden_layers=layers,
        num_attention_heads=16,
        num_key_value_heads=8,
        head_dim=128,
        max_position_embeddings=40960,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        tie_word_embeddings=True,
        eos_token_id=end_ids(vocabulary)[0],
    )


def plant_outliers(model: Any) -> None:
    """As in the trained model: a few huge residual channels from an early layer, and huge keys."""
    layers = model.model.layers
    early = layers[len(layers) // 10]
    for channel, gain in RESIDUAL_OUTLIERS.items():
        early.mlp.down_proj.weight[channel] *= gain
        model.model.norm.weight[channel] /= gain
    attention = layers[0].self_attn
    for channel in (KEY_OUTLIER, KEY_OUTLIER + attention.head_dim // 2):  # RoPE mixes the pair
        attention.k_norm.weight[channel] *= KEY_GAIN
        attention.q_norm.weight[channel] /= KEY_GAIN


def scale_logits(model: Any) -> None:
    ids = torch.tensor([seeded_ids(model.config.vocab_size, 64)])
    largest = float(model(ids, use_cache=False).logits.abs().max())
    # Rounded, so that this machine's last bits do not reach the weights.
    model.model.norm.weight *= round(LARGEST_LOGIT / largest, 1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", choices=HIDDEN_SIZES, default="0.6b")
    parser.add_argument("--layers", type=int, default=28)
    parser.add_argument("--vocabulary", type=int, default=VOCABULARY)
    parser.add_argument("--positions", type=int, default=256, help="of the ONNX export")
    parser.add_argument("--checkpoint", type=Path, metavar="FOLDER")
    parser.add_argument("--onnx", type=Path, metavar="FILE")
    args = parser.parse_args()
    if not (args.checkpoint or args.onnx):
        parser.error("give --checkpoint, --onnx or both")

    model = seeded_model(qwen3_config(args.size, args.layers, args.vocabulary))
    plant_outliers(model)
    scale_logits(model)
    round_to_bf16(model)
    model.generation_config = GenerationConfig(
        do_sample=True, temperature=0.6, top_k=20, top_p=0.95, eos_token_id=end_ids(args.vocabulary)
    )
    if args.checkpoint:
        save_checkpoint(model, args.checkpoint)
    if args.onnx:
        export_dynamo(model, args.positions, args.onnx)


if __name__ == "__main__":
    main()
