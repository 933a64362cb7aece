"""From codes to floats and back. Constant codes are expanded only if their format needs it."""

import math
from collections.abc import Callable

import numpy as np
from onnx import TensorProto

from tvm_qwen.compiler.frontend.onnx import tensors
from tvm_qwen.compiler.frontend.onnx.builder import OnnxGraph
from tvm_qwen.compiler.frontend.onnx.converters.linear import matmul
from tvm_qwen.compiler.frontend.onnx.limits import UnsupportedError
from tvm_qwen.compiler.frontend.onnx.registry import MICROSOFT, converts
from tvm_qwen.compiler.graph.function import Var
from tvm_qwen.compiler.graph.graph import dtype_of, from_start, rank_of, shape_of
from tvm_qwen.compiler.graph.ops import elementwise as e
from tvm_qwen.compiler.graph.ops.functions import ROUND
from tvm_qwen.compiler.graph.ops.indexing import Gather
from tvm_qwen.compiler.graph.ops.reductions import Reduce
from tvm_qwen.compiler.graph.shapes import Shape
from tvm_qwen.compiler.graph.weight import Quantized
from tvm_qwen.system.arrays import Array

# What the codes of bitsandbytes stand for, by `quant_type`: FP4, and then NF4.
_BNB4_TABLES = (
    [sign * size / 12 for sign in (1, -1) for size in (0, 1 / 16, 8, 12, 4, 6, 2, 3)],
    [
        -1.0, -0.6961928, -0.52507305, -0.3949175, -0.28444138, -0.18477343, -0.091050036, 0.0,
        0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0,
    ],
)  # fmt: skip
_UNUSED_ZEROS = (
    "A MatMulNBits has both g_idx and packed zero points. As ONNX Runtime does on a CPU, we take "
    "those to be 8, which they are not. To have them applied, store them as floats, or compile the "
    "GPTQ checkpoint."
)


def _unpack(g: OnnxGraph, packed: Var, bits: int) -> Var:
    """The fields of each byte along the last axis, lowest first."""
    if bits not in (2, 4, 8) or dtype_of(packed) != "uint8":
        raise UnsupportedError(f"{bits}-bit fields in {dtype_of(packed)} are not supported")
    shifts = g.constant(range(0, 8, bits), "uint8")
    fields = g.map(e.AND, g.apply(e.SHIFT_RIGHT, g.unsqueeze(packed, -1), shifts), (1 << bits) - 1)
    return g.reshape(fields, [*shape_of(packed)[:-1], -1])


def _spread(g: OnnxGraph, setting: Var, x: Var, axis: int, block: int) -> Var:
    """A scale or zero point for each element of x.

    There is one for all, one for each index along `axis`, or one for each `block` along it.
    """
    setting = g.cast(setting, "float32")
    if math.prod(shape_of(setting)) == 1:
        return g.reshape(setting, [])
    axis = from_start(axis, rank_of(x))
    extent = shape_of(x)[axis]
    if block:
        return g.slice(g.repeat(setting, axis, block), axis, 0, extent)
    return g.reshape(setting, [extent, *[1] * (rank_of(x) - axis - 1)])


def _expand(g: OnnxGraph, codes: Var, scales: Var, zeros: Var | None, axis: int, block: int) -> Var:
    centred = g.cast(codes, "float32")
    if zeros is not None:
        centred = g.apply(e.SUBTRACT, centred, _spread(g, zeros, codes, axis, block))
    return g.apply(e.MULTIPLY, centred, _spread(g, scales, codes, axis, block))


def to_codes(
    g: OnnxGraph, steps: Var, zeros: Var | None, dtype: str, bits: int | None = None
) -> Var:
    """`steps` from the zero point, rounded to even and held within the type, or `bits` of it."""
    limits = np.iinfo(dtype)
    if limits.bits > 16:
        raise UnsupportedError(f"codes of type {dtype} are not supported")
    spare = limits.bits - (bits or limits.bits)
    codes = g.apply(ROUND, steps)
    if zeros is not None:
        codes = g.apply(e.ADD, codes, g.cast(zeros, "float32"))
    low, high = limits.min >> spare, limits.max >> spare
    # Counted from the lowest code, which the cast then gives a NaN, as ONNX Runtime does.
    held = g.map(e.MINIMUM, g.map(e.MAXIMUM, codes, low), high)
    above = g.cast(g.map(e.SUBTRACT, held, low), "int32")
    return g.cast(g.map(e.ADD, above, low), dtype)


