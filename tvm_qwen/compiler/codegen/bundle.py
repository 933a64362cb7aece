"""Writes weights.bin: a sparse picture of the guest's RAM at boot, which QEMU maps as it is."""

import struct
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import xxhash

from tvm_qwen.compiler.ir.weight import Weight
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.progress import Progress
from tvm_qwen.target.memory_map import MemoryMap

# As crt_runtime/boot.c checks it: magic, format version, size of the weights region, bundle id.
_HEADER = struct.Struct("<8sQQ16s")
_MAGIC = b"TQBUNDLE"
_FORMAT_VERSION = 1


def write_bundle(
    path: Path, weights: Sequence[Weight], memory_map: MemoryMap, progress: Progress
) -> bytes:
    """Loads and writes one weight at a time. Returns the bundle's id: a hash of what lies where."""
    start = memory_map.weights.address - memory_map.ram.address
    places = zip(weights, memory_map.weight_offsets, memory_map.weight_sizes, strict=True)
    identity = xxhash.xxh3_128()
    with path.open("wb") as file:
        file.truncate(memory_map.ram.size)
        for done, (weight, offset, size) in enumerate(places):
            progress.advance("Writing weights", done, len(weights), weight.name.partition("#")[0])
            content = _load(weight, size)
            identity.update(struct.pack("<QQ", offset, size))
            identity.update(content)
            file.seek(start + offset)
            file.write(content)
            del content  # before the next is loaded
        file.seek(start)
        file.write(
            _HEADER.pack(_MAGIC, _FORMAT_VERSION, memory_map.weights.size, identity.digest())
        )
    progress.advance("Writing weights", len(weights), len(weights))
    return identity.digest()


def _load(weight: Weight, size: int) -> memoryview:
    try:
        array = weight.load()
    except OSError as error:
        raise InputError(f"cannot read the weight {weight.name!r}: {error}") from None
    if array.dtype != np.dtype(weight.dtype) or array.nbytes != size:
        raise ValueError(
            f"{weight.name} was planned as {size} bytes of {weight.dtype}, "
            f"but is {array.nbytes} bytes of {array.dtype}"
        )
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
