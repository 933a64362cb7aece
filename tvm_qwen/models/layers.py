"""The layers that families share. A test pins their references to transformers' outputs."""

from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from tvm_qwen.models.decoder import Builder, Layer, NumpyModel, Shapes, Value
from tvm_qwen.models.matrix import Matrix, rows_name
from tvm_qwen.models.rope import Rope
from tvm_qwen.system.arrays import Array


@dataclass(frozen=True)
class Linear(Layer):
    shape: tuple[int, ...]
    """[outputs, inputs], after the number of any experts."""
    has_bias: bool = False
    is_rounded: bool = True
    """Whether a mode such as `int8` applies to it."""

    @property
    def key(self) -> str:
        return f"{self.path}.weight"

    def weights(self) -> Shapes:
        bias = {f"{self.path}.bias": self.shape[:-1]} if self.has_bias else {}
        return {self.key: self.shape} | bias

    def build(self, graph: Builder, x: Value) -> Value:
        role = "general" if self.is_rounded else "router"
        y = graph.apply("matmul", x, graph.matrix(self.key), role=role)
        return graph.apply("add", y, graph.weight(f"{self.path}.bias")) if self.has_bias else y

    def reference(self, model: NumpyModel, x: Array) -> Array:
        matrix = model.matrix(self.key) if self.is_rounded else Matrix(model.weight(self.key))
        y = matrix.project(x)
        return y + model.weight(f"{self.path}.bias") if self.has_bias else y


@dataclass(frozen=True)
class RmsNorm(Layer):
    width: int
    epsilon: float
    offset: float = 0
    """Is added to the weights."""

    def weights(self) -> Shapes:
        return {f"{self.path}.weight": (self.width,)}

    def build(self, graph: Builder, x: Value) -> Value:
        normed = graph.apply("rms_norm", x, epsilon=self.epsilon)
        weight = graph.weight(f"{self.path}.weight")
        gain = graph.apply("add", weight, self.offset) if self.offset else weight
        return graph.apply("multiply", normed, gain)

    def reference(self, model: NumpyModel, x: Array) -> Array:
        rms = np.sqrt(np.mean(x * x, axis=-1, keepdims=True) + self.epsilon)
        return np.asarray(x / rms * (model.weight(f"{self.path}.weight") + self.offset))


@dataclass(frozen=True)
class Scale(Layer):
    factor: float

    def build(self, graph: Builder, x: Value) -> Value:
        return graph.apply("multiply", x, self.factor)

    def reference(self, model: NumpyModel, x: Array) -> Array:
        return x * self.factor


@dataclass(frozen=True)
class Block(Layer):
    """Adds two branches to its input, one after the other. Each usually begins with a norm."""

    attention: tuple[Layer, ...]
    mlp: tuple[Layer, ...]

    def build(self, graph: Builder, x: Value) -> Value:
        x = graph.apply("add", x, graph.run(x, *self.attention))
        return graph.apply("add", x, graph.run(graph.label(x, f"{self.path}.attended"), *self.mlp))

    def reference(self, model: NumpyModel, x: Array) -> Array:
        x = model.output(f"{self.path}.attended", x + model.run(x, *self.attention))
        return np.asarray(x + model.run(x, *self.mlp))


@dataclass(frozen=True)
class Attention(Layer):
    q: Layer
    k: Layer
    v: Layer
    q_norm: Layer | None
    k_norm: Layer | None
    o: Layer
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    rope: Rope | None
    window: int | None
    """How many positions a query sees, its own included. None is all that came before."""

    def build(self, graph: Builder, x: Value) -> Value:
        mixed = self.build_mixed(graph, graph.run(x, self.q), x)
        return graph.run(graph.reshape(mixed, self.heads * self.head_dim), self.o)

    def reference(self, model: NumpyModel, x: Array) -> Array:
        mixed = self.reference_mixed(model, model.run(x, self.q), x)
        return model.run(mixed.reshape(len(x), -1), self.o)

    def build_mixed(self, graph: Builder, q: Value, x: Value) -> Value:
        """What the projected queries take from the values, [rows, heads, head_dim]."""

        def heads(y: Value, count: int, norm: Layer | None) -> Value:
            y = graph.run(graph.reshape(y, count, self.head_dim), norm)
            return graph.rotate(y, self.rope) if self.rope else y

        q = heads(q, self.heads, self.q_norm)
        k = heads(graph.run(x, self.k), self.kv_heads, self.k_norm)
        graph.label(k, f"{self.path}.keys")
        v = graph.reshape(graph.run(x, self.v), self.kv_heads, self.head_dim)
        return graph.label(graph.attend(q, k, v, self.scale, self.window), f"{self.path}.mixed")

    def reference_mixed(self, model: NumpyModel, q: Array, x: Array) -> Array:
        n, k, v = len(x), model.run(x, self.k), model.run(x, self.v)
        q, k, v = (each.reshape(n, -1, self.head_dim) for each in (q, k, v))
        q, k = model.run(q, self.q_norm), model.run(k, self.k_norm)
        if self.rope:
            q, k = (_rotate(each, *model.cos_sin(self.rope)) for each in (q, k))
        k = model.output(f"{self.path}.keys", k)
        if model.cache_bits == 16:
            k, v = _in_16_bits(k), _in_16_bits(v)

        mixed = np.empty_like(q)
        for rows in model.texts:
            ages = model.positions[rows, None] - model.positions[rows]
            mask = np.where((ages >= 0) & (ages < (self.window or n)), 0, -np.inf).astype(q.dtype)
            for head in range(self.heads):
                kv_head = head // (self.heads // self.kv_heads)
                scores = q[rows, head] @ k[rows, kv_head].T * self.scale
                mixed[rows, head] = _softmax(scores + mask) @ v[rows, kv_head]
        return model.output(f"{self.path}.mixed", mixed)


