"""A model of the Qwen3 family, as far as its arithmetic goes."""

from dataclasses import dataclass

from tvm_qwen.reference.rope import Rope


@dataclass(frozen=True)
class LayerConfig:
    window: int | None
    """How many positions a query sees, its own included. None is all that came before."""
    sparse: bool
    """Whether the MLP is a mixture of experts."""


@dataclass(frozen=True)
class MoeConfig:
    experts: int
    experts_per_token: int
    intermediate_size: int
    norm_topk_prob: bool
    """Whether the chosen experts' probabilities are scaled to sum to 1."""


@dataclass(frozen=True)
class ModelConfig:
    """All that the arithmetic of a Qwen3, Qwen3-MoE, Qwen2 or Llama model depends on."""

    model_type: str
    vocab_size: int
    hidden_size: int
    intermediate_size: int
    heads: int
    kv_heads: int
    head_dim: int
    layers: tuple[LayerConfig, ...]
    max_positions: int
    rms_norm_eps: float
    rope: Rope
    qk_norm: bool
    qkv_bias: bool
    o_bias: bool
    mlp_bias: bool
    tied: bool
    moe: MoeConfig | None

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every weight, by transformers' key. Experts are stacked, and a tied head is absent."""
        hidden = self.hidden_size
        shapes: dict[str, tuple[int, ...]] = {}

        def linear(module: str, *shape: int, bias: bool = False) -> None:
            shapes[f"{module}.weight"] = shape
            if bias:
                shapes[f"{module}.bias"] = shape[:-1]

        def swiglu(module: str, width: int, *stack: int) -> None:
            linear(f"{module}.gate_proj", *stack, width, hidden, bias=self.mlp_bias)
            linear(f"{module}.up_proj", *stack, width, hidden, bias=self.mlp_bias)
            linear(f"{module}.down_proj", *stack, hidden, width, bias=self.mlp_bias)

        shapes["model.embed_tokens.weight"] = (self.vocab_size, hidden)
        for index, layer in enumerate(self.layers):
            path = f"model.layers.{index}"
            attention = f"{path}.self_attn"
            shapes[f"{path}.input_layernorm.weight"] = (hidden,)
            for name, heads in {"q": self.heads, "k": self.kv_heads, "v": self.kv_heads}.items():
                linear(
                    f"{attention}.{name}_proj", heads * self.head_dim, hidden, bias=self.qkv_bias
                )
            if self.qk_norm:
                shapes[f"{attention}.q_norm.weight"] = (self.head_dim,)
                shapes[f"{attention}.k_norm.weight"] = (self.head_dim,)
            linear(f"{attention}.o_proj", hidden, self.heads * self.head_dim, bias=self.o_bias)
            shapes[f"{path}.post_attention_layernorm.weight"] = (hidden,)
            if self.moe and layer.sparse:
                linear(f"{path}.mlp.gate", self.moe.experts, hidden)
                swiglu(f"{path}.mlp.experts", self.moe.intermediate_size, self.moe.experts)
            else:
                swiglu(f"{path}.mlp", self.intermediate_size)
        shapes["model.norm.weight"] = (hidden,)
        if not self.tied:
            linear("lm_head", self.vocab_size, hidden)
        return shapes
