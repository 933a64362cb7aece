"""bitsandbytes: NF4 or FP4 codes through a table, or bytes with a scale for each row."""

import math

import numpy as np

from tvm_qwen.compiler.frontend.checkpoint.quantized.codes import (
    Computed,
    EvenCodes,
    Load,
    Spacing,
    floats,
)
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
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.schema import SchemaError, json_object

_BYTES = Spacing(8, None)
# By `bnb_4bit_quant_storage`, the same bytes may pass for floats.
_STORAGE_BYTES = {"U8": 1, "I8": 1, "F16": 2, "BF16": 2, "F32": 4}


class BitsAndBytes(Method):
    def __init__(self, fields: Fields) -> None:
        super().__init__(fields)
        self._is_bytes = fields.flag("load_in_8bit")
        if fields.flag("load_in_4bit") == self._is_bytes:
            raise fields.error("load_in_4bit", 'just one of it and "load_in_8bit" must be true')
        self._by_width = Setting(fields, "load_in_8bit" if self._is_bytes else "load_in_4bit")
        self._kind = fields.choice("bnb_4bit_quant_type", ("nf4", "fp4"), "fp4")

    def holds_codes(self, parts: Parts) -> bool:
        is_narrow = parts.name == "weight" and parts.codes.dtype in ("I8", "U8")
        return is_narrow or f"{parts.name}.absmax" in parts

    def spacing(self, module: str) -> Spacing | None:
        return _BYTES if self._is_bytes else None

    def decode(self, parts: Parts) -> StoredTensor:
        return self._bytes(parts) if self._is_bytes else self._nibbles(parts)

    def _bytes(self, parts: Parts) -> StoredTensor:
        cause = self._by_width
        codes, peaks = parts.take("weight", ["I8"], cause), parts.take("SCB", FLOAT_TYPES, cause)
        require_shape(peaks, matrix_shape(codes, cause, 2)[:1], cause)
        if "weight_format" in parts and parts.take("weight_format", ["U8"], cause).read().any():
            raise InputError(f"{codes.path}: {codes.key!r} is in a GPU's order, and not in rows.")
        loads = lambda: codes.read().view(np.uint8) ^ 128, lambda: floats(peaks)[:, None] / 127
        return EvenCodes.of(codes, codes.shape, "bitsandbytes", _BYTES, *loads)

    def _nibbles(self, parts: Parts) -> StoredTensor:
        """The whole weight is one row of blocks."""
        cause = self._by_width
        codes = parts.take(parts.name, _STORAGE_BYTES, cause)
        table = self._table(parts, "quant_map", 16)
        by_kind = Setting(self.fields, "bnb_4bit_quant_type")
        name = f"{parts.name}.quant_state.bitsandbytes__{self._kind}"
        state = _fields(parts.take(name, ["U8"], by_kind))
        shape, block = state.integers("shape"), state.integer("blocksize")
        size = math.prod(shape)
        stored = math.prod(codes.shape) * _STORAGE_BYTES[codes.dtype]
        if min(shape, default=0) < 1 or stored != -(-size // 2):
            raise state.error("shape", f"tensor {codes.key!r} has {stored} bytes")
        scales = self._scales(parts, state, -(-size // block))

        def load() -> Array:
            byte = np.arange(256)
            pairs = floats(table)[np.stack([byte >> 4, byte & 15], axis=-1)]
            values = pairs.take(codes.read().reshape(-1).view(np.uint8), axis=0).reshape(-1)[:size]
            values *= _spread(scales(), block, size)
            return np.asarray(values.reshape(shape))

        return Computed.of(codes, shape, self._kind.upper(), load)

    def _scales(self, parts: Parts, state: Fields, count: int) -> Load:
        """With double quantisation they are codes themselves, less their mean."""
        cause, is_nested = Setting(state, "blocksize"), "nested_blocksize" in state
        scales = parts.take(f"{parts.name}.absmax", ["U8"] if is_nested else FLOAT_TYPES, cause)
        require_shape(scales, (count,), cause)
        if not is_nested:
            return lambda: floats(scales)
        block = state.integer("nested_blocksize")
        mean = state.number("nested_offset", above=-1)
        table = self._table(parts, "nested_quant_map", 256)
        outer = self._table(parts, "nested_absmax", -(-count // block))
        return lambda: floats(table)[scales.read()] * _spread(floats(outer), block, count) + mean

    def _table(self, parts: Parts, name: str, length: int) -> StoredTensor:
        table = parts.take(f"{parts.name}.{name}", FLOAT_TYPES, self._by_width)
        require_shape(table, (length,), self._by_width)
        return table


def _spread(scales: Array, block: int, size: int) -> Array:
    return scales.repeat(min(block, size))[:size]


def _fields(state: StoredTensor) -> Fields:
    """A tensor whose bytes are JSON."""
    try:
        values = json_object(state.read().tobytes().decode(errors="replace"))
    except SchemaError as error:
        raise InputError(f"{state.path}: tensor {state.key!r} is damaged: {error}.") from error
    return Fields(state.path, values, f"{state.key}.")
