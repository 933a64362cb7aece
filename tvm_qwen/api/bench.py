"""The `bench` command."""

import contextlib
import functools
import itertools
import os
import tempfile
from pathlib import Path
from typing import Unpack

from tvm_qwen.compiler.extensions import Extensions
from tvm_qwen.compiler.frontend.source import with_defaults
from tvm_qwen.compiler.options import CompileFlags, CompileOptions
from tvm_qwen.compiler.passes.context import Context
from tvm_qwen.compiler.pipeline import read
from tvm_qwen.compiler.recorded import Recorded
from tvm_qwen.kernels.kinds import find_tasks
from tvm_qwen.kernels.task import QUICK_WORK, Budget, Case, Task, build_cases
from tvm_qwen.measure import rival
from tvm_qwen.measure.bench_result import Benchmark, BenchResult
from tvm_qwen.measure.floor import fma_floor
from tvm_qwen.measure.host import measured_on
from tvm_qwen.measure.turns import Booted, in_turns
from tvm_qwen.models.matrix import Matrix
from tvm_qwen.numerics.formats import FORMATS
from tvm_qwen.numerics.modes import NUMERICS_VERSION, Mode, WeightUse, mode_of
from tvm_qwen.package.package import Package
from tvm_qwen.reports.bench import REPORT, write_report
from tvm_qwen.runner.boot_flags import BootFlags, check_boot_flags
from tvm_qwen.runner.launch import launcher_for
from tvm_qwen.runner.objectives import CYCLES, INSTRUCTIONS, TIME, Objective, on_machine
from tvm_qwen.runner.rtl import note_if_long, runs_on_rtl
from tvm_qwen.schedules.choices import (
    Overridden,
    Planner,
    TaskKey,
)
from tvm_qwen.system.arrays import Array
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.progress import SILENT, Progress
from tvm_qwen.system.whole_file import check_writable
from tvm_qwen.target.target import Target
from tvm_qwen.validation.rounding import ModeRounding


