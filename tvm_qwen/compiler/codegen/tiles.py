"""The files under a package's src/ that hold its tiles."""

from tvm_qwen.compiler.passes.call_list import CallList
from tvm_qwen.schedules.tiles.portable import portable_tile, prototype
from tvm_qwen.schedules.tiles.riscv import assembly_tile

_HEADER = """\
#ifndef TQ_GENERATED_TILES_H
#define TQ_GENERATED_TILES_H

#include "tq_model.h"

{}
#endif
"""


def tile_sources(calls: CallList, isa: str) -> dict[str, str]:
    tiles = sorted({tile for kernel in calls.kernels for tile in kernel.tiles})
    assembly = {tile: assembly_tile(tile) if isa == "riscv64" else None for tile in tiles}
    portable = [portable_tile(tile) for tile, text in assembly.items() if text is None]
    sources = {
        "tiles.h": _HEADER.format("".join(f"{prototype(tile)};\n" for tile in tiles)),
        "tiles.c": "\n".join(['#include "tiles.h"\n', *portable]),
    }
    if routines := [text for text in assembly.values() if text]:
        sources["tiles_riscv64.S"] = "\n".join(routines)
    return sources
