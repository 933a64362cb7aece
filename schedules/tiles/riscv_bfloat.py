"""Tiles for `fixed` with BF16 weights, in RV64 assembly. riscv.py says what QEMU makes cheap.

A load brings a column's four slots, u0 + u1·B + u2·B² + u3·B³, and they are never masked apart.
If xk is that word shifted down by k slots, then uk = xk - B·x(k+1), and so modulo 2^64

    a0·u0 + a1·u1 + a2·u2 + a3·u3 = a0·x0 + (a1 - B·a0)·x1 + (a2 - B·a1)·x2 + (a3 - B·a2)·x3

The brackets are the same for every column. They meet the xk in Winograd's product, which the host
can do with no copy of a register. Its excess for the column is in the header. That for the row
comes off together with the slots' bias, as the sum of one more column, of zero weights.
"""

import itertools

from tvm_qwen.numerics.bfloat import (
    BIAS,
    EXCEPTIONS_END,
    HEADER_LINES,
    MANTISSA_BIAS,
    MANTISSA_BITS,
    PLACE_BITS,
    SHIFT_BITS,
    SLOT_BITS,
    SLOTS,
    ZERO_SLOTS,
)
from tvm_qwen.numerics.formats import BFLOAT
from tvm_qwen.schedules.tiles.riscv import END, assembly_tiles, run_length
from tvm_qwen.schedules.tiles.routine import LHS, RHS, SUMS, WORD, Routine
from tvm_qwen.schedules.tiles.tile import Size, TileShape

# Once the slots are read, where they end.
_LISTS = END


def _body(r: Routine, tile: TileShape) -> None:
    with r.borrowing():
        _Ordinary(r, tile).write()
    _mend(r, tile)


