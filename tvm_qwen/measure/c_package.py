"""A package whose entries are written in C, on the runtime and flags that models get."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import msgspec

from tvm_qwen.compiler.codegen.image import build_package
from tvm_qwen.compiler.codegen.sources import entry_points
from tvm_qwen.package.package import Package
from tvm_qwen.package.program import Entry, Program
from tvm_qwen.target.memory_map import plan_memory
from tvm_qwen.target.toolchain import Toolchain


def c_package(
    output: Path,
    toolchain: Toolchain,
    harts: int,
    entries: Sequence[tuple[Entry, str]],
    files: Mapping[str, str],
    *,
    state_bytes: int = 0,
    stack_bytes: int = 0,
) -> Package:
    """Each entry comes with its body, which sees `scope`, `memory`, `rows` and `files`."""
    tensors = [tensor for entry, _ in entries for tensor in (*entry.inputs, *entry.outputs)]
    io_bytes = max((tensor.offset + tensor.nbytes for tensor in tensors), default=0)
    arenas = io_bytes, state_bytes, 0, stack_bytes
    lines = [f'#include "{name}"' for name in ("tq_model.h", *files) if name.endswith(".h")]
    lines.append(entry_points([(e, f"tq_begin_call(scope, 0);\n{body}") for e, body in entries]))
    # A test or a yardstick asks for nothing but RAM.
    board = replace(toolchain.board, spec=msgspec.structs.replace(toolchain.board.spec, memory=()))
    return build_package(
        output,
        program=Program(tuple(entry for entry, _ in entries), *arenas),
        sources={**files, "model.c": "\n".join(lines)},
        weights=[],
        memory_map=plan_memory(board, harts, [], *arenas),
        toolchain=toolchain,
        options={"harts": harts, "mtune": toolchain.cpu.tune},
    )
