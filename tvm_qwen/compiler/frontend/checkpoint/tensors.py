"""The tensors in a folder's safetensors files, and how they match those that a config implies."""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  Teaches NumPy, and so safetensors, names such as "bfloat16".
import numpy as np
from safetensors import SafetensorError, safe_open

from tvm_qwen.compiler.graph.weight import Quantized
from tvm_qwen.models.decoder import EMBEDDING, HEAD
from tvm_qwen.models.family import Family
from tvm_qwen.models.fields import Fields, blob_folders, check_readable, is_below
from tvm_qwen.system.arrays import Array
from tvm_qwen.system.errors import InputError, reading

WHOLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
_CACHED_ELEMENTS = 1 << 18
MAX_SHARDS = 4096
FLOAT_TYPES = ("BF16", "F16", "F32")
_NUMPY_TYPES = {
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "FIU" for size in (1, 2, 4, 8)},
}
Keys = Callable[[str], str | None]
"""As `Family.weight_key`."""


@dataclass(frozen=True)
class StoredTensor(ABC):
    """A tensor as a file holds it, or as an adapter changes it."""

    path: Path
    key: str
    shape: tuple[int, ...]
    dtype: str
    """In its file's spelling, such as BF16 or Q4_0."""

    @abstractmethod
    def read(self) -> Array: ...

    @property
    def quantized(self) -> Quantized | None:
        """The integers and scales that `read` multiplies out, if a tile could hold them."""
        return None