class _Ordinary:
    """Takes every slot for an ordinary one. Leaves LHS and RHS as they were, and _LISTS set.

    Rows are loaded before columns: QEMU keeps the first few values in the host's registers through
    the later loads, and multipliers are what it should keep.
    """

    def __init__(self, r: Routine, tile: TileShape) -> None:
        self.r, self.tile, self.line = r, tile, tile.panel * WORD
        self.x, self.y = r.take(2)
        self.multipliers = [r.take(SLOTS if tile.rows == 1 else 2) for _ in range(tile.rows)]
        (self.zeros,) = r.take(1, or_float=True)
        # By column, and then by row.
        *self.sums, self.of_zeros = (
            r.take(tile.rows, or_float=True) for _ in range(tile.columns + 1)
        )
        # SUMS waits on the stack, so that a run of 4x8 has all its words within the psABI too.
        run = run_length(tile.columns, r.free + 1)
        self.words = [*r.take(min(run, r.free), or_float=True), SUMS][:run]

    def write(self) -> None:
        r, tile = self.r, self.tile
        kept = [f"{pointer}, {n * WORD}(sp)" for n, pointer in enumerate((LHS, RHS, SUMS))]
        r.emit("addi sp, sp, -32", *(f"sd {each}" for each in kept))
        r.emit(f"li {self.x}, {ZERO_SLOTS:#x}")
        r.move(self.zeros, self.x)
        r.advance(RHS, HEADER_LINES * self.line)
        r.clear([*itertools.chain(*self.sums), *self.of_zeros])
        r.emit("1:")
        for first in range(0, tile.columns, len(self.words)):
            (self._one_row if tile.rows == 1 else self._many_rows)(first)
        r.advance(LHS, 2 * tile.height * WORD)
        r.advance(RHS, self.line)
        r.emit(f"bne {LHS}, {END}, 1b")
        r.move(_LISTS, RHS)
        r.emit(*(f"ld {each}" for each in kept), "addi sp, sp, 32")
        self._finish()

    def _load_run(self, first: int) -> list[tuple[str, list[str]]]:
        """Words of the columns from `first` on, each with its sums."""
        run = list(zip(self.words, self.sums[first:], strict=False))
        for j, (word, _) in enumerate(run, first):
            self.r.load(word, RHS, j * WORD)
        return run if first else [*run, (self.zeros, self.of_zeros)]

    def _one_row(self, first: int) -> None:
        """The host holds all four multipliers, so a sum is fetched once for a word."""
        r, x, term, (a,) = self.r, self.x, self.y, self.multipliers
        if first == 0:
            r.load(a[1], LHS, 0)
            r.load(a[3], LHS, self.tile.height * WORD)
        run = self._load_run(first)
        if first == 0:
            r.split(a[1], *a[:2])
            r.split(a[3], *a[2:])
            for k in reversed(range(1, SLOTS)):
                _less_slot(r, a[k], a[k - 1])
        shift = f"srli {x}, {x}, {SLOT_BITS}"
        for word, (total,) in run:
            r.move(x, word)
            r.emit(f"add {term}, {x}, {a[1]}", shift, f"add {r.t0}, {x}, {a[0]}", shift)
            r.emit(f"mul {term}, {term}, {r.t0}")
            r.emit(f"add {r.t0}, {x}, {a[3]}", shift, f"add {x}, {x}, {a[2]}")
            r.emit(f"mul {r.t0}, {r.t0}, {x}", f"add {term}, {term}, {r.t0}")
            r.add_to(total, term)

    def _many_rows(self, first: int) -> None:
        """The host holds two multipliers of each row, so the words pass by twice."""
        r, x = self.r, self.x
        for i, (_, odd) in enumerate(self.multipliers):
            r.load(odd, LHS, i * WORD)
        run = self._load_run(first)
        for even, odd in self.multipliers:
            r.split(odd, even, odd)
            _less_slot(r, odd, even)
        self._multiply_half(run, 0)

        # The jump makes QEMU give up the registers that hold words.
        r.emit("j 0f", "0:")
        for i, (even, odd) in enumerate(self.multipliers):
            # Gives a1 back.
            r.emit(f"slli {even}, {even}, {SLOT_BITS}", f"add {even}, {even}, {odd}")
            r.load(odd, LHS, (self.tile.height + i) * WORD)
        for even, odd in self.multipliers:
            r.split(odd, x, odd)
            _less_slot(r, odd, x)
            _less_slot(r, x, even)
            r.move(even, x)
        self._multiply_half(run, 2 * SLOT_BITS)

    def _multiply_half(self, run: list[tuple[str, list[str]]], offset: int) -> None:
        r, x, y = self.r, self.x, self.y
        for word, totals in run:
            r.move(x, word)
            if offset:
                r.emit(f"srli {x}, {x}, {offset}")
            r.emit(f"srli {y}, {x}, {SLOT_BITS}")
            for (even, odd), total in zip(self.multipliers, totals, strict=True):
                r.emit(f"add {r.t0}, {x}, {odd}", f"add {r.t1}, {y}, {even}")
                r.emit(f"mul {r.t0}, {r.t0}, {r.t1}")
                r.add_to(total, r.t0)

    def _finish(self) -> None:
        r, x, y, (header, excess, *_) = self.r, self.x, self.y, self.multipliers[0]
        for j, totals in enumerate(self.sums):
            r.load(header, RHS, j * WORD)
            r.load(excess, RHS, self.line + j * WORD)
            for i, (total, of_zeros) in enumerate(zip(totals, self.of_zeros, strict=True)):
                r.emit(f"sub {x}, {r.read(total)}, {excess}")
                r.emit(f"sub {x}, {x}, {r.read(of_zeros)}", f"sll {x}, {x}, {header}")
                home = f"{(i * self.tile.columns + j) * WORD}({SUMS})"
                r.emit(f"ld {y}, {home}", f"add {y}, {y}, {x}", f"sd {y}, {home}")


def _less_slot(r: Routine, a: str, before: str) -> None:
    r.emit(f"slli {r.t0}, {before}, {SLOT_BITS}", f"sub {a}, {a}, {r.t0}")


