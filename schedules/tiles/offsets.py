"""How a tile adds a group's offset: once, times the total of the row's activations there."""

from tvm_qwen.numerics.numbers import ScaleField


def in_offset_units(field: ScaleField, total: str) -> list[str]:
    """Multiplies a row's total by the offsets' unit, so that no column has to be."""
    if field.offset_unit < 0:
        return [f"neg {total}, {total}"]
    return [f"slli {total}, {total}, {field.offset_unit.bit_length() - 1}"] * (
        field.offset_unit > 1
    )
