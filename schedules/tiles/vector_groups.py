"""How any vector tile walks the groups of a grouped format, and takes their fields apart."""

from collections.abc import Iterator
from contextlib import contextmanager

from tvm_qwen.numerics.numbers import ScaleField
from tvm_qwen.schedules.tiles.routine import LINES
from tvm_qwen.schedules.tiles.vector import WORD_BITS, WORD_BYTES, Pass


def signed(to: str, words: str, offset: int, bits: int) -> list[str]:
    """Takes a field out of each word."""
    if up := WORD_BITS - bits - offset:
        return [f"vsll.vi {to}, {words}, {up}", f"vsra.vi {to}, {to}, {WORD_BITS - bits}"]
    return [f"vsra.vi {to}, {words}, {offset}"]


def widen_scales(field: ScaleField, to: str, fields: str, powers: str) -> list[str]:
    """From 16-bit `fields` to int32. Those are used up, and so is `powers`."""
    if not field.exponent_bits:
        return [*_lowest(fields, field.mantissa_bits), f"vwadd.vx {to}, {fields}, zero"]
    return [*split_scales(field, fields, powers, to), f"vwmulsu.vv {to}, {fields}, {powers}"]


def split_scales(field: ScaleField, fields: str, powers: str, spare: str) -> list[str]:
    """Turns 16-bit `fields` into their mantissas, and gives their powers of two."""
    up, down = _lowest(fields, field.mantissa_bits)
    exponents = f"vsrl.vi {spare}, {fields}, {field.mantissa_bits}"
    return [f"vmv.v.i {powers}, 1", exponents, up, f"vsll.vv {powers}, {powers}, {spare}", down]


def offset_mantissas(field: ScaleField, upper: str, mantissas: str) -> list[str]:
    """Of the upper 16 bits of fields, in place. An offset's are that already."""
    if not field.zero_bits:
        return []
    return [*_lowest(upper, field.zero_bits), f"vmul.vv {upper}, {upper}, {mantissas}"]


def _lowest(halves: str, bits: int) -> list[str]:
    """Extends the sign of so many bits in each lane of 16."""
    return [f"{shift}.vi {halves}, {halves}, {16 - bits}" for shift in ("vsll", "vsra")]


class Groups:
    """Takes three of a pass's temporaries."""

    def __init__(self, p: Pass) -> None:
        self._packing, self._field, self._p = p.tile.packing, p.tile.packing.field, p
        # The run's line of scales, the bit at which the group's begin, and the bit after the last.
        self.line, self._bit, self._end, _ = p.temporaries

    @contextmanager
    def each(self) -> Iterator[None]:
        """Its body starts at a group's weights and activations, and must pass over both."""
        p = self._p
        p.emit(
            f"li {self._end}, {self._packing.rhs_layout.run * self._packing.rhs_layout.scale_bits}",
            f"mv {self._bit}, {self._end}",
        )
        p.emit(f"mv {p.left}, {LINES}")
        with p.repeat(p.left, self._packing.lhs.run_lines):
            with p.unless(f"bne {self._bit}, {self._end}"):
                p.emit(f"mv {self.line}, {p.rhs}", p.next_line(), f"li {self._bit}, 0")
            yield
            p.routine.advance(p.lhs, p.lhs_offset(0, self._packing.lhs.cell_words))
            p.emit(f"addi {self._bit}, {self._bit}, {self._packing.rhs_layout.scale_bits}")

    def activation(self, row: int, k: int) -> tuple[str, int]:
        """What loads one, and its offset."""
        word, byte = divmod(k * self._packing.lhs_layout.bits // 8, WORD_BYTES)
        return "lb" if self._packing.lhs_layout.bits == 8 else "lh", self._p.lhs_offset(
            row, word
        ) + byte

    def load_row_scale(self, row: int) -> str:
        """Once the activations are passed."""
        p = self._p
        p.emit(f"lw {p.scalars[row]}, {p.lhs_offset(row, 0)}({p.lhs})")
        return p.scalars[row]

    def scales(self, to: str, words: str) -> None:
        """From words of `line`, which are used up."""
        emit, field = self._p.emit, self._field
        if self._packing.rhs_layout.run > 1:
            emit(f"vsrl.vx {words}, {words}, {self._bit}")
        emit(*signed(to, words, 0, field.mantissa_bits))
        if field.exponent_bits:
            emit(f"vsrl.vi {words}, {words}, {field.mantissa_bits}")
            emit(f"vand.vi {words}, {words}, {(1 << field.exponent_bits) - 1}")
            emit(f"vsll.vv {to}, {to}, {words}")

    def zeros(self, words: str) -> None:
        """From words of `line`, in place. A field with a zero point has a word to itself."""
        field = self._field
        self._p.emit(*signed(words, words, field.offset_place, field.zero_bits))
