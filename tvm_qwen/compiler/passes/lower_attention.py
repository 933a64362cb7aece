"""Gives paged attention its numerics, and with them the elements and the layout of its cache."""

from collections.abc import Sequence
from typing import Literal

from tvm_qwen.compiler.ir.function import Function, Node, Var
from tvm_qwen.compiler.ir.graph import Graph, dtype_of, rewrite, shape_of
from tvm_qwen.compiler.ir.ops.attention import Attention, CachedAttention
from tvm_qwen.compiler.ir.ops.fixed import RowShift
from tvm_qwen.compiler.ir.ops.packing import Pack
from tvm_qwen.compiler.ir.ops.paged import BLOCK_TOKENS, CacheStore
from tvm_qwen.compiler.ir.shapes import at_rows, ceil_div
from tvm_qwen.compiler.passes.context import Context
from tvm_qwen.schedules.attention import AttentionSpace
from tvm_qwen.schedules.choices import AttentionShape
from tvm_qwen.schedules.formats import FORMATS


def lower_attention(function: Function, context: Context) -> Function:
    def rule(graph: Graph, _: Var, node: Node) -> Var | None:
        match node:
            case Node(Attention() as attention, [q, k, v, *addressing]):
                operator = _planned(attention, q, k, function, context)
                return _lower(graph, attention, operator, (q, k, v), addressing)
        return None

    return rewrite(function, rule)


def _planned(
    attention: Attention, q: Var, k: Var, function: Function, context: Context
) -> CachedAttention:
    # The cache grows a token at a time, so it has no finished pairs for Winograd's format.
    numerics = FORMATS[context.numerics].at_run_time
    (rows, heads, head_dim), kv_heads = at_rows(shape_of(q), function.max_rows), shape_of(k)[1]
    shape = AttentionShape(numerics, rows, kv_heads, heads // kv_heads, head_dim, BLOCK_TOKENS)
    space, choice = AttentionSpace(shape, context.target), context.choice(function.name, shape)
    plan = space.plan(choice.trace.decisions) if choice else space.default
    sizes = shape.queries_per_key, head_dim, attention.window
    return CachedAttention(numerics, *sizes, plan, space.panels)


def _lower(
    graph: Graph,
    attention: Attention,
    operator: CachedAttention,
    qkv: tuple[Var, Var, Var],
    addressing: Sequence[Var],
) -> Var:
    q, k, v = qkv
    format, (rows, kv_heads, head_dim) = FORMATS[operator.numerics], shape_of(k)
    lines, cell = format.lhs_lines(head_dim), format.lhs_cell
    q = graph.reshape(q, (rows, kv_heads, operator.queries_per_key, head_dim))

    def cached(name: str, x: Var, panel_of: Literal["tokens", "features"], *block: int) -> Var:
        shape = (attention.blocks, kv_heads, *block)
        cache = graph.state(f"{attention.cache}.{name}", shape, dtype_of(x))
        return graph.apply(CacheStore(panel_of), cache, x, *addressing)

    def packed(width: int, depth: int, panel: int) -> tuple[int, ...]:
        return ceil_div(width, panel), format.lhs_lines(depth), panel, cell

    def quantized(x: Var, shift: Var) -> Var:
        words = graph.apply(Pack(1, lines, cell), x, shift)
        return graph.reshape(words, (rows, kv_heads, lines * cell))

    shifts = []
    if not format.is_float:
        key_shift = graph.apply(RowShift("euclidean"), k)
        value_shift = graph.apply(RowShift("largest"), v)
        k, v = quantized(k, key_shift), quantized(v, value_shift)
        shifts = [
            graph.apply(RowShift("euclidean"), q),
            cached("key_shifts", key_shift, "tokens", 1, 1, BLOCK_TOKENS, 1),
            cached("value_shifts", value_shift, "tokens", 1, 1, BLOCK_TOKENS, 1),
        ]
    queries = graph.apply(Pack(operator.plan.tile_rows, lines, cell), q, *shifts[:1])
    key_panel, value_panel = operator.panels
    keys = cached("keys", k, "tokens", *packed(BLOCK_TOKENS, head_dim, key_panel))
    values = cached("values", v, "features", *packed(lines * cell, BLOCK_TOKENS, value_panel))
    return graph.apply(operator, queries, keys, values, *addressing, *shifts)
