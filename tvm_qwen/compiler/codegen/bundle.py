"""Writes weights.bin: a sparse picture of the guest's RAM at boot, which QEMU maps as it is.

Weights that lie in another memory get a file of their own.
"""

import os
import struct
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO

import numpy as np
import xxhash

from tvm_qwen.compiler.graph.weight import Weight
from tvm_qwen.package.chunks import Chunks
from tvm_qwen.package.metadata import WEIGHTS, weights_file
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.progress import Progress
from tvm_qwen.target.memory_map import MemoryMap

# As crt_runtime/boot.c checks it: magic, format version, size of the weights region, bundle id.
_HEADER = struct.Struct("<8sQQ16s")
_MAGIC = b"TQBUNDLE"
_FORMAT_VERSION = 1
# In the monitor region, after the entry and the call. It spares the boot its clearing and checking.
_STAMP_OFFSET, _STAMP = 8, b"fresh weights.bin"


@dataclass(frozen=True)
class Bundle:
    """What an image must know of its weights."""

    # A hash of what lies where.
    id: bytes
    chunks: Chunks
    hash_of_hashes: int


def write_bundle(
    folder: Path, weights: Sequence[Weight], memory_map: MemoryMap, progress: Progress
) -> Bundle:
    """Loads and writes one weight at a time."""
    with (folder / WEIGHTS).open("wb") as ram:
        ram.truncate(memory_map.ram.size)
        # The stamp vouches for every arena and for the weights, which must then all be in the file.
        if not memory_map.memories:
            ram.seek(memory_map.monitor.address - memory_map.ram.address + _STAMP_OFFSET)
            ram.write(_STAMP)
    name, base = weights_file(memory_map)
    start = memory_map.weights.address - base
    places = zip(weights, memory_map.weight_offsets, memory_map.weight_sizes, strict=True)
    identity = xxhash.xxh3_128()
    (folder / name).touch()
    with (folder / name).open("r+b") as file:
        file.truncate(max(file.seek(0, os.SEEK_END), start + memory_map.weights.size))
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
        chunks = Chunks.of(memory_map)
        hash_of_hashes = _write_hashes(file, chunks, base)
    progress.advance("Writing weights", len(weights), len(weights))
    return Bundle(identity.digest(), chunks, hash_of_hashes)


def _write_hashes(file: BinaryIO, chunks: Chunks, base: int) -> int:
    hashes = bytearray()
    for chunk in chunks.regions:
        file.seek(chunk.address - base)
        hashes += struct.pack("<Q", xxhash.xxh64_intdigest(file.read(chunk.size)))
    file.seek(chunks.hashes_address - base)
    file.write(hashes)
    return xxhash.xxh64_intdigest(hashes)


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
