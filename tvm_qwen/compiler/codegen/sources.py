"""The files under a package's src/: entries, kernels and tiles."""

import re
import textwrap
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from tvm import tirx

from tvm_qwen.compiler.codegen.c_text import (
    C_TYPES,
    block_comment,
    comment,
    header,
    identifiers,
    laid_out,
    plain,
)
from tvm_qwen.compiler.codegen.kernel_c import PRELUDE, KernelSource, kernel_source
from tvm_qwen.compiler.codegen.tiles import own_tile, tile_sources
from tvm_qwen.compiler.graph.shapes import Expr
from tvm_qwen.compiler.passes.call_list import CallList
from tvm_qwen.compiler.passes.kernels import Kernel
from tvm_qwen.package.program import Call, Entry, Tensor
from tvm_qwen.schedules.tiles.registry import tiles_for
from tvm_qwen.system.progress import Progress
from tvm_qwen.target.target import Target

_KERNELS_PREAMBLE = """\
/* The model's distinct kernels, printed by TVM. Operands are dense and row-major.
 * A kernel that the harts share has its arithmetic in NAME_body, which does one task. */
#include "kernels.h"
#include "tiles.h"
"""

_MODEL_PREAMBLE = """\
/* The model's entries: every kernel call, in order, under the model's own names. */
#include "model.h"
#include "kernels.h"

#define TENSOR(name) ((void *)tensors->name)
#define WEIGHTS(offset) ((void *)(memory->weights + (offset)))
#define STATE(offset) ((void *)(memory->state + (offset)))
#define WORKSPACE(offset) ((void *)(memory->workspace + (offset)))
/* Faults and profiles know a call by its index. */
#define CALL(index, kernel, ...) (tq_begin_call(scope, index), kernel(scope, __VA_ARGS__, rows))
"""
_ENTRY_POINTS = """\
void tq_enter(struct tq_scope *scope, const void *given, int64_t rows) {{
  __attribute__((unused)) const struct tq_memory *memory = &scope->context->memory;
  switch (scope->context->entry) {{
{cases}  }}
}}

const int64_t tq_max_rows[] = {{
{limits}}};
const uint32_t tq_entry_count = {count};
"""
_MAX_NODES = 8


def generate_sources(
    calls: CallList,
    loops: Mapping[str, tirx.PrimFunc],
    weight_offsets: Sequence[int],
    target: Target,
    progress: Progress,
) -> dict[str, str]:
    """`loops` has the result of `lowering.to_loops` for each kernel's name."""
    kernels, vlen = {}, _vlen_of_loops(calls, target)
    for kernel in calls.kernels:
        result = 0 if kernel.in_place else -1
        tile = own_tile(kernel, target)
        kernels[kernel.name] = kernel_source(kernel.name, loops[kernel.name], result, vlen, tile)
        progress.advance("Generating C", len(kernels), len(calls.kernels), kernel.name)
    prototypes = (f"{kernel.prototype};" for kernel in kernels.values())
    return {
        "model.h": header("model", [_declaration(*each) for each in enumerate(calls.entries)]),
        "model.c": _model(calls, kernels, weight_offsets),
        "kernels.h": laid_out(header("kernels", prototypes, include="tq_math.h")),
        "kernels.c": laid_out(_kernels(calls, kernels)),
        **tile_sources(calls, target),
    }


def _vlen_of_loops(calls: CallList, target: Target) -> int | None:
    """Around a vector tile for QEMU's speed, loops stay scalar: it runs them a lane at a time."""
    formats = {shape.format for kernel in calls.kernels for shape in kernel.tiles}
    tiles = [tiles_for(target, format)[0] for format in formats]
    return None if any(tile.for_emulator and tile.vlen for tile in tiles) else target.vlen


def _kernels(calls: CallList, sources: Mapping[str, KernelSource]) -> str:
    uses = defaultdict(list)
    for entry in calls.entries:
        for call in entry.calls:
            uses[call.kernel].append(call)
    parts = [_KERNELS_PREAMBLE + PRELUDE]
    for kernel in calls.kernels:
        source = sources[kernel.name]
        parts.append(f"{_kernel_comment(kernel, source.buffers, uses[kernel.name])}\n{source.text}")
    return "\n".join(parts)


