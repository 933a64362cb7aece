"""Which format each weight gets under `--numerics` and `--activation-bits`.

A mode is known by the name of the format that an ordinary matrix has in it.
"""

from typing import NamedTuple

from tvm_qwen.schedules.formats import FORMATS
from tvm_qwen.schedules.formats.bfloat import Bfloat
from tvm_qwen.schedules.formats.format import WeightFormat
from tvm_qwen.schedules.formats.grouped import Grouped

# With 8-bit activations, what takes the place of each format.
_NARROW = {
    "int8": "int8-a8",
    "int8-f16": "int8-a8",
    **{name: f"{name}-a8" for name in ("int4", "int4-f16", "int4-zero", "int4-zero-g16")},
}
_FOUR_BIT_MODES, _EIGHT_BIT_MODES = ("int4", "int4-a8"), ("int8", "int8-a8")


class Grid(NamedTuple):
    """How a file has quantised a weight."""

    bits: int
    # The elements along K that share a scale.
    block: int
    has_zeros: bool = False


class WeightUse(NamedTuple):
    """All that the format of a constant matrix depends on, besides the mode."""

    grid: Grid | None = None
    # Whether it is a language model's embedding or its head.
    is_vocabulary: bool = False
    # If not, it is a table that rows are only looked up in.
    is_multiplied: bool = True


def numerics_names() -> list[str]:
    """For `--numerics`. The other formats are variants, which these pick by weight."""
    variants = Grouped, Bfloat
    return [name for name, f in FORMATS.items() if name == "int4" or not isinstance(f, variants)]


def mode_of(numerics: str, activation_bits: int | None) -> str | None:
    """None if the two do not go together."""
    return numerics if activation_bits is None else _NARROW.get(numerics)


def keeping_format(mode: str, use: WeightUse) -> WeightFormat | None:
    """The format that holds a file's own integers and scales, where the mode keeps them.

    `int8` keeps 4 bits and 8. `int4` keeps 8 only in the embedding and the head.
    """
    if use.grid is None or mode not in _FOUR_BIT_MODES + _EIGHT_BIT_MODES:
        return None
    bits, block, has_zeros = use.grid
    if bits == 4 and block % 32 == 0:
        return _variant(mode, "int4-zero" if has_zeros else "int4-f16")
    if bits == 4 and block % 16 == 0:
        return _variant(mode, "int4-zero-g16")
    is_wanted = use.is_vocabulary or mode in _EIGHT_BIT_MODES
    if bits == 8 and block % 32 == 0 and not has_zeros and is_wanted:
        return _variant(mode, "int8-f16")
    return None


def format_for(mode: str, use: WeightUse) -> WeightFormat | None:
    """None leaves a table as it is."""
    if kept := keeping_format(mode, use):
        return kept
    if use.is_vocabulary and mode in _FOUR_BIT_MODES:
        return _variant(mode, "int8")
    return FORMATS[mode] if use.is_multiplied else None


def _variant(mode: str, name: str) -> WeightFormat:
    return FORMATS[_NARROW[name] if mode in _NARROW.values() else name]
