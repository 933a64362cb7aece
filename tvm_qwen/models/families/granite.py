"""IBM's dense Granite: Llama with four multipliers."""

from dataclasses import replace

from tvm_qwen.models.decoder import ModelConfig
from tvm_qwen.models.family import Family
from tvm_qwen.models.layers import Attention, Block, Scale
from tvm_qwen.models.rope import Rope


class Granite(Family):
    model_type = architecture = "granite"
    gguf_keys = Family.gguf_keys | {
        "embedding_multiplier": "embedding_scale",
        "attention_multiplier": "attention.scale",
        "residual_multiplier": "residual_scale",
        "logits_scaling": "logit_scale",
    }
    gguf_interleaves = True
    defaults = Family.defaults | {"attention_multiplier": 1}
    believes_tokenizer_class = False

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


FAMILIES = [Granite]
