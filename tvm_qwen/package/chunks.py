"""How the weights are cut up to be checked and loaded. crt_runtime/chunks.c cuts them alike."""

from dataclasses import dataclass
from typing import Self

from tvm_qwen.target.board import Region
from tvm_qwen.target.memory_map import (
    BUNDLE_HEADER_BYTES,
    HASH_BYTES,
    LEAST_CHUNK_BYTES,
    WEIGHT_ALIGNMENT,
    MemoryMap,
)


@dataclass(frozen=True)
class Chunks:
    spans: tuple[Region, ...]
    chunk_bytes: int
    hashes_address: int

    @classmethod
    def of(cls, memory_map: MemoryMap) -> Self:
        """The smallest chunks whose hashes fit in the room that the map has for them."""
        room, spans, size = memory_map.hashes, weight_spans(memory_map), LEAST_CHUNK_BYTES
        if room is None or room.size < HASH_BYTES * len(spans):
            raise ValueError("the memory map has no room for the weights' hashes")
        while HASH_BYTES * sum(-(-span.size // size) for span in spans) > room.size:
            size *= 2
        return cls(spans, size, room.address)

    @property
    def regions(self) -> list[Region]:
        """Each chunk, in the order of the hashes."""
        return [
            Region(start, min(self.chunk_bytes, span.end - start))
            for span in self.spans
            for start in range(span.address, span.end, self.chunk_bytes)
        ]

    @property
    def hashes(self) -> Region:
        return Region(self.hashes_address, HASH_BYTES * len(self.regions))


def weight_spans(memory_map: MemoryMap) -> tuple[Region, ...]:
    """The header and the weights with their padding, in runs that the board's holes divide."""
    spans = [Region(memory_map.weights.address, BUNDLE_HEADER_BYTES)]
    for offset, size in sorted(
        zip(memory_map.weight_offsets, memory_map.weight_sizes, strict=True)
    ):
        weight, last = Region(memory_map.weights.address + offset, size), spans[-1]
        if weight.address - last.end < WEIGHT_ALIGNMENT:
            spans[-1] = Region(last.address, max(weight.end, last.end) - last.address)
        elif size:
            spans.append(weight)
    return tuple(spans)
