"""The `tune` command."""

import math
import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack, get_args

from tvm_qwen.compiler.extensions import Extensions
from tvm_qwen.compiler.frontend.model import Model
from tvm_qwen.compiler.frontend.source import with_defaults
from tvm_qwen.compiler.options import CompileFlags, CompileOptions
from tvm_qwen.compiler.passes.context import Context
from tvm_qwen.compiler.pipeline import read
from tvm_qwen.compiler.recorded import Recorded
from tvm_qwen.compiler.records import append_records, read_records
from tvm_qwen.kernels.kinds import find_tasks
from tvm_qwen.kernels.task import Task
from tvm_qwen.reports.tuning import REPORT, write_report
from tvm_qwen.runner.boot_flags import BootFlags, check_boot_flags
from tvm_qwen.runner.launch import launcher_for
from tvm_qwen.runner.objectives import CYCLES, OBJECTIVES, on_machine
from tvm_qwen.runner.rtl import note_if_long, runs_on_rtl
from tvm_qwen.schedules.choices import Planner
from tvm_qwen.schedules.rules import Rule
from tvm_qwen.system import signals
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.progress import SILENT, Progress
from tvm_qwen.system.whole_file import check_writable, is_descriptor
from tvm_qwen.tuning.campaign import TRIALS_PER_TASK, Campaign, ranked, select
from tvm_qwen.tuning.cluster import open_executor
from tvm_qwen.tuning.result import TuneResult
from tvm_qwen.tuning.search import Tuner
from tvm_qwen.tuning.trials import TrialSetup
from tvm_qwen.tuning.whole_model import WholeModel

_HANG_SECONDS, _RTL_HANG_SECONDS = 30.0, 3600.0


def list_tasks(
    model: str | os.PathLike[str], *, progress: Progress = SILENT, **flags: Unpack[CompileFlags]
) -> list[Task]:
    options = CompileOptions(**with_defaults(model, flags, progress))
    extensions = Extensions.of(options.plugins)
    return _tasks(read(model, options, extensions, progress), options, extensions.rules, progress)


def _tasks(
    model: Model, options: CompileOptions, rules: Sequence[Rule], progress: Progress
) -> list[Task]:
    target = options.resolve_target()
    context = Context(target, options.mode, Planner(target), rules=rules, progress=progress)
    return ranked(find_tasks(model.entries, context))


def tune(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    trials: int | None = None,
    early_stopping: int | None = None,
    tasks: str | Sequence[int] | None = None,
    tuner: Tuner = "xgb",
    objective: str = "time",
    seed: int = 0,
    scheduler: str | None = None,
    report: str | os.PathLike[str] | None = None,
    qemu: str | os.PathLike[str] | None = None,
    machine: str | None = None,
    memory_delay: int | None = None,
    timeout: float | None = None,
    verbose: bool = False,
    progress: Progress = SILENT,
    **flags: Unpack[CompileFlags],
) -> TuneResult:
    """Searches for faster schedules of `model`, and appends what it measures to `output`.

    `trials` is the total over all tasks, and counts those that `output` holds already.
    `early_stopping` ends a task after so many trials in a row with no gain. `objective` is what
    is minimised: time, or the exact count of instructions or of cycles on one hart.
    """
    options, path = CompileOptions(**with_defaults(model, flags, progress)), Path(output)
    boot = BootFlags(qemu=qemu, machine=machine, memory_delay=memory_delay, verbose=verbose)
    _check(options, tuner, objective, trials=trials, early_stopping=early_stopping)
    target = options.resolve_target()
    board = target.board.spec
    boot["timeout"] = timeout or (_RTL_HANG_SECONDS if runs_on_rtl(board, boot) else _HANG_SECONDS)
    goal = on_machine(OBJECTIVES[objective], board, boot)
    check_boot_flags(boot)
    launcher = launcher_for(board, boot)
    source = launcher.cycle_source(boot, target.mtune, target.vlen) if goal == CYCLES else None
    for place in (path, *([Path(report) / REPORT] if report else [])):
        check_writable(place)
    if report and os.path.realpath(path) == os.path.realpath(Path(report) / REPORT):
        raise InputError(f"--report {report} would replace the records {path}; rename them")
    if goal.is_count:  # a hart that waits for another executes instructions too
        options = options.replace(harts=1)
    in_force = Recorded(options.resolve_target(), options.flags["tuning_records"], progress)
    resumes = path.exists() and not is_descriptor(path)
    known = list(filter(in_force.applies, read_records(path, progress) if resumes else []))

    if scheduler is None:
        launcher.prepare(boot, progress)
    with signals.remembered() as check_signals, open_executor(scheduler, progress) as executor:
        extensions = Extensions.of(options.plugins)
        imported, rules = read(model, options, extensions, progress), extensions.rules
        chosen = select(_tasks(imported, options, rules, progress), tasks)
        if not chosen:
            progress.note(f"{model} has no kernel that can be tuned")
        append_records(path, [])
        sizes = {w.name: w.nbytes for entry in imported.entries for w in entry.weights.values()}
        others = sum(sizes.values()) if len(sizes) > 1 else 0
        setup = TrialSetup(options, goal, others, boot)
        if chosen:
            mean = sum(setup.default(task).part.rtl_work for task in chosen) // len(chosen)
            note_if_long(board, boot, mean * (trials or TRIALS_PER_TASK * len(chosen)), progress)
        whole_model, patience = (
            WholeModel(imported, rules, setup, progress),
            early_stopping or math.inf,
        )
        campaign = Campaign(
            path, whole_model, setup, executor, tuner, seed, patience, progress, check_signals
        )
        result = replace(campaign.run(chosen, in_force, known, trials), cycle_source=source)
    if report:
        write_report(Path(report), os.fspath(model), result)
    return result


def _check(options: CompileOptions, tuner: str, objective: str, **counts: int | None) -> None:
    if options.flags["matmul_tile"] or options.flags["matmul_rhs_layout"] == "original":
        given = "--matmul-tile" if options.flags["matmul_tile"] else "--matmul-rhs-layout original"
        raise InputError(f"{given} overrides tuning records, so `tune` cannot use it; leave it out")
    if tuner not in get_args(Tuner):
        raise InputError(f"--tuner {tuner}: choose from {', '.join(get_args(Tuner))}")
    if objective not in OBJECTIVES:
        raise InputError(f"--objective {objective}: choose from {', '.join(OBJECTIVES)}")
    board = options.resolve_target().board.spec
    if OBJECTIVES[objective].is_count and not board.is_riscv:
        raise InputError(
            f"--objective {objective} needs QEMU or a bare-metal core, not --target {board.name}"
        )
    for name, count in counts.items():
        if count is not None and count < 1:
            raise InputError(f"--{name.replace('_', '-')} {count}: give 1 or more")
