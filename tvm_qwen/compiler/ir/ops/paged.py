"""Causal attention over a cache of fixed-size blocks.

Every row carries its position and its sequence, and finds its keys through the sequence's row of
the block table. So one kernel serves prefill, decoding and batches, with the same bits.
"""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal

import numpy as np
from tvm import tirx
from tvm.script.ir_builder import tirx as T

from tvm_qwen.compiler.ir.kernel import (
    Operand,
    c_call,
    clear,
    lanes,
    let,
    literal,
    local,
    loop,
    store,
    tasks,
    variable,
)
from tvm_qwen.compiler.ir.operator import Kind, Operator
from tvm_qwen.compiler.ir.ops import fixed
from tvm_qwen.compiler.ir.ops.indexing import checked_index
from tvm_qwen.compiler.ir.ops.packing import unpacked
from tvm_qwen.compiler.ir.shapes import Expr, TensorType, int64
from tvm_qwen.schedules.formats import FORMATS
from tvm_qwen.schedules.tiles.intrinsic import emit_call
from tvm_qwen.schedules.tiles.tile import TileShape
from tvm_qwen.system.arrays import Array

BLOCK_TOKENS = 32


@dataclass(frozen=True)
class Attention(Operator, name="tq.paged_attention"):
    """As a model writes it: (q, k, v [rows, heads, head_dim], positions, sequences, table).

    It stores the rows' keys and values in the cache called `cache`, and then attends.
    """

    kind = Kind.OPAQUE
    cache: str
    blocks: int
    # How many positions a row sees, its own included. Zero is all of them.
    window: int

    def type(self, q: TensorType, *others: TensorType) -> TensorType:
        return q


class _Row:
    """Where one row stands in its sequence. Nothing that the host wrote is trusted."""

    def __init__(self, row: Expr, addressing: Sequence[Operand], blocks: int) -> None:
        positions, sequences, self._table = addressing
        batch, table_blocks = self._table.shape
        self._blocks = blocks
        self._sequence = let("sequence", checked_index(sequences[[row]], batch))
        position = checked_index(positions[[row]], table_blocks * BLOCK_TOKENS)
        self.position = let("position", position)

    def page(self, block: Expr) -> Expr:
        return let("page", checked_index(self._table[[self._sequence, block]], self._blocks))


