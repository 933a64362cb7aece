"""Checksums of files that are large and partly holes."""

import contextlib
import errno
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import xxhash

from tvm_qwen.system import user_cache
from tvm_qwen.system.errors import TvmQwenError
from tvm_qwen.system.whole_file import write_whole

# Small enough to be hashed while it is still in the processor's cache.
_CHUNK_BYTES = 256 * 1024
# Fewer zeros than this are hashed in a few milliseconds.
_REMEMBER_FROM_HOLE_BYTES = 1 << 28


@dataclass(frozen=True)
class Checksum:
    """A file's length, and the hash that `xxhsum -H128` prints for it."""

    size: int
    xxh3_128: str


def checksum(path: Path) -> Checksum:
    """Always reads all the data. A large KV cache is gigabytes of holes, which are hashed once."""
    with path.open("rb", buffering=0) as file:
        size = os.fstat(file.fileno()).st_size
        data_bytes = sum(end - start for start, end in data_extents(file.fileno()))
    if size - data_bytes < max(data_bytes, _REMEMBER_FROM_HOLE_BYTES):
        return Checksum(size, _hash_with_holes(path))
    return Checksum(size, remembered(path, _hash_without_holes, _hash_with_holes))


def remembered(path: Path, key: Callable[[Path], str], digest: Callable[[Path], str]) -> str:
    """A file's `digest`, which the user's cache keeps under a `key` that costs less."""
    note = user_cache.part("hashes") / key(path)
    with contextlib.suppress(OSError, ValueError):
        if len(found := note.read_text()) == 32:
            return found
    found = digest(path)
    if key(path) == note.name:  # or it was written to meanwhile
        with contextlib.suppress(TvmQwenError):
            write_whole(note, found)
    return found


def _hash_without_holes(path: Path) -> str:
    """Of the size, the data and where it lies, which together are the whole content."""
    with path.open("rb", buffering=0) as file:
        size, extents = os.fstat(file.fileno()).st_size, list(data_extents(file.fileno()))
        digest = xxhash.xxh3_128(repr((size, extents)).encode())
        for start, end in extents:
            for at in range(start, end, _CHUNK_BYTES):
                digest.update(os.pread(file.fileno(), min(_CHUNK_BYTES, end - at), at))
    return digest.hexdigest()


def _hash_with_holes(path: Path) -> str:
    """Reads the file's data, and stands in zeros for its holes."""
    digest = xxhash.xxh3_128()
    zeros, buffer = memoryview(bytes(_CHUNK_BYTES)), memoryview(bytearray(_CHUNK_BYTES))
    with path.open("rb", buffering=0) as file:
        size, position = os.fstat(file.fileno()).st_size, 0
        for start, end in (*data_extents(file.fileno()), (size, size)):
            for offset in range(position, start, _CHUNK_BYTES):
                digest.update(zeros[: start - offset])
            position = file.seek(start)
            while count := file.readinto(buffer[: end - position]):
                digest.update(buffer[:count])
                position += count
    return digest.hexdigest()


def data_extents(descriptor: int) -> Iterator[tuple[int, int]]:
    """The start and end of each part of a file that is not a hole."""
    end = 0
    while True:
        try:
            start = os.lseek(descriptor, end, os.SEEK_DATA)
        except OSError as error:
            if error.errno == errno.ENXIO:
                return
            raise
        end = os.lseek(descriptor, start, os.SEEK_HOLE)
        yield start, end


def copy_sparse(source: Path, descriptor: int) -> None:
    """Copies a file into an empty one, leaving its holes as holes."""
    with source.open("rb", buffering=0) as file:
        os.ftruncate(descriptor, os.fstat(file.fileno()).st_size)
        for start, end in data_extents(file.fileno()):
            at = start
            while chunk := os.pread(file.fileno(), min(_CHUNK_BYTES, end - at), at):
                at += os.pwrite(descriptor, chunk, at)
