"""The modes that `--numerics` and the flags beside it name, and each weight's format in them."""

from dataclasses import dataclass, replace
from typing import NamedTuple

from tvm_qwen.numerics.formats import FIXED, FORMATS, FUSED, GROUPED, SEQUENTIAL, Format, regrouped
from tvm_qwen.system.errors import InputError

# Raised when a mode comes to round differently, so that `validate` can follow an older package.
# Version 1 balanced `int8` weights as it does `fixed` ones.
# Version 2 kept fewer kinds of a file's own integers.
NUMERICS_VERSION = 3


class Grid(NamedTuple):
    """How a file has quantised a weight."""

    bits: int
    # The elements along K that share a scale.
    block: int
    has_zeros: bool = False
    has_offsets: bool = False

    def fits(self, format: Format) -> bool:
        """A field with room for any offset also holds a zero point's."""
        weights, field = format.weights, format.weights.field
        if not field or self.bits > weights.bits or self.block % weights.group:
            return False
        if self.has_offsets:
            return bool(field.offset_bits)
        return field.has_offset or not self.has_zeros


class WeightUse(NamedTuple):
    """All that the format of a constant matrix depends on, besides the mode."""

    grid: Grid | None = None
    # Whether it is a language model's embedding or its head.
    is_vocabulary: bool = False
    # If not, it is a table that rows are only looked up in.
    is_multiplied: bool = True


@dataclass(frozen=True)
class Mode:
    numerics: str
    # That of an ordinary matrix.
    format: Format
    activation_bits: int | None = None
    # That of the embedding and the head, where it is another.
    vocabulary: Format | None = None
    # Those that can hold a file's own integers and scales, the smallest first.
    keeping: tuple[Format, ...] = ()
    group_size: int | None = None

    @property
    def flags(self) -> str:
        bits = f" --activation-bits {self.activation_bits}" if self.activation_bits else ""
        group = f" --group-size {self.group_size}" if self.group_size else ""
        return f"--numerics {self.numerics}{bits}{group}"

    @property
    def at_run_time(self) -> Format:
        """That of attention, and of any product whose right operand is not a constant."""
        return FIXED if self.format.is_quantized else self.format

    def keeping_format(self, use: WeightUse) -> Format | None:
        """A file's levels are kept if they have no more bits than the weight would get."""
        own = self.vocabulary if use.is_vocabulary and self.vocabulary else self.format
        if use.grid is None or use.grid.bits > own.weights.bits:
            return None
        kept = next(filter(use.grid.fits, self.keeping), None)
        if kept is None or self.group_size is None:
            return kept
        if use.grid.block % self.group_size:
            raise InputError(
                f"--group-size {self.group_size}: this model's weights are already quantised, in "
                f"blocks of {use.grid.block}; leave it out, or compile the unquantised model"
            )
        return regrouped(kept, self.group_size)

    def format_for(self, use: WeightUse) -> Format | None:
        """None leaves a table as it is."""
        if kept := self.keeping_format(use):
            return kept
        if use.is_vocabulary and self.vocabulary:
            return self.vocabulary
        return self.format if use.is_multiplied else None

    def in_groups_of(self, size: int) -> "Mode":
        """The embedding and the head have more bits, and so need no smaller groups than usual."""
        if not self.format.is_quantized:
            raise InputError(
                f"--group-size {size} goes with --numerics int8 or int4, not {self.numerics}"
            )
        head = self.vocabulary
        head = head and regrouped(head, max(size, head.weights.group))
        return replace(self, format=regrouped(self.format, size), vocabulary=head, group_size=size)


def _quantized(activation_bits: int | None, int8: Format, int4: Format) -> tuple[Mode, Mode]:
    keeping = tuple(
        each
        for each in GROUPED
        if each.weights.field and each.weights.field.exponent_bits and each.weights.group <= 32
        if (each.activations.bits == 8) == (activation_bits == 8)
    )
    return (
        Mode("int8", int8, activation_bits, None, keeping),
        Mode("int4", int4, activation_bits, int8, keeping),
    )


MODES = (
    *(Mode(each.name, each) for each in (FIXED, FUSED, SEQUENTIAL)),
    *_quantized(None, FORMATS["int8"], FORMATS["int4"]),
    *_quantized(8, FORMATS["int8-a8"], FORMATS["int4-a8"]),
)
NUMERICS = tuple(dict.fromkeys(mode.numerics for mode in MODES))


def mode_of(
    numerics: str, activation_bits: int | None = None, group_size: int | None = None
) -> Mode:
    for mode in MODES:
        if (mode.numerics, mode.activation_bits) == (numerics, activation_bits):
            return mode.in_groups_of(group_size) if group_size else mode
    if numerics not in NUMERICS:
        raise InputError(f"--numerics {numerics}: choose from {', '.join(NUMERICS)}")
    if not (others := [each.numerics for each in MODES if each.activation_bits == activation_bits]):
        raise InputError(f"--activation-bits {activation_bits}: give 8, or leave it out")
    raise InputError(
        f"--activation-bits {activation_bits} goes with --numerics {' or '.join(others)}, "
        f"not {numerics}"
    )