def _mend(r: Routine, tile: TileShape) -> None:
    """A loop over the columns, which adds what each one's exceptions lack."""
    line, t0, t1 = tile.panel * WORD, r.t0, r.t1
    last, header, pointer, left, place, error, mask = r.take(7)
    sums = r.take(tile.rows)
    homes = [f"{i * tile.columns * WORD}({SUMS})" for i in range(tile.rows)]

    def add(k: str) -> None:
        if tile.height == 1:
            r.emit(f"slli {t1}, {k}, 2")
        else:
            r.emit(f"andi {t0}, {k}, -2", f"li {t1}, {tile.height - 1}", f"mul {t0}, {t0}, {t1}")
            r.emit(f"add {t1}, {t0}, {k}", f"slli {t1}, {t1}, 2")
        r.emit(f"add {t1}, {t1}, {LHS}")
        for i, total in enumerate(sums):
            r.emit(f"lw {t0}, {i * WORD}({t1})", f"mul {t0}, {t0}, {error}")
            r.emit(f"add {total}, {total}, {t0}")

    r.point(last, SUMS, tile.columns * WORD)
    r.emit(f"li {mask}, {(1 << PLACE_BITS) - 1}", "2:", f"lwu {header}, 0({RHS})")
    r.emit(*(f"ld {total}, {home}" for total, home in zip(sums, homes, strict=True)))
    r.emit(f"srli {left}, {header}, {SHIFT_BITS}", f"addi {left}, {left}, -1")
    r.emit(f"mv {pointer}, {_LISTS}", f"blez {left}, 5f")
    r.emit("3:", f"ld {error}, 0({pointer})", f"and {place}, {error}, {mask}")
    r.emit(f"srai {error}, {error}, {PLACE_BITS}")
    add(place)
    r.advance(pointer, line)
    r.emit(f"addi {left}, {left}, -1", f"bnez {left}, 3b")
    r.emit("4:", *(f"sd {total}, {home}" for total, home in zip(sums, homes, strict=True)))
    for each in (RHS, _LISTS, SUMS):
        r.advance(each, WORD)
    r.emit(f"bne {SUMS}, {last}, 2b", "j 9f")

    # With no list, every slot is looked at. `left` holds those of a line.
    r.emit("5:", f"beqz {left}, 4b", f"li {place}, 0")
    r.point(pointer, RHS, (HEADER_LINES - 1) * line)
    r.emit("6:")
    r.advance(pointer, line)
    r.emit(f"beq {pointer}, {_LISTS}, 4b", f"ld {left}, 0({pointer})", "7:")
    r.emit(f"slli {t1}, {left}, {64 - SLOT_BITS}", f"srli {t1}, {t1}, {64 - SLOT_BITS}")
    r.emit(f"li {t0}, {EXCEPTIONS_END}", f"sltu {t0}, {t1}, {t0}")
    r.emit(f"and {t0}, {t0}, {t1}", f"beqz {t0}, 8f")
    r.emit(f"srli {error}, {t1}, 1", f"andi {error}, {error}, {(1 << MANTISSA_BITS) - 1}")
    r.emit(f"addi {error}, {error}, -{MANTISSA_BIAS}", f"srli {t0}, {t1}, {1 + MANTISSA_BITS}")
    r.emit(f"sll {error}, {error}, {t0}", f"li {t0}, {BIAS}", f"sub {t1}, {t1}, {t0}")
    r.emit(f"sll {t1}, {t1}, {header}", f"sub {error}, {error}, {t1}")
    add(place)
    r.emit("8:", f"srli {left}, {left}, {SLOT_BITS}", f"addi {place}, {place}, 1")
    r.emit(f"andi {t0}, {place}, {SLOTS - 1}", f"bnez {t0}, 7b", "j 6b", "9:")


def _default_size(rows: int, columns: int) -> Size:
    return {1: (1, 32), 2: (2, 16)}.get(rows, (min(rows, 4), 8))


TILES = assembly_tiles(BFLOAT, _body, _default_size)
