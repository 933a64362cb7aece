"""The whole road: a model in, a package out.

read    a front end -> a Relax module -> the user's passes, RELAX_PASSES -> decoded entries
design  GRAPH_PASSES -> fused and scheduled TensorIR kernels -> loops, and a map of the memory
build   C -> an image, the packed weights, and the package around them
"""

import os
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from tvm import tirx

from tvm_qwen.compiler import budget
from tvm_qwen.compiler.calibration import with_calibration
from tvm_qwen.compiler.codegen.definitions import DEFINITIONS, encode_definitions
from tvm_qwen.compiler.codegen.image import build_package
from tvm_qwen.compiler.codegen.lowering import to_loops
from tvm_qwen.compiler.codegen.sources import generate_sources
from tvm_qwen.compiler.codegen.tiles import kernel_stack_bytes, tile_uses
from tvm_qwen.compiler.extensions import Extensions, Pass
from tvm_qwen.compiler.frontend.model import Model, import_model
from tvm_qwen.compiler.frontend.relax.model import RelaxModel
from tvm_qwen.compiler.frontend.relax.reader import check_module
from tvm_qwen.compiler.frontend.source import resolve
from tvm_qwen.compiler.graph.function import Function, Origin
from tvm_qwen.compiler.graph.ops.packing import PACK_GROUPS
from tvm_qwen.compiler.options import CompileOptions
from tvm_qwen.compiler.passes.call_list import CallList
from tvm_qwen.compiler.passes.context import Balancer, Context
from tvm_qwen.compiler.passes.phases import RELAX_PASSES, run_passes
from tvm_qwen.compiler.recorded import Recorded
from tvm_qwen.numerics.modes import NUMERICS_VERSION
from tvm_qwen.package.fitted import FittedPlace, fitted_files
from tvm_qwen.package.metadata import JSON, tile_extras
from tvm_qwen.package.package import Package
from tvm_qwen.package.program import Program
from tvm_qwen.schedules.choices import Choice, Overridden, Planner, TaskKey
from tvm_qwen.schedules.rules import Rule
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.progress import SILENT, Progress
from tvm_qwen.target.demand import DoesNotFitError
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
    # The Relax operators that TVM's LegalizeOps lowered, for want of a lowering of ours.
    legalized_operators: tuple[str, ...] = ()


@dataclass(frozen=True)
class BuildPlan:
    """All that is decided about a package before anything is built."""

    model: Model
    options: CompileOptions
    target: Target
    calls: CallList
    # Each kernel by its name, lowered as far as the size of its stack takes.
    loops: Mapping[str, tirx.PrimFunc]
    program: Program
    memory_map: MemoryMap
    dumps: Mapping[str, str]

    @property
    def extras(self) -> dict[str, JSON]:
        tiles = tile_extras(tile_uses(self.calls, self.target))
        return {**self.model.extras, "numerics_version": NUMERICS_VERSION, **tiles}


def read(
    source: str | os.PathLike[str] | RelaxModel,
    options: CompileOptions,
    extensions: Extensions,
    progress: Progress = SILENT,
) -> Model:
    """Imports a model, takes it through Relax, and plans its calibration."""
    passes = (*extensions.passes, *RELAX_PASSES)
    if isinstance(source, RelaxModel):
        model = _transformed(source, passes)
    else:
        path = resolve(os.fspath(source), progress, extensions.families)
        imported = import_model(path, options, progress, extensions.families)
        model = _transformed(imported.to_relax(), passes)
        if resized := imported.resized:
            model = replace(model, resized=lambda o: _transformed(resized(o).to_relax(), passes))
    return with_calibration(model, options, progress)


def _transformed(source: RelaxModel, passes: Sequence[Pass]) -> Model:
    # A pass may change its module in place, and the user's own must stay as it is.
    module = source.module.clone()
    for transform in passes:
        check_module(module)
        module = transform(module)
    return Model.from_relax(replace(source, module=module))


def design(
    model: Model,
    options: CompileOptions,
    rules: Sequence[Rule] = (),
    progress: Progress = SILENT,
    *,
    planner: Planner | None = None,
    given: Mapping[str, tuple[TaskKey, Choice]] | None = None,
) -> BuildPlan:
    """Runs the passes, lowers the kernels and plans the memory. `rules` come before ours.

    `planner` takes the place of all tuning records, and `given` is that of `Context`.
    """

    def plan(model: Model, options: CompileOptions, balancer: Balancer) -> MemoryMap:
        bare = replace(model, fitted={}), options.replace(dump_code=())
        return _design(*bare, rules, SILENT, planner, given, balancer).memory_map

    try:
        budget.check_early(model, options, plan)
        is_outline = model.checkpoint and model.checkpoint.is_outline
        balancer = (lambda matrix, format: None) if is_outline else None
        return _design(model, options, rules, progress, planner, given, balancer)
    except DoesNotFitError as error:
        raise InputError(
            f"{error}; {budget.advice(model, options, plan, error, progress)}"
        ) from None


