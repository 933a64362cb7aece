"""What a model is compiled for."""

from dataclasses import dataclass
from typing import Literal, Self

from tvm_qwen.target.board import Board, load_board
from tvm_qwen.target.board_tile import BoardTile
from tvm_qwen.target.cpu import Cpu, resolve_cpu


@dataclass(frozen=True)
class Target:
    """The one value that the passes, the schedule rules, the tuner and the records are given."""

    board: Board
    cpu: Cpu
    harts: int
    # The bits in a vector register that kernels may count on. None is scalar code.
    vlen: int | None = None

    @classmethod
    def of(
        cls, board: str = "qemu-virt", mcpu: str | None = None, harts: int | Literal["auto"] = 1
    ) -> Self:
        """From the flags --target, --mcpu and --harts."""
        loaded = load_board(board)
        return cls(loaded, resolve_cpu(loaded.spec, mcpu), loaded.resolve_harts(harts))

    @property
    def isa(self) -> str:
        return self.board.isa

    @property
    def features(self) -> tuple[str, ...]:
        return self.cpu.features

    @property
    def tiles(self) -> tuple[BoardTile, ...]:
        """Those that the board brings. schedules/tiles/registry.py adds the built-in ones."""
        return self.board.tiles
