"""Takes one kernel out of its model as an entry, and shrinks that to a few rows and columns."""

import math
from collections.abc import Iterator
from dataclasses import replace

from tvm import ir, relax, tirx

from tvm_qwen.compiler.graph.function import Function, Node, Var
from tvm_qwen.compiler.graph.graph import Graph, dtype_of, shape_of
from tvm_qwen.compiler.graph.operator import Kind, Operator, with_extents
from tvm_qwen.compiler.graph.ops.attention import CachedAttention
from tvm_qwen.compiler.graph.ops.fixed import RowShift
from tvm_qwen.compiler.graph.ops.generic import TirCall
from tvm_qwen.compiler.graph.ops.indexing import Gather
from tvm_qwen.compiler.graph.ops.packing import GatherPacked, Pack, PairSums
from tvm_qwen.compiler.graph.ops.paged import BLOCK_TOKENS, CacheStore
from tvm_qwen.compiler.graph.ops.recompute import Recompute, RecomputePacked
from tvm_qwen.compiler.graph.ops.recurrence import Recurrence
from tvm_qwen.compiler.graph.ops.tiled import TiledMatMul
from tvm_qwen.compiler.graph.ops.views import Broadcast, Permute, Reshape, Slice
from tvm_qwen.compiler.graph.shapes import (
    ROWS,
    Dim,
    Shape,
    TensorType,
    ceil_div,
    same,
    same_shape,
    size,
)
from tvm_qwen.schedules.walk import find, substituted

# What is kept of a table that is looked up in, and of a mixture's experts.
_TABLE_ROWS = 8
_EXPERTS = 2


def as_entry(definition: relax.Function, name: str, max_rows: int) -> Function:
    """A kernel's Relax function, with its views and its epilogue."""
    # One that was stored or pickled has a copy of `ROWS`.
    extents = [x for var in (*definition.params, definition.body.body) for x in shape_of(var)]
    rows = next(iter(find(extents, tirx.Var)), ROWS)
    definition, graph = substituted(definition, rows, ROWS), Graph(name, max_rows)
    values = {v: graph.input(f"x{n}", *TensorType.of(v)) for n, v in enumerate(definition.params)}
    for binding in (binding for block in definition.body.blocks for binding in block.bindings):
        if isinstance(binding.value, ir.Call):
            operator, arguments = Node.of(binding.value)
            # `substituted` does not look into a call's attributes.
            operator = with_extents(operator, lambda extent: substituted(extent, rows, ROWS))
            values[binding.var] = graph.apply(operator, *(values[var] for var in arguments))
        else:
            values[binding.var] = graph.constant(binding.value.value.numpy())
    return graph.finish({"y": values[definition.body.body]})


def lead_of(function: Function) -> Var:
    """The value that a kernel's loops run over: its anchor, or else its result."""
    anchors = (v for v, node in function.nodes.items() if node.operator.kind >= Kind.ANCHOR)
    return next(anchors, *function.outputs.values())


def shrunk(function: Function, rows: int | None, columns: int | None, tokens: int) -> Function:
    """The smaller result is asked of the last call, which asks smaller operands of those before.

    An axis that depends on the entry's row count stays, for the caller to pass fewer rows. A cache
    keeps one head, with room for `tokens`. Raises ValueError if an operator objects.
    """
    (result,) = function.outputs.values()
    lead = lead_of(function)
    shape, blocks = shape_of(lead), ceil_div(tokens, BLOCK_TOKENS)
    smaller: tuple[int, ...]
    match function.nodes.get(lead):
        case Node(CachedAttention() as attention):
            smaller = (shape[0], attention.queries_per_key, shape[2])
        case Node(CacheStore()):
            smaller = (blocks, 1, *shape[2:])
        case Node(Pack() as pack):
            panels = _fewer(shape[:-3], rows and ceil_div(rows, pack.panel))
            lines = _fewer(shape[-3:-2], columns and pack.packing.lhs_lines(columns))
            smaller = (*panels, *lines, *shape[-2:])
        case Node(PairSums()):
            smaller = (*_fewer(shape[:-1], rows and ceil_div(rows, shape[-1])), shape[-1])
        case _:
            smaller = (*_fewer(shape[:-1], rows), *_fewer(shape[-1:], columns))
    shrinker = _Shrinker(function, blocks, columns)
    return shrinker.graph.finish(
        {"y": shrinker.value(result, _regrouped(shape, smaller, shape_of(result)))}
    )


