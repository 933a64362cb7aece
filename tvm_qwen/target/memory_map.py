"""Lays out a guest's memories at compile time, clear of where QEMU writes its device tree."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from tvm_qwen.system.schema import Natural, require
from tvm_qwen.target.board import (
    HOLDABLE,
    MAX_HARTS,
    PAGE_BYTES,
    RAM,
    Board,
    Memory,
    Ram,
    Region,
    holder_of,
)
from tvm_qwen.target.demand import Demand, DoesNotFitError

_MIB = 2**20
_THREE_GIB = 3 * 2**30

WEIGHT_ALIGNMENT = 64
BUNDLE_HEADER_BYTES = 64
HASH_BYTES, LEAST_CHUNK_BYTES, _MOST_CHUNKS = 8, 16 * 1024, 4096
_MONITOR_BYTES = 256 * 1024
_RUNTIME_STACK_BYTES = 64 * 1024
_GUARD_BYTES = 64 * 1024
_HUGE_PAGE_BYTES = 2 * 2**20


@dataclass(frozen=True)
class Placement:
    """The habit of QEMU's hw/riscv/boot.c from one version on: the last boundary that fits."""

    since: tuple[int, int]
    alignment: int
    size: int
    under_three_gib: bool

    def tree(self, ram: Region) -> Region:
        """What is overwritten in a machine with this RAM."""
        top = ram.end
        if self.under_three_gib and ram.address < _THREE_GIB:
            top = min(top, _THREE_GIB)
        return Region((top - self.size) // self.alignment * self.alignment, self.size)


# Before 8.0 the tree's whole buffer is written. Since then it is packed, to 2 KiB or so a hart.
PLACEMENTS = (
    Placement((0, 0), 16 * _MIB, _MIB, under_three_gib=True),
    Placement((7, 1), 2 * _MIB, _MIB, under_three_gib=True),
    Placement((8, 0), 2 * _MIB, _MIB // 8, under_three_gib=True),
    Placement((10, 0), 2 * _MIB, _MIB // 8, under_three_gib=False),
)
_TREE_REACH = max(placement.alignment for placement in PLACEMENTS)


def placement_in(version: tuple[int, ...]) -> Placement:
    """The habit of one QEMU. One that does not say its version is taken for the newest."""
    return next(p for p in reversed(PLACEMENTS) if not version or version >= p.since)


def fixed_trees(base: int) -> list[Region]:
    """The places that no amount of RAM moves a tree away from."""
    endless = Region(base, 2**63)
    return [p.tree(endless) for p in PLACEMENTS if p.tree(endless).end <= _THREE_GIB]


@dataclass(frozen=True)
class MemoryMap:
    """Where everything lies, by guest address."""

    harts: Natural
    ram: Region
    image: Region
    # From the bundle's header to the end of `hashes`, any holes between the weights included.
    weights: Region
    # The call under way and the profile, for the host to read.
    monitor: Region
    # For each hart a guard of `guard_bytes`, and its stack above that.
    stacks: Region
    io: Region
    state: Region
    workspace: Region
    guard_bytes: Natural
    # Counted from `weights.address`.
    weight_offsets: tuple[Natural, ...]
    weight_sizes: tuple[Natural, ...]
    # Room for a hash of each chunk of the weights. Version 1 packages have none.
    hashes: Region | None = None
    # Those of the board's, beside RAM, that hold anything.
    memories: tuple[Memory, ...] = ()

    def __post_init__(self) -> None:
        require(1 <= self.harts <= MAX_HARTS, f"harts must be from 1 to {MAX_HARTS}")
        require(self.monitor.size >= PAGE_BYTES, "the monitor region is too small")
        require(len(self.weight_offsets) == len(self.weight_sizes), "a weight lacks its size")
        ordered = sorted(self.regions.items(), key=lambda item: (item[1].address, item[1].size))
        for name, region in ordered:
            memory = self.memory_of(name)
            require(memory.extent.contains(region), f"the {name} region lies outside {memory.name}")
        for (lower, below), (upper, above) in pairwise(ordered):
            require(below.end <= above.address, f"the {lower} and {upper} regions overlap")

    @property
    def regions(self) -> dict[str, Region]:
        """The parts by name."""
        names = ("image", "weights", "monitor", "stacks", "io", "state", "workspace")
        return {name: getattr(self, name) for name in names}

    def memory_of(self, part: str) -> Memory:
        return holder_of(part, self.memories) or Memory(RAM, self.ram.address, self.ram.size, ())

    def bytes_in(self, memory: Memory) -> int:
        """From its base to the end of the last part that it holds."""
        return max(self.regions[HOLDABLE[held]].end for held in memory.holds) - memory.base

    @property
    def ram_and_above(self) -> Region:
        """The RAM with which an emulator can stand in for the memories above it as well."""
        end = max(region.end for region in (self.ram, *self.regions.values()))
        return Region(self.ram.address, _round_up(end, PAGE_BYTES) - self.ram.address)

    @property
    def qemu_ram(self) -> Region:
        """QEMU loads no file that is larger than its RAM, and puts its tree near the end."""
        size = max(self.ram_and_above.size, self.weights.size)
        if size == self.ram.size:
            return self.ram
        return Region(self.ram.address, _round_up(size, _TREE_REACH) + _TREE_REACH)

    @property
    def used_bytes(self) -> int:
        """What a guest touches at most, which leaves out holes and the gaps before them."""
        return (
            sum(r.size for r in self.regions.values()) - self.weights.size + sum(self.weight_sizes)
        )

    def under_device_tree(self, placement: Placement) -> str | None:
        """The region that such a QEMU would write over, if any. A gap between weights is none."""
        tree, start = placement.tree(self.qemu_ram), self.weights.address
        parts = [(name, region) for name, region in self.regions.items() if name != "weights"]
        parts.append(("weights", Region(start, BUNDLE_HEADER_BYTES)))
        parts += [("weights", self.hashes)] if self.hashes else []
        for offset, size in zip(self.weight_offsets, self.weight_sizes, strict=True):
            parts.append(("weights", Region(start + offset, size)))
        return next((name for name, region in parts if region.overlaps(tree)), None)


def plan_memory(
    board: Board,
    harts: int,
    weight_sizes: Sequence[int],
    io_bytes: int,
    state_bytes: int,
    workspace_bytes: int,
    kernel_stack_bytes: int,
    memory: int | None = None,
) -> MemoryMap:
    """Places the weights and then the arenas, clear of QEMU's device tree if QEMU may run them.

    `memory` is the user's limit on the size of RAM, besides the board's.
    """
    ram = board.spec.ram
    limit, bound = ram.max_bytes, f"{board.name} has at most"
    if memory is not None and memory < limit:
        limit, bound = memory, "--memory allows"
    harts = board.resolve_harts(harts)
    stack_bytes = _round_up(_RUNTIME_STACK_BYTES + kernel_stack_bytes, PAGE_BYTES)
    guard_bytes = max(_GUARD_BYTES, stack_bytes)
    arenas = {"monitor": _MONITOR_BYTES, "stacks": harts * (guard_bytes + stack_bytes)}
    arenas |= {"io": io_bytes, "state": state_bytes, "workspace": workspace_bytes}
    memories = tuple(
        each
        for each in board.spec.memory
        if any(held == "weights" or arenas[HOLDABLE[held]] for held in each.holds)
    )

    def around(holes: Sequence[Region]) -> MemoryMap:
        weights, hashes, parts = _lay_out(ram, memories, holes, weight_sizes, arenas)
        sizes = {name: region.size for name, region in parts.items()}
        sizes["weights"] = sum(region.size for region in weights)

        def demand(memory: Memory | None) -> Demand:
            held = {n: size for n, size in sizes.items() if holder_of(n, memories) is memory}
            end = max(parts[name].end for name in held)
            if memory:
                return Demand(memory.name, held, end - memory.base, memory.size, "it has")
            size = _round_up(end + PAGE_BYTES - ram.base, ram.tail_bytes or PAGE_BYTES)
            return Demand(RAM, held, size + ram.tail_bytes, limit, bound)

        demands = [demand(each) for each in (None, *memories)]
        if any(each.excess for each in demands):
            raise DoesNotFitError(demands)
        return MemoryMap(
            harts=harts,
            ram=Region(ram.base, demands[0].needed),
            guard_bytes=guard_bytes,
            weight_offsets=tuple(each.address - parts["weights"].address for each in weights),
            weight_sizes=tuple(each.size for each in weights),
            hashes=hashes,
            memories=memories,
            **parts,
        )

    if board.spec.qemu:
        holes = (*ram.holes, *(t for t in fixed_trees(ram.base) if t.address >= ram.image.end))
        with contextlib.suppress(DoesNotFitError):
            if clear := _clear_of_device_trees(around(holes), limit):
                return clear
    # No model is turned away for an emulator's sake. A QEMU that would write over it refuses it.
    return around(ram.holes)


def _clear_of_device_trees(plan: MemoryMap, max_bytes: int) -> MemoryMap | None:
    """Adds unused RAM at the end, until every version's tree falls where nothing lies."""
    least = _round_up(plan.ram.size, _HUGE_PAGE_BYTES)
    most = min(least + _TREE_REACH, max_bytes)
    for size in range(least, most + 1, _HUGE_PAGE_BYTES):
        longer = replace(plan, ram=Region(plan.ram.address, size))
        if not any(map(longer.under_device_tree, PLACEMENTS)):
            return longer
    return None


def _lay_out(
    ram: Ram,
    memories: Sequence[Memory],
    holes: Sequence[Region],
    weight_sizes: Sequence[int],
    arenas: Mapping[str, int],
) -> tuple[list[Region], Region, dict[str, Region]]:
    """Each weight, their hashes, and the parts by name, as if no memory had an end."""
    spaces: dict[Memory | None, _FreeSpace] = {None: _FreeSpace(ram.image.end, holes)}
    # C takes the address 0 for no address.
    spaces |= {each: _FreeSpace(each.base or PAGE_BYTES, holes) for each in memories}

    space = spaces[holder_of("weights", memories)]
    header = space.take(BUNDLE_HEADER_BYTES, PAGE_BYTES)
    space.abandon_below(header.end)
    weights = [space.take(int(size), WEIGHT_ALIGNMENT) for size in weight_sizes]
    space.abandon_below(max(region.end for region in (header, *weights)))
    chunks = sum(region.size + WEIGHT_ALIGNMENT for region in weights) // LEAST_CHUNK_BYTES
    # Each hole, and the end, may cut a chunk short.
    hashes = space.take(HASH_BYTES * (min(chunks, _MOST_CHUNKS) + len(holes) + 2), HASH_BYTES)
    space.abandon_below(hashes.end)

    parts = {"image": ram.image, "weights": Region(header.address, hashes.end - header.address)}
    for name, size in arenas.items():
        # A spare page follows each, so that a sanitizer can tell an overrun from a neighbour.
        taken = spaces[holder_of(name, memories)].take(int(size) + PAGE_BYTES, PAGE_BYTES)
        parts[name] = Region(taken.address, int(size))
    return weights, hashes, parts


class _FreeSpace:
    """First fit over the spans between a board's holes. The last span has no end."""

    def __init__(self, start: int, holes: Sequence[Region]) -> None:
        self._starts = [start]
        self._ends: list[int] = []
        for hole in sorted(holes, key=lambda hole: hole.address):
            self._ends.append(hole.address)
            self._starts.append(max(hole.end, self._starts[-1]))

    def take(self, size: int, alignment: int) -> Region:
        span = 0
        while True:
            region = Region(_round_up(self._starts[span], alignment), size)
            if span == len(self._ends) or region.end <= self._ends[span]:
                self._starts[span] = region.end
                return region
            span += 1

    def abandon_below(self, address: int) -> None:
        self._starts = [max(start, address) for start in self._starts]


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
