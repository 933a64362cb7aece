"""Operands in GGUF's blocks, and those blocks as llama.cpp repacks them for its RVV kernels."""

import numpy as np
from gguf import GGMLQuantizationType, dequantize, quantize

from tvm_qwen.compiler.frontend.gguf.blocks import BLOCK_TYPES, six_bit_multiples
from tvm_qwen.system.arrays import Array

_SCALE_BYTES = 2
_K_BLOCK, _K_SUM = 256, 16


def in_blocks(matrix: Array, kind: str) -> tuple[Array, Array]:
    """The bytes of each row, and the values that they stand for."""
    if kind == "Q8_K":
        return _in_q8_k(matrix)
    if kind == "Q4_K":
        rows = _seeded_q4_k(matrix)
    else:  # `gguf` cannot write IQ4_NL, whose blocks are Q4_0's with other values for the levels
        rows = quantize(matrix, GGMLQuantizationType["Q4_0" if kind == "IQ4_NL" else kind])
    return rows, dequantize(rows, GGMLQuantizationType[kind])


def _seeded_q4_k(matrix: Array) -> Array:
    """`gguf` cannot write this type either, and no kernel's time depends on its values."""
    fields, random = np.dtype(BLOCK_TYPES["Q4_K"].fields), np.random.default_rng(0)
    shape = len(matrix), matrix.shape[1] // _K_BLOCK * fields.itemsize
    blocks = (rows := random.integers(256, size=shape, dtype=np.uint8)).view(fields)
    blocks["scale"] = random.uniform(0.5, 1, blocks.shape) / 128
    blocks["minimum"] = 7.5 * blocks["scale"]
    return rows


def _in_q8_k(matrix: Array) -> tuple[Array, Array]:
    """A block is a float scale, the levels, and the sum of every 16 of them."""
    blocks = matrix.reshape(len(matrix), -1, _K_BLOCK)
    scales = np.abs(blocks).max(axis=-1, keepdims=True) / 127
    levels = np.rint(blocks / scales).astype(np.int8)
    sums = levels.reshape(*scales.shape[:2], -1, _K_SUM).sum(axis=-1, dtype=np.int16)
    rows = np.concatenate([each.view(np.uint8) for each in (scales, levels, sums)], axis=-1)
    return rows.reshape(len(matrix), -1), (levels * scales).reshape(matrix.shape)


def repacked(blocks: Array, kind: str, together: int, run: int) -> Array:
    """Makes one block of several rows' blocks [rows, blocks, bytes], which give each part in turns.

    Of the levels, a row gives `run` bytes in its turn.
    """
    if together == 1:
        return blocks.ravel()
    if kind == "Q8_K":
        scales, levels, sums = np.split(blocks, [4, 4 + _K_BLOCK], axis=-1)
        parts = [(scales, 4), (levels, run), (sums, 2)]
    elif kind == "Q4_K":
        scales, minima, _, levels = np.split(blocks, [2, 4, 16], axis=-1)
        parts = [(scales, 2), (minima, 2), (_regrouped_multiples(blocks), 1), (levels, run)]
    else:
        scales, levels = np.split(blocks, [_SCALE_BYTES], axis=-1)
        # Repacked 4-bit levels are two's complement.
        parts = [(scales, _SCALE_BYTES), (levels ^ 0x88 if kind == "Q4_0" else levels, run)]
    outer = len(blocks) // together, blocks.shape[1]
    turns = (
        part.reshape(outer[0], together, outer[1], -1, size).transpose(0, 2, 3, 1, 4)
        for part, size in parts
    )
    return np.concatenate([each.reshape(*outer, -1) for each in turns], axis=-1).ravel()


def _regrouped_multiples(blocks: Array) -> Array:
    """Eight bytes with each group's two low nibbles, and four with the rest of two groups each."""
    fields = blocks.view(BLOCK_TYPES["Q4_K"].fields).ravel()
    scales, minima = (six_bit_multiples(fields, which) for which in (0, 1))
    low, high = scales & 15 | minima << 4, scales >> 4 | minima >> 4 << 2
    return np.hstack([low, high[:, :4] | high[:, 4:] << 4]).reshape(*blocks.shape[:2], -1)
