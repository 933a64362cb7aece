"""The TensorIR of paged attention, for one row and the query heads that one tile takes.

Its loops run over the blocks of the cache that the row can see, and tokens are counted from the
first of those. Each loop holds a block of TensorIR, and those that hold no other are for vectors.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

from tvm import ir, tirx
from tvm.script.ir_builder import tirx as T

from tvm_qwen.compiler.graph.kernel import Operand, c_call, let, literal, local, span, store
from tvm_qwen.compiler.graph.ops import fixed
from tvm_qwen.compiler.graph.ops.paged import BLOCK_TOKENS, Row
from tvm_qwen.compiler.graph.shapes import Dim, Expr, Index, ceil_div, int64, reshape_index
from tvm_qwen.schedules.tiles.intrinsic import emit_call, region
from tvm_qwen.schedules.tiles.paged import PagedShape
from tvm_qwen.schedules.tiles.tile import TileShape


class _Task(ABC):
    """Softmax but for its division, which is cheaper once the values have been mixed."""

    def __init__(
        self,
        tiles: Sequence[TileShape],
        run: int,
        window: int,
        scale: float,
        operands: Sequence[Operand],
        result: Operand,
        index: Index,
    ) -> None:
        (self.key_tile, self.value_tile), self.run = tiles, run
        self.format, self.group = self.key_tile.format, self.key_tile.rows
        self.cell = self.key_tile.packing.step
        self.queries, self.keys, self.values, *rest = operands
        addressing, self.shifts, self.result = rest[:3], rest[3:], result
        self.row, self.head, self.part = index
        self.operands, self.score_scale = operands, literal(scale, "float32")
        _, heads, self.head_dim = result.shape
        per_key = heads // self.keys.shape[1]
        self.first_head = self.head * per_key + self.part * self.group
        own = ir.Range.from_min_extent(self.first_head, int64(self.group))
        row, _, features = region(result.buffer, self.row).region
        _touches(operands, [], tirx.BufferRegion(result.buffer, [row, own, features]))
        # The rows of the tile that are not padding.
        self.count: Dim = self.group
        if per_key % self.group:
            self.count = let("count", tirx.min(per_key - self.part * self.group, self.group))

        self.where = Row(self.row, addressing, self.keys.shape[0])
        most_blocks = addressing[2].shape[1]
        self.first_block, self.start, self.end = int64(0), int64(0), self.where.position + 1
        if window:
            first = tirx.max(self.end - window, 0)
            self.first_block = let("first_block", first // BLOCK_TOKENS)
            self.start = let("start", first % BLOCK_TOKENS)
            self.end = let("end", self.end - self.first_block * BLOCK_TOKENS)
            most_blocks = min(most_blocks, ceil_div(window - 1, BLOCK_TOKENS) + 1)
        self.has_window, self.blocks = bool(window), (self.end - 1) // BLOCK_TOKENS + 1

        self.capacity, cell = most_blocks * BLOCK_TOKENS, self.cell
        self.scores = local("scores", (self.group, self.capacity), "float32")
        shape = (self.capacity // cell, self.group, cell)
        self.weights = local("weights", shape, self.format.operand_dtype)
        self.peaks = local("peaks", (self.group,), "float32")
        self.scales = local("scales", (self.group,), "float32")
        self.total = local("total", (1,), "float64")
        # What `_visit` writes.
        self.noted: list[Operand] = []

    def emit(self) -> None:
        # A paged tile may take whole blocks, and any other takes whole lines.
        unit = BLOCK_TOKENS if isinstance(self.value_tile, PagedShape) else self.cell
        multiplied = ceil_div(self.end, unit) * unit
        self._score()
        with span("softmax", "query", self.count, in_order=True) as query:
            self._weigh(query)
            if self.has_window:
                self._ignore(query, self.start, 0)
            self._ignore(query, multiplied, self.end)
        if self.count is not self.group:
            with span("padding", "query", self.group, self.count) as query:
                self._ignore(query, multiplied, 0)
        self._mix()

    @abstractmethod
    def _scaled(self, dot: Expr, query: Expr, cached: Index) -> Expr:
        """A score, from the tile's sum. `cached` is its token's place in the caches of shifts."""

    @abstractmethod
    def _weigh(self, query: Expr) -> None:
        """Turns a query's scores into its weights, and notes the scale that they lack."""

    @abstractmethod
    def _mixed(self, total: Expr, query: Expr) -> Expr:
        """The float that a sum of weighted values stands for."""

    def _visit(self, page: Expr, first: Expr) -> None:  # noqa: B027
        """Takes what else is needed of the block whose tokens begin at `first`."""

    def _seen(self, first: Expr, length: Dim) -> tuple[Expr, Expr]:
        """Of `length` tokens from `first`: where those that the row sees stop, and start."""
        start = tirx.max(self.start - first, 0) if self.has_window else int64(0)
        return tirx.min(self.end - first, length), start

    def _score(self) -> None:
        tile = self.key_tile
        dots = local("dots", (self.group * tile.columns,), self.format.sum_dtype)
        peak = local("peak", (1,), "float32")
        queries = self.queries[[self.row, self.head, self.part, 0, 0, 0]]
        with span("lowest", "query", self.group) as query:
            store(self.peaks, [query], literal(float("-inf"), "float32"))
        keys = _Reader("key", self.keys, tile, self.head)
        with span("key_page", "block", self.blocks, in_order=True) as block:
            _touches(self.operands, [dots, self.scores, peak, self.peaks, *self.noted, *keys.own])
            page, first = self.where.page(self.first_block + block), block * BLOCK_TOKENS
            self._visit(page, first)
            keys.open(page)
            tiles = ceil_div(tirx.min(self.end - first, BLOCK_TOKENS), tile.columns)
            if tile.columns >= BLOCK_TOKENS:
                tiles = 1
            with span("key_tile", "tile", tiles, in_order=True) as n:
                _clear(dots)
                with T.sblock("dots"):
                    _touches([self.queries, self.keys, *keys.own], [dots])
                    keys.multiply(dots[[0]], queries, n, self.keys.shape[3])
                lane, length = n * tile.columns, tile.columns
                if BLOCK_TOKENS % tile.columns:
                    length = tirx.min(BLOCK_TOKENS - lane, length)
                with span("scores", "query", self.count, in_order=True) as query:
                    # The C compiler keeps this in a register, and would not an array's element.
                    store(peak, [0], self.peaks[[query]])
                    seen = self._seen(first + lane, length)
                    with span("score", "column", *seen, in_order=True) as column:
                        at = [query, first + lane + column]
                        dot = dots[[query * tile.columns + column]]
                        cached = [page, self.head, 0, 0, lane + column, 0]
                        score = let("score", self._scaled(dot, query, cached))
                        store(self.scores, at, score)
                        store(peak, [0], c_call("float32", "tq_larger", peak[[0]], score))
                    store(self.peaks, [query], peak[[0]])

    def _set_weight(self, query: Expr, token: Expr, weight: Expr) -> None:
        cell = self.cell
        store(self.weights, [token // cell, query, token % cell], weight)

    def _ignore(self, query: Expr, stop: Dim, start: Dim) -> None:
        """Gives a weight of zero to tokens that are multiplied but not seen."""
        with span("unseen", "token", stop, start) as token:
            self._set_weight(query, token, literal(0, self.weights.dtype))

    def _mix(self) -> None:
        tile = self.value_tile
        tiles, size = ceil_div(self.head_dim, tile.columns), self.group * tile.columns
        sums = local("mixed", (tiles * size,), self.format.sum_dtype)
        _clear(sums)
        (self._add_runs if isinstance(tile, PagedShape) else self._add_blocks)(sums, tiles, size)
        with (
            span("output", "query", self.count) as query,
            span("output_tile", "tile", tiles) as n,
            span(
                "output_feature", "column", tirx.min(self.head_dim - n * tile.columns, tile.columns)
            ) as column,
        ):
            mixed = self._mixed(sums[[n * size + query * tile.columns + column]], query)
            at = [self.row, self.first_head + query, n * tile.columns + column]
            store(self.result, at, self._times(mixed, self.scales[[query]]))

    def _add_blocks(self, sums: Operand, tiles: int, size: int) -> None:
        tile, lines = self.value_tile, self.values.shape[3]
        values = _Reader("value", self.values, tile, self.head)
        with span("value_page", "block", self.blocks, in_order=True) as block:
            _touches([*self.operands, self.weights], [sums, *values.own])
            values.open(self.where.page(self.first_block + block))
            used = tirx.min(ceil_div(self.end, self.cell) - block * lines, lines)
            with span("value_tile", "tile", tiles) as n, T.sblock("sums"):
                _touches([self.weights, self.values, *values.own], [sums])
                values.multiply(sums[[n * size]], self.weights[[block * lines, 0, 0]], n, used)

    def _add_runs(self, sums: Operand, tiles: int, size: int) -> None:
        """Each call takes a run of blocks, wherever in the cache those lie."""
        tile, lines = self.value_tile, self.values.shape[3]
        starts = local("starts", (self.run,), "int64")
        with span("value_run", "run", ceil_div(self.blocks, self.run), in_order=True) as run:
            _touches([*self.operands, self.weights], [sums, starts])
            first = run * self.run
            count = tirx.min(self.blocks - first, self.run)
            with span("value_page", "block", count) as block:
                page = self.where.page(self.first_block + first + block)
                store(starts, [block], page * math.prod(self.values.shape[1:]))
            with span("value_tile", "tile", tiles) as n, T.sblock("sums"):
                _touches([self.weights, self.values, starts], [sums])
                weights = self.weights[[first * lines, 0, 0]]
                values = self.values[[0, self.head, *_corner(tile, n)]]
                used = tirx.min(ceil_div(self.end, self.cell) - first * lines, self.run * lines)
                _call_paged(tile, [sums[[n * size]], weights, values, starts[[0]]], used)

    def _times(self, x: Expr, factor: Expr) -> Expr:
        return x * factor


class FloatTask(_Task):
    def _scaled(self, dot: Expr, query: Expr, cached: Index) -> Expr:
        return fixed.CHECK_FINITE.scalar(dot) * self.score_scale

    def _weigh(self, query: Expr) -> None:
        total = _reset(self.total, 0)
        with span("power", "token", self.end, self.start, in_order=True) as token:
            at = [query, token]
            power = let("power", c_call("float32", "tq_exp", self.scores[at] - self.peaks[[query]]))
            store(total, [0], total[[0]] + power.astype("float64"))
            self._set_weight(query, token, self._weight(power, token))
        store(self.scales, [query], c_call("float32", "tq_reciprocal", total[[0]]))

    def _weight(self, power: Expr, token: Expr) -> Expr:
        return power

    def _mixed(self, total: Expr, query: Expr) -> Expr:
        return fixed.CHECK_FINITE.scalar(total)


class NarrowFloatTask(FloatTask):
    """Multiplies a 16-bit cache's integers, and moves their shifts to the scores and weights."""

    def emit(self) -> None:
        self.value_steps = local("value_steps", (self.capacity,), "float32")
        self.noted.append(self.value_steps)
        super().emit()

    def _visit(self, page: Expr, first: Expr) -> None:
        with span("step", "lane", *self._seen(first, BLOCK_TOKENS)) as lane:
            shift = self.shifts[1][[page, self.head, 0, 0, lane, 0]]
            store(self.value_steps, [first + lane], _step(shift))

    def _scaled(self, dot: Expr, query: Expr, cached: Index) -> Expr:
        return super()._scaled(dot * _step(self.shifts[0][cached]), query, cached)

    def _weight(self, power: Expr, token: Expr) -> Expr:
        return power * self.value_steps[[token]]


class FixedTask(_Task):
    """Its float steps are those of `FloatTask`, by the runtime's integer forms of them."""

    def emit(self) -> None:
        # Each value's exponent, which is folded into its token's weight.
        self.balance = local("balance", (self.capacity,), "int32")
        self.weight_shifts = local("weight_shifts", (self.group,), "int32")
        self.top, self.norm = local("top", (1,), "int32"), local("norm", (1,), "uint64")
        self.noted.append(self.balance)
        super().emit()

    def _times(self, x: Expr, factor: Expr) -> Expr:
        return c_call("float32", "tq_times", x, factor)

    def _visit(self, page: Expr, first: Expr) -> None:
        with span("exponent", "lane", *self._seen(first, BLOCK_TOKENS)) as lane:
            shift = self.shifts[2][[page, self.head, 0, 0, lane, 0]]
            store(self.balance, [first + lane], fixed.BITS - shift)

    def _scaled(self, dot: Expr, query: Expr, cached: Index) -> Expr:
        query_shift = self.shifts[0][[self.row, self.head, self.part * self.group + query, 0]]
        unscaled = fixed.dequantize(dot, query_shift, self.shifts[1][cached])
        return self._times(unscaled, self.score_scale)

    def _weigh(self, query: Expr) -> None:
        """Their shift is that of RowShift("sum")."""
        total = _reset(self.total, 0)
        top = _reset(self.top, fixed.ZERO_EXPONENT)
        with span("power", "token", self.end, self.start, in_order=True) as token:
            at = [query, token]
            below = c_call("float32", "tq_exp_below", self.scores[at], self.peaks[[query]])
            store(self.scores, at, power := let("power", below))
            store(top, [0], fixed.raise_exponent(top[[0]], power, self.balance[[token]]))
            store(total, [0], c_call("float64", "tq_add_wide", total[[0]], power))
        store(self.scales, [query], c_call("float32", "tq_reciprocal", total[[0]]))

        norm = _reset(self.norm, 0)
        with span("size", "token", self.end, self.start, in_order=True) as token:
            term = fixed.magnitude(self.scores[[query, token]], self.balance[[token]] - top[[0]])
            store(norm, [0], norm[[0]] + term)
        store(self.weight_shifts, [query], fixed.shift_for(fixed.bit_length(norm[[0]]), top[[0]]))
        with span("weight", "token", self.end, self.start) as token:
            shift = self.weight_shifts[[query]] + self.balance[[token]]
            self._set_weight(query, token, fixed.quantize(self.scores[[query, token]], shift))

    def _mixed(self, total: Expr, query: Expr) -> Expr:
        return fixed.dequantize(total, self.weight_shifts[[query]], fixed.BITS)


class _Reader:
    """Gives one head's keys or values to a tile, a block at a time.

    A tile that cannot read 16 bits gets a copy on the stack, widened to its format.
    """

    def __init__(self, name: str, cache: Operand, tile: TileShape, head: Dim) -> None:
        self._name, self._cache, self._tile, self._head = name, cache, tile, head
        self._wide = self._start = None
        if isinstance(tile, PagedShape):
            self._start = _reset(local(f"{name}_start", (1,), "int64"), 0)
        elif cache.dtype != tile.format.operand_dtype:
            self._wide = local(f"wide_{name}s", cache.shape[2:], tile.format.operand_dtype)
        # Its arrays on the stack.
        self.own = [each for each in (self._wide, self._start) if each]

    def open(self, page: Expr) -> None:
        self._page = page
        if wide := self._wide:
            size = math.prod(wide.shape)
            with span(f"widen_{self._name}", "element", size) as element:
                at = reshape_index([element], (size,), wide.shape)
                store(wide, at, self._cache[[page, self._head, *at]].astype(wide.dtype))

    def multiply(self, sums: Expr, lhs: Expr, n: Expr, lines: int) -> None:
        """With tile `n` of the open block."""
        corner = _corner(self._tile, n)
        rhs = self._wide[corner] if self._wide else self._cache[[self._page, self._head, *corner]]
        if self._start:
            _call_paged(self._tile, [sums, lhs, rhs, self._start[[0]]], lines)
        else:
            emit_call(self._tile, sums, lhs, rhs, lines)


def _corner(tile: TileShape, n: Expr) -> Index:
    """Where tile `n` begins in a head's part of a block."""
    across = tile.panel // tile.columns
    return [n // across, 0, n % across * tile.columns, 0]


def _call_paged(tile: TileShape, firsts: Sequence[Expr], lines: Dim) -> None:
    T.evaluate(tirx.call_extern("void", tile.name, *map(tirx.address_of, firsts), lines))


def _step(shift: Expr) -> Expr:
    """2^-shift, from a sum that is large enough for the quick conversion."""
    return fixed.dequantize(literal(1 << 32, "uint64"), shift, 32)


def _touches(read: Sequence[Operand], updated: Sequence[Operand], *written: Expr) -> None:
    """For a block that finds its places through data, and so might reach any of a buffer."""
    T.reads(*(region(each.buffer) for each in (*read, *updated)))
    T.writes(*(region(each.buffer) for each in updated), *written)


def _reset(total: Operand, value: int) -> Operand:
    store(total, [0], literal(value, total.dtype))
    return total


def _clear(sums: Operand) -> None:
    with span("zero", "i", sums.shape[0]) as i:
        store(sums, [i], literal(0, sums.dtype))
