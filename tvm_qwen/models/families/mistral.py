"""Mistral: Llama with a sliding window. llama.cpp's converter writes it as Llama, with none."""

from tvm_qwen.models.family import FULL, SLIDING, Family
from tvm_qwen.models.layers import Linear


class Mistral(Family):
    model_type = "mistral"
    defaults = Family.defaults | {
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    }
    believes_tokenizer_class = False

    def window(self, index: int) -> int | None:
        usual = SLIDING if "sliding_window" in self.fields else FULL
        is_sliding = self.layer_type(index, usual, FULL) == SLIDING
        return self.fields.integer("sliding_window") if is_sliding else None

    def linear(self, path: str, shape: tuple[int, ...], has_bias: bool) -> Linear:
        for name in ("attention_bias", "mlp_bias"):
            self.fields.require_neutral(name, False, "this family has no biases")
        return super().linear(path, shape, has_bias)


class Ministral(Mistral):
    """What transformers calls a Mistral that has `layer_types`."""

    model_type = "ministral"


FAMILIES = [Mistral, Ministral]
