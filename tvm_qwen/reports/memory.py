"""A memory map as the rows of a table."""

from tvm_qwen.system.text import size_text
from tvm_qwen.target.memory_map import MemoryMap

MEMORY_HEADER = ("region", "in", "address", "size", "holds")
_CONTENTS = {
    "image": "room for code and constants",
    "weights": "the weights",
    "monitor": "the call under way, and the profile",
    "stacks": "a stack and its guard for each hart",
    "io": "inputs and outputs",
    "state": "the KV cache, and any recurrent state",
    "workspace": "intermediate tensors",
}


def region_sizes(memory_map: MemoryMap) -> dict[str, int]:
    """The regions in use. The weights are counted without the board's holes between them."""
    sizes = {name: region.size for name, region in memory_map.regions.items() if region.size}
    return sizes | {"weights": sum(memory_map.weight_sizes)}


def memory_rows(memory_map: MemoryMap) -> list[tuple[str, ...]]:
    rows: list[tuple[str, ...]] = [
        (
            name,
            memory_map.memory_of(name).name,
            f"{memory_map.regions[name].address:#x}",
            size_text(size),
            _CONTENTS[name],
        )
        for name, size in region_sizes(memory_map).items()
    ]
    for memory in memory_map.memories:
        used = size_text(memory_map.bytes_in(memory))
        remark = f"of {size_text(memory.size)}" + ", read-only" * memory.read_only
        rows.append(("total", memory.name, f"{memory.base:#x}", used, remark))
    return [*rows, ("total", "", "", size_text(memory_map.used_bytes), "")]
