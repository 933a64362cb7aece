"""Phi-3, Phi-3.5 and Phi-4, which fuse their projections, and may have LongRoPE.

A fused matrix stays whole, so that it may be quantised or adapted like any other.
"""

import math
from collections.abc import Collection
from dataclasses import dataclass, replace

from tvm_qwen.models.decoder import Builder, Layer, NumpyModel, Value
from tvm_qwen.models.family import MAX_WIDTH, Family
from tvm_qwen.models.fields import Fields
from tvm_qwen.models.layers import Attention, Block, FusedSwiGlu, Linear
from tvm_qwen.models.rope import GGUF_GAIN, LongRope, Rope, read_theta, scaling_fields
from tvm_qwen.system.arrays import Array

# Microsoft's checkpoints still name the code that transformers has since taken in.
_ADOPTED_CODE = "modeling_phi3.Phi3ForCausalLM"
# Early checkpoints call LongRoPE by the last two names.
_ROPE_TYPES = ("default", "longrope", "su", "yarn")
_ORIGINAL_LENGTH = "original_max_position_embeddings"


@dataclass(frozen=True)
class Columns(Layer):
    """One projection's share of what a fused one gives."""

    start: int
    count: int

    def build(self, graph: Builder, x: Value) -> Value:
        return graph.apply("slice", x, axis=1, start=self.start, count=self.count)

    def reference(self, model: NumpyModel, x: Array) -> Array:
        return x[:, self.start : self.start + self.count]


class Phi3(Family):
    model_type = architecture = "phi3"
    gguf_keys = Family.gguf_keys | {
        "sliding_window": "attention.sliding_window",
        _ORIGINAL_LENGTH: "rope.scaling.original_context_length",
    }
    gguf_names = Family.gguf_names | {
        "self_attn.qkv_proj": "attn_qkv",
        "mlp.gate_up_proj": "ffn_up",
    }
    gguf_rope_tensors = ("rope_factors_short.weight", "rope_factors_long.weight")
    defaults = Family.defaults | {"max_position_embeddings": 4096, "rms_norm_eps": 1e-5}
    default_rotary_factor = 1.0

    def __init__(self, fields: Fields, tensors: Collection[str] | None = None) -> None:
        if str(fields.section("auto_map").get("AutoModelForCausalLM")).endswith(_ADOPTED_CODE):
            fields = replace(fields, values=fields.values | {"auto_map": None})
        super().__init__(fields, tensors)

    def block(self, path: str, index: int) -> Block:
        block, rows = super().block(path, index), (self.heads + 2 * self.kv_heads) * self.head_dim
        fused = self.linear(f"{path}.self_attn.qkv_proj", (rows, self.hidden_size), False)
        norm, attention = block.attention
        return replace(block, attention=(norm, fused, attention))

    def attention(self, path: str, index: int) -> Attention:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        return replace(
            super().attention(path, index),
            q=Columns(f"{path}.q_proj", 0, queries),
            k=Columns(f"{path}.k_proj", queries, keys),
            v=Columns(f"{path}.v_proj", queries + keys, keys),
        )

    def mlp(self, path: str, index: int) -> Layer:
        plain = self.swiglu(path, width := self.fields.integer("intermediate_size", most=MAX_WIDTH))
        fused = self.linear(f"{path}.gate_up_proj", (2 * width, self.hidden_size), False)
        return FusedSwiGlu(path, fused, plain.down)

    def linear(self, path: str, shape: tuple[int, ...], has_bias: bool) -> Linear:
        """transformers gives it no biases, whatever the config says."""
        return super().linear(path, shape, False)

    def tokenizer_class(self, named: str | None) -> str | None:
        """Phi-3 names Llama's, but transformers keeps the spaces as its tokenizer.json has them."""
        return None if str(named).startswith("LlamaTokenizer") else named

    def window(self, index: int) -> int | None:
        size = self.fields.integer("sliding_window", 0, least=0)
        return size if 0 < size < self.positions else None

    def rope(self, index: int) -> Rope | None:
        config, scaling = self.fields, scaling_fields(self.fields)
        if any(name in config for name in self.gguf_rope_tensors):
            long_rope = self._long_rope(config, *self.gguf_rope_tensors)
            return Rope(
                self.rotary_width, read_theta(config), long_rope, config.number(GGUF_GAIN, 1)
            )
        name = "rope_type" if "rope_type" in scaling else "type"
        if self.tensors is not None or scaling.choice(name, _ROPE_TYPES, "default") == "default":
            return super().rope(index)
        long_rope = self._long_rope(scaling, "short_factor", "long_factor")
        stretch = max(1, scaling.number("factor", self.positions / long_rope.original_length))
        usual = math.sqrt(1 + math.log(stretch) / math.log(long_rope.original_length))
        gain = scaling.number("attention_factor", usual)
        return Rope(self.rotary_width, read_theta(config), long_rope, gain)

    def _long_rope(self, place: Fields, short: str, long: str) -> LongRope:
        pairs = self.rotary_width // 2
        for name in (short, long):
            factors = place.numbers(name)
            if len(factors) != pairs or not all(0 < each < math.inf for each in factors):
                raise place.error(name, f"it must be {pairs} numbers above 0")
        # As in transformers, even the default overrules a length that stands among the factors.
        original = self.fields.integer(_ORIGINAL_LENGTH, self.default(4096), least=2)
        return LongRope(place.numbers(short), place.numbers(long), original)


FAMILIES = [Phi3]
