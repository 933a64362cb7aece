"""Qwen2, with biases before attention; Qwen3, with norms there; and Qwen3's mixture of experts."""

from tvm_qwen.models.decoder import Layer
from tvm_qwen.models.family import FULL, MAX_WIDTH, SLIDING, Family
from tvm_qwen.models.layers import Experts, Linear

_MAX_EXPERTS = 1 << 16  # in all layers together


class Qwen(Family):
    defaults = Family.defaults | {"max_position_embeddings": 32768}
    default_tokenizer = "Qwen2Tokenizer"

    def window(self, index: int) -> int | None:
        if not (size := self.window_size()):
            self.layer_type(index, FULL)
            return None
        first = self.fields.integer("max_window_layers", 28, least=0)
        kind = self.layer_type(index, SLIDING if index >= first else FULL, FULL, SLIDING)
        return size if kind == SLIDING else None

    def window_size(self) -> int | None:
        is_null = self.fields.values.get("sliding_window", 4096) is None
        is_on = self.fields.flag("use_sliding_window") and not is_null
        return self.fields.integer("sliding_window", 4096) if is_on else None

    def linear(self, path: str, shape: tuple[int, ...], has_bias: bool) -> Linear:
        self.fields.require_neutral("mlp_bias", False, "this family has no biases in its MLP")
        return super().linear(path, shape, has_bias)


class Qwen2(Qwen):
    model_type = architecture = "qwen2"
    believes_tokenizer_class = False

    def linear(self, path: str, shape: tuple[int, ...], has_bias: bool) -> Linear:
        return super().linear(path, shape, path.endswith((".q_proj", ".k_proj", ".v_proj")))


class Qwen3(Qwen):
    model_type = architecture = "qwen3"
    gguf_names = Qwen.gguf_names | {f"self_attn.{n}_norm": f"attn_{n}_norm" for n in "qk"}
    defaults = Qwen.defaults | {"head_dim": 128}
    head_norm = "norm"


class Qwen3Moe(Qwen3):
    model_type, architecture = "qwen3_moe", "qwen3moe"
    gguf_keys = Qwen3.gguf_keys | {
        "num_experts": "expert_count",
        "num_experts_per_tok": "expert_used_count",
        "moe_intermediate_size": "expert_feed_forward_length",
        "norm_topk_prob": "expert_weights_norm",
    }
    gguf_names = Qwen3.gguf_names | {
        "mlp.gate": "ffn_gate_inp",
        **{f"mlp.experts.{each}_proj": f"ffn_{each}_exps" for each in ("gate", "up", "down")},
    }
    defaults = Qwen.defaults

    def window(self, index: int) -> int | None:
        self.layer_type(index, SLIDING if self.window_size() else FULL)
        return self.window_size()

    def mlp(self, path: str, index: int) -> Layer:
        fields, name = self.fields, self.fields.spelling("num_experts", "num_local_experts")
        count = fields.integer(name, self.default(128), least=0, most=_MAX_EXPERTS // self.count)
        step, dense = fields.integer("decoder_sparse_step", 1), fields.integers("mlp_only_layers")
        if not count or self.has(
            f"{path}.up_proj.weight", index in dense or (index + 1) % step > 0
        ):
            return super().mlp(path, index)
        used = fields.integer("num_experts_per_tok", self.default(8), most=count)
        width = self.default(768) or fields.integer("intermediate_size") // used
        width = fields.integer("moe_intermediate_size", width, most=MAX_WIDTH)
        router = Linear(f"{path}.gate", (count, self.hidden_size), is_rounded=False)
        normalize = fields.flag("norm_topk_prob", self.tensors is not None)
        return Experts(path, router, self.swiglu(f"{path}.experts", width, count), used, normalize)


FAMILIES = [Qwen3, Qwen3Moe, Qwen2]