@dataclass(frozen=True)
class SafeTensor(StoredTensor):
    offset: int

    def read(self) -> Array:
        """The library gives NumPy no 8-bit floats, and would parse the header for each tensor."""
        size = math.prod(self.shape)
        with reading(self.path):
            values = np.fromfile(self.path, _NUMPY_TYPES[self.dtype], size, offset=self.offset)
        if values.size < size:
            raise InputError(f"{self.path} is cut short or damaged. Download it again.")
        return values.reshape(self.shape)

    def column_maxima(self) -> Array:
        """A matrix's largest magnitudes, in float32. Sizes are ordered as their bits are."""
        rows, columns = self.shape
        step, peaks = max(1, _CACHED_ELEMENTS // columns), []
        with _mapped(self.path) as file:
            stored = file.get_slice(self.key)
            for start in range(0, rows, step):
                part = stored[start : min(start + step, rows)]
                bits = part.view(f"u{part.itemsize}")
                peaks.append((bits << 1).max(axis=0) >> 1)
        return np.asarray(np.max(peaks, axis=0).view(part.dtype), np.float32)


def stored_tensors(folder: Path, key_of: Keys = Family.weight_key) -> dict[str, SafeTensor]:
    """By their weights' keys. Reads only the files' headers."""
    tensors: dict[str, SafeTensor] = {}
    for path in _files(folder):
        for tensor in tensors_in(path):
            if (key := key_of(tensor.key)) is not None:
                add_once(tensors, key, tensor)
    return tensors


def add_once(tensors: dict[str, Any], key: str, tensor: StoredTensor) -> None:
    first = tensors.setdefault(key, tensor)
    if first.key != tensor.key:
        raise InputError(f"{tensor.path}: {first.key!r} and {tensor.key!r} name the same weight.")
    if first is not tensor:
        raise InputError(f"Tensor {tensor.key!r} is in both {first.path} and {tensor.path}.")


def tensors_in(path: Path) -> list[SafeTensor]:
    with _mapped(path) as file, path.open("rb") as raw:  # the library has checked the header
        header = json.loads(raw.read(int.from_bytes(raw.read(8), "little")))
        entries = ((key, header[key]) for key in file.offset_keys())
        return [
            SafeTensor(path, key, tuple(e["shape"]), e["dtype"], raw.tell() + e["data_offsets"][0])
            for key, e in entries
        ]


def shard_names(index: Path) -> list[str]:
    """The files that an index lists, each a plain path below the index's folder."""
    weight_map = Fields.read(index).section("weight_map")
    for key, name in weight_map.values.items():
        if not (isinstance(name, str) and name.endswith(".safetensors") and is_below(name)):
            raise weight_map.error(key, "a shard must be a .safetensors file in the same folder")
    names = sorted(set(weight_map.values.values()))
    if not 1 <= len(names) <= MAX_SHARDS:
        raise InputError(f"{index}: weight_map lists {len(names)} shards, not 1 to {MAX_SHARDS}.")
    return names


def _files(folder: Path) -> list[Path]:
    if (folder / WHOLE_FILE).exists():
        return [folder / WHOLE_FILE]
    if not (folder / INDEX_FILE).exists():
        pickled = any(folder.glob("pytorch_model*.bin"))
        hint = " Its .bin weights are pickles, which can run code. Save them as safetensors."
        raise InputError(f"{folder} has no {WHOLE_FILE} or {INDEX_FILE}.{hint if pickled else ''}")
    paths = [folder / name for name in shard_names(folder / INDEX_FILE)]
    homes = [folder.resolve(), *blob_folders(folder.resolve())]
    for path in paths:
        check_readable(path)
        if not any(map(path.resolve().is_relative_to, homes)):
            raise InputError(f"{path} is a link out of the checkpoint's folder. Copy the file in.")
    return paths


@contextmanager
def _mapped(path: Path) -> Iterator[Any]:
    check_readable(path)
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except (SafetensorError, OSError) as error:
        raise InputError(
            f"{path} is cut short or damaged: {str(error)[:200]!r}. Download it again."
        ) from error


class TensorMatcher:
    """Hands out stored tensors, and remembers every way in which they differ from the config."""

    def __init__(
        self, stored: Mapping[str, StoredTensor], types: Collection[str] = FLOAT_TYPES
    ) -> None:
        self.stored, self.types = stored, types
        self.claimed: set[str] = set()
        # For each claim, in order.
        self.taken: list[StoredTensor | None] = []
        self._mistyped = f"not one of {', '.join(types)}"
        kinds = "missing", "unexpected", "misshapen", self._mistyped
        self._faults: dict[str, list[str]] = {kind: [] for kind in kinds}

    def claim(self, key: str, shape: tuple[int, ...]) -> Callable[[], Array]:
        """What loads the tensor, once `check` has passed."""
        tensor = self.stored.get(key)
        if key in self.claimed:  # fused gate and up projections share a tensor
            pass
        elif tensor is None:
            self._faults["missing"].append(repr(key))
        elif tensor.shape != shape:
            self._faults["misshapen"].append(f"{key!r} is {list(tensor.shape)}, not {list(shape)}")
        elif tensor.dtype not in self.types:
            self._faults[self._mistyped].append(f"{key!r} is {tensor.dtype}")
        self.claimed.add(key)
        self.taken.append(tensor)
        return lambda: finite(self.stored[key].read(), self.stored[key])

    def check(self, heading: str) -> None:
        unclaimed = [repr(t.key) for key, t in self.stored.items() if key not in self.claimed]
        faults = self._faults | {"unexpected": unclaimed}
        lines = [f"\n  {kind}: {_first_few(found)}" for kind, found in faults.items() if found]
        if faults["missing"] == [repr(HEAD)] and self.stored[EMBEDDING].key != EMBEDDING:
            lines.append("\nA base model is saved with no head, and this one's is not tied.")
        if lines:
            raise InputError(f"{heading}:{''.join(lines)}")


def _first_few(items: list[str]) -> str:
    return "; ".join(items if len(items) <= 5 else [*items[:4], f"and {len(items) - 4} more"])


def finite(values: Array, tensor: StoredTensor) -> Array:
    """What was read of `tensor`, in float32, if it is all finite."""
    if values.dtype.name == "bfloat16":  # the upper half of a float32; a cast takes twice as long
        values = np.left_shift(values.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    values = values.astype(np.float32, copy=False)
    if not (np.isfinite(values.min()) and np.isfinite(values.max())):
        first = np.unravel_index(np.isfinite(values).argmin(), values.shape)
        raise InputError(
            f"{tensor.path}: tensor {tensor.key!r} holds {values[first]} at "
            f"{list(map(int, first))}. Weights must be finite."
        )
    return values
