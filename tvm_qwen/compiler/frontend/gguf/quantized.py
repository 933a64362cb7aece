"""The integers and scales of a GGUF file's Q4_0 and Q8_0 tensors, and the mode that keeps them."""

from collections import Counter
from collections.abc import Mapping
from functools import partial

import numpy as np

from tvm_qwen.compiler.frontend.checkpoint.matcher import finite
from tvm_qwen.compiler.frontend.checkpoint.shards import FLOAT_TYPES
from tvm_qwen.compiler.frontend.gguf.files import GgufTensor
from tvm_qwen.compiler.ir.weight import Quantized
from tvm_qwen.schedules.choices import Numerics
from tvm_qwen.system.arrays import Array

_BLOCK = 32
_BITS = {"Q4_0": 4, "Q8_0": 8}


def default_numerics(tensors: Mapping[str, GgufTensor]) -> Numerics | None:
    """By the type of most of the layers' weights. Rounding another type to 4 bits would add as
    much error again as it has, so that gets 8."""
    sizes: Counter[str] = Counter()
    for name, tensor in tensors.items():
        if name.startswith("blk."):
            sizes[tensor.dtype] += tensor.size
    kind = max(sizes, key=sizes.__getitem__, default="F32")
    return None if kind in FLOAT_TYPES else "int4" if kind == "Q4_0" else "int8"


def quantized(tensor: GgufTensor) -> Quantized | None:
    if tensor.dtype not in _BITS or len(tensor.shape) < 2:
        return None
    return Quantized(
        _BITS[tensor.dtype], _BLOCK, partial(_levels, tensor), partial(_scales, tensor)
    )


def _blocks(tensor: GgufTensor) -> Array:
    block = np.dtype([("scale", "<f2"), ("codes", "u1", _BLOCK * _BITS[tensor.dtype] // 8)])
    return tensor.stored_rows().view(block).reshape(*tensor.shape[:-1], -1)


def _scales(tensor: GgufTensor) -> Array:
    return finite(_blocks(tensor)["scale"], tensor)


def _levels(tensor: GgufTensor) -> Array:
    codes = _blocks(tensor)["codes"]
    if tensor.dtype == "Q4_0":  # the low nibbles hold a block's first half, and 8 stands for zero
        codes = np.concatenate([codes & 15, codes >> 4], axis=-1) - 8
    return codes.view(np.int8).reshape(tensor.shape)
