"""The metadata and tensors of a GGUF model, in one file or split into several."""

import math
import struct
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self

import numpy as np
from gguf import (
    GGML_QUANT_SIZES,
    GGMLQuantizationType,
    GGUFEndian,
    GGUFReader,
    GGUFValueType,
    ReaderField,
    ReaderTensor,
    dequantize,
)

from tvm_qwen.compiler.frontend.checkpoint.tensors import (
    FLOAT_TYPES,
    StoredTensor,
    add_once,
    finite,
)
from tvm_qwen.compiler.frontend.gguf.blocks import BLOCK_TYPES, BlockType
from tvm_qwen.compiler.frontend.gguf.parts import MAGIC, parts_of
from tvm_qwen.compiler.graph.weight import Quantized, Weight
from tvm_qwen.models.fields import Fields, check_readable
from tvm_qwen.models.gguf_change import GgufChange
from tvm_qwen.system.arrays import Array
from tvm_qwen.system.errors import InputError, reading

_LENGTH = struct.Struct("<Q")
_ARRAY_HEADER = struct.Struct("<IQ")


@dataclass(frozen=True)
class GgufTensor(StoredTensor):
    """Its shape has the outermost axis first, which is the reverse of the file's order."""

    offset: int
    nbytes: int
    row_order: Array | None = field(default=None, compare=False)
    """Where each of the checkpoint's rows is stored, along the outermost axis."""
    block_order: Array | None = field(default=None, compare=False)
    """Likewise for the blocks of a row."""

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def rows(self, start: int, count: int) -> Self:
        """A part of it, along its outermost axis."""
        size, shape = self.nbytes // self.shape[0], (count, *self.shape[1:])
        return replace(self, shape=shape, offset=self.offset + start * size, nbytes=count * size)

    def as_weight(self, key: str, shape: tuple[int, ...], change: GgufChange) -> Weight:
        """With the converter's change undone. Codes are kept where only whole blocks have moved."""
        tensor, columns = replace(self, row_order=change.rows), change.columns
        if columns is not None:
            size = GGML_QUANT_SIZES[GGMLQuantizationType[self.dtype]][0]
            blocks = columns[::size] // size
            if np.array_equal(columns, (size * blocks[:, None] + np.arange(size)).ravel()):
                tensor, columns = replace(tensor, block_order=blocks), None
        if columns is None and not change.restore and shape == self.shape:
            return tensor.weight(key, lambda: finite(tensor.read(), self))

        def load() -> Array:
            values = tensor.read() if columns is None else tensor.read()[..., columns]
            with np.errstate(all="ignore"):  # what has no way back is refused as not finite
                values = change.restore(values) if change.restore else values
            return finite(values.reshape(shape), self)

        return Weight(key, shape, "float32", load)

    def read(self) -> Array:
        with np.errstate(invalid="ignore"):  # an infinite scale is refused by its tensor's name
            values = dequantize(self.stored_rows(), GGMLQuantizationType[self.dtype])
        return values.reshape(self.shape)

    def stored_rows(self) -> Array:
        """The bytes of each row, in the checkpoint's order. A vector is one row."""
        with reading(self.path):
            stored = np.fromfile(self.path, np.uint8, self.nbytes, offset=self.offset)
        if stored.size < self.nbytes:
            raise _cut_short(self.path)
        rows = self.size // self.shape[-1]
        if self.row_order is not None:
            stored = stored.reshape(self.shape[0], -1)[self.row_order]
        if self.block_order is not None:
            stored = stored.reshape(rows, len(self.block_order), -1).take(self.block_order, axis=1)
        return stored.reshape(rows, -1)

    def weight(self, key: str, load: Callable[[], Array]) -> Weight:
        kind = BLOCK_TYPES.get(self.dtype) if len(self.shape) > 1 else None
        given = self._quantized(kind) if kind else None
        is_bfloat = self.dtype == "BF16"
        return Weight(key, self.shape, "float32", load, quantized=given, is_bfloat=is_bfloat)

    def _quantized(self, kind: BlockType) -> Quantized:
        def read(part: Callable[[Array], Array]) -> Array:
            blocks = self.stored_rows().view(kind.fields).ravel()
            with np.errstate(invalid="ignore"):
                return part(blocks).reshape(*self.shape[:-1], -1)

        return Quantized(
            kind.bits,
            kind.group,
            lambda: read(kind.levels),
            lambda: finite(read(kind.scales), self),
            offsets=(lambda: finite(read(kind.offsets), self)) if kind.minima else None,
        )


