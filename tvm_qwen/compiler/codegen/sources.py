"""The files under a package's src/: entries, kernels and tiles."""

from collections.abc import Iterable, Mapping, Sequence

from tvm_qwen.compiler.codegen.c_text import C_TYPES, comment, identifiers
from tvm_qwen.compiler.codegen.kernel_c import KernelSource
from tvm_qwen.compiler.codegen.tiles import tile_sources
from tvm_qwen.compiler.passes.call_list import CallList
from tvm_qwen.package.program import Entry, Tensor
from tvm_qwen.target.target import Target

_KERNELS_PREAMBLE = """\
/* The model's distinct kernels, as TVM prints them. Each `_body` is one task of a parallel loop,
 * or the whole of a small kernel. */
#include "kernels.h"
#include "tiles.h"
#include "tq_fixed.h"

#pragma GCC diagnostic ignored "-Wunused-variable"
#pragma GCC diagnostic ignored "-Wparentheses"

#define min(a, b) ({ __auto_type a_ = (a); __auto_type b_ = (b); a_ < b_ ? a_ : b_; })
#define max(a, b) ({ __auto_type a_ = (a); __auto_type b_ = (b); a_ > b_ ? a_ : b_; })

struct kernel_call {
  void **buffers;
  int64_t rows;
};
"""


def generate_sources(
    calls: CallList, kernels: Sequence[KernelSource], weight_offsets: Sequence[int], target: Target
) -> dict[str, str]:
    return {
        "model.h": _header("model", [_declaration(entry) for entry in calls.entries]),
        "model.c": _model(calls, weight_offsets),
        "kernels.h": _header("kernels", [f"{kernel.prototype};" for kernel in kernels]),
        "kernels.c": "\n".join([_KERNELS_PREAMBLE, *(kernel.text for kernel in kernels)]),
        **tile_sources(calls, target),
    }


def _header(name: str, declarations: Iterable[str]) -> str:
    guard = f"TQ_GENERATED_{name.upper()}_H"
    lines = [f"#ifndef {guard}", f"#define {guard}", "", '#include "tq_model.h"', ""]
    return "\n".join([*lines, *declarations, "", "#endif", ""])


def _fields(entry: Entry) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    def named(prefix: str, tensors: Sequence[Tensor]) -> dict[str, Tensor]:
        return dict(zip(identifiers(prefix, (t.name for t in tensors)), tensors, strict=True))

    return named("in_", entry.inputs), named("out_", entry.outputs)


def _signature(entry: Entry) -> str:
    name = f"tq_model_{entry.name}"
    return (
        f"void {name}(const struct {name}_tensors *tensors,\n"
        f"{' ' * len(f'void {name}(')}const struct tq_memory *memory, int64_t rows)"
    )


def _declaration(entry: Entry) -> str:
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
        f"{_signature(entry)};",
    ]
    return "\n".join([*lines, ""])


def _model(calls: CallList, weight_offsets: Sequence[int]) -> str:
    table = [f"    {{serve_{entry.name}, {entry.max_rows}}}," for entry in calls.entries]
    return "\n".join(
        [
            "/* The model's entries: every kernel call, in order, under the model's own names. */",
            '#include "model.h"\n#include "kernels.h"\n',
            "#define WEIGHTS(offset) ((void *)(memory->weights + (offset)))",
            "#define STATE(offset) (memory->state + (offset))",
            "#define WORKSPACE(offset) (memory->workspace + (offset))",
            "#define CALL(index, kernel, ...) (tq_begin_call(index), kernel(__VA_ARGS__, rows))\n",
            *(_entry(e, calls.arguments[e.name], weight_offsets) for e in calls.entries),
            *(_server(entry) for entry in calls.entries),
            "const struct tq_entry tq_entries[] = {",
            *table,
            "};",
            f"const uint32_t tq_entry_count = {len(table)};\n",
        ]
    )


def _entry(
    entry: Entry, arguments: Sequence[Sequence[Tensor]], weight_offsets: Sequence[int]
) -> str:
    inputs, outputs = _fields(entry)
    fields: Mapping[str, str] = {t.name: name for name, t in (outputs | inputs).items()}

    def pointer(tensor: Tensor) -> str:
        if tensor.arena == "io":
            return f"(void *)tensors->{fields[tensor.name]}"
        offset = weight_offsets[tensor.offset] if tensor.arena == "weights" else tensor.offset
        return f"{tensor.arena.upper()}({offset:#x})"

    lines = [f"{_signature(entry)} {{"]
    owner = None
    for index, (call, tensors) in enumerate(zip(entry.calls, arguments, strict=True)):
        if owner != (owner := ": ".join(filter(None, dict.fromkeys([call.module, call.node])))):
            lines.append(f"  {comment(owner)}")
        lines.append(f"  CALL({index}, {call.kernel}, {', '.join(map(pointer, tensors))});")
    return "\n".join([*lines, "}", ""])


def _server(entry: Entry) -> str:
    """The entry on the tensors of the io arena, where a host puts and finds them."""
    inputs, outputs = _fields(entry)
    return "\n".join(
        [
            f"static void serve_{entry.name}(const struct tq_memory *memory, int64_t rows) {{",
            f"  struct tq_model_{entry.name}_tensors tensors = {{",
            *(
                f"      .{name} = (void *)(memory->io + {tensor.offset:#x}),"
                for name, tensor in (inputs | outputs).items()
            ),
            "  };",
            f"  tq_model_{entry.name}(&tensors, memory, rows);",
            "}\n",
        ]
    )
