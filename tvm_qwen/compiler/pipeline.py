"""The whole road: a model in, a package out."""

import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tvm_qwen.compiler.codegen.definitions import DEFINITIONS, encode_definitions
from tvm_qwen.compiler.codegen.image import build_package
from tvm_qwen.compiler.codegen.kernel_c import KernelSource, kernel_source
from tvm_qwen.compiler.codegen.sources import generate_sources
from tvm_qwen.compiler.frontend.model import Model
from tvm_qwen.compiler.ir.function import Function, Origin
from tvm_qwen.compiler.options import CompileOptions
from tvm_qwen.compiler.passes.call_list import CallList
from tvm_qwen.compiler.passes.context import Context
from tvm_qwen.compiler.passes.phases import run_passes
from tvm_qwen.compiler.recorded import Recorded
from tvm_qwen.package.package import Package
from tvm_qwen.package.program import Program
from tvm_qwen.schedules.choices import NUMERICS_VERSION, MatmulPlan, Overridden, RowPlan
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.progress import SILENT, Progress
from tvm_qwen.target.memory_map import MemoryMap, plan_memory
from tvm_qwen.target.target import Target
from tvm_qwen.target.toolchain import Toolchain, write_tree

# C compilers give up on frames of 2 to 4 GiB.
_MAX_FRAME_BYTES = 1 << 30


@dataclass(frozen=True)
class CompileResult:
    package: Package
    # Distinct kernels, and how many of them a tuning record scheduled.
    kernels: int
    kernels_from_records: int


@dataclass(frozen=True)
class Blueprint:
    """All that is decided about a package before anything is built."""

    model: Model
    options: CompileOptions
    target: Target
    calls: CallList
    kernels: Sequence[KernelSource]
    program: Program
    memory_map: MemoryMap
    dumps: Mapping[str, str]


def design(
    model: Model,
    options: CompileOptions,
    plans: Mapping[str, MatmulPlan | RowPlan] | None = None,
    progress: Progress = SILENT,
) -> Blueprint:
    """Runs the passes, prints the kernels and plans the memory. `plans` are as in `Context`."""
    target = options.resolve_target()
    dumps: dict[str, str] = {}

    def dump_relax(phase: str, functions: Sequence[Function]) -> None:
        if "relax" in options.dump_code:
            scripts = (f.relax.with_attr("global_symbol", f.name).script() for f in functions)
            dumps[f"relax-{len(dumps)}-{phase}.txt"] = "\n\n".join(scripts)

    original = options.matmul_rhs_layout == "original"
    recorded = Recorded(target.isa, options.tuning_records, progress)
    chooser = Overridden(recorded, options.matmul_tile, original=original)
    context = Context(target, options.numerics, chooser, plans or {}, progress=progress)
    dump_relax("imported", model.entries)
    calls = run_passes(model.entries, context, dump_relax)
    recorded.note_unused()
    if "tir" in options.dump_code:
        dumps["tir.txt"] = "\n\n".join(kernel.function.script() for kernel in calls.kernels)

    kernels = []
    for kernel in calls.kernels:
        kernels.append(kernel_source(kernel))
        progress.advance("Generating C", len(kernels), len(calls.kernels), kernel.name)
    arenas = calls.io_bytes, calls.state_bytes, calls.workspace_bytes, _stack_bytes(calls, kernels)
    memory_map = plan_memory(
        target.board, target.harts, [weight.nbytes for weight in calls.weights], *arenas
    )
    program = Program(calls.entries, *arenas)
    return Blueprint(model, options, target, calls, kernels, program, memory_map, dumps)


def _stack_bytes(calls: CallList, sources: Sequence[KernelSource]) -> int:
    """The largest frame of any kernel."""
    frames = {k.name: source.stack_bytes for k, source in zip(calls.kernels, sources, strict=True)}
    for call in (call for entry in calls.entries for call in entry.calls):
        if frames[call.kernel] > _MAX_FRAME_BYTES:
            raise InputError(
                f"{Origin(call.node, call.module)} needs {frames[call.kernel]:,} bytes of stack "
                f"for one row; the limit is {_MAX_FRAME_BYTES:,}"
            )
    return max(frames.values(), default=0)


def build(
    blueprint: Blueprint, output: Path, toolchain: Toolchain, progress: Progress = SILENT
) -> CompileResult:
    calls, memory_map, options = blueprint.calls, blueprint.memory_map, blueprint.options
    offsets = memory_map.weight_offsets
    sources = generate_sources(calls, blueprint.kernels, offsets, blueprint.target.isa)
    dumps = dict(blueprint.dumps)
    if "c" in options.dump_code:
        dumps |= {name: text for name, text in sources.items() if not name.endswith(".S")}
    if "asm" in options.dump_code:
        dumps |= _assembly(sources, toolchain)
    files = {**blueprint.model.files, DEFINITIONS: encode_definitions(calls, offsets)}
    files |= {f"dump/{name}": text.encode() for name, text in dumps.items()}
    package = build_package(
        output,
        program=blueprint.program,
        sources=sources,
        weights=calls.weights,
        memory_map=memory_map,
        toolchain=toolchain,
        options=options.to_json() | {"harts": memory_map.harts},
        extras={**blueprint.model.extras, "numerics_version": NUMERICS_VERSION},
        files=files,
        progress=progress,
    )
    recorded = sum(kernel.recorded for kernel in calls.kernels)
    return CompileResult(package, len(calls.kernels), recorded)


def _assembly(sources: Mapping[str, str], toolchain: Toolchain) -> dict[str, str]:
    listings = {name: text for name, text in sources.items() if name.endswith(".S")}
    with tempfile.TemporaryDirectory(prefix="tvm-qwen-") as folder:
        write_tree(Path(folder), {name: text.encode() for name, text in sources.items()})
        for source in sorted(Path(folder).glob("*.c")):
            listings[f"{source.stem}.s"] = toolchain.assembly(source)
    return listings
