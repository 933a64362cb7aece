"""Any packing in plain C: a tile for every size and processor, and the judge of the others."""

import textwrap

from tvm_qwen.numerics import bfloat
from tvm_qwen.numerics.formats import BFLOAT
from tvm_qwen.numerics.layout import WORD_BITS, Stream
from tvm_qwen.numerics.numbers import ScaleField
from tvm_qwen.numerics.packing import Packing
from tvm_qwen.schedules.tiles.tile import Tile, TileShape, prototype

_EACH_SUM = """\
for (int i = 0; i < ROWS; i++) {{
  for (int j = 0; j < COLUMNS; j++) {{
{}
  }}
}}"""


def portable(packing: Packing) -> Tile:
    def source(shape: TileShape) -> str:
        body = plain_loops(packing, shape.rows, shape.columns)
        return f"{shape.prototype} {{\n  const int64_t panel = {shape.panel};\n{body}}}\n"

    return Tile(packing, source)


def any_panel_prototype(name: str, packing: Packing, linkage: str = "") -> str:
    """Of a tile that is written once, and so is told the panel's width."""
    return prototype(name, packing.format, "int64_t panel", linkage=linkage)


def plain_loops(packing: Packing, rows: int, columns: int) -> str:
    if packing.format is BFLOAT:
        loops = bfloat.LOOPS
    elif packing.rhs.scale_lines:
        loops = _by_groups(packing)
    else:
        loops = _each_sum(*(_float_sum if packing.format.is_float else _integer_sum)(packing))
    return textwrap.indent(f"enum {{ ROWS = {rows}, COLUMNS = {columns} }};\n{loops}\n", "  ")


def _each_sum(*lines: str) -> str:
    return _EACH_SUM.format(textwrap.indent("\n".join(lines), "    "))


def _place(stream: Stream, lanes: str, lane: str) -> str:
    """Of element k, in fields."""
    if (weave := stream.layout.weave) > 1:
        lane = f"{lane} % ({lanes} / {weave}) * {weave} + {lane} / ({lanes} / {weave})"
    if (depth := stream.layout.depth) == 1:
        return f"k * {lanes} + {lane}"
    return f"(k / {depth} * {lanes} + {lane}) * {depth} + k % {depth}"


def _float_sum(packing: Packing) -> list[str]:
    a, b = f"lhs[{_place(packing.lhs, 'ROWS', 'i')}]", f"rhs[{_place(packing.rhs, 'panel', 'j')}]"
    depth, block = "lines" + _times(packing.step), packing.format.block
    if block == 1:
        return [
            f"for (int64_t k = 0; k < {depth}; k++) {{",
            f"  sums[i * COLUMNS + j] += {a} * {b};",
            "}",
        ]
    return [
        f"for (int64_t first = 0; first < {depth}; first += {block}) {{",
        "  float block = 0;",
        f"  for (int64_t k = first; k < {depth} && k < first + {block}; k++) {{",
        f"    block = __builtin_fmaf({a}, {b}, block);",
        "  }",
        "  sums[i * COLUMNS + j] += block;",
        "}",
    ]


def _integer_sum(packing: Packing) -> list[str]:
    depth = packing.step
    add = f"for (int k = 0; k < {depth}; k++) sum += (uint64_t)((int64_t)a[k] * b[k]);"
    if packing.format.counts_pairs:
        add = "sum += ((uint64_t)a[0] + (uint64_t)b[1]) * ((uint64_t)a[1] + (uint64_t)b[0]);"
    return [
        "uint64_t sum = sums[i * COLUMNS + j];",
        "for (int64_t line = 0; line < lines; line++) {",
        f"  const int32_t *a = &lhs[(line * ROWS + i) * {depth}];",
        f"  const int32_t *b = &rhs[(line * panel + j) * {depth}];",
        f"  {add}",
        "}",
        "sums[i * COLUMNS + j] = sum;",
    ]


