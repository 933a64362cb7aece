"""What a user says of their chip's speed."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from tvm_qwen.system.errors import InputError
from tvm_qwen.target.board import CHIP_FIGURES, BoardSpec


@dataclass(frozen=True)
class Chip:
    """None is a figure that is not known. Each is for the whole chip, with all its harts."""

    clock_hz: float | None = None
    macs_per_cycle: float | None = None
    memory_bytes_per_second: float | None = None
    harts: int = 1
    # The core whose modelled cycles take the place of `macs_per_cycle`.
    core: str | None = None
    # By what lies in a memory that has a rate of its own, as `holds` names it.
    bytes_per_second: Mapping[str, float] = field(default_factory=dict)

    def rate_of(self, held: str) -> float | None:
        return self.bytes_per_second.get(held, self.memory_bytes_per_second)

    def on(self, board: BoardSpec, harts: int, core: str | None, *, is_named: bool) -> "Chip":
        """With the board's figures for those that are missing. `is_named` is --mtune itself."""
        figures = {name: getattr(self, name) or getattr(board, name) for name in CHIP_FIGURES}
        rates = {
            held: memory.bytes_per_second
            for memory in board.memory
            for held in memory.holds
            if memory.bytes_per_second
        }
        chip = Chip(**figures, harts=harts, bytes_per_second=rates)
        has_rate = self.macs_per_cycle if is_named else chip.macs_per_cycle
        if core and not has_rate and (is_named or board.mtune or chip.clock_hz):
            return replace(chip, macs_per_cycle=None, core=core)
        if (self.clock_hz or self.macs_per_cycle) and not (chip.clock_hz and chip.macs_per_cycle):
            raise InputError(
                "give --clock-hz together with --mtune CORE or --macs-per-cycle, unless board.toml "
                "has the other"
            )
        return chip

    @property
    def doubled(self) -> dict[str, "Chip"]:
        """By what is doubled, of the figures that are known."""
        chips = {}
        if self.clock_hz:
            rate = self.macs_per_cycle and 2 * self.macs_per_cycle
            chips["clock"] = replace(self, clock_hz=2 * self.clock_hz)
            chips["harts"] = replace(self, harts=2 * self.harts, macs_per_cycle=rate)
        if (ram := self.memory_bytes_per_second) or self.bytes_per_second:
            chips["bandwidth"] = replace(
                self,
                memory_bytes_per_second=ram and 2 * ram,
                bytes_per_second={held: 2 * rate for held, rate in self.bytes_per_second.items()},
            )
        return chips
