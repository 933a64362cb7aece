"""Gemma 3: norms around each branch, and sliding layers with a RoPE of their own."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tvm_qwen.models.decoder import Builder, Layer, ModelConfig, NumpyModel, Value
from tvm_qwen.models.family import FULL, MAX_WIDTH, SLIDING, Family
from tvm_qwen.models.layers import Attention, Block, Linear, Scale
from tvm_qwen.models.rope import Rope, read_rope
from tvm_qwen.models.text_only import TextOnly
from tvm_qwen.system.arrays import Array

_LAYERS_OF_27B = 62


@dataclass(frozen=True)
class GeGlu(Layer):
    """Its gate is GELU, in the form with tanh."""

    gate: Linear
    up: Linear
    down: Linear

    def build(self, graph: Builder, x: Value) -> Value:
        gate = graph.apply("gelu_tanh", graph.run(x, self.gate))
        gated = graph.apply("multiply", gate, graph.run(x, self.up))
        return graph.run(graph.label(gated, f"{self.path}.gated"), self.down)

    def reference(self, model: NumpyModel, x: Array) -> Array:
        y = model.run(x, self.gate)
        gate = y * (1 + np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y * y * y))) / 2
        gated = model.output(f"{self.path}.gated", gate * model.run(x, self.up))
        return model.run(gated, self.down)


@dataclass(frozen=True)
class SoftCap(Layer):
    limit: float

    def build(self, graph: Builder, x: Value) -> Value:
        squashed = graph.apply("tanh", graph.apply("divide", x, self.limit))
        return graph.apply("multiply", squashed, self.limit)

    def reference(self, model: NumpyModel, x: Array) -> Array:
        return np.asarray(self.limit * np.tanh(x / self.limit))


class Gemma3(Family):
    model_type = "gemma3_text"
    architecture: str | None = "gemma3"
    gguf_keys = Family.gguf_keys | {
        "sliding_window": "attention.sliding_window",
        "sliding_window_pattern": "attention.sliding_window_pattern",
        "rope_local_base_freq": "rope.freq_base_swa",
        "final_logit_softcapping": "final_logit_softcapping",
    }
    gguf_names = Family.gguf_names | {
        **{f"self_attn.{each}_norm": f"attn_{each}_norm" for each in "qk"},
        "post_attention_layernorm": "post_attention_norm",
        "pre_feedforward_layernorm": "ffn_norm",
        "post_feedforward_layernorm": "post_ffw_norm",
    }
    # Google's larger checkpoints leave out every size that has its default.
    defaults = Family.defaults | {
        "vocab_size": 262208,
        "hidden_size": 2304,
        "intermediate_size": 9216,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "max_position_embeddings": 131072,
        "query_pre_attn_scalar": 256,
        "sliding_window": 4096,
        "tie_word_embeddings": True,
    }
    default_theta = 1e6
    default_tokenizer = "GemmaTokenizer"
    norm_offset = 1.0
    head_norm = "norm"

    def config(self) -> ModelConfig:
        fields = self.fields
        fields.require_neutral("use_bidirectional_attention", False, "attention must be causal")
        fields.require_neutral("attn_logit_softcapping", None, "Gemma 3 does not cap attention")
        config, cap = super().config(), "final_logit_softcapping"
        first = Scale("model.embed_tokens.scaled", math.sqrt(self.hidden_size))
        last = (SoftCap("lm_head.capped", fields.number(cap)),) if fields.get(cap) else ()
        return replace(config, layers=(first, *config.layers), after_head=last)

    def block(self, path: str, index: int) -> Block:
        attention, mlp = self.attention(f"{path}.self_attn", index), self.mlp(f"{path}.mlp", index)
        places = "input", "post_attention", "pre_feedforward", "post_feedforward"
        norms = [self.norm(f"{path}.{place}_layernorm") for place in places]
        return Block(path, (norms[0], attention, norms[1]), (norms[2], mlp, norms[3]))

    def attention(self, path: str, index: int) -> Attention:
        # GGUF has no key for it, so llama.cpp knows the one model where it is not a head's size.
        usual = self.hidden_size // self.heads if self.count == _LAYERS_OF_27B else self.head_dim
        scale = self.fields.number("query_pre_attn_scalar", usual) ** -0.5
        return replace(super().attention(path, index), scale=scale)

    def window(self, index: int) -> int | None:
        fields, pattern = self.fields, "sliding_window_pattern"
        if self.tensors is not None and not fields.get("sliding_window"):
            return None
        if isinstance(fields.get(pattern), list):
            slides = self.layer_flag(pattern, index)
        else:
            slides = (index + 1) % fields.integer(pattern, 6) > 0
        kind = self.layer_type(index, SLIDING if slides else FULL, FULL, SLIDING)
        return fields.integer("sliding_window") if kind == SLIDING else None

    def rope(self, index: int) -> Rope:
        """transformers 4's `rope_theta` and `rope_scaling` are those of the full layers."""
        fields, both = self.fields, self.fields.section("rope_parameters")
        for name in both.values.keys() - {FULL, SLIDING}:
            raise both.error(name, f'it must lie within "{FULL}" or "{SLIDING}"')
        is_sliding = self.window(index) is not None
        own = both.section(SLIDING if is_sliding else FULL)
        labels = {f"{both.prefix}{name}": f"{own.prefix}{name}" for name in (*own.values, "factor")}
        changes: dict[str, Any] = {"rope_parameters": own.values}
        if is_sliding:
            local = f"{fields.prefix}rope_local_base_freq"
            labels[f"{fields.prefix}rope_theta"] = fields.labels.get(local, local)
            changes |= {"rope_theta": fields.get("rope_local_base_freq"), "rope_scaling": None}
        view = replace(fields, values=fields.values | changes, labels={**fields.labels, **labels})
        theta = None if is_sliding else self.default(self.default_theta)
        return read_rope(view, self.rotary_width, self.positions, theta)

    def mlp(self, path: str, index: int) -> Layer:
        self.fields.choice("hidden_activation", ("gelu_pytorch_tanh", "gelu_new"), "gelu_new")
        shape = self.fields.integer("intermediate_size", most=MAX_WIDTH), self.hidden_size
        gate, up = (Linear(f"{path}.{name}_proj", shape) for name in ("gate", "up"))
        return GeGlu(path, gate, up, Linear(f"{path}.down_proj", shape[::-1]))


class Gemma3WithVision(TextOnly, Gemma3):
    model_type = "gemma3"
    left_out = (
        "vision_tower.", "multi_modal_projector.",
        "model.vision_tower.", "model.multi_modal_projector.",
    )  # fmt: skip


FAMILIES = [Gemma3, Gemma3WithVision]
