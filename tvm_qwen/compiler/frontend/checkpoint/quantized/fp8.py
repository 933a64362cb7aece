"""8-bit floats, with a scale for each block, for each row or for the whole matrix."""

import math

import numpy as np

from tvm_qwen.compiler.frontend.checkpoint.quantized.codes import Computed, by_blocks, floats
from tvm_qwen.compiler.frontend.checkpoint.quantized.method import (
    Method,
    Parts,
    Setting,
    matrix_shape,
    require_shape,
)
from tvm_qwen.compiler.frontend.checkpoint.tensors import FLOAT_TYPES, StoredTensor
from tvm_qwen.models.fields import Fields
from tvm_qwen.system.arrays import Array

FP8_TYPES = ("F8_E4M3", "F8_E5M2")


class Fp8(Method):
    def __init__(self, fields: Fields) -> None:
        super().__init__(fields)
        fields.choice("fmt", ("e4m3", "e5m2"), "e4m3")
        fields.choice("activation_scheme", ("dynamic", "static"), "dynamic")
        fields.choice("expert_dtype", ["fp8"], "fp8")
        fields.choice("scale_fmt", ("float", "ue8m0"), "float")
        self._by_block = Setting(fields, "weight_block_size")
        self._block = block_of(self._by_block) if self._by_block.name in fields else None

    def holds_codes(self, parts: Parts) -> bool:
        return parts.codes.dtype in FP8_TYPES

    def decode(self, parts: Parts) -> StoredTensor:
        codes = parts.take(parts.name, FP8_TYPES, self.named)
        # Whichever its name, it multiplies.
        name = f"{parts.name}_scale" + "_inv" * (f"{parts.name}_scale" not in parts)
        scales = parts.take(name, (*FLOAT_TYPES, "F8_E8M0"), self.named)
        *stack, rows, depth = matrix_shape(codes, self.named)
        count = math.prod(scales.shape) // math.prod(stack)
        unsaid = {1: (rows, depth), rows: (1, depth)}.get(count, (128, 128))
        return scaled_floats(codes, scales, self._block or unsaid, self._by_block)


def block_of(setting: Setting) -> tuple[int, ...]:
    block = setting.fields.integers(setting.name)
    if len(block) != 2 or min(block) < 1:
        raise setting.error("it must be two whole numbers above 0")
    return block


def blocks_in(
    shape: tuple[int, ...], block: tuple[int, ...], scales: StoredTensor, cause: Setting
) -> tuple[int, ...]:
    """The shape of the scales, with any axes of 1 that the file has left out."""
    counts = (*shape[:-2], *(-(-n // size) for n, size in zip(shape[-2:], block, strict=True)))
    if [n for n in scales.shape if n != 1] != [n for n in counts if n != 1]:
        require_shape(scales, counts, cause)
    return counts


def scaled_floats(
    codes: StoredTensor, scales: StoredTensor, block: tuple[int, ...], cause: Setting
) -> StoredTensor:
    counts = blocks_in(codes.shape, block, scales, cause)

    def load() -> Array:
        stored = codes.read()
        table = np.arange(256, dtype=np.uint8).view(stored.dtype).astype(np.float32)
        values: Array = table[stored.view(np.uint8)]  # several times as fast as a cast
        values *= by_blocks(floats(scales).reshape(counts), block, codes.shape)
        return values

    return Computed.of(codes, codes.shape, "FP8", load)
