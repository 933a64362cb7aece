"""Gives every MatMul its numerics and its layout. docs/architecture.md says why."""

import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np

from tvm_qwen.compiler.graph.balance import balance_of
from tvm_qwen.compiler.graph.constants import deferred, holding
from tvm_qwen.compiler.graph.function import Function, Node, Var
from tvm_qwen.compiler.graph.graph import Graph, rewrite, shape_of
from tvm_qwen.compiler.graph.ops.elementwise import SUBTRACT
from tvm_qwen.compiler.graph.ops.fixed import BITS, CHECK_FINITE, DEQUANTIZE, RowShift
from tvm_qwen.compiler.graph.ops.indexing import Gather, GatherElements
from tvm_qwen.compiler.graph.ops.matmul import ExpertMatMul, MatMul, Role
from tvm_qwen.compiler.graph.ops.packing import LESS_PAIRS, GatherPacked, Pack, PairSums
from tvm_qwen.compiler.graph.ops.recompute import (
    NO_WEIGHT,
    Recompute,
    RecomputePacked,
    RestoreTiny,
    least_room,
    tiny_weights,
)
from tvm_qwen.compiler.graph.ops.tiled import TiledMatMul
from tvm_qwen.compiler.graph.ops.views import Slice
from tvm_qwen.compiler.graph.shapes import at_rows, broadcast_shapes, size
from tvm_qwen.compiler.graph.weight import Quantized, Weight
from tvm_qwen.compiler.graph.weight_uses import weight_uses
from tvm_qwen.compiler.passes.context import Context
from tvm_qwen.numerics.formats import FUSED, Format
from tvm_qwen.numerics.modes import Mode, WeightUse
from tvm_qwen.numerics.numbers import Scaling
from tvm_qwen.numerics.packing import Packing
from tvm_qwen.schedules.choices import MatmulKey, MatmulPlan
from tvm_qwen.schedules.tiles.registry import packing_for
from tvm_qwen.system.arrays import Array
from tvm_qwen.system.errors import InputError


@dataclass(frozen=True)
class _Rhs:
    """A right operand, ready for the tiles."""

    packed: Var
    # [..., N, 1] and [..., 1, K]: a value's shift is its column's less its feature's balance.
    shift: Var | None = None
    balance: Var | None = None
    # Of a constant in `fixed`: the weights that rounding has damaged.
    tiny: Var | None = None
    # [..., 1, K]: as `Quantized.order`.
    order: Var | None = None


def lower_matmuls(functions: Sequence[Function], context: Context) -> list[Function]:
    lowering = _Lowering(functions, context)
    return [rewrite(function, lowering.rule) for function in functions]


def matmul_groups(
    functions: Sequence[Function], context: Context
) -> dict[Hashable, dict[Var, MatmulKey]]:
    """The MatMuls of all entries, grouped by the constant that they read, or else alone."""
    groups: dict[Hashable, dict[Var, MatmulKey]] = defaultdict(dict)
    uses, bfloats = weight_uses(functions), set()
    for function in functions:
        for var, (operator, arguments) in function.nodes.items():
            if isinstance(operator, MatMul | ExpertMatMul):
                weight = function.weights.get(arguments[1])
                key = _key(function, var, context.mode, uses)
                shared = (weight.name, key.format_name) if weight else var
                groups[shared][var] = key
                if weight and weight.stored.is_bfloat:
                    bfloats.add(shared)
    for shared in bfloats:
        format_name = context.planner.for_bfloat(distinct(groups[shared]))
        groups[shared] = {
            var: key._replace(format_name=format_name) for var, key in groups[shared].items()
        }
    return groups


def distinct(group: dict[Var, MatmulKey]) -> list[MatmulKey]:
    return sorted(set(group.values()))


def _key(function: Function, var: Var, mode: Mode, uses: Mapping[str, WeightUse]) -> MatmulKey:
    operator, (_, rhs, *_) = function.nodes[var]
    *batch, rows, columns = at_rows(shape_of(var), function.max_rows)
    is_constant = rhs in function.weights
    role = operator.role if isinstance(operator, MatMul) else "general"
    if isinstance(operator, ExpertMatMul):
        batch, rows = [*batch, rows], 1
    elif len(shape_of(rhs)) == 2:
        batch, rows = [], math.prod(batch) * rows
    format = mode.at_run_time
    if role == "router" and not format.is_float:
        format = FUSED
    elif is_constant and role == "general":
        format = mode.format_for(uses[function.weights[rhs].name]) or format
    return MatmulKey(format.name, math.prod(batch), rows, columns, shape_of(rhs)[-2], is_constant)


