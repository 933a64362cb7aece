"""Gives paged attention its numerics, and with them the layout of its cache."""

from collections.abc import Sequence
from typing import Literal

from tvm_qwen.compiler.ir.function import Function, Node, Var
from tvm_qwen.compiler.ir.graph import Graph, dtype_of, rewrite, shape_of
from tvm_qwen.compiler.ir.ops.fixed import RowShift
from tvm_qwen.compiler.ir.ops.packing import Pack
from tvm_qwen.compiler.ir.ops.paged import BLOCK_TOKENS, Attention, CachedAttention, CacheStore
from tvm_qwen.compiler.passes.context import Context
from tvm_qwen.schedules.choices import attention_tile
from tvm_qwen.schedules.formats import FORMATS
from tvm_qwen.schedules.formats.format import WeightFormat
from tvm_qwen.target.target import Target


def lower_attention(function: Function, context: Context) -> Function:
    # The cache grows a token at a time, so it has no finished pairs for Winograd's format.
    format = FORMATS[FORMATS[context.numerics].at_run_time]

    def rule(graph: Graph, _: Var, node: Node) -> Var | None:
        match node:
            case Node(Attention() as attention, [q, k, v, *addressing]):
                return _lower(graph, attention, context.target, format, (q, k, v), addressing)
        return None

    return rewrite(function, rule)


def _lower(
    graph: Graph,
    attention: Attention,
    target: Target,
    format: WeightFormat,
    qkv: tuple[Var, Var, Var],
    addressing: Sequence[Var],
) -> Var:
    q, k, v = qkv
    (rows, heads, head_dim), kv_heads = shape_of(q), shape_of(k)[1]
    per_key = heads // kv_heads
    group, columns = attention_tile(target, format, per_key, BLOCK_TOKENS)
    operator = CachedAttention(format.name, per_key, group, columns, head_dim, attention.window)
    key_tile, value_tile = operator.tiles
    lines, cell = format.lhs_lines(head_dim), format.lhs_cell
    q = graph.reshape(q, (rows, kv_heads, per_key, head_dim))

    def cached(name: str, x: Var, panel_of: Literal["tokens", "features"], *block: int) -> Var:
        shape = (attention.blocks, kv_heads, *block)
        cache = graph.state(f"{attention.cache}.{name}", shape, dtype_of(x))
        return graph.apply(CacheStore(panel_of), cache, x, *addressing)

    def quantized(x: Var, shift: Var) -> Var:
        packed = graph.apply(Pack(1, lines, cell), x, shift)
        return graph.reshape(packed, (rows, kv_heads, lines * cell))

    shifts = []
    if not format.is_float:
        key_shift = graph.apply(RowShift("euclidean"), k)
        value_shift = graph.apply(RowShift("largest"), v)
        k, v = quantized(k, key_shift), quantized(v, value_shift)
        shifts = [
            graph.apply(RowShift("euclidean"), q),
            cached("key_shifts", key_shift, "tokens", 1, BLOCK_TOKENS, 1),
            cached("value_shifts", value_shift, "tokens", 1, BLOCK_TOKENS, 1),
        ]
    queries = graph.apply(Pack(group, lines, cell), q, *shifts[:1])
    keys = cached("keys", k, "tokens", lines, key_tile.panel, cell)
    values = cached("values", v, "features", BLOCK_TOKENS // cell, value_tile.panel, cell)
    return graph.apply(operator, queries, keys, values, *addressing, *shifts)
