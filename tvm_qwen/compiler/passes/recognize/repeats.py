"""Sees through the reshapes and transposes that follow a repetition of key or value heads."""

import math

from tvm_qwen.compiler.ir.function import Node, Var
from tvm_qwen.compiler.ir.graph import Graph, shape_of
from tvm_qwen.compiler.ir.ops.views import Broadcast, Permute, Reshape

# For each axis of a view, the axes of a broadcast that it runs through, slowest first.
Layout = list[list[int]]

# Exporters put at most three views between a repetition and its product.
_MOST_VIEWS = 8


def without_repeated_heads(graph: Graph, x: Var) -> tuple[Var, int]:
    """[..., heads, M, N] as [..., heads / group, 1, M, N], and the group. Else x, and 1."""
    traced = _trace(graph, x, _MOST_VIEWS)
    if traced is None or len(shape_of(x)) < 3:
        return x, 1
    source, full, layout = traced
    stored = (1,) * (len(full) - len(shape_of(source))) + shape_of(source)
    if not layout[-3] or stored[repeated := layout[-3][-1]] != 1:
        return x, 1
    once = tuple(1 if axis == repeated else extent for axis, extent in enumerate(full))
    order = [axis for axes in layout for axis in axes]
    order = [axis for axis in range(len(full)) if axis not in order] + order
    *batch, heads, rows, columns = shape_of(x)
    view = graph.permute(graph.broadcast(graph.reshape(source, stored), once), order)
    group = full[repeated]
    return graph.reshape(view, [*batch, heads // group, 1, rows, columns]), group


def _trace(graph: Graph, x: Var, views: int) -> tuple[Var, tuple[int, ...], Layout] | None:
    """What was broadcast to make x, to which shape, and how x lays that out."""
    match graph.node(x):
        case Node(Broadcast(full), [source]):
            return source, full, [[axis] if extent > 1 else [] for axis, extent in enumerate(full)]
        case Node(Permute(axes), [inner]) if views and (traced := _trace(graph, inner, views - 1)):
            source, full, layout = traced
            return source, full, [layout[axis] for axis in axes]
        case Node(Reshape(shape), [inner]) if views and (traced := _trace(graph, inner, views - 1)):
            source, full, layout = traced
            pending = [axis for axes in layout for axis in axes]
            layout = []
            for extent in shape:
                layout.append([])
                while (span := math.prod(full[axis] for axis in layout[-1])) < extent:
                    layout[-1].append(pending.pop(0))
                if span != extent:
                    return None
            return source, full, layout
    return None
