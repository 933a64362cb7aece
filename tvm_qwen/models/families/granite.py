"""IBM's dense Granite: Llama with four multipliers."""

from collections.abc import Collection
from dataclasses import replace

from tvm_qwen.models.decoder import Layer, ModelConfig
from tvm_qwen.models.family import FULL, MAX_WIDTH, Family
from tvm_qwen.models.fields import Fields
from tvm_qwen.models.layers import Attention, Block, FusedSwiGlu, Linear, Scale
from tvm_qwen.models.rope import Rope


class Granite(Family):
    model_type = "granite"
    architecture: str | None = "granite"
    gguf_keys = Family.gguf_keys | {
        "embedding_multiplier": "embedding_scale",
        "attention_multiplier": "attention.scale",
        "residual_multiplier": "residual_scale",
        "logits_scaling": "logit_scale",
    }
    gguf_interleaves = True
    defaults = Family.defaults | {"attention_multiplier": 1}
    believes_tokenizer_class = False

    def __init__(self, fields: Fields, tensors: Collection[str] | None = None) -> None:
        # Granite 4's GGUF files give that number once for each layer.
        counts = fields.get(name := "num_key_value_heads")
        if isinstance(counts, list) and counts and counts.count(counts[0]) == len(counts):
            fields.values[name] = counts[0]
        super().__init__(fields, tensors)

    def config(self) -> ModelConfig:
        config = super().config()
        first = Scale("model.embed_tokens.scaled", self.fields.number("embedding_multiplier", 1))
        last = Scale("lm_head.scaled", 1 / self.fields.number("logits_scaling", 1))
        return replace(config, layers=(first, *config.layers), after_head=(last,))

    def block(self, path: str, index: int) -> Block:
        block, factor = super().block(path, index), self.fields.number("residual_multiplier", 1)
        return Block(
            path,
            (*block.attention, Scale(f"{path}.self_attn.scaled", factor)),
            (*block.mlp, Scale(f"{path}.mlp.scaled", factor)),
        )

    def attention(self, path: str, index: int) -> Attention:
        attention = super().attention(path, index)
        return replace(attention, scale=self.fields.number("attention_multiplier", attention.scale))

    def rope(self, index: int) -> Rope | None:
        """llama.cpp borrows that key as a switch for Granite's RoPE."""
        return super().rope(index) if self.fields.flag("rope.scaling.finetuned", True) else None


class Granite4(Granite):
    """The models that are saved as hybrid mixtures, but have neither Mamba layers nor experts."""

    model_type, architecture = "granitemoehybrid", None  # the converter writes a plain Granite
    defaults = Granite.defaults | {"num_local_experts": 8, "shared_intermediate_size": 1024}

    def config(self) -> ModelConfig:
        self.fields.require_neutral("num_local_experts", 0, "only dense Granite is supported")
        if "layer_types" not in self.fields:
            raise self.fields.error("layer_types", "Mamba layers, the default, are not supported")
        return super().config()

    def window(self, index: int) -> int | None:
        self.layer_type(index, FULL, "attention")
        return None

    def rope(self, index: int) -> Rope | None:
        has_rope = self.fields.choice("position_embedding_type", ("rope", "nope"), "nope") == "rope"
        return super().rope(index) if has_rope else None

    def mlp(self, path: str, index: int) -> Layer:
        width = self.fields.integer("shared_intermediate_size", most=MAX_WIDTH)
        self.fields.choice("hidden_act", ("silu", "swish"), "silu")
        path = f"{path.removesuffix('mlp')}shared_mlp"
        fused = Linear(f"{path}.input_linear", (2 * width, self.hidden_size))
        return FusedSwiGlu(path, fused, Linear(f"{path}.output_linear", (self.hidden_size, width)))


FAMILIES = [Granite, Granite4]
