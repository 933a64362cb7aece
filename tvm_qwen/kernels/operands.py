"""Seeded operands for one kernel, each valid for the operator that reads it.

They are also of a size at which every one of them shows in the result.
"""

import math
from collections.abc import Sequence

import numpy as np

from tvm_qwen.compiler.codegen.definitions import source_of
from tvm_qwen.compiler.graph.constants import evaluate
from tvm_qwen.compiler.graph.function import Node, Var
from tvm_qwen.compiler.graph.operator import Kind
from tvm_qwen.compiler.graph.ops.attention import Attention, CachedAttention
from tvm_qwen.compiler.graph.ops.experts import BlendExperts, ChooseExperts
from tvm_qwen.compiler.graph.ops.fixed import BITS, DEQUANTIZE, RowShift
from tvm_qwen.compiler.graph.ops.indexing import Gather, GatherElements
from tvm_qwen.compiler.graph.ops.matmul import MatMul
from tvm_qwen.compiler.graph.ops.packing import LESS_PAIRS, GatherPacked, Pack, PairSums
from tvm_qwen.compiler.graph.ops.paged import BLOCK_TOKENS, CacheStore
from tvm_qwen.compiler.graph.ops.recompute import NO_WEIGHT, RecomputePacked, RestoreTiny
from tvm_qwen.compiler.graph.ops.recurrence import Recurrence, RowSlots
from tvm_qwen.compiler.graph.ops.tiled import TiledMatMul
from tvm_qwen.compiler.graph.shapes import TensorType
from tvm_qwen.kernels.definition import KernelDefinition
from tvm_qwen.kernels.tensor_ir import UndefinedError, result_of
from tvm_qwen.numerics.bfloat import as_bfloat
from tvm_qwen.numerics.formats import BFLOAT
from tvm_qwen.numerics.packing import Packing
from tvm_qwen.system.arrays import Array

# For operands with no rule of their own: whether floats are positive, and the integers' range.
# Each is plainer than the last, for a kernel such as a square root or a look-up in a short table.
_DRAWS = ((False, 1, 8), (True, 1, 8), (True, 0, 2), (True, 0, 1))


def seeded_values(kernel: KernelDefinition, tokens: int) -> dict[Var, Array]:
    """Every value of the kernel, from its operands to its result. A cache holds `tokens`."""
    *earlier, plainest = (_Seeder(kernel, tokens, *draw) for draw in _DRAWS)
    for seeder in earlier:
        try:
            values = seeder.run()
        except UndefinedError:
            raise
        except (ValueError, IndexError):
            continue
        if not np.isnan(values[kernel.result]).any():
            return values
    return plainest.run()


def seeded_operands(kernel: KernelDefinition, tokens: int) -> list[Array]:
    """Computes no result. An integer with no rule of its own is 0, which suits any index."""
    return _Seeder(kernel, tokens, False, 0, 1).operands()