@dataclass(frozen=True)
class SwiGlu(Layer):
    gate: Linear
    up: Linear
    down: Linear

    def build(self, graph: Builder, x: Value) -> Value:
        gated = graph.apply("swiglu", graph.run(x, self.gate), graph.run(x, self.up))
        return graph.run(graph.label(gated, f"{self.path}.gated"), self.down)

    def reference(self, model: NumpyModel, x: Array) -> Array:
        gate = model.output(f"{self.path}.act_fn", silu(model.run(x, self.gate)))
        gated = model.output(f"{self.path}.gated", gate * model.run(x, self.up))
        return model.run(gated, self.down)


@dataclass(frozen=True)
class FusedSwiGlu(Layer):
    """One matrix gives the gate and then what it multiplies."""

    gate_up: Linear
    down: Linear

    def build(self, graph: Builder, x: Value) -> Value:
        both, width = graph.run(x, self.gate_up), self.down.shape[1]
        halves = (graph.apply("slice", both, axis=1, start=at, count=width) for at in (0, width))
        gated = graph.label(graph.apply("swiglu", *halves), f"{self.path}.gated")
        return graph.run(gated, self.down)

    def reference(self, model: NumpyModel, x: Array) -> Array:
        gate, up = np.split(model.run(x, self.gate_up), 2, axis=-1)
        return model.run(model.output(f"{self.path}.gated", silu(gate) * up), self.down)


@dataclass(frozen=True)
class Experts(Layer):
    """A mixture, whose `experts` have stacks of matrices."""

    router: Linear
    experts: SwiGlu
    per_token: int
    normalize: bool
    """Whether the chosen experts' probabilities are scaled to sum to 1."""

    def build(self, graph: Builder, x: Value) -> Value:
        probabilities = graph.apply("softmax", graph.run(x, self.router))
        chosen = graph.apply("choose_experts", probabilities, count=self.per_token)

        def project(stack: Linear, y: Value) -> Value:  # [rows, k or 1, in] to [rows, k, out]
            with graph.within(stack.path):
                return graph.apply("expert_matmul", y, graph.matrix(stack.key), chosen)

        x, mlp = graph.reshape(x, 1, self.router.shape[1]), self.experts
        y = project(mlp.down, graph.apply("swiglu", project(mlp.gate, x), project(mlp.up, x)))
        return graph.apply("blend_experts", y, probabilities, chosen, normalize=self.normalize)

    def reference(self, model: NumpyModel, x: Array) -> Array:
        probabilities = _softmax(model.run(x, self.router))
        best = np.argsort(-probabilities, kind="stable")[:, : self.per_token]
        chosen = model.routes.setdefault(self.path, best)
        shares = np.take_along_axis(probabilities, chosen, axis=-1)
        if self.normalize:
            shares /= shares.sum(axis=-1, keepdims=True)

        def project(stack: Linear, inputs: Array) -> Array:  # [n, k, in] to [n, k, out]
            matrices, outputs = model.matrix(stack.key), np.empty((*chosen.shape, stack.shape[1]))
            for expert in np.unique(chosen):
                own = chosen == expert
                outputs[own] = matrices.pick(expert).project(inputs[own])
            return outputs

        copies, mlp = x[:, None].repeat(self.per_token, axis=1), self.experts
        inner = silu(project(mlp.gate, copies)) * project(mlp.up, copies)
        inner = model.follow(rows_name(mlp.down.path), inner)
        return np.asarray((project(mlp.down, inner) * shares[..., None]).sum(axis=1))


def split(graph: Builder, x: Value, axis: int, *counts: int) -> list[Value]:
    """Into neighbouring parts of these sizes."""
    parts = zip(accumulate(counts, initial=0), counts, strict=False)
    return [graph.apply("slice", x, axis=axis, start=start, count=n) for start, n in parts]


def _rotate(x: Array, cos: Array, sin: Array) -> Array:
    first, second, rest = np.split(x, [cos.shape[-1], 2 * cos.shape[-1]], axis=-1)
    return np.concatenate([first * cos - second * sin, second * cos + first * sin, rest], axis=-1)


def _in_16_bits(x: Array) -> Array:
    """As a cache holds them. It is given float32, whose last bit may decide a rounding."""
    x = x.astype(np.float32).astype(np.float64)
    step = np.ldexp(1.0, np.frexp(np.abs(x).max(axis=-1, keepdims=True))[1] - 15)
    return np.asarray(np.minimum(np.rint(x / step), 2**15 - 1) * step)


def _softmax(x: Array) -> Array:
    powers = np.exp(x - x.max(axis=-1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=-1, keepdims=True))


def sigmoid(x: Array) -> Array:
    with np.errstate(over="ignore"):
        return np.asarray(1 / (1 + np.exp(-x)))


def silu(x: Array) -> Array:
    return np.asarray(x * sigmoid(x))
