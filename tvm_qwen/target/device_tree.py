"""Where QEMU writes its device tree into a guest's RAM, over whatever lies there."""

from dataclasses import dataclass

from tvm_qwen.target.board import Region

_MIB = 2**20
_THREE_GIB = 3 * 2**30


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


def placement_in(version: tuple[int, ...]) -> Placement:
    """The habit of one QEMU. One that does not say its version is taken for the newest."""
    return next(p for p in reversed(PLACEMENTS) if not version or version >= p.since)


def fixed_trees(base: int) -> list[Region]:
    """The places that no amount of RAM moves a tree away from."""
    endless = Region(base, 2**63)
    return [p.tree(endless) for p in PLACEMENTS if p.tree(endless).end <= _THREE_GIB]
