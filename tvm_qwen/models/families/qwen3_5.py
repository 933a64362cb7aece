"""Qwen3.5: most layers are Gated DeltaNet, and the others attention with a gate on its output."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from tvm_qwen.models.convolution import CausalConvolution
from tvm_qwen.models.decoder import Builder, NumpyModel, Value
from tvm_qwen.models.delta_net import GatedDeltaNet
from tvm_qwen.models.family import FULL, Family
from tvm_qwen.models.fields import Fields
from tvm_qwen.models.gguf_change import GgufChange
from tvm_qwen.models.layers import Attention, Block, Linear, RmsNorm, sigmoid, split
from tvm_qwen.models.text_only import TextOnly
from tvm_qwen.system.arrays import Array

_LINEAR = "linear_attention"


@dataclass(frozen=True)
class GatedAttention(Attention):
    """`q` gives each head its query and then its gate."""

    def build(self, graph: Builder, x: Value) -> Value:
        both = graph.reshape(graph.run(x, self.q), self.heads, 2 * self.head_dim)
        q, gate = split(graph, both, 2, self.head_dim, self.head_dim)
        mixed = self.build_mixed(graph, q, x)
        gated = graph.apply("multiply", mixed, graph.apply("sigmoid", gate))
        return graph.run(graph.reshape(gated, self.heads * self.head_dim), self.o)

    def reference(self, model: NumpyModel, x: Array) -> Array:
        q, gate = np.split(model.run(x, self.q).reshape(len(x), self.heads, -1), 2, axis=-1)
        gated = self.reference_mixed(model, q, x) * sigmoid(gate)
        return model.run(gated.reshape(len(x), -1), self.o)


class Qwen35(Family):
    model_type = "qwen3_5_text"
    architecture: str | None = "qwen35"
    gguf_keys = Family.gguf_keys | {
        "linear_conv_kernel_dim": "ssm.conv_kernel",
        "linear_key_head_dim": "ssm.state_size",
        "linear_num_key_heads": "ssm.group_count",
        "linear_num_value_heads": "ssm.time_step_rank",
        "full_attention_interval": "full_attention_interval",
        # These share the pairs of RoPE among an image's axes. A text has one position on all.
        "mrope_section": "rope.dimension_sections",
        # config.json has no such fields.
        "linear_value_width": "ssm.inner_size",
        "recurrent_layers": "attention.recurrent_layers",
        "draft_layers": "nextn_predict_layers",
    }
    gguf_names = Family.gguf_names | {
        **{f"self_attn.{each}_norm": f"attn_{each}_norm" for each in "qk"},
        "post_attention_layernorm": "post_attention_norm",
        "linear_attn.in_proj_qkv": "attn_qkv",
        "linear_attn.in_proj_z": "attn_gate",
        "linear_attn.in_proj_a": "ssm_alpha",
        "linear_attn.in_proj_b": "ssm_beta",
        "linear_attn.conv1d": "ssm_conv1d",
        "linear_attn.norm": "ssm_norm",
        "linear_attn.out_proj": "ssm_out",
    }
    gguf_fused = Family.gguf_fused | {
        "attn_qkv_gate": ("attn_qkv", "attn_gate"),
        "ssm_beta_alpha": ("ssm_beta", "ssm_alpha"),
    }
    norm_offset = 1.0
    head_norm = "norm"
    defaults = Family.defaults | {"max_position_embeddings": 32768, "head_dim": 256}
    default_tokenizer = "Qwen3_5Tokenizer"
    believes_tokenizer_class = False
    default_rotary_factor = 0.25

    def __init__(self, fields: Fields, tensors: Collection[str] | None = None) -> None:
        super().__init__(fields, tensors)
        fields, default = self.fields, self.default
        self.count -= fields.integer("draft_layers", 0, least=0, most=self.count - 1)
        self.key_heads = fields.integer("linear_num_key_heads", default(16), most=1024)
        self.value_heads = fields.integer("linear_num_value_heads", default(32), most=1024)
        if self.value_heads % self.key_heads:
            problem = f"it must divide the {self.value_heads} heads of values"
            raise fields.error("linear_num_key_heads", problem)
        self.key_dim = fields.integer("linear_key_head_dim", default(128), most=4096)
        size = default(128) or fields.integer("linear_value_width") // self.value_heads
        self.value_dim = fields.integer("linear_value_head_dim", size, most=4096)

    def block(self, path: str, index: int) -> Block:
        mixer = (
            self.delta_net(f"{path}.linear_attn")
            if self.is_recurrent(path, index)
            else self.attention(f"{path}.self_attn", index)
        )
        return Block(
            path,
            (self.norm(f"{path}.input_layernorm"), mixer),
            (self.norm(f"{path}.post_attention_layernorm"), self.mlp(f"{path}.mlp", index)),
        )

    def is_recurrent(self, path: str, index: int) -> bool:
        usual = _LINEAR if (index + 1) % self.fields.integer("full_attention_interval", 4) else FULL
        kind = self.layer_type(index, usual, FULL, _LINEAR)
        return self.has(f"{path}.linear_attn.conv1d.weight", kind == _LINEAR)

    def delta_net(self, path: str) -> GatedDeltaNet:
        hidden, heads, values = (
            self.hidden_size,
            self.value_heads,
            self.value_heads * self.value_dim,
        )
        channels = 2 * self.key_heads * self.key_dim + values
        taps = self.fields.integer("linear_conv_kernel_dim", self.default(4), least=2, most=64)
        epsilon = self.fields.number("rms_norm_eps", self.usual("rms_norm_eps"))
        # These two are small, and an error in them would last.
        a, b = (Linear(f"{path}.in_proj_{n}", (heads, hidden), is_rounded=False) for n in "ab")
        return GatedDeltaNet(
            path,
            Linear(f"{path}.in_proj_qkv", (channels, hidden)),
            CausalConvolution(f"{path}.conv1d", channels, taps),
            a,
            b,
            RmsNorm(f"{path}.norm", self.value_dim, epsilon),
            Linear(f"{path}.in_proj_z", (values, hidden)),
            Linear(f"{path}.out_proj", (hidden, values)),
            heads,
            self.key_heads,
            self.key_dim,
            self.value_dim,
        )

    def attention(self, path: str, index: int) -> Attention:
        shape = 2 * self.heads * self.head_dim, self.hidden_size
        q = self.linear(f"{path}.q_proj", shape, self.fields.flag("attention_bias"))
        plain = replace(super().attention(path, index), q=q)
        return GatedAttention(**vars(plain))

    def window(self, index: int) -> int | None:
        return None

    def weight_key(self, stored: str) -> str | None:  # type: ignore[override]
        """`mtp` drafts tokens for speculative decoding."""
        return None if stored.startswith("mtp.") else super().weight_key(stored)

    def gguf_ignores(self, name: str) -> bool:
        drafts = range(self.count, self.fields.integer("num_hidden_layers"))
        return name.startswith(tuple(f"blk.{index}." for index in drafts))

    def gguf_name(self, key: str) -> str:
        name = super().gguf_name(key).replace("linear_attn.A_log", "ssm_a")
        return name.replace("linear_attn.dt_bias", "ssm_dt.bias")

    def gguf_change(self, key: str, shape: tuple[int, ...]) -> GgufChange:
        """The converter puts each key head's first head of values first, then its second."""
        heads = np.arange(self.value_heads).reshape(-1, self.key_heads).T.ravel()
        values = (heads[:, None] * self.value_dim + np.arange(self.value_dim)).ravel()
        first = 2 * self.key_heads * self.key_dim
        channels = np.concatenate([np.arange(first), first + values])
        changes = {
            "A_log": GgufChange(columns=heads, restore=lambda stored: np.log(-stored)),
            "dt_bias": GgufChange(columns=heads),
            "in_proj_a.weight": GgufChange(rows=heads),
            "in_proj_b.weight": GgufChange(rows=heads),
            "in_proj_qkv.weight": GgufChange(rows=channels),
            "conv1d.weight": GgufChange(shape[::2], rows=channels),
            "in_proj_z.weight": GgufChange(rows=values),
            "out_proj.weight": GgufChange(columns=values),
        }
        return changes.get(key.partition(".linear_attn.")[2]) or super().gguf_change(key, shape)


class Qwen35WithVision(TextOnly, Qwen35):
    model_type = "qwen3_5"
    left_out = ("model.visual.", "visual.", "vision_tower.")  # the last is MLX's name


FAMILIES = [Qwen35, Qwen35WithVision]
