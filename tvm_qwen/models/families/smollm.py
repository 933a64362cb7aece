"""SmolLM3: Llama with no RoPE in every fourth layer. Earlier SmolLMs are saved as Llama."""

from tvm_qwen.models.family import FULL, SLIDING, Family
from tvm_qwen.models.rope import Rope


class SmolLm3(Family):
    model_type = architecture = "smollm3"
    gguf_keys = Family.gguf_keys | {"no_rope_layers": "attention.rope_pattern"}
    gguf_interleaves = True
    defaults = Family.defaults | {
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "tie_word_embeddings": True,
    }
    default_theta = 2e6

    def rope(self, index: int) -> Rope | None:
        return super().rope(index) if self.has_rope(index) else None

    def window(self, index: int) -> int | None:
        if not (self.fields.flag("use_sliding_window") and "sliding_window" in self.fields):
            self.layer_type(index, FULL)
            return None
        kind = self.layer_type(index, FULL if self.has_rope(index) else SLIDING, FULL, SLIDING)
        return self.fields.integer("sliding_window") if kind == SLIDING else None

    def has_rope(self, index: int) -> bool:
        if "no_rope_layers" in self.fields:  # for all its name, 1 is a layer with RoPE
            return self.layer_flag("no_rope_layers", index)
        return (index + 1) % self.fields.integer("no_rope_layer_interval", 4) > 0


FAMILIES = [SmolLm3]
