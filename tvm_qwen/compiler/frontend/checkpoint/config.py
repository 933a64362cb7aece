"""config.json as a contract: a field that changes the arithmetic is honoured or refused by name."""

from pathlib import Path
from typing import Any

from tvm_qwen.compiler.frontend.checkpoint.fields import Fields
from tvm_qwen.compiler.frontend.checkpoint.rope import read_rope
from tvm_qwen.reference.config import LayerConfig, ModelConfig, MoeConfig
from tvm_qwen.reference.rope import Yarn

MAX_LAYERS = 1024
MAX_HEADS = 1024
MAX_HEAD_DIM = 4096
MAX_EXPERTS = 1 << 16  # in all layers together
MAX_WIDTH = 1 << 21  # of the vocabulary, and of hidden and intermediate vectors

_FAMILIES = ("qwen3", "qwen3_moe", "qwen2", "llama")
_OTHER_HEADS = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")

# field: (the value at which it does nothing, why another is refused)
_REFUSED: dict[str, tuple[Any, str]] = {
    "quantization_config": ({}, "quantised checkpoints are not read. Use the original one"),
    "per_layer_config": ({}, "all layers must have the same sizes"),
    "is_causal": (True, "only causal attention is supported"),
    "is_encoder_decoder": (False, "only decoders are supported"),
    "add_cross_attention": (False, "only self-attention is supported"),
    "attention_chunk_size": (None, "chunked attention is not supported"),
    "dual_chunk_attention_config": ({}, "dual chunk attention is not supported"),
    "rope_interleaved": (False, "only RoPE that pairs the two halves of a head is supported"),
}


def read_config(path: Path) -> ModelConfig:
    """Reads the spellings of transformers 4 and 5. Absent fields take transformers' defaults."""
    fields = Fields.read(path)
    family = fields.choice("model_type", _FAMILIES)
    _refuse_unsupported(fields, family)

    hidden_size = fields.integer("hidden_size", most=MAX_WIDTH)
    heads = fields.integer("num_attention_heads", most=MAX_HEADS)
    kv_heads = fields.integer("num_key_value_heads", heads, most=MAX_HEADS)
    if heads % kv_heads:
        raise fields.error("num_key_value_heads", f"it must divide num_attention_heads, {heads}")
    usual_head_dim = 128 if family == "qwen3" else hidden_size // heads
    head_dim = fields.integer("head_dim", usual_head_dim, most=MAX_HEAD_DIM)
    if head_dim % 2:
        raise fields.error("head_dim", f"RoPE needs an even size, not {head_dim}")

    max_positions = fields.integer("max_position_embeddings", 2048 if family == "llama" else 32768)
    rope = read_rope(fields, head_dim, max_positions)
    if isinstance(rope.scaling, Yarn):  # Qwen's users turn it on and leave the limit as it was
        max_positions = max(max_positions, int(rope.scaling.factor * rope.scaling.original_length))

    count = fields.integer("num_hidden_layers", most=MAX_LAYERS)
    moe = _read_moe(fields, count) if family == "qwen3_moe" else None
    sparse = _read_sparse(fields, count) if moe else [False] * count
    attention_bias = family != "qwen2" and fields.flag("attention_bias")
    return ModelConfig(
        model_type=family,
        vocab_size=fields.integer("vocab_size", most=MAX_WIDTH),
        hidden_size=hidden_size,
        intermediate_size=fields.integer("intermediate_size", most=MAX_WIDTH),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        layers=tuple(map(LayerConfig, _read_windows(fields, family, count), sparse)),
        max_positions=max_positions,
        rms_norm_eps=fields.number("rms_norm_eps", 1e-6),
        rope=rope,
        qk_norm=family in ("qwen3", "qwen3_moe"),
        qkv_bias=attention_bias or family == "qwen2",
        o_bias=attention_bias,
        mlp_bias=family == "llama" and fields.flag("mlp_bias"),
        tied=fields.flag("tie_word_embeddings"),
        moe=moe,
    )


def _refuse_unsupported(fields: Fields, family: str) -> None:
    for name, (neutral, problem) in _REFUSED.items():
        fields.require_neutral(name, neutral, problem)
    # Trainers save their wrappers' names here. As in transformers, `model_type` decides.
    if any(name.endswith(_OTHER_HEADS) for name in fields.texts("architectures")):
        raise fields.error("architectures", "only a head that predicts the next token is supported")
    fields.choice("hidden_act", ("silu", "swish"), "silu")
    if "AutoModelForCausalLM" in fields.section("auto_map"):
        raise fields.error("auto_map", "a checkpoint's own code is never run")
    if family == "llama":
        fields.require_neutral("sliding_window", None, "Llama has no sliding window")
    else:
        fields.require_neutral("mlp_bias", False, "only Llama has biases in its MLP")


def _read_moe(fields: Fields, count: int) -> MoeConfig | None:
    name = fields.spelling("num_experts", "num_local_experts")
    experts = fields.integer(name, 128, least=0, most=MAX_EXPERTS // count)
    if experts == 0:
        return None
    return MoeConfig(
        experts=experts,
        experts_per_token=fields.integer("num_experts_per_tok", 8, most=experts),
        intermediate_size=fields.integer("moe_intermediate_size", 768, most=MAX_WIDTH),
        norm_topk_prob=fields.flag("norm_topk_prob"),
    )


def _read_sparse(fields: Fields, count: int) -> list[bool]:
    dense = set(fields.integers("mlp_only_layers"))
    step = fields.integer("decoder_sparse_step", 1)
    return [index not in dense and (index + 1) % step == 0 for index in range(count)]


def _read_windows(fields: Fields, family: str, count: int) -> list[int | None]:
    window = None
    enabled = family != "llama" and fields.flag("use_sliding_window")
    if enabled and fields.values.get("sliding_window", 4096) is not None:  # null turns it off
        window = fields.integer("sliding_window", 4096)
    # Only the dense Qwens mix layers of both kinds.
    mixes = family in ("qwen3", "qwen2")
    first = fields.integer("max_window_layers", 28, least=0) if mixes and window else 0
    full, sliding = "full_attention", "sliding_attention"
    implied = [sliding if window and index >= first else full for index in range(count)]

    kinds = fields.get("layer_types", implied)
    if not (isinstance(kinds, list) and len(kinds) == count):
        raise fields.error("layer_types", f"it must list num_hidden_layers, {count}, layers")
    if any(kind not in (full, sliding) for kind in kinds):
        raise fields.error("layer_types", f"the supported types are: {full}, {sliding}")
    if not mixes and kinds != implied:
        raise fields.error("layer_types", f"every layer of this model has {implied[0]}")
    if sliding in kinds and not window:
        raise fields.error("layer_types", "use_sliding_window and sliding_window give no window")
    return [window if kind == sliding else None for kind in kinds]
