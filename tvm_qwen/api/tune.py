"""The `tune` command."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Unpack, get_args

from tvm_qwen.compiler.extensions import Extensions
from tvm_qwen.compiler.options import CompileFlags, CompileOptions
from tvm_qwen.compiler.passes.context import Context
from tvm_qwen.compiler.pipeline import read
from tvm_qwen.compiler.recorded import Recorded
from tvm_qwen.compiler.records import append_records, read_records
from tvm_qwen.measure.workload import kernel_uses, plans_for
from tvm_qwen.reports.tuning import REPORT, write_report
from tvm_qwen.schedules.choices import Chooser
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.progress import SILENT, Progress
from tvm_qwen.system.whole_file import check_writable, is_descriptor
from tvm_qwen.tuning.cluster import open_executor
from tvm_qwen.tuning.result import TuneResult
from tvm_qwen.tuning.search import Tuner
from tvm_qwen.tuning.session import Session
from tvm_qwen.tuning.tasks import Task, quota, select, tasks_of
from tvm_qwen.tuning.trials import HANG_SECONDS, TrialSetup

TRIALS_PER_TASK = 24


def list_tasks(
    model: str | os.PathLike[str], *, progress: Progress = SILENT, **flags: Unpack[CompileFlags]
) -> list[Task]:
    options = CompileOptions(**flags)
    imported = read(model, options, Extensions.of(options.plugins), progress)
    target = options.resolve_target()
    context = Context(target, options.numerics, Chooser(target), progress=progress)
    return tasks_of(kernel_uses(imported.entries, context))


def tune(
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    trials: int | None = None,
    early_stopping: int | None = None,
    tasks: str | Sequence[int] | None = None,
    tuner: Tuner = "xgb",
    seed: int = 0,
    scheduler: str | None = None,
    report: str | os.PathLike[str] | None = None,
    qemu: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
    verbose: bool = False,
    progress: Progress = SILENT,
    **flags: Unpack[CompileFlags],
) -> TuneResult:
    """Searches for faster schedules of `model`, and appends what it measures to `output`.

    `trials` is the total over all tasks, and counts those that `output` holds already.
    `early_stopping` ends a task after so many trials in a row with no gain.
    """
    options, path = CompileOptions(**flags), Path(output)
    _check(options, tuner, trials=trials, early_stopping=early_stopping)
    for place in (path, *([Path(report) / REPORT] if report else [])):
        check_writable(place)
    if report and os.path.realpath(path) == os.path.realpath(Path(report) / REPORT):
        raise InputError(f"--report {report} would replace the records {path}; rename them")
    target = options.resolve_target()
    incumbents = Recorded(target, options.tuning_records, progress)
    resumes = path.exists() and not is_descriptor(path)
    known = list(filter(incumbents.applies, read_records(path, progress) if resumes else []))
    setup = TrialSetup(options, os.fspath(qemu) if qemu else None, verbose, timeout or HANG_SECONDS)

    with open_executor(setup, scheduler, progress) as executor:
        waiting = select(list_tasks(model, progress=progress, **flags), tasks)
        if not waiting:
            progress.note(f"{model} has no MatMul, Softmax or RMSNorm, so nothing to tune")
        append_records(path, [])
        session = Session(path, target, executor, tuner, seed, early_stopping or math.inf, progress)
        left = total = trials or TRIALS_PER_TASK * len(waiting)
        # Earlier runs may have spent more on some tasks than falls to them now.
        shapes = {task.shapes for task in waiting}
        spent = sum(record.kind == "trial" and record.shapes in shapes for record in known)
        results = []
        # The lightest first: what they leave unspent, and what they teach, goes to the heaviest.
        while waiting:
            task = waiting.pop()
            progress.advance("Tuning", total - left, total, f"{len(waiting) + 1} tasks to go")
            history = [record for record in known if record.shapes == task.shapes]
            share = quota(task, waiting, left)
            if trials:
                own = sum(record.kind == "trial" for record in history)
                share = min(share, own + max(0, trials - spent - session.measured))
            results.append(session.tune(task, history, share, plans_for(incumbents, task.shapes)))
            left -= min(share, len(results[-1].trials))
        progress.advance("Tuning", total, total)
    if untried := sum(each.best is None for each in results):
        progress.note(f"{untried} of {len(results)} tasks had no trial; see --trials and --tasks")
    result = TuneResult(path, tuple(reversed(results)), session.measured)
    if report:
        write_report(Path(report), os.fspath(model), result)
    return result


def _check(options: CompileOptions, tuner: str, **counts: int | None) -> None:
    if options.matmul_tile or options.matmul_rhs_layout == "original":
        given = "--matmul-tile" if options.matmul_tile else "--matmul-rhs-layout original"
        raise InputError(f"{given} overrides tuning records, so `tune` cannot use it; leave it out")
    if tuner not in get_args(Tuner):
        raise InputError(f"--tuner {tuner}: choose from {', '.join(get_args(Tuner))}")
    for name, count in counts.items():
        if count is not None and count < 1:
            raise InputError(f"--{name.replace('_', '-')} {count}: give 1 or more")
