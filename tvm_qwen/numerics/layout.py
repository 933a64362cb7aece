"""Where an operand's numbers lie, as data, and the packing and unpacking that follow from it.

A packed operand is [..., panels, lines, lanes, words]. A panel holds the vectors that one tile
reads, and a line holds a cell of each: a few neighbours along K. Scales have lines of their own.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tvm_qwen.numerics.numbers import Levels, Numbers, padded, signed, unsigned
from tvm_qwen.system.arrays import Array

WORD_BITS = 32
# Reads a word of one panel in TensorIR, by its line, its lane and its place there.
Reader = Callable[[Any, Any, Any], Any]


class Layout(NamedTuple):
    # The neighbours along K in a cell.
    depth: int
    # Of the field that holds a level. The first field of a word is its lowest.
    bits: int = WORD_BITS
    # What is added to a level, so that its field has no sign. With 0 it is two's complement.
    bias: int = 0
    # Of the field that holds a scale.
    scale_bits: int = WORD_BITS
    # The groups whose scales share a cell. A lone scale is repeated to fill its cell.
    run: int = 1
    # Whether a run begins with its scales, or ends with them.
    scales_first: bool = False
    # An interleaved panel is cut into this many parts, and a line takes a cell of each in turn.
    # Otherwise each cell is, and takes a level of each in turn.
    weave: int = 1
    # Whether a row's scale is followed by the sum of its group's levels, and not repeated.
    has_totals: bool = False
    # Whether a run's line of scales has the whole panel's for one group, and then for the next.
    scales_by_group: bool = False
    # Vectors that lie so far apart trade halves of their cells, which are woven in two. The first
    # then holds the first half of both, so that a byte of nibbles is one element of two vectors.
    span: int = 0


@dataclass(frozen=True)
class Stream:
    """An operand's numbers in a layout.

    Cells that are shorter than a word are interleaved: the whole panel is then one lane, and its
    scales take as many lines as they need.
    """

    numbers: Numbers
    layout: Layout

    @property
    def cell_bits(self) -> int:
        return self.layout.depth * self.layout.bits

    @property
    def cell_words(self) -> int:
        return self.cell_bits // WORD_BITS

    @property
    def is_interleaved(self) -> bool:
        return self.cell_bits < WORD_BITS

    @property
    def narrowest_panel(self) -> int:
        """A line is whole words."""
        return -(-WORD_BITS // self.cell_bits)

    @property
    def step(self) -> int:
        """K is padded to a multiple of this."""
        return max(self.numbers.group, self.layout.depth)

    @property
    def group_lines(self) -> int:
        return self.step // self.layout.depth

    @property
    def scale_lines(self) -> int:
        return -(-self.layout.scale_bits // self.cell_bits) if self.numbers.field else 0

    @property
    def run_lines(self) -> int:
        return self.scale_lines + self.layout.run * self.group_lines

    @property
    def run_depth(self) -> int:
        """The elements along K that one call of a tile must take together."""
        return self.step * self.layout.run

    def lines(self, depth: int) -> int:
        """The last run may have fewer groups."""
        groups = -(-depth // self.step)
        return groups * self.group_lines + -(-groups // self.layout.run) * self.scale_lines

    def depth(self, lines: int) -> int:
        """The inverse of `lines`, padding included."""
        return (lines - -(-lines // self.run_lines) * self.scale_lines) * self.layout.depth

    def line_shape(self, panel: int) -> tuple[int, int]:
        """Its lanes, and the words of each."""
        lanes = 1 if self.is_interleaved else panel
        return lanes, panel // lanes * self.cell_bits // WORD_BITS

    def panel_of(self, shape: tuple[int, ...]) -> int:
        """The vectors in each panel of a packed operand."""
        return shape[-2] * shape[-1] * WORD_BITS // self.cell_bits

    def pack(self, vectors: Levels, panel: int) -> Array:
        """Of whole panels [..., vectors, K], in whole steps."""
        (lanes, cell), layout = self.line_shape(panel), self.layout
        levels = vectors.levels
        if layout.bits < WORD_BITS:
            levels = levels.astype(np.int8 if layout.bits < 8 else np.int16) + layout.bias
        levels = self._traded(levels)
        words = _join(self._interleaved(levels, panel, layout.depth, layout.weave), layout.bits)
        if self.numbers.field and vectors.scales is not None:
            fields = padded(
                self.numbers.field.encode(vectors.scales, vectors.offsets), -1, layout.run
            )
            runs = fields.shape[-1] // layout.run
            fields = self._regrouped(fields, panel, (panel, layout.run))
            fields = self._interleaved(fields, panel, 1).reshape(*words.shape[:-1], runs, -1)
            scales = _join(fields, layout.scale_bits)
            if layout.has_totals:
                totals = vectors.levels.reshape(*scales.shape[:-1], -1).sum(axis=-1, keepdims=True)
                scales = np.concatenate([scales, totals], axis=-1)
            scales = np.tile(scales, self.scale_lines * cell // scales.shape[-1])
            body = padded(words, -1, layout.run * self.group_lines * cell)
            parts = [body.reshape(*scales.shape[:-1], -1), scales]
            whole = np.concatenate(parts[::-1] if layout.scales_first else parts, axis=-1)
            length = words.shape[-1] + runs * scales.shape[-1]
            words = whole.reshape(*words.shape[:-1], -1)[..., :length]
        return in_panels(
            words.astype(np.int32 if self.numbers.scaling else np.float32), lanes, cell
        )

    def unpack(self, packed: Array) -> Array:
        """The values [..., vectors, K] of a packed operand, with their padding."""
        layout, field = self.layout, self.numbers.field
        (*_, lines, _, cell), panel = packed.shape, self.panel_of(packed.shape)
        words = by_lanes(packed)
        if field is None:
            return words
        runs = padded(words, -1, self.run_lines * cell)
        runs = runs.reshape(*words.shape[:-1], -1, self.run_lines * cell)
        cut = self.scale_lines * cell
        if layout.scales_first:
            scales, body = runs[..., :cut], runs[..., cut:]
        else:
            body, scales = runs[..., :-cut], runs[..., -cut:]
        levels = self._level(_split(body, layout.bits)).reshape(*words.shape[:-1], -1)
        fields = _split(scales, layout.scale_bits)[
            ..., : panel if self.is_interleaved else layout.run
        ]
        fields = self._apart(fields.reshape(*words.shape[:-1], -1), panel, 1).astype(np.int64)
        fields = self._regrouped(fields, panel, (layout.run, panel))
        levels = self._traded(self._apart(levels, panel, layout.depth, layout.weave))
        levels = levels.reshape(*fields.shape, -1)
        values = field.value(levels, fields[..., None])
        return np.asarray(values).reshape(*fields.shape[:-1], -1)[..., : self.depth(lines)]

    def vectors(self, packed: Array, indices: Array) -> Array:
        """The values of some vectors of one packed matrix."""
        panels, lanes = np.divmod(indices, self.panel_of(packed.shape))
        if self.is_interleaved or self.layout.scales_by_group or self.layout.span:
            return np.asarray(self.unpack(packed[panels, None])[np.arange(len(lanes)), lanes])
        return self.unpack(packed[panels, :, lanes][:, :, None])

    def _interleaved(self, x: Array, panel: int, cell: int, weave: int = 1) -> Array:
        """Makes one long vector of each panel, if the layout has it so."""
        if not self.is_interleaved:
            return _transposed(x, weave, cell // weave)
        cells = x.reshape(*x.shape[:-2], -1, weave, panel // weave, x.shape[-1] // cell, cell)
        return cells.swapaxes(-2, -4).reshape(*cells.shape[:-4], -1)

    def _apart(self, x: Array, panel: int, cell: int, weave: int = 1) -> Array:
        if not self.is_interleaved:
            return _transposed(x, cell // weave, weave)
        cells = x.reshape(*x.shape[:-1], -1, panel // weave, weave, cell).swapaxes(-2, -4)
        return cells.reshape(*x.shape[:-2], -1, x.shape[-1] // panel)

    def _traded(self, x: Array) -> Array:
        """Its own inverse."""
        if not (span := self.layout.span):
            return x
        depth = self.layout.depth
        halves = x.reshape(-1, 2, span, x.shape[-1] // depth, 2, depth // 2)
        return halves.swapaxes(1, 4).reshape(x.shape)

    def _regrouped(self, fields: Array, panel: int, shape: tuple[int, int]) -> Array:
        """Transposes each line of scales as a matrix of this shape, if the layout has it so."""
        if not self.layout.scales_by_group:
            return fields
        lines = in_panels(fields, panel, self.layout.run)
        return by_lanes(lines.reshape(-1, *shape).swapaxes(1, 2).reshape(lines.shape))

    def _level(self, field: Any) -> Any:
        bits, bias = self.layout.bits, self.layout.bias
        return unsigned(field, 0, bits) - bias if bias else signed(field, 0, bits)

    # The same in TensorIR, for element `k` of group `group` of vector `lane`.

    def level(self, read: Reader, panel: int, lane: Any, group: Any, k: Any) -> Any:
        layout = self.layout
        line = group * self.group_lines + k // layout.depth
        if self.scale_lines:
            line += (group // layout.run + int(layout.scales_first)) * self.scale_lines
        if layout.bits == WORD_BITS:
            return read(line, lane, k % layout.depth)
        weave, bit, shift = layout.weave, k % layout.depth * layout.bits, None
        if weave > 1 and self.is_interleaved:
            lane = lane % (panel // weave) * weave + lane // (panel // weave)
        elif weave > 1:  # in two steps, since TVM simplifies their sum differently in a tile
            part = layout.depth // weave
            turn = k // part % weave
            if span := layout.span:
                lane, turn = (lane // (2 * span) * 2 + turn) * span + lane % span, lane // span % 2
            bit, shift = k % part * weave * layout.bits, turn * layout.bits
        field = self._field(read, panel, lane, line, bit, self.cell_bits)
        return self._level(field if shift is None else field >> shift)

    def scale_field(self, read: Reader, panel: int, lane: Any, group: Any) -> Any:
        layout, per_word = self.layout, WORD_BITS // self.layout.scale_bits
        line = group // layout.run * self.run_lines
        line += 0 if layout.scales_first else self.run_lines - self.scale_lines
        place = group % layout.run
        if layout.scales_by_group:
            lane, place = place * (panel // layout.run) + lane // layout.run, lane % layout.run
        bit = place // per_word * WORD_BITS + place % per_word * layout.scale_bits
        return self._field(read, panel, lane, line, bit, layout.scale_bits)

    def _field(self, read: Reader, panel: int, lane: Any, line: Any, bit: Any, width: int) -> Any:
        """In the low bits: what lies at `bit` of a lane's `width` bits in a line."""
        if not self.is_interleaved:
            return read(line, lane, bit // WORD_BITS).astype("int64") >> bit % WORD_BITS
        bit, words = lane * width + bit, self.line_shape(panel)[1]
        word = read(line + bit // WORD_BITS // words, 0, bit // WORD_BITS % words)
        return word.astype("int64") >> bit % WORD_BITS

    def value(self, read: Reader, panel: int, lane: Any, k: Any) -> Any:
        """Element `k` of the whole vector."""
        level = self.level(read, panel, lane, k // self.step, k % self.step)
        if (field := self.numbers.field) is None:
            return level
        return field.value(level, self.scale_field(read, panel, lane, k // self.step))


def in_panels(words: Array, lanes: int, cell: int) -> Array:
    """From each lane's words in a row, [..., panels * lanes, lines * cell]."""
    *batch, _, length = words.shape
    whole = (
        f"V{cell * words.itemsize}" if cell * words.itemsize > 8 else f"u{cell * words.itemsize}"
    )
    # So that a cell moves as one element.
    cells = np.ascontiguousarray(words).view(whole).reshape(*batch, -1, lanes, length // cell, 1)
    return np.ascontiguousarray(cells.swapaxes(-2, -3)).view(words.dtype)


def by_lanes(packed: Array) -> Array:
    """The inverse of `in_panels`."""
    *batch, _, lines, _, cell = packed.shape
    return packed.swapaxes(-2, -3).reshape(*batch, -1, lines * cell)


def _transposed(x: Array, rows: int, columns: int) -> Array:
    """Takes the last axis as small matrices, and transposes each."""
    if 1 in (rows, columns):
        return x
    return x.reshape(*x.shape[:-1], -1, rows, columns).swapaxes(-1, -2).reshape(x.shape)


def _join(fields: Array, bits: int) -> Array:
    """Joins the last axis into words."""
    count = WORD_BITS // bits
    if count == 1:
        return fields
    if bits in (8, 16):
        return np.ascontiguousarray(padded(fields, -1, count).astype(f"<i{bits // 8}")).view("<i4")
    if bits == 4:
        return _join(fields[..., ::2] & 15 | fields[..., 1::2] << 4, 8)
    fields = padded(unsigned(fields, 0, bits), -1, count).reshape(*fields.shape[:-1], -1, count)
    return np.asarray((fields << bits * np.arange(count)).sum(axis=-1).astype(np.int32))


def _split(words: Array, bits: int) -> Array:
    """The inverse of `_join`, but for what lies above each field."""
    fields = words[..., None] >> np.arange(0, WORD_BITS - bits + 1, bits, dtype=np.int32)
    return np.asarray(fields).reshape(*words.shape[:-1], -1)
