"""What a model is compiled for."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from tvm_qwen.target.board import Board, load_board
from tvm_qwen.target.board_tile import BoardTile
from tvm_qwen.target.cores import CORES
from tvm_qwen.target.cpu import RUNTIME_FEATURES, Cpu, resolve_cpu, resolve_tune, with_vectors
from tvm_qwen.target.toolchain import Toolchain


@dataclass(frozen=True)
class Target:
    """The one value that the passes, the schedule rules, the tuner and the records are given."""

    board: Board
    cpu: Cpu
    harts: int
    # The code is for a program that is not ours.
    is_library: bool = False

    @classmethod
    def of(
        cls,
        board: str = "qemu-virt",
        mcpu: str | None = None,
        harts: int | Literal["auto"] = 1,
        vlen: int | None = None,
        cc: str | None = None,
        mtune: str | None = None,
    ) -> Self:
        """From the flags --target, --mcpu, --harts, --vlen, --cc and --mtune."""
        loaded = load_board(board)
        cpu = with_vectors(loaded.spec, resolve_cpu(loaded.spec, mcpu), mcpu, vlen)
        # Only the compiler knows the features, what a core has, and whether it can build vectors.
        if mcpu or (cpu.vlen and cc) or not {*loaded.spec.features} <= {*RUNTIME_FEATURES, "c"}:
            cpu = Toolchain(loaded, cc, mcpu, vlen).cpu
        cpu = replace(cpu, tune=resolve_tune(loaded.spec, mcpu, mtune))
        return cls(loaded, cpu, loaded.resolve_harts(harts))

    @property
    def isa(self) -> str:
        return self.board.spec.isa

    @property
    def features(self) -> tuple[str, ...]:
        return self.cpu.features

    @property
    def vlen(self) -> int | None:
        """The bits in a vector register, which kernels may count on exactly. None is scalar."""
        return self.cpu.vlen

    @property
    def mtune(self) -> str | None:
        """The core to schedule for and to model, by LLVM's name."""
        return self.cpu.tune

    @property
    def small_cache_bytes(self) -> int | None:
        """Of the core's first data cache, where that is so small that it orders the loops."""
        return CORES[self.mtune].cache_bytes if self.mtune else None

    @property
    def is_emulator(self) -> bool:
        """Whether kernels are made for QEMU's speed. Whoever names a core asks about a chip."""
        return self.board.is_emulator and self.mtune is None

    @property
    def lends_gp_and_tp(self) -> bool:
        """Whether a tile may take them, since no signal or interrupt will come and need them."""
        return self.is_emulator and not (self.board.platform.is_hosted or self.is_library)

    @property
    def tiles(self) -> tuple[BoardTile, ...]:
        """Those that the board brings. schedules/tiles/registry.py adds the built-in ones."""
        return self.board.tiles
