"""The files under a package's src/ that hold its tiles, and that check a board's own at boot."""

import math
import re
import textwrap
from collections.abc import Sequence
from dataclasses import replace

from tvm import tirx

from tvm_qwen.compiler.codegen.c_text import header
from tvm_qwen.compiler.codegen.lowering import stack_bytes
from tvm_qwen.compiler.passes.call_list import CallList
from tvm_qwen.compiler.passes.kernels import Kernel
from tvm_qwen.numerics.layout import Stream
from tvm_qwen.numerics.numbers import WHOLE
from tvm_qwen.package.metadata import TileUse
from tvm_qwen.schedules.tiles.portable import any_panel_prototype, plain_loops
from tvm_qwen.schedules.tiles.registry import implement
from tvm_qwen.schedules.tiles.tile import Tile, TileShape
from tvm_qwen.target.target import Target

_HOOKS = """\
/* A board need define neither hook. */
__attribute__((weak)) {} {{}}
__attribute__((weak)) {} {{}}
"""
_CHECKS = """\
/* The board's own tiles, each beside the portable tile that it must agree with. */
#include "tiles.h"
#include "tq_tile_check.h"

{checks}
void tq_check_board_tiles(void) {{
{calls}}}
"""
_CHECK = """\
{portable} {{
{loops}}}

static void run_{name}(const struct tq_tile_operands *on, void *found, void *expected) {{
  {name}_setup();
  {name}(found, on->lhs, on->rhs, on->lines, on->panel);
  {name}_teardown();
  portable_{name}(expected, on->lhs, on->rhs, on->lines, on->panel);
}}

static uint32_t lhs_{name}(int64_t line) {{
{any_lhs}
}}

static uint32_t rhs_{name}(int64_t line) {{
{any_rhs}
}}

TQ_TILE_CHECK({name}, "{file}", {is_float},
              /* rows, columns */ {rows}, {columns}, /* words in a line */ {lhs_line}, {rhs_line},
              /* a step's elements, and its lines */ {step}, {lhs_lines}, {rhs_lines},
              /* has wide panels */ {is_wide});
"""


def tile_sources(calls: CallList, target: Target) -> dict[str, str]:
    shapes = sorted({shape for kernel in calls.kernels for shape in kernel.tiles}, key=_order)
    tiles = {shape: implement(target, shape) for shape in shapes}
    files = {"tiles.c": ['#include "tiles.h"\n']}
    for shape, implemented in tiles.items():
        for tile, source in _for_image_and_library(*implemented, shape, target):
            files.setdefault(_file(tile, target), []).append(source)

    own = {tile.function: (tile, shape) for shape, (tile, _) in tiles.items() if tile.function}
    prototypes = [shape.prototype for shape in shapes]
    prototypes += [any_panel_prototype(name, tile.packing) for name, (tile, _) in own.items()]
    for name in own:
        hooks = [f"void {name}_{each}(void)" for each in ("setup", "teardown")]
        prototypes += hooks
        files["tiles.c"].append(_HOOKS.format(*hooks, name=name))
    sources = {name: "\n".join(parts) for name, parts in files.items()}
    sources["tiles.h"] = header("tiles", (f"{each};" for each in prototypes))
    if own:
        sources["tile_checks.c"] = tile_checks(list(own.values()))
    return sources


def tile_uses(calls: CallList, target: Target) -> dict[str, list[TileUse]]:
    """By kernel: the functions that do its multiplying, and where they lie in the package."""

    def use(shape: TileShape) -> TileUse:
        tile, _ = implement(target, shape)
        name, file = tile.function or shape.name, tile.file or f"src/{_file(tile, target)}"
        return TileUse(name, shape.format.name, shape.rows, shape.columns, file)

    uses = {shape: use(shape) for shape in {s for kernel in calls.kernels for s in kernel.tiles}}
    return {k.name: list(dict.fromkeys(uses[s] for s in k.tiles)) for k in calls.kernels if k.tiles}


def kernel_stack_bytes(loops: tirx.PrimFunc, kernel: Kernel, target: Target) -> int:
    """The kernel's own arrays, and the most that any of its tiles keeps below them."""
    tiles = (implement(target, shape)[0].stack_bytes(shape) for shape in kernel.tiles)
    return stack_bytes(loops) + max(tiles, default=0)


def own_tile(kernel: Kernel, target: Target) -> str | None:
    """The function of the board's own that the kernel calls, if any."""
    return next((implement(target, shape)[0].function for shape in kernel.tiles), None)


def _for_image_and_library(
    tile: Tile, source: str, shape: TileShape, target: Target
) -> list[tuple[Tile, str]]:
    """A library's caller may have interrupts, so a tile that takes gp or tp gets a stand-in."""
    if not re.search(r"\b[gt]p\b", source):
        return [(tile, source)]
    other, others_source = implement(replace(target, is_library=True), shape)
    return [
        (tile, f"#ifndef TQ_LIBRARY\n{source}#endif\n"),
        (other, f"#ifdef TQ_LIBRARY\n{others_source}#endif\n"),
    ]


def _order(shape: TileShape) -> tuple[str, int, int, int, str]:
    return shape.format.name, shape.rows, shape.columns, shape.panel, shape.name


def _file(tile: Tile, target: Target) -> str:
    return "tiles.c" if tile.language == "c" else f"tiles_{target.isa}.S"


def tile_checks(own: Sequence[tuple[Tile, TileShape]]) -> str:
    """C that holds each tile's `function` to its format's plain loops, at boot."""

    def returned(expression: str) -> str:
        return textwrap.fill(
            f"return {expression};", 100, initial_indent="  ", subsequent_indent=" " * 9
        )

    checks = (
        _CHECK.format(
            name=tile.function,
            file=tile.file,
            lhs_line=math.prod(tile.packing.lhs.line_shape(shape.rows)),
            rhs_line=math.prod(tile.packing.rhs.line_shape(shape.columns)),
            step=tile.packing.step,
            lhs_lines=tile.packing.lhs_lines(1),
            rhs_lines=tile.packing.rhs.lines(1),
            is_wide=str(not tile.packing.rhs.is_interleaved).lower(),
            rows=shape.rows,
            columns=shape.columns,
            is_float=str(shape.format.is_float).lower(),
            portable=any_panel_prototype(f"portable_{tile.function}", tile.packing, "static "),
            loops=plain_loops(tile.packing, shape.rows, shape.columns),
            any_lhs=returned(_any_word(tile.packing.lhs)),
            any_rhs=returned(_any_word(tile.packing.rhs)),
        )
        for tile, shape in own
    )
    calls = (f"  tq_check_tile(&check_{tile.function});\n" for tile, _ in own)
    return _CHECKS.format(checks="\n".join(checks), calls="".join(calls))


def _any_word(stream: Stream) -> str:
    """In the terms of tq_tile_check.h: any word that `line` of an operand may hold."""
    numbers, layout = stream.numbers, stream.layout
    if numbers.scaling is None:
        return "tq_any_float()"
    low, high = numbers.levels[0] + layout.bias, numbers.levels[-1] + layout.bias
    levels = f"tq_any_fields({layout.bits}, {low}, {high})"
    if numbers.field is None:
        return levels
    scales = f"tq_any_integer(1, {numbers.largest_scale})"
    if numbers.field != WHOLE:
        scales = "tq_any_fields(4, -8, 7)"
    first = 0 if layout.scales_first else stream.run_lines - stream.scale_lines
    has_scales = f"(uint64_t)(line % {stream.run_lines} - {first}) < {stream.scale_lines}"
    return f"{has_scales} ? {scales} : {levels}"
