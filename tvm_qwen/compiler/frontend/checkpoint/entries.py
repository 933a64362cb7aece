"""A checkpoint's layers as a package's four entries."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from tvm_qwen.compiler.frontend.checkpoint.checkpoint import Checkpoint
from tvm_qwen.compiler.graph import ops
from tvm_qwen.compiler.graph.function import Function, Origin, Var
from tvm_qwen.compiler.graph.graph import Graph, shape_of
from tvm_qwen.compiler.graph.operator import Operator, is_ours
from tvm_qwen.compiler.graph.ops.attention import Attention
from tvm_qwen.compiler.graph.ops.paged import BLOCK_TOKENS
from tvm_qwen.compiler.graph.ops.recurrence import RowSlots
from tvm_qwen.compiler.graph.shapes import ROWS
from tvm_qwen.models.decoder import EMBEDDING, HEAD, Layer
from tvm_qwen.models.embedding import EmbeddingConfig, Pooling
from tvm_qwen.models.rope import Rope
from tvm_qwen.package import signature
from tvm_qwen.package.language_model import SlotRoute
from tvm_qwen.system.registry import import_all

# Generating needs the logits of one row a sequence. Other rows get this much room at a time.
LOGITS_BYTES = 10 * 2**20
# Each an operator, or a class that makes one of its settings.
_OPERATORS = {
    each.name.rpartition(".")[2]: each
    for module in import_all(ops.__name__)
    for each in vars(module).values()
    if is_ours(getattr(each, "name", ""))
}


@dataclass(frozen=True)
class Capacity:
    """What a package has room for."""

    max_length: int
    max_batch: int
    chunk_rows: int
    cache_blocks: int

    @property
    def state_slots(self) -> int:
        """One for each sequence of a full batch, and one for a snapshot."""
        return self.max_batch + 1


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_TOKENS)


def decoder_entries(checkpoint: Checkpoint, capacity: Capacity) -> list[Function]:
    """`prefill` and `decode` differ only in their most rows, and so in their schedules."""
    entries = []
    for name, rows in {"prefill": capacity.chunk_rows, "decode": 1}.items():
        entries.append(_Builder(checkpoint, capacity, Graph(name, rows)).body())
        if checkpoint.embedding:
            builder = _PoolingBuilder(checkpoint, capacity, Graph(f"{name}_head"))
            entries.append(builder.pooling_head(checkpoint.embedding))
        else:
            picks = min(rows, _most_picks(checkpoint.config.vocab_size, capacity.max_batch))
            entries.append(_Builder(checkpoint, capacity, Graph(f"{name}_head", picks)).head())
    return entries


def _most_picks(vocab_size: int, max_batch: int) -> int:
    """A power of two, so that it divides the usual chunks, unless a batch needs more."""
    fitting = max(1, LOGITS_BYTES // (4 * vocab_size))
    return max(1 << (fitting.bit_length() - 1), max_batch)


class _Builder:
    """The `Builder` that layers are given."""

    def __init__(self, checkpoint: Checkpoint, capacity: Capacity, graph: Graph) -> None:
        self.weights, self.config = checkpoint.weights, checkpoint.config
        self.capacity, self.graph = capacity, graph
        self._cos_sin: dict[Rope, list[Var]] = {}

    def body(self) -> Function:
        graph, capacity = self.graph, self.capacity
        tokens, self.positions, self.sequences = (
            graph.input(name, (ROWS,), "int32") for name in ("token_ids", "positions", "sequences")
        )
        table_shape = (capacity.max_batch, blocks_for(capacity.max_length))
        self.block_table = graph.input("block_table", table_shape, "int32")
        with self.within(path := "model.embed_tokens"):
            x = self.label(self.apply("gather", self.weight(EMBEDDING), tokens), path)
        return graph.finish({"hidden": self.run(x, *self.config.layers)})

    def head(self) -> Function:
        graph, config = self.graph, self.config
        hidden = graph.input("hidden", (self.capacity.chunk_rows, config.hidden_size), "float32")
        with self.within(path := "lm_head"):
            x = self.apply("gather", hidden, graph.input("picks", (ROWS,), "int32"))
            x = self.apply("matmul", x, self.matrix(EMBEDDING if config.tied else HEAD))
        return graph.finish({"logits": self.run(self.label(x, path), *config.after_head)})

    def run(self, x: Var, *layers: Layer | None) -> Var:
        for layer in filter(None, layers):
            with self.within(layer.path):
                x = self.label(layer.build(self, x), layer.path)
        return x

    def apply(self, operator: str, *operands: Var | float, **settings: Any) -> Var:
        known = _OPERATORS[operator]
        made = known if isinstance(known, Operator) else known(**settings)
        return self.graph.map(made, *operands)

    @contextmanager
    def within(self, path: str) -> Iterator[None]:
        outer, self.graph.origin = self.graph.origin, Origin(path, path)
        yield
        self.graph.origin = outer

    def label(self, x: Var, name: str) -> Var:
        return self.graph.label(x, name)

    def weight(self, key: str) -> Var:
        return self.graph.weight(self.weights[key])

    def matrix(self, key: str) -> Var:
        return self.graph.transpose(self.weight(key))

    def reshape(self, x: Var, *row: int) -> Var:
        return self.graph.reshape(x, (ROWS, *row))

    def rotate(self, x: Var, rope: Rope) -> Var:
        if rope not in self._cos_sin:
            with self.within("model.rotary_emb"):
                self._cos_sin[rope] = self._look_up(rope)
        turned = self.apply("rope", self.graph.slice(x, -1, 0, rope.width), *self._cos_sin[rope])
        return self.graph.concat([turned, self.graph.slice(x, -1, rope.width)], -1)

    def _look_up(self, rope: Rope) -> list[Var]:
        """Each row's cosines and sines. The tables of long texts lie after those of short ones."""
        apply, rows, length = self.apply, self.positions, self.capacity.max_length
        halves = list(rope.for_length(length).tables(length))
        if (switch := rope.switch) and switch < length:
            halves = [np.vstack(each) for each in zip(rope.tables(switch), halves, strict=True)]
            is_short = apply("less_equal", apply("gather", self._lengths, self.sequences), switch)
            rows = apply("where", is_short, rows, apply("add", rows, switch))
        tables = (self.graph.constant(np.tile(half, 2)[:, None]) for half in halves)
        return [apply("gather", table, rows) for table in tables]

    @cached_property
    def _lengths(self) -> Var:
        return self.graph.input(signature.LENGTHS, (self.capacity.max_batch,), "int32")

    def attend(self, q: Var, k: Var, v: Var, scale: float, window: int | None) -> Var:
        attention = Attention(
            self.graph.origin.module, self.capacity.cache_blocks, window or 0, scale
        )
        return self.graph.apply(
            attention, q, k, v, self.positions, self.sequences, self.block_table
        )

    def recur(
        self,
        operator: str,
        shape: tuple[int, ...],
        *operands: Var,
        dtype: str = "float32",
        **settings: Any,
    ) -> Var:
        name = f"{self.graph.origin.module}.state"
        state = self.graph.state(name, (self.capacity.state_slots, *shape), dtype)
        return self.apply(operator, state, self._slots, *operands, **settings)

    @cached_property
    def _slots(self) -> Var:
        shape = self.capacity.max_batch, len(SlotRoute._fields)
        table = self.graph.input(signature.SLOT_TABLE, shape, "int32")
        with self.within("model"):
            return self.graph.apply(RowSlots(), self.positions, self.sequences, table)