@dataclass(frozen=True)
class GgufFiles:
    metadata: Fields
    tensors: dict[str, GgufTensor]

    @classmethod
    def open(cls, path: Path) -> Self:
        """Reads only headers. `path` is the one file, or any part of a split model."""
        paths = parts_of(path)
        parts = [_read_header(each) for each in paths]
        tensors: dict[str, GgufTensor] = {}
        for index, (metadata, stored) in enumerate(parts):
            _check_place(metadata, index, len(paths))
            for tensor in stored:
                add_once(tensors, tensor.key, tensor)
        return cls(parts[0][0], tensors)

    def default_numerics(self) -> str | None:
        """By the type of most of the layers' weights. Other types than Q4_0 come mixed with wider
        ones, or are dequantised. `int8` keeps the wider ones, and adds little error to the rest."""
        sizes: Counter[str] = Counter()
        for name, tensor in self.tensors.items():
            if name.startswith("blk."):
                sizes[tensor.dtype] += tensor.size
        kind = max(sizes, key=sizes.__getitem__, default="F32")
        return None if kind in FLOAT_TYPES else "int4" if kind == "Q4_0" else "int8"


def _check_place(metadata: Fields, index: int, count: int) -> None:
    said = (
        metadata.integer("split.no", 0, least=0),
        metadata.integer("split.count", 1, least=0) or 1,
    )
    if said != (index, count):
        number, total = said[0] + 1, said[1]
        raise InputError(
            f"{metadata.path} is part {number} of {total} of a model, so its name must end in "
            f"-{number:05}-of-{total:05}.gguf, with the other parts beside it."
        )


def _read_header(path: Path) -> tuple[Fields, list[GgufTensor]]:
    check_readable(path)
    with reading(path), path.open("rb") as file:
        start = file.read(len(MAGIC))
    if not MAGIC.startswith(start):
        raise InputError(f"{path} is not a GGUF file: it does not begin with {MAGIC.decode()}.")
    if start != MAGIC:
        raise _cut_short(path)
    try:
        with reading(path):
            reader = _Reader(path)
    except (EOFError, struct.error):
        raise _cut_short(path) from None
    except (ValueError, KeyError, IndexError, OverflowError) as error:
        raise InputError(f"{path} cannot be read as GGUF: {str(error)[:200]!r}.") from error
    values = {name: _value(entry) for name, entry in reader.fields.items()}
    return Fields(path, values), [_tensor(path, each) for each in reader.tensors]


def _cut_short(path: Path) -> InputError:
    return InputError(f"{path} is cut short or damaged. Download it again.")


def _tensor(path: Path, stored: ReaderTensor) -> GgufTensor:
    shape = tuple(reversed(stored.shape.tolist()))
    kind = stored.tensor_type.name
    return GgufTensor(path, stored.name, shape, kind, stored.data_offset, stored.n_bytes)


def _value(entry: ReaderField) -> Any:
    stored = entry.parts[-1]
    match entry.types[0]:
        case GGUFValueType.ARRAY:
            return stored.tolist()
        case GGUFValueType.STRING:
            return stored.tobytes().decode(errors="replace")
        case GGUFValueType.FLOAT32:  # the shortest decimal, which is what config.json had
            return float(str(stored[0]))
        case _:
            return stored.item()


class _Reader(GGUFReader):
    """Reads an array in one piece, and notices the end of the file.

    The package makes NumPy views of each element, which takes many seconds for a vocabulary.
    """

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> Array:
        if int(offset) + int(count) * np.dtype(dtype).itemsize > len(self.data):
            raise EOFError
        return super()._get(offset, dtype, count, override_order)

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[Array], list[int], list[GGUFValueType]]:
        if self.endianess == GGUFEndian.BIG:
            raise ValueError("it is big-endian")
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        stored = self.data.data
        kind, count = _ARRAY_HEADER.unpack_from(stored, orig_offs)
        end = orig_offs + _ARRAY_HEADER.size
        if kind == GGUFValueType.STRING:
            texts = []
            for _ in range(count):
                start = end + _LENGTH.size
                end = start + _LENGTH.unpack_from(stored, end)[0]
                if end > len(stored):
                    raise EOFError
                texts.append(str(stored[start:end], "utf-8", "replace"))
            values = np.array(texts, object)
        elif kind in self.gguf_scalar_to_np:
            values = self._get(end, self.gguf_scalar_to_np[kind], count)
            end += values.nbytes
        else:
            raise ValueError(f"it has an array of {GGUFValueType(kind).name}")
        return end - orig_offs, [values], [0], [GGUFValueType.ARRAY, GGUFValueType(kind)]
