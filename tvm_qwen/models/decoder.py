"""A model as a tree of layers, and the two ways to run one: into a graph, and in NumPy.

Each layer states both. They share no arithmetic, so that the one can judge the other.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from functools import cache, cached_property
from typing import Any, Protocol, TypeVar

import numpy as np
from numpy.typing import ArrayLike

from tvm_qwen.models.matrix import Follow, Matrix, Rounding, unchanged, unrounded
from tvm_qwen.models.rope import Rope
from tvm_qwen.system.arrays import Array

EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
Shapes = dict[str, tuple[int, ...]]
Value = Any
"""A tensor of the graph, whose first axis is the rows."""
Observer = Callable[[str, Array], None]
"""Sees each layer's output [positions, ...] under its path."""
_Found = TypeVar("_Found")


@dataclass(frozen=True)
class Layer(ABC):
    """A frozen dataclass. The layers in its fields, alone or in tuples, are its parts."""

    path: str
    """As in transformers, such as model.layers.1.mlp. It names the output, and begins its keys."""

    def weights(self) -> Shapes:
        """By their keys in a checkpoint, without those of its parts."""
        return {}

    @abstractmethod
    def build(self, graph: "Builder", x: Value) -> Value:
        """Adds it to the graph, with any state that it keeps between tokens."""

    @abstractmethod
    def reference(self, model: "NumpyModel", x: Array) -> Array:
        """Computes it in float64 for all of a text at once, and so with no state."""


def parts(values: Iterable[object]) -> Iterator[Layer]:
    """The layers among `values`, each followed by its parts."""
    for value in values:
        if isinstance(value, Layer):
            yield value
            yield from parts(vars(value).values())
        elif isinstance(value, tuple):
            yield from parts(value)


def weight_shapes(*layers: Layer) -> Shapes:
    return {key: shape for part in parts(layers) for key, shape in part.weights().items()}


@dataclass(frozen=True)
class ModelConfig:
    """All that a model's arithmetic depends on."""

    vocab_size: int
    hidden_size: int
    max_positions: int
    tied: bool
    layers: tuple[Layer, ...]
    """From the token's embedding to what the head reads."""
    after_head: tuple[Layer, ...] = ()

    def find(self, kind: type[_Found]) -> list[_Found]:
        return [part for part in parts(self.layers) if isinstance(part, kind)]

    def weight_shapes(self) -> Shapes:
        table = (self.vocab_size, self.hidden_size)
        own = weight_shapes(*self.layers, *self.after_head)
        return {EMBEDDING: table} | own | ({} if self.tied else {HEAD: table})


class Builder(Protocol):
    """The graph of one entry, as a layer sees it."""

    def run(self, x: Value, *layers: Layer | None) -> Value:
        """Builds each layer on the one before."""

    def apply(self, operator: str, *operands: Value | float, **settings: Any) -> Value:
        """Calls an operator by the last word of its name in Relax, such as `add` or `rms_norm`."""

    def within(self, path: str) -> AbstractContextManager[None]:
        """Charges the calls that are made meanwhile to that module, as `run` does."""

    def label(self, x: Value, name: str) -> Value:
        """Has --per-layer compare it with the reference's `output` of that name."""

    def weight(self, key: str) -> Value: ...

    def matrix(self, key: str) -> Value:
        """A weight [..., outputs, inputs], as `matmul` takes it."""

    def reshape(self, x: Value, *row: int) -> Value: ...

    def rotate(self, x: Value, rope: Rope) -> Value:
        """Turns [rows, heads, head_dim] by each row's position."""

    def attend(self, q: Value, k: Value, v: Value, scale: float, window: int | None) -> Value:
        """Keeps the keys and values in a paged cache of this layer's own, and attends to it."""

    def recur(
        self,
        operator: str,
        shape: tuple[int, ...],
        *operands: Value,
        dtype: str = "float32",
        **settings: Any,
    ) -> Value:
        """Calls a `Recurrence` on a state of this layer's own, of `shape` for each sequence.

        The state is zeros at position 0.
        """


class WeightSource(Protocol):
    @property
    def config(self) -> ModelConfig: ...

    def load(self, key: str) -> Array:
        """The float32 weight for a key of `config.weight_shapes()`."""


@dataclass
class NumpyModel:
    """The reference: one plain forward pass, which holds the head and one more weight at a time.

    It computes in float64, so that a difference from it is the other side's error.
    """

    checkpoint: WeightSource
    observe: Observer = lambda path, value: None
    rounding: Rounding = unrounded
    routes: dict[str, Array] = field(default_factory=dict)
    """Overrules the routers: by a mixture's path, the experts [positions, k] to use."""
    cache_bits: int = 32
    follow: Follow = unchanged

    def forward(self, ids: ArrayLike) -> Array:
        """Float32 logits [n, vocab] of the ids [n] of one sequence."""
        positions = np.arange(np.size(ids))
        return self.logits(self.hidden_states(ids, positions, np.zeros_like(positions)))

    def place(self, positions: Array, sequences: Array) -> None:
        """Says where each of the rows lies that layers will be run on."""
        self.positions, self.sequences = positions, sequences
        # Each sequence's rows, by their positions.
        order = np.argsort(positions)
        self.texts = [order[sequences[order] == each] for each in np.unique(sequences)]
        self.cos_sin = cache(self._cos_sin)

    def hidden_states(self, ids: ArrayLike, positions: Array, sequences: Array) -> Array:
        """What the head reads, [n, hidden], for the tokens of any sequences in any order."""
        config = self.checkpoint.config
        self.place(positions, sequences)
        x = (self._head if config.tied else self.matrix(EMBEDDING)).vectors[np.asarray(ids)]
        return self.run(self.output("model.embed_tokens", x.astype(np.float64)), *config.layers)

    def logits(self, hidden_states: Array) -> Array:
        x = self.output("lm_head", self._head.project(hidden_states, np.float32))
        return self.run(x, *self.checkpoint.config.after_head).astype(np.float32, copy=False)

    def run(self, x: Array, *layers: Layer | None) -> Array:
        for layer in filter(None, layers):
            x = self.output(layer.path, layer.reference(self, x))
        return x

    def output(self, name: str, value: Array) -> Array:
        self.observe(name, value)
        return self.follow(name, value)

    def weight(self, key: str) -> Array:
        return self.checkpoint.load(key)

    def matrix(self, key: str) -> Matrix:
        """As the mode rounds it."""
        return self.rounding(self.weight(key), key)

    def _cos_sin(self, rope: Rope) -> Array:
        """[2, n, 1, pairs], for each row's position and the length of its text."""
        found = np.empty((2, len(self.positions), 1, rope.width // 2), np.float32)
        for rows in self.texts:
            length = self.positions[rows[-1]] + 1
            tables = np.array(rope.for_length(length).tables(length))
            found[:, rows, 0] = tables[:, self.positions[rows]]
        return found

    @cached_property
    def _head(self) -> Matrix:
        return self.matrix(EMBEDDING if self.checkpoint.config.tied else HEAD)