def _fewer(shape: Shape, most: int | None) -> Shape:
    """At most `most` elements, for which the outer axes give way first."""
    if most is None or not all(isinstance(extent, int) for extent in shape):
        return shape
    kept: list[int] = []
    for extent in reversed(shape):
        kept.insert(0, min(extent, max(1, most // math.prod(kept))))
    return tuple(kept)


def _regrouped(before: Shape, after: Shape, other: Shape) -> Shape:
    """What `other`, a reshape of `before`, is when that shrinks to `after`."""
    result = list(other)
    for ours, theirs in _groups(before, other):
        if not same_shape(before[ours], after[ours]):
            total = size(after[ours])
            if not all(isinstance(extent, int) for extent in (total, *other[theirs][1:])):
                raise ValueError("a reshape mixes its rows and columns")
            for axis in reversed(range(theirs.start, theirs.stop)):
                is_whole = axis > theirs.start and total % other[axis] == 0
                result[axis] = other[axis] if is_whole else total
                total //= result[axis]
    return tuple(result)


def _groups(first: Shape, second: Shape) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes that hold the same elements in two shapes of one tensor."""
    start = other_start = 0
    for end in range(1, len(first) + 1):
        for other_end in range(other_start + 1, len(second) + 1):
            if same(size(first[start:end]), size(second[other_start:other_end])):
                yield slice(start, end), slice(other_start, other_end)
                start, other_start = end, other_end
                break


def _following(before: Shape, after: Shape, operand: Shape, *, leading: bool = True) -> Shape:
    """Shrinks the operand's axes that match the result's, counted from the end or the start."""
    shape = list(operand)
    for axis, (old, new) in enumerate(zip(before, after, strict=True)):
        places = (axis + len(operand) - len(before), *([axis] if leading else []))
        for place in (p for p in places if 0 <= p < len(operand) and same(operand[p], old)):
            shape[place] = new
            break
    return tuple(shape)


class _Shrinker:
    def __init__(self, function: Function, blocks: int, columns: int | None) -> None:
        self._function, self._blocks, self._columns = function, blocks, columns
        self.graph = Graph(function.name, function.max_rows)
        self._values: dict[tuple[Var, str], Var] = {}

    def value(self, var: Var, shape: Shape) -> Var:
        """`var` in the new graph, shrunk to `shape`."""
        key = var, repr(shape)
        if key not in self._values:
            self._values[key] = self._make(var, shape)
            if not same_shape(shape_of(self._values[key]), shape):
                raise ValueError("its operands do not follow its result")
        return self._values[key]

    def _make(self, var: Var, shape: Shape) -> Var:
        if var in self._function.weights:
            return self.graph.weight(self._function.weights[var])
        if var not in self._function.nodes:
            return self.graph.input(f"x{len(self._values)}", shape, dtype_of(var))
        operator, arguments = self._function.nodes[var]
        if isinstance(operator, Recompute | RecomputePacked):
            return self._recomputed(self._function.nodes[var], shape_of(var), shape)
        operator, shapes = self._asked(operator, shape_of(var), shape, *map(shape_of, arguments))
        operands = [self.value(*pair) for pair in zip(arguments, shapes, strict=True)]
        return self.graph.apply(operator, *operands)

    def _recomputed(self, node: Node, before: Shape, after: Shape) -> Var:
        """What the product reads too stays as that has it, and K stays whole."""
        operands = [self.value(node.arguments[0], after)]
        already = {var: new for (var, _), new in self._values.items()}
        for place, var in enumerate(node.arguments[1:], 1):
            shape = shape_of(var)
            if place == 3 or (place == 4 and isinstance(node.operator, Recompute)):
                batch = _following(before[:-2], after[:-2], shape[:-2], leading=False)
                shape = (*batch, after[place - 5], shape[-1])
            elif place in (5, 6) and len(shape) > place - 4:
                shape = (*shape_of(operands[4])[:-4], *shape[4 - place :])
            operands.append(already[var] if var in already else self.value(var, shape))
        return self.graph.apply(node.operator, *operands)

    def _asked(
        self, operator: Operator, before: Shape, after: Shape, *operands: Shape
    ) -> tuple[Operator, list[Shape]]:
        """The operator and its operands' shapes, for a result shrunk to `after`."""
        is_broadcast = operator.kind <= Kind.ELEMENTWISE
        shapes = [_following(before, after, each, leading=not is_broadcast) for each in operands]
        first = operands[0]
        match operator:
            case TirCall() | Recurrence() if not same_shape(before, after):
                raise ValueError("its TensorIR has fixed extents")
            case Reshape():
                return Reshape(after), [_regrouped(before, after, first)]
            case Broadcast():
                return Broadcast(after), shapes
            case Permute(axes):
                return operator, [tuple(after[axes.index(axis)] for axis in range(len(axes)))]
            case Slice(axis, start, count, step):
                reach = (
                    max(start, start + (after[axis] - 1) * step) + 1
                    if isinstance(count, int) and count != after[axis]
                    else first[axis]
                )
                return replace(operator, count=after[axis]), [
                    (*after[:axis], reach, *after[axis + 1 :])
                ]
            case Gather(axis):
                end = axis + len(operands[1])
                table = (*after[:axis], *_fewer(first[axis : axis + 1], _TABLE_ROWS), *after[end:])
                return operator, [table, after[axis:end]]
            case GatherPacked(packing, vectors):
                panel = max(packing.rhs.narrowest_panel, _TABLE_ROWS)
                table = (1, packing.rhs.lines(after[-1]), *packing.rhs.line_shape(panel))
                return GatherPacked(packing, min(vectors, panel), after[-1]), [table, after[:-1]]
            case Pack(_, _, panel):
                depth = min(first[-1], operator.stream.depth(after[-3]))
                source = (*after[:-4], _least(first[-2], after[-4] * panel), depth)
                shapes = [_following(first, source, each, leading=False) for each in operands]
            case RowShift():
                source = (*after[:-1], *_fewer(first[-1:], self._columns))
                shapes = [_following(first, source, each, leading=False) for each in operands]
            case PairSums():
                lines = _fewer(first[-3:-2], self._columns and ceil_div(self._columns, first[-1]))
                shapes = [(*after[:-1], *lines, *first[-2:])]
            case TiledMatMul():
                return _matmul(operator, before, after, *operands)
            case CacheStore():
                x = operands[1]
                return operator, [after, (x[0], 1, x[2]), *operands[2:]]
            case CachedAttention():
                # Keys, values, and any shifts of theirs.
                cached = {1, 2, *range(6, len(operands))[-2:]}
                return operator, [
                    shape
                    if 3 <= n <= 5
                    else (self._blocks if n in cached else shape[0], 1, *shape[2:])
                    for n, shape in enumerate(operands)
                ]
        return operator, shapes


def _least(extent: Dim, most: int) -> Dim:
    return min(extent, most) if isinstance(extent, int) else extent


def _matmul(
    operator: TiledMatMul, before: Shape, after: Shape, lhs: Shape, rhs: Shape, *chosen: Shape
) -> tuple[Operator, list[Shape]]:
    """The tile stays, and the whole of K. The panel narrows to the columns that are left."""
    (rows, columns), plan = after[-2:], operator.plan
    panel = min(plan.panel, ceil_div(columns, plan.tile_columns) * plan.tile_columns)

    def batch(shape: Shape) -> Shape:
        return _following(before[:-2], after[:-2], shape, leading=False)

    matrices = _fewer(rhs[:-4], _EXPERTS) if chosen else batch(rhs[:-4])
    return replace(operator, rows=rows, columns=columns, plan=plan._replace(panel=panel)), [
        (*batch(lhs[:-4]), ceil_div(rows, plan.tile_rows), *lhs[-3:]),
        (*matrices, ceil_div(columns, panel), rhs[-3], *operator.packing.rhs.line_shape(panel)),
        *map(batch, chosen),
    ]