def _by_groups(packing: Packing) -> str:
    lhs, rhs, lines = packing.lhs, packing.rhs, packing.lhs_lines(1)
    layout, field = rhs.layout, rhs.numbers.field
    assert field
    row_words, line, run = lhs.cell_words, _line(rhs), layout.run
    pointers = [f"activations = lhs + group * {lines} * ROWS{_times(row_words)}"]
    term = "(dot * scale + total * offset)" if field.has_offset else "dot * scale"
    if lhs.scale_lines:
        pointers.append(f"row_scales = activations + {lhs.group_lines} * ROWS{_times(row_words)}")
        term += f" * row_scales[i{_times(row_words)}]"
    start = f"rhs + group{f' / {run}' * (run > 1)} * {rhs.run_lines} * {line}"
    if layout.scales_first:
        skipped = f"({rhs.scale_lines} + group % {run} * {rhs.group_lines})"
        pointers += [f"scales = {start}", f"weights = scales + {skipped} * {line}"]
    else:
        pointers += [f"weights = {start}", f"scales = weights + {rhs.group_lines} * {line}"]

    each_sum = _each_sum(
        f"uint32_t field = {_scale_field(rhs)};",
        f"int64_t dot = 0{', total = 0' * field.has_offset};",
        f"for (int k = 0; k < {packing.step}; k++) {{",
        f"  int64_t a = {_place(lhs, 'ROWS', 'i')}, b = {_place(rhs, 'panel', 'j')};",
        f"  int32_t activation = {_level(lhs, 'activations', 'a')};",
        f"  int32_t weight = {_level(rhs, 'weights', 'b')};",
        "  dot += activation * weight;",
        *["  total += activation;"] * field.has_offset,
        "}",
        *_scale_and_offset(field),
        f"sums[i * COLUMNS + j] += (uint64_t)({term});",
    )
    body = "\n".join([*(f"const int32_t *{each};" for each in pointers), each_sum])
    opening = f"for (int64_t group = 0; group < lines / {lines}; group++) {{"
    return f"{opening}\n{textwrap.indent(body, '  ')}\n}}"


def _scale_and_offset(field: ScaleField) -> list[str]:
    power = ""
    if field.exponent_bits:
        power = f" * (1 << (field >> {field.mantissa_bits} & {(1 << field.exponent_bits) - 1}))"
    scale = f"int64_t scale = {_signed('field', 0, field.mantissa_bits)}{power};"
    if not field.has_offset:
        return [scale]
    upper = _signed("field", field.offset_place, field.bits - field.offset_place)
    offset = f"-scale * {upper}" if field.zero_bits else f"{upper}{power}"
    return [scale, f"int64_t offset = (int64_t){offset}{_times(field.offset_unit)};"]


def _times(factor: int) -> str:
    return f" * {factor}" * (factor > 1)


def _line(stream: Stream) -> str:
    """Its words."""
    if stream.is_interleaved:
        return f"(panel / {WORD_BITS // stream.cell_bits})"
    return f"panel{_times(stream.cell_words)}"


def _level(stream: Stream, words: str, place: str) -> str:
    bits, bias = stream.layout.bits, stream.layout.bias
    if bits == WORD_BITS:
        return f"{words}[{place}]"
    if bits >= 8:
        level = f"((const {'u' * bool(bias)}int{bits}_t *){words})[{place}]"
    else:
        byte = f"((const uint8_t *){words})[{place} / 2]"
        level = f"(uint8_t)({byte} << (4 - {place} % 2 * 4))"
        level = f"({level} >> 4)" if bias else f"(int8_t){level} >> 4"
    return f"{level} - {bias}" if bias else level


def _scale_field(stream: Stream) -> str:
    """Column j's for this group, in the low bits."""
    layout, words = stream.layout, stream.cell_words
    if stream.is_interleaved:
        return f"((const uint{layout.scale_bits}_t *)scales)[j]"
    per_word = WORD_BITS // layout.scale_bits
    word = f"j * {words} + group % {layout.run} / {per_word}" if words > 1 else "j"
    shift = f" >> (group % {per_word} * {layout.scale_bits})" * (per_word > 1)
    return f"(uint32_t)scales[{word}]{shift}"


def _signed(word: str, offset: int, bits: int) -> str:
    rest = WORD_BITS - bits
    return f"((int32_t)({word} << {rest - offset}) >> {rest})" if rest else f"(int32_t){word}"
