"""LFM2, in which most layers have a short gated convolution in place of attention."""

from collections.abc import Collection
from dataclasses import dataclass, replace

import numpy as np

from tvm_qwen.models.convolution import CausalConvolution
from tvm_qwen.models.decoder import Builder, Layer, NumpyModel, Value
from tvm_qwen.models.family import FULL, MAX_WIDTH, Family
from tvm_qwen.models.fields import Fields
from tvm_qwen.models.gguf_change import GgufChange
from tvm_qwen.models.layers import Attention, Block, Linear, RmsNorm, SwiGlu
from tvm_qwen.system.arrays import Array

_CONV, _KV_HEADS = "conv", "num_key_value_heads"
_MAX_TAPS = 64


@dataclass(frozen=True)
class GatedConvolution(Layer):
    """`into` gives three parts: a gate before the convolution, one after it, and its input."""

    into: Linear
    convolution: CausalConvolution
    out: Linear

    def build(self, graph: Builder, x: Value) -> Value:
        parts, width = graph.run(x, self.into), self.convolution.channels
        before, after, x = (
            graph.apply("slice", parts, axis=1, start=n * width, count=width) for n in range(3)
        )
        mixed = graph.run(graph.apply("multiply", before, x), self.convolution)
        gated = graph.label(graph.apply("multiply", after, mixed), f"{self.path}.gated")
        return graph.run(gated, self.out)

    def reference(self, model: NumpyModel, x: Array) -> Array:
        before, after, x = np.split(model.run(x, self.into), 3, axis=1)
        gated = model.output(f"{self.path}.gated", after * model.run(before * x, self.convolution))
        return model.run(gated, self.out)


class Lfm2(Family):
    model_type = architecture = "lfm2"
    head_norm = "layernorm"
    gguf_keys = Family.gguf_keys | {
        "norm_eps": Family.gguf_keys["rms_norm_eps"],
        "conv_L_cache": "shortconv.l_cache",
    }
    gguf_names = Family.gguf_names | {
        "embedding_norm": "token_embd_norm",
        "operator_norm": "attn_norm",
        "self_attn.out_proj": "attn_output",
        **{f"self_attn.{n}_layernorm": f"attn_{n}_norm" for n in "qk"},
        **{f"conv.{part}": f"shortconv.{part}" for part in ("in_proj", "conv", "out_proj")},
        "feed_forward.w1": "ffn_gate",
        "feed_forward.w3": "ffn_up",
        "feed_forward.w2": "ffn_down",
    }
    defaults = Family.defaults | {
        _KV_HEADS: 8,
        "max_position_embeddings": 128_000,
        "tie_word_embeddings": True,
        "norm_eps": 1e-5,
        "conv_L_cache": 3,
        "block_auto_adjust_ff_dim": True,
        "block_ffn_dim_multiplier": 1,
    }
    default_theta = 1e6

    def __init__(self, fields: Fields, tensors: Collection[str] | None = None) -> None:
        if tensors is not None and isinstance(fields.get(_KV_HEADS), list):
            # GGUF has a count for each layer, which is 0 for a convolution.
            counts = set(fields.integers(_KV_HEADS)) - {0}
            if len(counts) > 1:
                raise fields.error(_KV_HEADS, "all attention layers must have the same sizes")
            fields.values[_KV_HEADS] = max(counts, default=1)
        if "tie_embedding" in fields:
            fields.values["tie_word_embeddings"] = fields.flag("tie_embedding")
        super().__init__(fields, tensors)

    def block(self, path: str, index: int) -> Block:
        name = "full_attn_idxs"
        listed = name not in self.fields or index in self.fields.integers(name)
        kind = self.layer_type(index, FULL if listed else _CONV, FULL, _CONV)
        if self.has(f"{path}.conv.conv.weight", kind == _CONV):
            mixer: Layer = self.convolution(f"{path}.conv")
        else:
            mixer = self.attention(f"{path}.self_attn", index)
        return Block(
            path,
            (self.norm(f"{path}.operator_norm"), mixer),
            (self.norm(f"{path}.ffn_norm"), self.mlp(f"{path}.feed_forward", index)),
        )

    def convolution(self, path: str) -> GatedConvolution:
        hidden, bias = self.hidden_size, self.fields.flag("conv_bias")
        taps = self.fields.integer("conv_L_cache", least=2, most=_MAX_TAPS)
        return GatedConvolution(
            path,
            self.linear(f"{path}.in_proj", (3 * hidden, hidden), bias),
            CausalConvolution(f"{path}.conv", hidden, taps, self.has(f"{path}.conv.bias", bias)),
            self.linear(f"{path}.out_proj", (hidden, hidden), bias),
        )

    def attention(self, path: str, index: int) -> Attention:
        out = Linear(f"{path}.out_proj", (self.hidden_size, self.heads * self.head_dim))
        return replace(super().attention(path, index), o=out)

    def mlp(self, path: str, index: int) -> Layer:
        hidden, width = self.hidden_size, self.mlp_width()
        shapes = {"w1": (width, hidden), "w3": (width, hidden), "w2": (hidden, width)}
        return SwiGlu(path, *(Linear(f"{path}.{name}", shapes[name]) for name in shapes))

    def mlp_width(self) -> int:
        """A checkpoint may give that of an MLP with no gate and as many weights."""
        fields = self.fields
        name = "block_ff_dim" if "block_ff_dim" in fields else "intermediate_size"
        width = fields.integer(name, least=2, most=MAX_WIDTH)
        if not fields.flag("block_auto_adjust_ff_dim"):
            return width
        width = 2 * width // 3
        if "block_ffn_dim_multiplier" not in fields:
            return width
        width = int(width * fields.number("block_ffn_dim_multiplier", most=MAX_WIDTH // width))
        step = fields.integer("block_multiple_of", 256, most=MAX_WIDTH)
        return max(1, -(-width // step)) * step

    def norm(self, path: str, width: int | None = None) -> Layer:
        epsilon = self.fields.number("norm_eps")
        path = "model.embedding_norm" if path == "model.norm" else path
        return RmsNorm(path, width or self.hidden_size, epsilon)

    def gguf_change(self, key: str, shape: tuple[int, ...]) -> GgufChange:
        is_squeezed = key.endswith(".conv.conv.weight")
        return GgufChange(shape=shape[::2]) if is_squeezed else super().gguf_change(key, shape)

    @staticmethod
    def weight_key(stored: str) -> str | None:
        is_bare = stored.startswith("embedding_norm.")
        return f"model.{stored}" if is_bare else Family.weight_key(stored)


FAMILIES = [Lfm2]