@dataclass(frozen=True)
class CacheStore(Operator, name="tq.cache_store"):
    """Writes x [rows, kv_heads, n] into a cache: (cache, x, positions, sequences, table).

    A block is [lines, panel, cell], as a tile reads it. Keys are summed along their features, and
    so the panel holds tokens. Values are summed along tokens, and the panel holds features.
    """

    kind = Kind.OPAQUE
    in_place = True
    panel_of: Literal["tokens", "features"]

    def type(self, cache: TensorType, *others: TensorType) -> TensorType:
        return cache

    def fold(
        self, cache: Array, x: Array, positions: Array, sequences: Array, table: Array
    ) -> Array:
        row, head, feature = np.ix_(*map(range, x.shape))
        block, token = np.divmod(positions[row], BLOCK_TOKENS)
        lane, k = (token, feature) if self.panel_of == "tokens" else (feature, token)
        updated, cell = cache.copy(), cache.shape[-1]
        updated[table[sequences[row], block], head, k // cell, lane, k % cell] = x
        return updated

    def write(self, operands: Sequence[Operand], result: Operand) -> None:
        cache, x, *addressing = operands
        blocks, heads, _, _, cell = cache.shape
        with tasks(x.shape[0]) as row:
            where = _Row(row, addressing, blocks)
            page, token = where.page(where.position // BLOCK_TOKENS), where.position % BLOCK_TOKENS
            with loop("head", heads) as head, lanes("feature", x.shape[-1]) as feature:
                lane, k = (token, feature) if self.panel_of == "tokens" else (feature, token)
                store(cache, [page, head, k // cell, lane, k % cell], x[[row, head, feature]])


@dataclass(frozen=True)
class CachedAttention(Operator, name="tq.attention"):
    """(packed queries, keys, values, positions, sequences, table) to [rows, heads, head_dim].

    In fixed point the shifts of the queries, keys and values follow. One task takes the `group`
    query heads of a tile, which share their keys, so the cache is read once for all of them.
    Where a tile does not divide the heads or a block's tokens, they are padded.
    """

    kind = Kind.OPAQUE
    numerics: str
    queries_per_key: int
    group: int
    columns: int
    head_dim: int
    window: int

    @property
    def tiles(self) -> tuple[TileShape, ...]:
        """For the keys, and for the values."""
        panels = (
            -(-width // self.columns) * self.columns for width in (BLOCK_TOKENS, self.head_dim)
        )
        format = FORMATS[self.numerics]
        return tuple(TileShape(format, self.group, self.columns, panel) for panel in panels)

    def type(
        self,
        queries: TensorType,
        keys: TensorType,
        values: TensorType,
        positions: TensorType,
        sequences: TensorType,
        table: TensorType,
        query_shifts: TensorType | None = None,
        key_shifts: TensorType | None = None,
        value_shifts: TensorType | None = None,
    ) -> TensorType:
        rows, kv_heads, *_ = queries.shape
        return TensorType((rows, kv_heads * self.queries_per_key, self.head_dim), "float32")

    def fold(self, *operands: Array) -> Array:
        return np.stack([weights @ values for weights, values, _ in self._rows(*operands)])

    def deviation(self, result: Array, *operands: Array) -> Array:
        """A score's rounding moves its weight, and the sum over the tokens rounds once for each."""
        bounds = []
        for weights, values, score_size in self._rows(*operands):
            roundings = 16 + values.shape[-2] + 8 * score_size
            bounds.append(2.0**-24 * roundings * (weights @ np.abs(values).max(-1, keepdims=True)))
        return np.stack(bounds).reshape(*result.shape[:-1], 1)

    def _rows(
        self, queries: Array, keys: Array, values: Array, *others: Array
    ) -> Iterator[tuple[Array, Array, Array]]:
        """Each row's weights, the values that it sees, and the size of its scores' terms."""
        positions, sequences, table, *shifts = others
        for row, (position, sequence) in enumerate(zip(positions, sequences, strict=True)):
            pages = table[sequence, : position // BLOCK_TOKENS + 1]
            seen = slice(max(position + 1 - self.window, 0) if self.window else 0, position + 1)
            # [KV heads, queries or tokens, features]
            q = unpacked(queries[row])[:, : self.queries_per_key]
            k = unpacked(keys[pages, :, :, :BLOCK_TOKENS].swapaxes(0, 1))
            v = np.concatenate([unpacked(values[page, :, None]).mT for page in pages], axis=1)
            q, k, v = (
                x[..., : self.head_dim].astype(np.float64) for x in (q, k[:, seen], v[:, seen])
            )
            if shifts:
                cached = (unpacked(shift[pages].swapaxes(0, 1))[:, seen] for shift in shifts[1:])
                q, k, v = map(np.ldexp, (q, k, v), (-s for s in (shifts[0][row], *cached)))
            q *= self.head_dim**-0.5
            powers = np.exp((scores := q @ k.mT) - scores.max(axis=-1, keepdims=True))
            sizes = (np.abs(q) @ np.abs(k).mT).max(axis=-1, keepdims=True)
            yield powers / powers.sum(axis=-1, keepdims=True), v, sizes

    def write(self, operands: Sequence[Operand], result: Operand) -> None:
        rows, kv_heads, groups, *_ = operands[0].shape
        with tasks(rows * kv_heads * groups) as task:
            row, head = task // (kv_heads * groups), task // groups % kv_heads
            _AttentionTask(self, operands, row, head, task % groups).emit(result)


class _AttentionTask:
    def __init__(
        self, op: CachedAttention, operands: Sequence[Operand], row: Expr, head: Expr, part: Expr
    ) -> None:
        self.op, self.row, self.head, self.part = op, row, head, part
        self.queries, self.keys, self.values, *rest = operands
        addressing, self.shifts = rest[:3], rest[3:]
        self.format = FORMATS[op.numerics]
        # The rows of the tile that are not padding.
        self.count: Expr = op.group
        if op.queries_per_key % op.group:
            self.count = let("count", tirx.min(op.queries_per_key - part * op.group, op.group))
        self.where = _Row(row, addressing, self.keys.shape[0])
        self.end = self.where.position + 1
        self.start = let("start", tirx.max(self.end - op.window, 0)) if op.window else int64(0)
        self.first_block = self.start // BLOCK_TOKENS
        self.end_block = self.where.position // BLOCK_TOKENS + 1

        capacity = addressing[-1].shape[1] * BLOCK_TOKENS
        cell = self.format.lhs_cell
        self.scores = local("scores", (op.group, capacity), "float32")
        self.weights = local("weights", (capacity // cell, op.group, cell), self.keys.dtype)
        self.scales = local("scales", (op.group,), "float32")
        if self.shifts:
            self.balance = local("balance", (capacity,), "int32")
            self.weight_shifts = local("weight_shifts", (op.group,), "int32")

    def emit(self, result: Operand) -> None:
        self._score()
        if self.op.queries_per_key % self.op.group:
            self._clear_weights()
        with loop("query", self.count) as query:
            self._exponentiate(query)
            self._pack_weights(query)
        self._mix(result)

    def _visible(self, token: Expr) -> Expr:
        return tirx.all(self.start <= token, token < self.end)

    def _blocks_tokens(self) -> AbstractContextManager[Expr]:
        return lanes("token", self.end_block * BLOCK_TOKENS, self.first_block * BLOCK_TOKENS)

    def _clear_weights(self) -> None:
        cell, zero = self.format.lhs_cell, literal(0, self.keys.dtype)
        with self._blocks_tokens() as token, loop("query", self.op.group, self.count) as query:
            store(self.weights, [token // cell, query, token % cell], zero)

    def _score(self) -> None:
        op, tile = self.op, self.op.tiles[0]
        sums = local("dots", (op.group, op.columns), self.format.sum_dtype)
        scale = literal(op.head_dim**-0.5, "float32")
        queries = self.queries[[self.row, self.head, self.part, 0, 0, 0]]
        with loop("block", self.end_block, self.first_block) as block:
            page = self.where.page(block)
            with loop("tile", tile.panel // op.columns) as n:
                keys = self.keys[[page, self.head, 0, n * op.columns, 0]]
                clear(sums)
                emit_call(tile, sums[[0, 0]], queries, keys, self.keys.shape[2])
                left = BLOCK_TOKENS - n * op.columns
                columns = op.columns if tile.panel == BLOCK_TOKENS else tirx.min(left, op.columns)
                with lanes("column", columns) as column:
                    lane = n * op.columns + column
                    token = block * BLOCK_TOKENS + lane
                    with T.If(self._visible(token)), T.Then():
                        cached = [page, self.head, 0, lane, 0]
                        if self.shifts:
                            store(self.balance, [token], fixed.BITS - self.shifts[2][cached])
                        with loop("query", self.count) as query:
                            dot = self._dot(sums[[query, column]], query, cached)
                            store(self.scores, [query, token], dot * scale)

    def _dot(self, total: Expr, query: Expr, cached: Sequence[Expr]) -> Expr:
        if not self.shifts:
            return fixed.CHECK_FINITE.scalar(total)
        query_shift = self.shifts[0][[self.row, self.head, self.part * self.op.group + query, 0]]
        return fixed.dequantize(total, query_shift, self.shifts[1][cached])

    def _exponentiate(self, query: Expr) -> None:
        """Softmax, but for the division, which is cheaper once the values have been mixed."""
        peak = variable("peak", self.scores[[query, self.start]])
        with lanes("token", self.end, self.start) as token:
            larger = c_call("float32", "tq_larger", peak[[0]], self.scores[[query, token]])
            store(peak, [0], larger)
        total = variable("total", literal(0, "float64"))
        with lanes("token", self.end, self.start) as token:
            power = c_call("float32", "tq_exp", self.scores[[query, token]] - peak[[0]])
            store(self.scores, [query, token], power)
            store(total, [0], total[[0]] + self.scores[[query, token]].astype("float64"))
        store(self.scales, [query], c_call("float32", "tq_reciprocal", total[[0]]))

    def _pack_weights(self, query: Expr) -> None:
        """Whole blocks are multiplied, so the tokens that are not visible get a weight of zero."""
        if self.shifts:
            store(self.weight_shifts, [query], self._sum_shift(query))
        cell = self.format.lhs_cell
        with self._blocks_tokens() as token:
            weight = self.scores[[query, token]]
            if self.shifts:
                weight = fixed.quantize(weight, self.weight_shifts[[query]] + self.balance[[token]])
            weight = tirx.if_then_else(self._visible(token), weight, literal(0, self.keys.dtype))
            store(self.weights, [token // cell, query, token % cell], weight)

    def _sum_shift(self, query: Expr) -> Expr:
        """As RowShift("sum"), with each value's exponent folded into its token's weight."""
        top = variable("top", literal(fixed.ZERO_EXPONENT, "int32"))
        with lanes("token", self.end, self.start) as token:
            score, balance = self.scores[[query, token]], self.balance[[token]]
            store(top, [0], fixed.raise_exponent(top[[0]], score, balance))
        norm = variable("norm", literal(0, "uint64"))
        with lanes("token", self.end, self.start) as token:
            term = fixed.magnitude(self.scores[[query, token]], self.balance[[token]] - top[[0]])
            store(norm, [0], norm[[0]] + term)
        return fixed.shift_for(fixed.bit_length(norm[[0]]), top[[0]])

    def _mix(self, result: Operand) -> None:
        op, tile = self.op, self.op.tiles[1]
        tiles, lines = tile.panel // op.columns, self.values.shape[2]
        sums = local("mixed", (tiles, op.group, op.columns), self.format.sum_dtype)
        clear(sums)
        with loop("block", self.end_block, self.first_block) as block:
            page = self.where.page(block)
            with loop("tile", tiles) as n:
                values = self.values[[page, self.head, 0, n * op.columns, 0]]
                emit_call(tile, sums[[n, 0, 0]], self.weights[[block * lines, 0, 0]], values, lines)

        first_head = self.head * op.queries_per_key + self.part * op.group
        with (
            loop("query", self.count) as query,
            loop("tile", tiles) as n,
            lanes("column", tirx.min(op.head_dim - n * op.columns, op.columns)) as column,
        ):
            total, feature = sums[[n, query, column]], n * op.columns + column
            if self.shifts:
                mixed = fixed.dequantize(total, self.weight_shifts[[query]], fixed.BITS)
            else:
                mixed = fixed.CHECK_FINITE.scalar(total)
            store(result, [self.row, first_head + query, feature], mixed * self.scales[[query]])