class _PoolingBuilder(_Builder):
    """Pools a chunk's rows up to the one in `picks`, and embeds the sequence as far as that.

    `totals` carries the earlier chunks: it is the `next_totals` of the call before, and is not read
    for a chunk that begins at position 0.
    """

    def pooling_head(self, config: EmbeddingConfig) -> Function:
        g, chunk_rows, hidden_size = self.graph, self.capacity.chunk_rows, self.config.hidden_size
        self._hidden = g.input("hidden", (chunk_rows, hidden_size), "float32")
        self._picks = g.input("picks", (ROWS,), "int32")
        self._positions = g.input("positions", (chunk_rows,), "int32")
        carried = g.input(signature.TOTALS, (ROWS, len(config.poolings) * hidden_size), "float32")

        with self.within(config.pooling_path):
            totals, pooled = [], []
            for index, pooling in enumerate(config.poolings):
                earlier = g.slice(carried, 1, index * hidden_size, (index + 1) * hidden_size)
                totals.append(self._total(pooling, earlier))
                pooled.append(self._average(pooling, totals[-1]))
            next_totals, x = g.concat(totals, 1), g.concat(pooled, 1)
            x = self.run(g.label(x, config.pooling_path), *config.steps)
            x = g.slice(x, 1, 0, config.width)
        return g.finish({signature.EMBEDDING: x, signature.NEXT_TOTALS: next_totals})

    def _total(self, pooling: Pooling, earlier: Var) -> Var:
        g, apply, hidden = self.graph, self.apply, self._hidden
        if pooling == "lasttoken":
            return apply("gather", hidden, self._picks)
        is_first = apply("equal", g.slice(self._positions, 0, 0, 1), 0)
        if pooling == "cls":
            return apply("where", is_first, g.slice(hidden, 0, 0, 1), earlier)
        features = g.transpose(hidden)
        if pooling == "weightedmean":
            features = apply("multiply", features, self._counts(self._positions))
        # The rows after the pick are left over from another step, and may hold anything.
        rows = g.constant(np.arange(shape_of(hidden)[0]), "int32")
        is_pooled = apply("less_equal", rows, g.reshape(self._picks, (ROWS, 1, 1)))
        how, both, idle = ("max", "maximum", -np.inf) if pooling == "max" else ("sum", "add", 0)
        own = apply("reduce", apply("where", is_pooled, features, idle), how=how)
        own = g.reshape(own, shape_of(earlier))
        return apply("where", is_first, own, apply(both, own, earlier))

    def _average(self, pooling: Pooling, total: Var) -> Var:
        apply = self.apply
        count = self.reshape(self._counts(apply("gather", self._positions, self._picks)), 1)
        match pooling:
            case "mean":
                return apply("divide", total, count)
            case "mean_sqrt_len_tokens":
                return apply("divide", total, apply("sqrt", count))
            case "weightedmean":
                twice = apply("multiply", count, apply("add", count, 1))
                return apply("divide", total, apply("multiply", twice, 0.5))
        return total

    def _counts(self, positions: Var) -> Var:
        return self.apply("add", self.graph.cast(positions, "float32"), 1)