def _expand_rows(
    g: OnnxGraph,
    codes: Var,
    scales: Var,
    zeros: Var | None,
    bits: int,
    block: int,
    groups: Var | None = None,
) -> Var:
    """Codes in blocks along the last axis, or else in the `groups` that are given for each.

    A constant matrix stays known by them too.
    """

    def by_columns(setting: Var) -> Var:
        if groups is None or not rank_of(setting):
            return setting
        return g.apply(Gather(1), setting, groups)

    settings = by_columns(scales), None if zeros is None else by_columns(zeros)
    rows = _expand(g, codes, *settings, -1, block if groups is None else 1)
    if not g.is_constant(rows) or rank_of(rows) != 2:
        return rows
    count, depth = shape_of(rows)
    if shape_of(scales) != (count, -(-depth // block)):
        return rows
    middle = 1 << (bits - 1) if dtype_of(codes) == "uint8" else 0

    def signed(x: Var, shape: Shape) -> Callable[[], Array]:
        load = g.weight_of(x).load
        return lambda: np.broadcast_to((load().astype(np.int16) - middle).astype(np.int8), shape)

    zeros = g.constant(0, "int8") if zeros is None else zeros
    points = np.unique(g.value(zeros))
    if not np.isin(points - np.float32(middle), range(-(1 << bits - 1), 1 << bits - 1)).all():
        return rows  # zero points that are floats may lie between codes
    given = Quantized(
        max(bits, 4),
        block,
        signed(codes, (count, depth)),
        g.weight_of(g.cast(scales, "float32")).load,
        signed(zeros, shape_of(scales)) if (points != middle).any() else None,
    )
    if kept := given if groups is None else given.grouped_by(g.value(groups)):
        g.stored_as(rows, kept)
    return rows


def _expand_packed(
    g: OnnxGraph,
    packed: Var,
    scales: Var,
    zeros: Var | None,
    bits: int,
    block: int,
    depth: int | None = None,
    groups: Var | None = None,
) -> Var:
    """Rows of packed codes, cut to `depth`. Without zero points, zero is the middle code."""
    outer = shape_of(packed)[:-1]
    scales = g.reshape(scales, [*outer, -1])
    if zeros is None:
        zeros = g.constant(1 << (bits - 1), "float32")
    else:
        zeros = g.reshape(zeros, [*outer, -1])
        if dtype_of(zeros) == "uint8":
            zeros = g.slice(_unpack(g, zeros, bits), -1, 0, shape_of(scales)[-1])
    codes = g.slice(_unpack(g, packed, bits), -1, 0, depth)
    return _expand_rows(g, codes, scales, zeros, bits, block, groups)


@converts("MatMulNBits", domain=MICROSOFT, idle={"weight_prepacked": [0]})
def matmul_n_bits(
    g: OnnxGraph,
    x: Var,
    packed: Var,
    scales: Var,
    zeros: Var | None = None,
    groups: Var | None = None,
    bias: Var | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,  # the least precision that the model allows
) -> Var:
    packed = g.reshape(packed, [N, -1])
    if groups is not None:
        groups = g.reshape(g.slice(groups, 0, 0, K), [K])  # it may be padded to whole blocks
        if bits == 4 and zeros is not None and dtype_of(zeros) == "uint8":
            _note_unused(g, _unpack(g, g.reshape(zeros, [N, -1]), bits), -(-K // block_size))
            zeros = None
    rows = _expand_packed(g, packed, scales, zeros, bits, block_size, K, groups)
    product = matmul(g, x, g.transpose(rows))
    return product if bias is None else g.apply(e.ADD, product, bias)


def _note_unused(g: OnnxGraph, zeros: Var, blocks: int) -> None:
    """The operator is ONNX Runtime's own, and its CPU kernel is what `validate` holds us to."""
    is_idle = g.is_constant(zeros) and (g.value(zeros)[:, :blocks] == 8).all()
    if not is_idle and _UNUSED_ZEROS not in g.notes:
        g.notes.append(_UNUSED_ZEROS)


@converts("MatMulBnb4", domain=MICROSOFT, idle={"training_mode": [0], "transB": [1]})
def matmul_bnb4(
    g: OnnxGraph,
    x: Var,
    packed: Var,
    scales: Var,
    *,
    K: int,
    N: int,
    block_size: int,
    quant_type: int,
) -> Var:
    """The whole matrix [N, K] is one row of blocks, with the high nibble of each byte first."""
    if quant_type not in range(len(_BNB4_TABLES)):
        raise UnsupportedError(f"its attribute 'quant_type' = {quant_type} is not supported")
    table = np.array(_BNB4_TABLES[quant_type], np.float32)
    pairs = g.constant([(table[byte >> 4], table[byte & 15]) for byte in range(256)])
    values = g.apply(Gather(), pairs, g.reshape(packed, [-(-N * K // 2)]))
    values = g.slice(g.reshape(values, [-1]), 0, 0, N * K)
    scales = g.reshape(scales, [-(-N * K // block_size)])
    rows = g.reshape(_expand(g, values, scales, None, 0, block_size), [N, K])
    return matmul(g, x, g.transpose(rows))


@converts("GatherBlockQuantized", domain=MICROSOFT)
def gather_block_quantized(
    g: OnnxGraph,
    data: Var,
    indices: Var,
    scales: Var,
    zeros: Var | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Var:
    axis = from_start(quantize_axis, rank_of(data))
    is_last = axis == rank_of(data) - 1
    if data in g.nibbles and is_last:
        table = _expand_rows(g, data, scales, zeros, 4, block_size)
    elif data in g.nibbles:
        table = _expand(g, data, scales, zeros, axis, block_size)
    elif is_last:
        table = _expand_packed(g, data, scales, zeros, bits, block_size)
    else:
        raise ValueError("packed data must be quantised along its last axis")
    return g.apply(Gather(from_start(gather_axis, rank_of(data))), table, indices)


@converts("DequantizeLinear")
@converts("DequantizeLinear", domain=MICROSOFT)
def dequantize_linear(
    g: OnnxGraph,
    codes: Var,
    scales: Var,
    zeros: Var | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = TensorProto.FLOAT,
) -> Var:
    if output_dtype == TensorProto.DOUBLE:
        raise UnsupportedError("the element type DOUBLE is not supported")
    return _expand(g, codes, scales, zeros, axis, block_size)


@converts("QuantizeLinear")
@converts("QuantizeLinear", domain=MICROSOFT)
def quantize_linear(
    g: OnnxGraph,
    x: Var,
    scales: Var,
    zeros: Var | None = None,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    precision: int = 0,
    saturate: int = 1,  # concerns only 8-bit floats, which are refused
) -> Var:
    if precision and tensors.computed_as(precision) != "float32":
        raise UnsupportedError(f"a division in {tensors.type_name(precision)} is not supported")
    if zeros is None:
        dtype = tensors.computed_as(output_dtype or TensorProto.UINT8)
        is_nibble = output_dtype in tensors.NIBBLES
    else:
        dtype, is_nibble = dtype_of(zeros), zeros in g.nibbles
        zeros = _spread(g, zeros, x, axis, block_size)
    steps = g.apply(e.DIVIDE, g.cast(x, "float32"), _spread(g, scales, x, axis, block_size))
    codes = to_codes(g, steps, zeros, dtype, 4 if is_nibble else None)
    if is_nibble:
        g.nibbles.add(codes)
    return codes


@converts("DynamicQuantizeLinear")
def dynamic_quantize_linear(g: OnnxGraph, x: Var) -> tuple[Var, Var, Var]:
    """The codes, scale and zero point that span the values of x, and zero."""
    values = g.reshape(x, [math.prod(shape_of(x))])
    low = g.map(e.MINIMUM, g.reshape(g.apply(Reduce("min"), values), []), 0)
    high = g.map(e.MAXIMUM, g.reshape(g.apply(Reduce("max"), values), []), 0)
    scale = g.map(e.DIVIDE, g.apply(e.SUBTRACT, high, low), 255)
    scale = g.map(e.WHERE, g.apply(e.EQUAL, high, low), 1, scale)
    zero = to_codes(g, g.apply(e.NEGATE, g.apply(e.DIVIDE, low, scale)), None, "uint8")
    return quantize_linear(g, x, scale, zero), scale, zero