class _Lowering:
    def __init__(self, functions: Sequence[Function], context: Context) -> None:
        self._progress, self._given = context.progress, context.given
        self._mode, self._fitted = context.mode, context.fitted
        self._target = context.target
        self._uses = weight_uses(functions)
        self._assumed_balance = context.assumed_balance
        self._choices: dict[Var, tuple[Packing, MatmulPlan]] = {}
        # By name: the constants that are packed, with their panels, and the balance of each.
        self._packed = {
            name: ((packing := packing_for(self._target, format)), packing.rhs.narrowest_panel)
            for name, use in self._uses.items()
            if not use.is_multiplied and (format := self._mode.format_for(use))
        }
        self._balances: dict[str, Array | None] = {}
        self._tiny: dict[str, Weight] = {}
        for shared, group in matmul_groups(functions, context).items():
            keys = distinct(group)
            plans = dict(zip(keys, context.planner.matmuls(keys), strict=True))
            columns, panel = [plan.tile_columns for plan in plans.values()], plans[keys[0]].panel
            packing = packing_for(self._target, keys[0].format, columns, panel)
            self._choices |= {var: (packing, plans[key]) for var, key in group.items()}
            if isinstance(shared, tuple):
                self._packed[shared[0]] = packing, panel

    def rule(self, graph: Graph, var: Var, node: Node) -> Var | None:
        match node:
            case Node(MatMul(role), [lhs, rhs]):
                if len(shape_of(rhs)) == 2:
                    *leading, depth = shape_of(lhs)
                    lhs = graph.reshape(lhs, (size(tuple(leading)), depth))
                return graph.reshape(self._multiply(graph, var, role, lhs, rhs), shape_of(var))
            case Node(ExpertMatMul(), [x, experts, chosen]):
                lhs = graph.reshape(x, (*shape_of(x)[:-1], 1, shape_of(x)[-1]))
                product = self._multiply(graph, var, "general", lhs, experts, chosen)
                return graph.reshape(product, shape_of(var))
            case Node(Gather(0), [table, indices]) if (
                graph.is_constant(table) and len(shape_of(table)) == 2
            ):
                return self._gather_packed(graph, table, indices)
        return None

    def _multiply(
        self, graph: Graph, var: Var, role: Role, lhs: Var, matrix: Var, *chosen: Var
    ) -> Var:
        packing, plan = self._choices[var]
        match self._given.get(graph.name):
            case MatmulKey() as given, choice:
                # Alone, a weight no longer shows why it has another format than the mode's own.
                plan = plan.deciding(choice.trace.decisions)
                packing = packing_for(self._target, given.format, [plan.tile_columns], plan.panel)
        format = plan.tile(packing).format
        (*_, rows, depth), columns = shape_of(lhs), shape_of(matrix)[-1]
        if depth > format.max_depth:
            raise InputError(
                f"{graph.origin} sums {depth} products; the limit is {format.max_depth}"
            )
        rhs = self._prepare(graph, matrix, role, packing, plan.panel)
        tiled = TiledMatMul(packing, rows, columns, depth, plan)
        pack = Pack(packing, "lhs", plan.tile_rows)
        if rhs.shift is None or format.activations.scaling is None:
            sums = graph.apply(tiled, graph.apply(pack, lhs), rhs.packed, *chosen)
            return graph.apply(CHECK_FINITE, sums)

        def picked(x: Var) -> Var:
            return graph.apply(Gather(), x, *chosen) if chosen else x

        floats = lhs
        balance, order = ([] if x is None else [picked(x)] for x in (rhs.balance, rhs.order))
        for by_feature in (*balance, *order):
            # Each matrix of a batch has its own, so each needs its own left operand.
            batch = broadcast_shapes(shape_of(lhs)[:-2], shape_of(by_feature)[:-2])
            lhs = graph.broadcast(lhs, (*batch, rows, depth))
        if order:
            places = graph.broadcast(order[0], shape_of(lhs))
            lhs = graph.apply(GatherElements(len(shape_of(lhs)) - 1), lhs, places)
        scaling = Scaling("sum", BITS) if role == "mixing" else format.activations.scaling
        shift = _shift(graph, scaling, lhs, *balance)
        packed = graph.apply(pack, lhs, shift, *balance)
        sums = graph.apply(tiled, packed, rhs.packed, *chosen)
        if format.counts_pairs:
            excess = graph.transpose(_pair_sums(graph, rhs.packed, columns))
            sums = graph.apply(LESS_PAIRS, sums, _pair_sums(graph, packed, rows), picked(excess))
        shifts = shift, picked(graph.transpose(rhs.shift))
        product = graph.apply(DEQUANTIZE, sums, *shifts)
        if format.is_quantized:
            return product
        if rhs.tiny is None:
            return graph.apply(Recompute(), product, *shifts, floats, graph.transpose(matrix))
        even = graph.constant([[0]], "int32")
        constant = rhs.packed, rhs.tiny, even if rhs.balance is None else rhs.balance, *chosen
        return graph.apply(RecomputePacked(packing), product, *shifts, floats, *constant)

    def _prepare(self, graph: Graph, matrix: Var, role: Role, packing: Packing, panel: int) -> _Rhs:
        format, pack = packing.format, Pack(packing, "rhs", panel)
        weight = graph.weight_of(matrix) if graph.is_constant(matrix) else None
        given = weight.quantized_columns if weight else None
        if weight and given and self._mode.keeping_format(self._uses[weight.name]) is format:
            return _as_given(graph, weight.stored, given, replace(pack, given="levels"))
        vectors = graph.transpose(matrix)
        if format.weights.scaling is None:
            return _Rhs(graph.apply(pack, vectors))
        balance = None if role == "scores" else self._balance(graph, matrix, role, format)
        zero = graph.constant([[0]], "int32")
        unbalance = [] if balance is None else [graph.apply(SUBTRACT, zero, balance)]
        if role == "mixing":
            shift = graph.constant([[BITS]], "int32")
        else:
            shift = _shift(graph, format.weights.scaling, vectors, *unbalance)
        if weight and format.is_searched and weight.stored.name in self._fitted:
            return _Rhs(self._pack_fitted(graph, weight.stored, pack), shift, balance)
        packed = graph.apply(pack, vectors, shift, *unbalance)
        if weight is None or format.is_quantized:
            return _Rhs(packed, shift, balance)
        return _Rhs(packed, shift, balance, self._tiny_weights(graph, vectors, shift, balance))

    def _tiny_weights(self, graph: Graph, vectors: Var, shift: Var, balance: Var | None) -> Var:
        """Found now, since the size of their list is part of the plan."""
        weight = graph.weight_of(vectors)
        *batch, columns, depth = weight.shape
        name = f"{weight.name}#tiny{graph.weight_of(shift).name}"
        if name not in self._tiny:
            room = least_room(columns * depth, is_bfloat=weight.stored.is_bfloat)
            if self._assumed_balance:
                listed = np.broadcast_to(np.uint64(NO_WEIGHT), (*batch, room))
            else:
                with holding(weight) as values:
                    shifts = np.broadcast_to(graph.value(shift), (*batch, columns, 1))
                    uneven = None if balance is None else graph.value(balance)
                    listed = tiny_weights(values, shifts, uneven, room)
            self._tiny[name] = Weight(name, listed.shape, "uint64", lambda: listed, "tiny")
        return graph.weight(self._tiny[name])

    def _pack_fitted(self, graph: Graph, stored: Weight, pack: Pack) -> Var:
        """Deferred, so that a model is calibrated only once its weights are written."""
        (*vectors, depth), key = stored.shape, stored.name
        groups = -(-depth // pack.stream.numbers.group)

        def part(name: str, dtype: str, width: int, load: Callable[[], Array]) -> Var:
            return graph.weight(deferred(f"{key}#{name}", (*vectors, width), dtype, load))

        levels = part("fitted", "int8", depth, lambda: self._fitted[key].levels[..., :depth])
        scales = part("steps", "int16", groups, lambda: self._fitted[key].scales)
        unshifted = graph.constant([[0]], "int32")
        return graph.apply(replace(pack, given="levels"), levels, unshifted, scales)

    def _balance(self, graph: Graph, matrix: Var, role: Role, format: Format) -> Var | None:
        """For each feature, the exponent of its size in `matrix`, where that matters."""
        if role == "mixing" or not graph.is_constant(matrix):
            shifts = graph.apply(RowShift("largest"), matrix)
            return graph.transpose(graph.apply(SUBTRACT, graph.constant(BITS, "int32"), shifts))
        name = graph.weight_of(matrix).name
        if name not in self._balances:
            self._progress.advance("Reading weights", len(self._balances) + 1, len(self._packed))
            try:
                balancer = self._assumed_balance or balance_of
                self._balances[name] = balancer(graph.weight_of(matrix), format)
            except ValueError as error:
                raise InputError(f"{graph.origin}: {error}") from None
        uneven = self._balances[name]
        return None if uneven is None else graph.constant(uneven)

    def _gather_packed(self, graph: Graph, table: Var, indices: Var) -> Var | None:
        """Looks rows up in the packed copy of `table`, if there is one. A MatMul may share it."""
        matrix = graph.transpose(table)
        if graph.weight_of(matrix).name not in self._packed:
            return None
        packing, panel = self._packed[graph.weight_of(matrix).name]
        rhs = self._prepare(graph, matrix, "general", packing, panel)
        vectors, depth = shape_of(table)
        rows = graph.apply(GatherPacked(packing, vectors, depth), rhs.packed, indices)
        if rhs.shift is None:
            return rows
        zero = graph.constant(0, "int32")
        unbalance = zero
        if rhs.balance is not None:
            unbalance = graph.apply(SUBTRACT, zero, graph.reshape(rhs.balance, (depth,)))
        rows = graph.apply(DEQUANTIZE, rows, graph.apply(Gather(), rhs.shift, indices), unbalance)
        if rhs.tiny is None:
            return rows
        indices = graph.reshape(indices, (*shape_of(indices), 1))
        return graph.apply(RestoreTiny(vectors), rows, indices, rhs.tiny)


def _as_given(graph: Graph, stored: Weight, given: Quantized, pack: Pack) -> _Rhs:
    """A file's own integers and scales. Balancing would change them."""
    (*vectors, depth), numbers = stored.shape, pack.packing.format.weights

    def part(name: str, dtype: str, load: Callable[[], Array], width: int) -> Var:
        return graph.weight(Weight(f"{stored.name}#{name}", (*vectors, width), dtype, load))

    def by_groups(name: str, load: Callable[[], Array]) -> Var:
        blocks = np.arange(0, depth, numbers.group) // given.block
        return part(f"{name}{numbers.group}", "float32", lambda: load()[..., blocks], len(blocks))

    scales = by_groups("scales", given.scales)
    offsets = [] if given.is_symmetric else [by_groups("offsets", given.zero_values)]
    sizes = by_groups("sizes", lambda: given.sizes(numbers.bits))
    shift = _shift(graph, Scaling("largest", numbers.scale_bits), sizes)
    levels = part("levels", "int8", given.levels, depth)
    order = None if given.order is None else graph.constant(given.order)
    return _Rhs(graph.apply(pack, levels, shift, scales, *offsets), shift, order=order)


def _shift(graph: Graph, scaling: Scaling, x: Var, *balance: Var) -> Var:
    shift = graph.apply(RowShift(scaling.norm), x, *balance)
    spare = BITS - scaling.bits
    return graph.apply(SUBTRACT, shift, graph.constant(spare, "int32")) if spare else shift


def _pair_sums(graph: Graph, packed: Var, count: int) -> Var:
    """Winograd's excess for the `count` real vectors of a packed operand, as [..., count, 1]."""
    sums = graph.apply(PairSums(), packed)
    *batch, panels, panel = shape_of(sums)
    sums = graph.reshape(sums, (*batch, panels * panel, 1))
    return graph.apply(Slice(len(batch), 0, count), sums)
