"""Adds Ai2's first OLMo, which is Llama with a norm that centres its input and has no weights.

tvm-qwen validate tests/data/olmo --plugin examples/olmo_family.py --per-layer
"""

from dataclasses import dataclass

import numpy as np

from tvm_qwen.models.decoder import Builder, Layer, NumpyModel, Value
from tvm_qwen.models.family import Family
from tvm_qwen.models.layers import Attention
from tvm_qwen.system.arrays import Array


@dataclass(frozen=True)
class LayerNorm(Layer):
    """A layer says what it computes twice: for the compiler, and for the reference."""

    epsilon: float

    def build(self, graph: Builder, x: Value) -> Value:
        mean = graph.apply("reduce", x, how="mean")
        return graph.apply("rms_norm", graph.apply("subtract", x, mean), epsilon=self.epsilon)

    def reference(self, model: NumpyModel, x: Array) -> Array:
        spread = np.sqrt(x.var(axis=-1, keepdims=True) + self.epsilon)
        return np.asarray((x - x.mean(axis=-1, keepdims=True)) / spread)


class Olmo(Family):
    model_type = architecture = "olmo"
    gguf_keys = Family.gguf_keys | {"clip_qkv": "attention.clamp_kqv"}
    gguf_interleaves = True

    def norm(self, path: str, width: int | None = None) -> Layer:
        return LayerNorm(path, epsilon=1e-5)

    def attention(self, path: str, index: int) -> Attention:
        # A field that would change the arithmetic is honoured or refused, and never ignored.
        self.fields.require_neutral("clip_qkv", None, "this example does not clip")
        return super().attention(path, index)


FAMILIES = [Olmo]
