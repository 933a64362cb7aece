"""Gated DeltaNet: attention that keeps one matrix for each head, however long the text."""

from dataclasses import dataclass

import numpy as np

from tvm_qwen.models.decoder import Builder, Layer, NumpyModel, Shapes, Value
from tvm_qwen.models.layers import sigmoid, silu, split
from tvm_qwen.system.arrays import Array

_EPSILON = 1e-6  # under the root that brings queries and keys to unit length


@dataclass(frozen=True)
class GatedDeltaNet(Layer):
    qkv: Layer
    convolution: Layer
    # For each head: how fast it forgets, and how much of a new value it takes.
    a: Layer
    b: Layer
    norm: Layer
    gate: Layer
    o: Layer
    heads: int
    key_heads: int
    key_dim: int
    value_dim: int

    def weights(self) -> Shapes:
        return {f"{self.path}.{name}": (self.heads,) for name in ("A_log", "dt_bias")}

    def build(self, graph: Builder, x: Value) -> Value:
        apply, (a_log, bias) = graph.apply, map(graph.weight, self.weights())
        qkv = apply("swiglu", graph.run(x, self.qkv, self.convolution), 1)
        keys = self.key_heads * self.key_dim
        q, k, v = split(graph, qkv, 1, keys, keys, self.heads * self.value_dim)
        q, k = (graph.reshape(each, self.key_heads, self.key_dim) for each in (q, k))
        v = graph.reshape(v, self.heads, self.value_dim)
        step = apply("softplus", apply("add", graph.run(x, self.a), bias))
        odds = apply("expm1", apply("multiply", step, apply("exp", a_log)))
        beta = apply("sigmoid", graph.run(x, self.b))
        state = self.heads, self.key_dim, self.value_dim
        mixed = graph.recur("delta_rule", state, q, k, v, odds, beta, epsilon=_EPSILON)
        normed = graph.run(graph.label(mixed, f"{self.path}.mixed"), self.norm)
        normed = graph.reshape(normed, self.heads * self.value_dim)
        gated = apply("swiglu", graph.run(x, self.gate), normed)
        return graph.run(graph.label(gated, f"{self.path}.gated"), self.o)

    def reference(self, model: NumpyModel, x: Array) -> Array:
        n, keys = len(x), self.key_heads * self.key_dim
        q, k, v = np.split(silu(model.run(x, self.qkv, self.convolution)), [keys, 2 * keys], axis=1)
        q, k = (
            _unit(each.reshape(n, self.key_heads, -1)).repeat(self.heads // self.key_heads, axis=1)
            for each in (q, k)
        )
        a_log, bias = (model.weight(key).astype(np.float64) for key in self.weights())
        decay = np.exp(-np.exp(a_log) * np.logaddexp(0, model.run(x, self.a) + bias))
        operands = q, k, v.reshape(n, self.heads, -1), decay, sigmoid(model.run(x, self.b))
        mixed = np.empty((n, self.heads, self.value_dim))
        for rows in model.texts:
            mixed[rows] = delta_rule(*(each[rows] for each in operands))
        normed = model.run(model.output(f"{self.path}.mixed", mixed), self.norm).reshape(n, -1)
        gated = model.output(f"{self.path}.gated", normed * silu(model.run(x, self.gate)))
        return model.run(gated, self.o)


def delta_rule(q: Array, k: Array, v: Array, decay: Array, beta: Array) -> Array:
    """For one text. Each operand begins with [positions, heads]."""
    memory, mixed = np.zeros((*k.shape[1:], v.shape[-1])), np.empty(v.shape)
    for t in range(len(v)):
        memory *= decay[t, :, None, None]
        error = v[t] - np.vecmat(k[t], memory)
        memory += k[t, :, :, None] * (beta[t, :, None] * error)[:, None]
        mixed[t] = np.vecmat(q[t], memory)
    return np.asarray(mixed / np.sqrt(k.shape[-1]))


def _unit(x: Array) -> Array:
    return np.asarray(x / np.sqrt(np.sum(x * x, axis=-1, keepdims=True) + _EPSILON))