def _fields(entry: Entry) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    def named(prefix: str, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        return dict(zip(identifiers(prefix, (t.name for t in tensors)), tensors, strict=True))

    return named("in_", entry.inputs), named("out_", entry.outputs)


def _signature(head: str, entry: Entry, first: str = "") -> str:
    tensors = f"const struct tq_model_{entry.name}_tensors *tensors"
    return f"{head}(\n    {first}{tensors},\n    const struct tq_memory *memory, int64_t rows)"


def _declaration(index: int, entry: Entry) -> str:
    def field(qualifier: str, name: str, tensor: Tensor) -> str:
        shape = ["rows", *tensor.shape[1:]] if tensor.per_row else tensor.shape
        about = f"{tensor.dtype} [{', '.join(map(str, shape))}]: {tensor.name}"
        return f"  {qualifier}{C_TYPES[tensor.dtype]} *{name}; {comment(about)}"

    inputs, outputs = _fields(entry)
    has_rows = any(tensor.per_row for tensor in entry.inputs)
    rows = f"from 1 to {entry.max_rows}" if has_rows else "1"
    lines = [
        "/* Dense, row-major, and apart from one another. */",
        f"struct tq_model_{entry.name}_tensors {{",
        *(field("const ", *item) for item in inputs.items()),
        *(field("", *item) for item in outputs.items()),
        "};",
        "",
        f"/* Computes the outputs from the inputs, on all harts. `rows` is {rows}. */",
        f"{_signature(f'static inline void tq_model_{entry.name}', entry)} {{",
        f"  tq_run_in_program({index}, tensors, memory, rows);",
        "}",
    ]
    return "\n".join([*lines, ""])


def _model(
    calls: CallList, kernels: Mapping[str, KernelSource], weight_offsets: Sequence[int]
) -> str:
    return "\n".join(
        [
            _MODEL_PREAMBLE,
            *(_entry(e, calls.arguments[e.name], kernels, weight_offsets) for e in calls.entries),
            entry_points([(entry, _serving(entry)) for entry in calls.entries]),
        ]
    )


def entry_points(entries: Sequence[tuple[Entry, str]]) -> str:
    """What the runtime calls. Each entry's statements see `scope`, `given`, `memory` and `rows`."""
    cases = (
        f"  case {index}: {{\n{textwrap.indent(body, '    ')}\n    break;\n  }}\n"
        for index, (_, body) in enumerate(entries)
    )
    limits = (f"    {entry.max_rows},\n" for entry, _ in entries)
    return _ENTRY_POINTS.format(cases="".join(cases), limits="".join(limits), count=len(entries))


def _entry(
    entry: Entry,
    arguments: Sequence[Sequence[Tensor]],
    kernels: Mapping[str, KernelSource],
    weight_offsets: Sequence[int],
) -> str:
    inputs, outputs = _fields(entry)
    fields: Mapping[str, str] = {t.name: name for name, t in (outputs | inputs).items()}

    def pointer(tensor: Tensor) -> str:
        if tensor.arena == "io":
            return f"TENSOR({fields[tensor.name]})"
        offset = weight_offsets[tensor.offset] if tensor.arena == "weights" else tensor.offset
        return f"{tensor.arena.upper()}({offset:#x})"

    lines = [_signature(f"static void run_{entry.name}", entry, "struct tq_scope *scope, ") + " {"]
    heading = ""
    for index, (call, tensors) in enumerate(zip(entry.calls, arguments, strict=True)):
        if heading != (heading := _owner(call)):
            lines += [*([""] if index else []), block_comment([heading or "no node"], indent="  ")]
        *leading, last = map(pointer, tensors)
        pointers = [*(f"{each}," for each in leading), f"{last});"]
        width = max(map(len, pointers))
        lines.append(f"  CALL({index}, {call.kernel},")
        for text, role in zip(pointers, kernels[call.kernel].buffers, strict=True):
            lines.append(f"       {text:{width}} {comment(role)}")
    return "\n".join([*lines, "}", ""])


def _serving(entry: Entry) -> str:
    """The entry on its caller's tensors, or else on those that a host put in the io arena."""
    inputs, outputs = _fields(entry)
    return "\n".join(
        [
            f"struct tq_model_{entry.name}_tensors tensors = {{",
            *(
                f"    .{name} = (void *)(memory->io + {tensor.offset:#x}),"
                for name, tensor in (inputs | outputs).items()
            ),
            "};",
            f"run_{entry.name}(scope, given ? given : &tensors, memory, rows);",
        ]
    )


def _owner(call: Call) -> str:
    """The module and the node that a call is for, as the model names them."""
    return plain(": ".join(filter(None, dict.fromkeys([call.module, call.node]))))


def _kernel_comment(kernel: Kernel, buffers: Sequence[str], calls: Iterable[Call]) -> str:
    """What it computes, on what, and for which nodes. `buffers` are its buffers' names in C."""
    nodes = _by_pattern(filter(None, map(_owner, calls)))
    if len(nodes) > _MAX_NODES:
        nodes[_MAX_NODES - 1 :] = [f"and {len(nodes) - _MAX_NODES + 1} more: see model.c"]
    width = max(map(len, buffers))
    operands = [
        f"{name:{width}}  {buffer.dtype} [{', '.join(map(_extent, buffer.shape))}]"
        for name, buffer in zip(buffers, kernel.function.params[:-1], strict=True)
    ]
    tiles = list(dict.fromkeys(tile.name for tile in kernel.tiles))
    sections = {"Nodes": nodes, "Operands": operands, "Tile": tiles}
    lines = [
        f"{'' if n else title + ':':10}{line}"
        for title, section in sections.items()
        for n, line in enumerate(section)
    ]
    return block_comment([kernel.name, "", *lines])


def _extent(extent: Expr) -> str:
    return re.sub(r"T\.int\d+\((\d+)\)", r"\1", str(extent)).replace("//", "/")


def _by_pattern(names: Iterable[str]) -> list[str]:
    """Names that differ only in their numbers become one: layers.{0..27}.mlp."""
    alike = defaultdict(list)
    for name in dict.fromkeys(names):
        parts = re.split(r"(\d+)", name)
        alike[tuple(parts[::2])].append(parts)
    return ["".join(map(_choices, zip(*group, strict=True))) for group in alike.values()]


def _choices(parts: Sequence[str]) -> str:
    distinct = list(dict.fromkeys(parts))
    if len(distinct) == 1:
        return parts[0]
    numbers = sorted(map(int, distinct))
    if len(numbers) > 2 and numbers == list(range(numbers[0], numbers[-1] + 1)):
        return f"{{{numbers[0]}..{numbers[-1]}}}"
    shown = distinct if len(distinct) < 5 else [*distinct[:2], "...", distinct[-1]]
    return "{" + ",".join(shown) + "}"
