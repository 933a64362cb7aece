"""How a config becomes layers. A field that changes the arithmetic is honoured or refused by name.

`Family` reads the config of a plain Llama-like model, and a family overrides what differs.
"""

import re
from collections.abc import Collection
from dataclasses import replace
from typing import Any, ClassVar, TypeVar

from tvm_qwen.models.decoder import HEAD, Layer, ModelConfig, parts
from tvm_qwen.models.fields import Fields
from tvm_qwen.models.gguf_change import UNCHANGED, GgufChange, interleaved
from tvm_qwen.models.layers import Attention, Block, Linear, RmsNorm, SwiGlu
from tvm_qwen.models.rope import GGUF_DIVISORS, Rope, read_rope, read_width

MAX_WIDTH = 1 << 21  # of the vocabulary, and of hidden and intermediate vectors
FULL, SLIDING = "full_attention", "sliding_attention"  # in `layer_types`

_OTHER_HEADS = ("ForSequenceClassification", "ForTokenClassification", "ForQuestionAnswering")
# field: (the value at which it does nothing, why another is refused)
_REFUSED: dict[str, tuple[Any, str]] = {
    "per_layer_config": ({}, "all layers must have the same sizes"),
    "is_causal": (True, "only causal attention is supported"),
    "is_encoder_decoder": (False, "only decoders are supported"),
    "add_cross_attention": (False, "only self-attention is supported"),
    "attention_chunk_size": (None, "chunked attention is not supported"),
    "dual_chunk_attention_config": ({}, "dual chunk attention is not supported"),
    "rope_interleaved": (False, "only RoPE that pairs the two halves of a head is supported"),
}
_Default = TypeVar("_Default")