def _design(
    model: Model,
    options: CompileOptions,
    rules: Sequence[Rule],
    progress: Progress,
    planner: Planner | None,
    given: Mapping[str, tuple[TaskKey, Choice]] | None,
    balancer: Balancer | None,
) -> BuildPlan:
    target = options.resolve_target()
    dumps: dict[str, str] = {}

    def dump_relax(phase: str, functions: Sequence[Function]) -> None:
        if "relax" in options.flags["dump_code"]:
            scripts = (function.to_relax().script() for function in functions)
            dumps[f"relax-{len(dumps)}-{phase}.txt"] = "\n\n".join(scripts)

    original = options.flags["matmul_rhs_layout"] == "original"
    planner = planner or Recorded(target, options.flags["tuning_records"], progress)
    overridden = Overridden(planner, options.flags["matmul_tile"], original=original)
    context = Context(
        target,
        options.mode,
        overridden,
        given or {},
        rules,
        progress,
        cache_bits=options.flags["cache_bits"],
        assumed_balance=balancer,
        fitted=model.fitted,
    )
    if "relax" in options.flags["dump_code"] and model.module is not None:
        dumps["relax-0-imported.txt"] = model.module.script()
    calls = run_passes(model.entries, context, dump_relax)
    if isinstance(planner, Recorded):
        planner.note_unused()
    _note_idle_tiles(calls, context)
    if legalized := calls.legalized_operators:
        progress.note(
            f"Lowered by TVM's LegalizeOps, with a generic schedule: {', '.join(legalized)}"
        )
    if "tir" in options.flags["dump_code"]:
        dumps["tir.txt"] = "\n\n".join(kernel.function.script() for kernel in calls.kernels)

    loops = {}
    for kernel in calls.kernels:
        loops[kernel.name] = to_loops(kernel.function)
        progress.advance("Lowering kernels", len(loops), len(calls.kernels), kernel.name)
    stack = _stack_bytes(calls, loops, target)
    arenas = calls.io_bytes, calls.state_bytes, calls.workspace_bytes, stack
    sizes = [weight.nbytes for weight in calls.weights]
    memory_map = plan_memory(target.board, target.harts, sizes, *arenas, options.memory_bytes)
    program = Program(calls.entries, *arenas)
    return BuildPlan(model, options, target, calls, loops, program, memory_map, dumps)


def _note_idle_tiles(calls: CallList, context: Context) -> None:
    own = {tile.format for tile in context.target.tiles}
    used = {tile.format.name for kernel in calls.kernels for tile in kernel.tiles}
    if own and not own & used:
        context.progress.note(
            f"{context.target.board.name}'s own tiles are for {', '.join(sorted(own))}, "
            f"and no kernel calls them with {context.mode.flags}"
        )


def _stack_bytes(calls: CallList, loops: Mapping[str, tirx.PrimFunc], target: Target) -> int:
    """The largest frame of any kernel."""
    frames = {k.name: kernel_stack_bytes(loops[k.name], k, target) for k in calls.kernels}
    for call in (call for entry in calls.entries for call in entry.calls):
        if frames[call.kernel] > _MAX_FRAME_BYTES:
            raise InputError(
                f"{Origin(call.node, call.module)} needs {frames[call.kernel]:,} bytes of stack "
                f"for one row; the limit is {_MAX_FRAME_BYTES:,}"
            )
    return max(frames.values(), default=0)


def build(
    plan: BuildPlan, output: Path, toolchain: Toolchain, progress: Progress = SILENT
) -> CompileResult:
    calls, memory_map, options = plan.calls, plan.memory_map, plan.options
    offsets = memory_map.weight_offsets
    sources = generate_sources(calls, plan.loops, offsets, plan.target, progress)
    dumps = dict(plan.dumps)
    if "c" in options.flags["dump_code"]:
        dumps |= {name: text for name, text in sources.items() if not name.endswith(".S")}
    if "asm" in options.flags["dump_code"]:
        dumps |= _assembly(sources, toolchain)
    files = {**plan.model.files, DEFINITIONS: encode_definitions(calls, offsets)}
    files |= fitted_files(_fitted_places(plan))
    files |= {f"dump/{name}": text.encode() for name, text in dumps.items()}
    package = build_package(
        output,
        program=plan.program,
        sources=sources,
        weights=calls.weights,
        memory_map=memory_map,
        toolchain=toolchain,
        options=options.to_json() | {"harts": memory_map.harts},
        extras=plan.extras,
        files=files,
        progress=progress,
    )
    recorded = sum(kernel.recorded for kernel in calls.kernels)
    return CompileResult(package, len(calls.kernels), recorded, calls.legalized_operators)


def _fitted_places(plan: BuildPlan) -> dict[str, FittedPlace]:
    """Calibrates, unless passes have replaced every weight."""
    fitted = plan.model.fitted
    return {
        key: FittedPlace(offset, fitted[key].digest)
        for weight, offset in zip(plan.calls.weights, plan.memory_map.weight_offsets, strict=True)
        if weight.step == PACK_GROUPS and (key := weight.name.partition("#")[0]) in fitted
    }


def _assembly(sources: Mapping[str, str], toolchain: Toolchain) -> dict[str, str]:
    listings = {name: text for name, text in sources.items() if name.endswith(".S")}
    with tempfile.TemporaryDirectory(prefix="tvm-qwen-") as folder:
        write_tree(Path(folder), {name: text.encode() for name, text in sources.items()})
        for source in sorted(Path(folder).glob("*.c")):
            listings[f"{source.stem}.s"] = toolchain.assembly(source)
    return listings
