"""A function in RV64 assembly, as a tile's generator writes it."""

from collections.abc import Iterator
from contextlib import contextmanager

# The arguments of every tile.
SUMS, LHS, RHS, LINES = "a0", "a1", "a2", "a3"
_SCRATCH = [*(f"t{n}" for n in range(7)), "a4", "a5", "a6", "a7"]
_SAVED = [*(f"s{n}" for n in range(12)), "ra"]
# The psABI lets an interrupt or signal handler count on these. Our own bare QEMU has neither.
_RESERVED = ["gp", "tp"]
_FLOAT_SCRATCH = [*(f"ft{n}" for n in range(12)), *(f"fa{n}" for n in range(8))]
_FLOAT_SAVED = [f"fs{n}" for n in range(12)]
WORD = 8
IMMEDIATE_LIMIT = 2048
_PAGE = 4096


class OutOfRegistersError(Exception):
    pass


class Routine:
    """Instructions, and the registers that they have taken."""

    def __init__(self, *, takes_gp_and_tp: bool = False) -> None:
        self.lines: list[str] = []
        self.takes_gp_and_tp = takes_gp_and_tp
        self._integers = [*_SCRATCH, *_SAVED, *(_RESERVED if takes_gp_and_tp else ())]
        self._floats = [*_FLOAT_SCRATCH, *_FLOAT_SAVED]
        self._used: set[str] = set()
        self.t0, self.t1 = self.take(2)

    def emit(self, *lines: str) -> None:
        self.lines += lines

    @property
    def free(self) -> int:
        return len(self._integers) + len(self._floats)

    @property
    def free_integers(self) -> int:
        return len(self._integers)

    def take(self, count: int, *, or_float: bool = False) -> list[str]:
        taken = []
        for _ in range(count):
            pool = self._integers or (self._floats if or_float else [])
            if not pool:
                raise OutOfRegistersError
            taken.append(pool.pop(0))
        self._used.update(taken)
        return taken

    def take_floats(self, count: int) -> list[str]:
        taken, self._floats = self._floats[:count], self._floats[count:]
        self._used.update(taken)
        return taken

    @contextmanager
    def borrowing(self) -> Iterator[None]:
        """Registers that are taken within are free again afterwards."""
        integers, floats = list(self._integers), list(self._floats)
        yield
        self._integers, self._floats = integers, floats

    def split(self, pair: str, low: str, high: str) -> None:
        """Turns a pair of int32 into two int64. With the shift last, QEMU need not copy `pair`."""
        self.emit(f"sext.w {low}, {pair}", f"srai {high}, {pair}, 32")

    def load(self, register: str, base: str, offset: int, instruction: str = "") -> None:
        if offset >= IMMEDIATE_LIMIT:
            self.emit(f"li {self.t0}, {offset}", f"add {self.t0}, {self.t0}, {base}")
            base, offset = self.t0, 0
        place = f"{offset}({base})"
        self.emit(
            f"{instruction} {register}, {place}" if instruction else load_word(register, place)
        )

    def address(self, base: str, offset: int) -> str:
        """The operand of a vector load or store, which has no room for an offset."""
        if offset >= IMMEDIATE_LIMIT:
            self.emit(f"li {self.t0}, {offset}", f"add {self.t0}, {self.t0}, {base}")
        elif offset:
            self.emit(f"addi {self.t0}, {base}, {offset}")
        return f"({self.t0 if offset else base})"

    def point(self, pointer: str, base: str, offset: int) -> None:
        self.emit(f"mv {pointer}, {base}")
        if offset:
            self.advance(pointer, offset)

    def read(self, total: str) -> str:
        """An integer register with the value of `total`."""
        if not total.startswith("f"):
            return total
        self.emit(f"fmv.x.d {self.t1}, {total}")
        return self.t1

    def move(self, to: str, source: str) -> None:
        """At most one of the two is a float register."""
        instruction = "fmv.d.x" if to[0] == "f" else "fmv.x.d" if source[0] == "f" else "mv"
        self.emit(f"{instruction} {to}, {source}")

    def add_to(self, total: str, term: str) -> None:
        held = self.read(total)
        self.emit(f"add {held}, {held}, {term}")
        if held != total:
            self.emit(f"fmv.d.x {total}, {held}")

    def clear(self, totals: list[str]) -> None:
        self.emit(*(f"fmv.d.x {r}, zero" if r.startswith("f") else f"li {r}, 0" for r in totals))

    def advance(self, pointer: str, step: int) -> None:
        if abs(step) < IMMEDIATE_LIMIT:
            self.emit(f"addi {pointer}, {pointer}, {step}")
        else:
            self.emit(f"li {self.t0}, {step}", f"add {pointer}, {pointer}, {self.t0}")

    def finish(self, name: str) -> str:
        saved = [r for r in (*_SAVED, *_RESERVED, *_FLOAT_SAVED) if r in self._used]
        frame = -(-len(saved) * WORD // 16) * 16
        slots = [(register, f"{n * WORD}(sp)") for n, register in enumerate(saved)]
        lines = [
            f"addi sp, sp, -{frame}",
            *(store_word(*slot) for slot in slots),
            *self.lines,
            *(load_word(*slot) for slot in slots),
            f"addi sp, sp, {frame}",
            "ret",
        ]
        # QEMU chains a loop to itself only if it lies within one page.
        alignment = min(_PAGE, 1 << (4 * len(lines)).bit_length())
        head = [f'.section .text.{name}, "ax"', f".globl {name}", f".balign {alignment}"]
        body = [line if line.endswith(":") else f"  {line}" for line in lines]
        tail = [f".type {name}, @function", f".size {name}, . - {name}", ""]
        return "\n".join([*head, f"{name}:", *body, *tail])


def load_word(register: str, address: str) -> str:
    return f"{'fld' if register.startswith('f') else 'ld'} {register}, {address}"


def store_word(register: str, address: str) -> str:
    return f"{'fsd' if register.startswith('f') else 'sd'} {register}, {address}"