class Family:
    """`fields` are config.json's, as transformers 4 or 5 spells them.

    A GGUF file's keys come under the same names, along with the names of its `tensors`.
    """

    model_type: str
    # Its `general.architecture` in GGUF, if it has one.
    architecture: str | None = None
    # By the field of config.json: the GGUF key, below the architecture.
    gguf_keys: ClassVar[dict[str, str]] = {
        "hidden_size": "embedding_length",
        "intermediate_size": "feed_forward_length",
        "num_hidden_layers": "block_count",
        "num_attention_heads": "attention.head_count",
        "num_key_value_heads": "attention.head_count_kv",
        "head_dim": "attention.key_length",
        "max_position_embeddings": "context_length",
        "rms_norm_eps": "attention.layer_norm_rms_epsilon",
        "rope_theta": "rope.freq_base",
    }
    # By a module's path within the model or within a block: its name in GGUF.
    gguf_names: ClassVar[dict[str, str]] = {
        "embed_tokens": "token_embd",
        "input_layernorm": "attn_norm",
        **{f"self_attn.{each}_proj": f"attn_{each}" for each in "qkv"},
        "self_attn.o_proj": "attn_output",
        "post_attention_layernorm": "ffn_norm",
        **{f"mlp.{each}_proj": f"ffn_{each}" for each in ("gate", "up", "down")},
        "norm": "output_norm",
        "lm_head": "output",
    }
    # By a name in GGUF: those whose rows the converter may have stacked under it.
    gguf_fused: ClassVar[dict[str, tuple[str, ...]]] = {"attn_qkv": ("attn_q", "attn_k", "attn_v")}
    # Whether llama.cpp's RoPE pairs neighbours, for which the converter reorders the rows.
    gguf_interleaves = False
    # The tensors that hold a factor for each pair of RoPE. They are given as fields.
    gguf_rope_tensors: tuple[str, ...] = (GGUF_DIVISORS,)
    # What a checkpoint's norms add to their weights. The converter adds it once and for all.
    norm_offset = 0.0
    # Where queries and keys have a norm on each head: its name, after `q_` or `k_`.
    head_norm: str | None = None
    # What `compile` tells the user about how it reads the checkpoint.
    remark: str | None = None
    # transformers' defaults, where families differ in them.
    defaults: ClassVar[dict[str, Any]] = {"max_position_embeddings": 2048, "rms_norm_eps": 1e-6}
    default_theta: float | None = None
    default_tokenizer: str | None = None
    # Whether transformers takes the class that tokenizer_config.json names, or always the default.
    believes_tokenizer_class = True
    # Of `partial_rotary_factor`, if the family has that field.
    default_rotary_factor: float | None = None

    def __init__(self, fields: Fields, tensors: Collection[str] | None = None) -> None:
        if tensors is None:
            fields = replace(fields, values=self.defaults | fields.values)
        self.fields, self.tensors = fields, tensors
        for name, (neutral, problem) in _REFUSED.items():
            fields.require_neutral(name, neutral, problem)
        # Trainers save their wrappers' names here. As in transformers, `model_type` decides.
        if any(name.endswith(_OTHER_HEADS) for name in fields.texts("architectures")):
            problem = "only a head that predicts the next token is supported"
            raise fields.error("architectures", problem)
        if "AutoModelForCausalLM" in fields.section("auto_map"):
            raise fields.error("auto_map", "a checkpoint's own code is never run")

        self.count = fields.integer("num_hidden_layers", most=1024)
        self.hidden_size = fields.integer("hidden_size", most=MAX_WIDTH)
        self.heads = fields.integer("num_attention_heads", most=1024)
        self.kv_heads = fields.integer("num_key_value_heads", self.heads, most=1024)
        if self.heads % self.kv_heads:
            raise fields.error("num_key_value_heads", f"it must divide the {self.heads} heads")
        self.head_dim = fields.integer("head_dim", self.hidden_size // self.heads, most=4096)
        if self.head_dim % 2:
            raise fields.error("head_dim", f"RoPE needs an even size, not {self.head_dim}")
        self.rotary_width = read_width(fields, self.head_dim, self.default_rotary_factor)
        self.positions = fields.integer(
            "max_position_embeddings", self.usual("max_position_embeddings")
        )

    def config(self) -> ModelConfig:
        blocks = [self.block(f"model.layers.{index}", index) for index in range(self.count)]
        # Qwen's users turn YaRN on and leave the limit as it was.
        reaches = [p.rope.reach for p in parts(blocks) if isinstance(p, Attention) and p.rope]
        return ModelConfig(
            self.fields.integer("vocab_size", most=MAX_WIDTH),
            self.hidden_size,
            max([self.positions, *reaches]),
            not self.has(HEAD, not self.fields.flag("tie_word_embeddings")),
            (*blocks, self.norm("model.norm")),
        )

    def block(self, path: str, index: int) -> Block:
        return Block(
            path,
            (self.norm(f"{path}.input_layernorm"), self.attention(f"{path}.self_attn", index)),
            (self.norm(f"{path}.post_attention_layernorm"), self.mlp(f"{path}.mlp", index)),
        )

    def attention(self, path: str, index: int) -> Attention:
        hidden, size, bias = self.hidden_size, self.head_dim, self.fields.flag("attention_bias")
        sizes = {"q": self.heads * size, "k": self.kv_heads * size, "v": self.kv_heads * size}
        q, k, v = (self.linear(f"{path}.{n}_proj", (sizes[n], hidden), bias) for n in "qkv")
        o = self.linear(f"{path}.o_proj", (hidden, sizes["q"]), bias)
        settings = self.heads, self.kv_heads, size, size**-0.5, self.rope(index), self.window(index)
        q_norm, k_norm = (
            self.norm(f"{path}.{n}_{self.head_norm}", size) if self.head_norm else None
            for n in "qk"
        )
        return Attention(path, q, k, v, q_norm, k_norm, o, *settings)

    def rope(self, index: int) -> Rope | None:
        theta = self.default(self.default_theta)
        return read_rope(self.fields, self.rotary_width, self.positions, theta)

    def window(self, index: int) -> int | None:
        self.fields.require_neutral("sliding_window", None, "this family has no sliding window")
        self.layer_type(index, FULL)
        return None

    def mlp(self, path: str, index: int) -> Layer:
        return self.swiglu(path, self.fields.integer("intermediate_size", most=MAX_WIDTH))

    def swiglu(self, path: str, width: int, *stack: int) -> SwiGlu:
        self.fields.choice("hidden_act", ("silu", "swish"), "silu")
        hidden, bias = self.hidden_size, self.fields.flag("mlp_bias")
        shapes = {"gate": (width, hidden), "up": (width, hidden), "down": (hidden, width)}
        return SwiGlu(
            path, *(self.linear(f"{path}.{n}_proj", stack + shapes[n], bias) for n in shapes)
        )

    def linear(self, path: str, shape: tuple[int, ...], has_bias: bool) -> Linear:
        return Linear(path, shape, len(shape) == 2 and self.has(f"{path}.bias", has_bias))

    def norm(self, path: str, width: int | None = None) -> Layer:
        epsilon = self.fields.number("rms_norm_eps", self.usual("rms_norm_eps"))
        offset = self.default(self.norm_offset) or 0
        return RmsNorm(path, width or self.hidden_size, epsilon, offset)

    def tokenizer_class(self, named: str | None) -> str | None:
        """The class that transformers takes, given the one that tokenizer_config.json names."""
        return named if named and self.believes_tokenizer_class else self.default_tokenizer

    def layer_type(self, index: int, default: str, *others: str) -> str:
        kinds = self.fields.get("layer_types", [default] * self.count)
        if not (isinstance(kinds, list) and len(kinds) == self.count):
            raise self.fields.error("layer_types", f"it must list all {self.count} layers")
        if kinds[index] not in (default, *others):
            allowed = " or ".join(dict.fromkeys((default, *others)))
            raise self.fields.error("layer_types", f"layer {index} must have {allowed}")
        return str(kinds[index])

    def layer_flag(self, name: str, index: int) -> bool:
        """From a field that has a truth value for each layer."""
        flags = self.fields.get(name)
        if not (isinstance(flags, list) and len(flags) >= self.count and flags[index] in (0, 1)):
            raise self.fields.error(name, f"it must list 0 or 1 for all {self.count} layers")
        return bool(flags[index])

    def default(self, value: _Default) -> _Default | None:
        """transformers' default for a field, which a GGUF file does not have."""
        return value if self.tensors is None else None

    def usual(self, name: str) -> Any:
        """For a field that is null, where null has no meaning of its own."""
        return self.default(self.defaults[name])

    def has(self, key: str, by_config: bool) -> bool:
        """Whether the model has that weight. GGUF has no keys for this: its tensors tell."""
        return by_config if self.tensors is None else self.gguf_name(key) in self.tensors

    def gguf_name(self, key: str) -> str:
        module, _, kind = re.sub(r"^model\.(layers\.\d+\.)?", "", key).rpartition(".")
        block = f"blk.{key.split('.')[2]}." if key.startswith("model.layers.") else ""
        return f"{block}{self.gguf_names.get(module, module)}.{kind}"

    def gguf_ignores(self, name: str) -> bool:
        """Whether a tensor of the file has no part in predicting the next token."""
        return False

    def gguf_change(self, key: str, shape: tuple[int, ...]) -> GgufChange:
        """What the converter did to the weight that a checkpoint has in that shape."""
        is_rotated = ".q_proj." in key or ".k_proj." in key
        is_changed = is_rotated and self.gguf_interleaves
        return interleaved(shape[0], self.head_dim) if is_changed else UNCHANGED

    @staticmethod
    def weight_key(stored: str) -> str | None:
        """The key of a checkpoint's tensor, or None to leave it out."""
        # Older checkpoints hold RoPE's frequencies, and a base model's keys have no `model.`.
        if stored.endswith("rotary_emb.inv_freq"):
            return None
        is_bare = stored.startswith(("embed_tokens.", "layers.", "norm."))
        return f"model.{stored}" if is_bare else stored