def bench(
    model: str | os.PathLike[str],
    *,
    against: str | os.PathLike[str] | None = None,
    repeat: int = 9,
    full: bool = False,
    count_instructions: bool = False,
    count_cycles: bool = False,
    report: str | os.PathLike[str] | None = None,
    qemu: str | os.PathLike[str] | None = None,
    machine: str | None = None,
    memory_delay: int | None = None,
    timeout: float | None = None,
    verbose: bool = False,
    progress: Progress = SILENT,
    **flags: Unpack[CompileFlags],
) -> BenchResult:
    """Times the MatMuls and Softmaxes of `model`: hand-written, and ours untuned and tuned.

    `against` is a C file to take the place of the hand-written rivals. `full` times each
    kernel at its real size. `count_instructions` or `count_cycles` gives those in place of time.
    """
    options = CompileOptions(**with_defaults(model, flags, progress))
    boot = BootFlags(
        qemu=qemu, machine=machine, memory_delay=memory_delay, timeout=timeout, verbose=verbose
    )
    check_boot_flags(boot, count_instructions=count_instructions, count_cycles=count_cycles)
    objective = INSTRUCTIONS if count_instructions else CYCLES if count_cycles else TIME
    if repeat < 1:
        raise InputError(f"--repeat {repeat}: give 1 or more")
    if against is not None:
        rival.read_source(Path(against))
    if report:
        check_writable(Path(report) / REPORT)
    target = options.resolve_target()
    board = target.board.spec
    objective = on_machine(objective, board, boot)
    launcher_for(board, boot).prepare(boot, progress)
    toolchain, harts = options.resolve_toolchain(), target.harts
    rivals = rival.built_in(target.vlen)
    if against is not None:
        rivals = [rival.Rival(Path(against).name, Path(against))]
    original = options.flags["matmul_rhs_layout"] == "original"
    recorded = Recorded(target, options.flags["tuning_records"], progress)
    planners = {
        "untuned": Planner(target),
        "tuned": Overridden(recorded, options.flags["matmul_tile"], original=original),
    }

    entries = read(model, options, Extensions.of(options.plugins), progress).entries
    modes = {each.format.name: each for each in (mode_of("fp32"), mode_of("fixed"), options.mode)}
    # By mode, the model's kernels in each pass. The format is all that differs between modes.
    tasks: dict[str, dict[tuple[str, TaskKey], Task]] = {mode: {} for mode in modes}
    for mode, own_mode in modes.items():
        for task in find_tasks(
            entries, Context(target, own_mode, Planner(target), progress=progress)
        ):
            task.choice(recorded)
            if compared := task.for_bench():
                tasks[mode] |= {(s, task.in_format("fp32").key): compared for s in task.passes}
    recorded.note_unused()
    if not (kernels := tasks["fp32"]):
        raise InputError(f"{model} has no MatMul or Softmax, which are what `bench` compares")

    def case(name: str, task: Task, planner: Planner | None = None) -> Case:
        budget = _budget(task, target, objective, is_baseline=against is None)
        if runs_on_rtl(board, boot):
            budget = task.rtl_budget
        choice = task.choice(planner) if planner else None
        return task.isolate(name, None if full else budget, choice)

    def cases(mode: str, planner: Planner | None) -> list[Case]:
        return [case(f"kernel{n}", tasks[mode][each], planner) for n, each in enumerate(kernels)]

    with contextlib.ExitStack() as cleanup:
        folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tvm-qwen-")))
        plain, built = cases("fp32", None), list[tuple[str, list[Case], Package]]()
        macs = sum(each.part.rtl_work for each in plain) * (len(rivals) + 2 * len(modes))
        note_if_long(board, boot, macs, progress)
        for n, each in enumerate(rivals):
            package = rival.build_rival(folder / f"rival{n}", each, plain, toolchain, harts)
            built.append((each.name, plain, package))
        for (mode, own_mode), (kind, planner) in itertools.product(modes.items(), planners.items()):
            name, ours, own = f"{mode} {kind}", cases(mode, planner), options
            progress.advance("Building", len(built) - len(rivals), 2 * len(modes), name)
            if own_mode != options.mode:
                own = options.replace(numerics=mode, activation_bits=None, group_size=None)
            built.append((name, ours, build_cases(folder / name, ours, own, toolchain)))
        progress.advance("Building", 2 * len(modes), 2 * len(modes))

        start = functools.partial(objective.guest, boot=boot)
        booted = [Booted(name, own, cleanup.enter_context(start(p))) for name, own, p in built]
        for _, _, guest in booted[: len(rivals)]:
            rival.pack_weights(guest, plain)
        floor = None
        if not objective.is_count:
            floor = cleanup.enter_context(fma_floor(toolchain, qemu, machine))
        builds = in_turns(booted, objective, repeat if floor else 1, _rounded, floor, progress)

    listed = []
    for (stage, _), task in kernels.items():
        parts = (case("", each).part.name for each in (task, task.in_format("fixed")))
        listed.append(Benchmark(stage, task.name, task.passes[stage], task.macs, *parts))
    tools, floor_ns = measured_on(toolchain, boot), floor.nanoseconds if floor else None
    source = booted[0].guest.cycle_source
    result = BenchResult(tuple(listed), tuple(builds), floor_ns, harts, tools, objective, source)
    if report:
        write_report(Path(report), os.fspath(model), result)
    return result


def _rounded(vectors: Array, format: str) -> Matrix:
    """A kernel alone keeps the format that its weight has in the model."""
    mode = Mode(format, FORMATS[format])
    rounding = ModeRounding(mode, NUMERICS_VERSION, {format: WeightUse()}, lambda _: None)
    return rounding(vectors, format)


def _budget(task: Task, target: Target, objective: Objective, *, is_baseline: bool) -> Budget:
    """Wide enough that all harts get their share of the columns."""
    harts = target.harts
    if objective.is_count:  # it needs no short runs, so panels stay whole, and mostly rows too
        return Budget(QUICK_WORK, 280, 256)
    if target.vlen:  # whole tiles of the vector rival, at every vector length
        return Budget(QUICK_WORK * harts, 28, 128 * harts)
    if not task.has_float_products:
        return Budget(QUICK_WORK * harts)
    if is_baseline:  # no built-in scalar float tile is taller
        return Budget(QUICK_WORK * harts, 4, 96 * harts)
    # A user's C may have taller tiles, or pack in the call, and gets more work to spread that over.
    return Budget(8 * QUICK_WORK * harts)