class _Seeder:
    def __init__(
        self, kernel: KernelDefinition, tokens: int, is_positive: bool, low: int, high: int
    ) -> None:
        self._kernel, self._tokens = kernel, tokens
        self._is_positive, self._range = is_positive, (low, high)
        self._random = np.random.default_rng(0)
        self._values = dict(kernel.scalars)

    def operands(self) -> list[Array]:
        for node in self._kernel.steps.values():
            if node.operator.kind is not Kind.VIEW:
                for index, argument in enumerate(node.arguments):
                    source = source_of(argument, self._kernel.steps)
                    if source in self._kernel.buffers and source not in self._values:
                        ty = self._kernel.buffers[source]
                        self._values[source] = np.asarray(self._draw(node, index, ty), ty.dtype)
        return list(map(self._value, self._kernel.buffers))

    def run(self) -> dict[Var, Array]:
        kernel = self._kernel
        self.operands()
        return {var: self._value(var) for var in (*kernel.scalars, *kernel.buffers, *kernel.steps)}

    def _value(self, var: Var) -> Array:
        if var not in self._values and var in self._kernel.buffers:
            self._values[var] = self._any(self._kernel.buffers[var])
        elif var not in self._values:
            operator, arguments = self._kernel.steps[var]
            self._values[var] = result_of(operator, [self._value(each) for each in arguments])
        return self._values[var]

    def _any(self, ty: TensorType) -> Array:
        kind = np.dtype(ty.dtype).kind
        if kind == "f":
            values = self._normal(ty.shape)
            return np.asarray(np.abs(values) if self._is_positive else values, ty.dtype)
        return np.asarray(self._whole(ty, *((0, 2) if kind == "b" else self._range)), ty.dtype)

    def _normal(self, shape: Sequence[int]) -> Array:
        return np.asarray(self._random.standard_normal(shape, np.float32))

    def _whole(self, ty: TensorType, low: int, high: int) -> Array:
        return np.asarray(self._random.integers(low, high, ty.shape))

    def _draw(self, node: Node, index: int, ty: TensorType) -> Array:
        """Operand `index` of the call, when those before it are known."""
        operator = node.operator

        def earlier(index: int) -> Array:
            return self._value(node.arguments[index])

        match operator, index:
            case MatMul(), 1:
                return as_bfloat(self._normal(ty.shape))  # which every float format holds exactly
            case Attention(), 3 | 4 | 5:
                return self._addressing(ty, operator.blocks)[index - 3]
            case RowSlots() | Recurrence(), 1:
                return np.zeros(ty.shape)  # one sequence, which stays in its slot
            case TiledMatMul(), 0 | 1:
                return self._packed(operator.packing, ty, operator.depth, is_weight=index == 1)
            case GatherPacked(), 0:
                return self._packed(operator.packing, ty, operator.depth, is_weight=True)
            case (RecomputePacked(), 5) | (RestoreTiny(), 2):
                return np.full(ty.shape, NO_WEIGHT, ty.dtype)
            case GatherPacked(), 1:
                return self._whole(ty, 0, operator.vectors)
            case (Gather(axis) | GatherElements(axis), 1):
                return self._whole(ty, 0, earlier(0).shape[axis])
            case (TiledMatMul(), 2):
                return self._whole(ty, 0, earlier(1).shape[0])
            case (BlendExperts(), 2):
                return self._whole(ty, 0, earlier(1).shape[1])
            case (ChooseExperts(), 0) | (BlendExperts(), 1):
                return np.abs(self._normal(ty.shape))
            case Pack(), 1:
                return self._whole(ty, 11, 13)  # within 16 bits, which suits every format
            case Pack(), 2:
                return self._whole(ty, -2, 1)
            case (CacheStore(), 2 | 3 | 4) | (CachedAttention(), 3 | 4 | 5):
                first = 2 if isinstance(operator, CacheStore) else 3
                return self._addressing(ty, len(earlier(first - 2)))[index - first]
            case CachedAttention(), 0 | 1 | 2:
                return self._head(operator, index, ty)
            case CachedAttention(), _:
                # The shift that makes the queries, keys or values about 1.
                bits = _head_bits(operator, index - len(node.arguments) + 3) - 1
                return self._whole(ty, bits - 1, bits + 2)
            case (PairSums() | CacheStore() | Gather(), _) if ty.dtype == "int32":
                return self._whole(ty, -(2**24), 2**24)
            case _, 1 | 2 if operator in (DEQUANTIZE, LESS_PAIRS):
                bits = int(np.abs(earlier(0).astype(np.int64)).max()).bit_length()
                if operator == LESS_PAIRS:
                    return self._whole(ty, 0, 2 ** max(bits - 2, 0))
                return self._whole(ty, bits // 2 - 1, bits // 2 + 1)
        return self._any(ty)

    def _packed(self, packing: Packing, ty: TensorType, depth: int, *, is_weight: bool) -> Array:
        """Real vectors, scaled and packed as the compiler or the guest would."""
        stream = packing.rhs if is_weight else packing.lhs
        panel = stream.panel_of(ty.shape)
        vectors = self._normal((*ty.shape[:-4], ty.shape[-4] * panel, depth))
        operands = [as_bfloat(vectors) if is_weight and packing.format is BFLOAT else vectors]
        if scaling := stream.numbers.scaling:
            operands.append(evaluate(RowShift(scaling.norm), operands) - (BITS - scaling.bits))
        return evaluate(Pack(packing, "rhs" if is_weight else "lhs", panel), operands)

    def _head(self, attention: CachedAttention, index: int, ty: TensorType) -> Array:
        """Packed queries, keys or values. The queries' padding is zero."""
        if ty.dtype == "float32":
            values = self._normal(ty.shape)
        else:
            limit = 2 ** _head_bits(attention, index)
            values = self._whole(ty, -limit, limit)
        lines, _, cell = ty.shape[-3:]
        is_feature = np.arange(lines * cell).reshape(lines, 1, cell) < attention.head_dim
        return values * is_feature if index == 0 else values

    def _addressing(self, ty: TensorType, blocks: int) -> tuple[Array, Array, Array]:
        """Positions, sequences and a table of this shape: the last rows of one sequence."""
        positions = self._tokens - math.prod(ty.shape) + np.arange(math.prod(ty.shape))
        pages = self._random.permutation(blocks)[: -(-self._tokens // BLOCK_TOKENS)]
        return positions, np.zeros(ty.shape), np.resize(pages, ty.shape)


def _head_bits(attention: CachedAttention, operand: int) -> int:
    """Of the queries (0), keys (1) or values (2). The first two must be shorter than 2^BITS."""
    if operand and attention.cache_bits == 16:
        return 15
    return BITS - 1 - (0 if operand == 2 else attention.head_dim.bit_length() // 2)
