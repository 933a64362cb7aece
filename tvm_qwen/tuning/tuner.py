"""The `tune` command."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack, get_args

from tvm_qwen.errors import InputError, TvmQwenError
from tvm_qwen.frontend.model import import_model
from tvm_qwen.frontend.source import resolve
from tvm_qwen.options import CompileFlags, CompileOptions
from tvm_qwen.progress import SILENT, Progress
from tvm_qwen.schedules.choices import Chooser
from tvm_qwen.target.board import load_board
from tvm_qwen.timing.census import census, plans_for
from tvm_qwen.tuning import final
from tvm_qwen.tuning.race import HANG_SECONDS, Plans, Track
from tvm_qwen.tuning.recorded import Recorded
from tvm_qwen.tuning.records import Record, append_records, read_records
from tvm_qwen.tuning.report import REPORT, write_report
from tvm_qwen.tuning.result import TaskResult, TuneResult
from tvm_qwen.tuning.search import Learner, Search, Tuner
from tvm_qwen.tuning.stewards import Steward, steward
from tvm_qwen.tuning.tasks import Task, quota, select, tasks_of
from tvm_qwen.whole_file import check_writable, is_descriptor

TRIALS_PER_TASK = 24
# The cost model learns after this many trials, or after one on each worker of a cluster.
_BATCH = 4
_TRIAL_ROUNDS = 7
_FINAL_ROUNDS = 31


def list_tasks(
    model: str | os.PathLike[str], *, progress: Progress = SILENT, **flags: Unpack[CompileFlags]
) -> list[Task]:
    options = CompileOptions(**flags)
    imported = import_model(resolve(os.fspath(model), progress), options, progress)
    return tasks_of(census(imported.entries, options.numerics, progress))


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
    isa = load_board(options.target).isa
    resumes = path.exists() and not is_descriptor(path)
    known = [r for r in (read_records(path, progress) if resumes else []) if r.isa == isa]
    incumbents = Recorded(isa, options.tuning_records, progress)
    track = Track(options, os.fspath(qemu) if qemu else None, verbose, timeout or HANG_SECONDS)

    with steward(track, scheduler, progress) as runner:
        waiting = select(list_tasks(model, progress=progress, **flags), tasks)
        if not waiting:
            progress.note(f"{model} has no MatMul, Softmax or RMSNorm, so nothing to tune")
        append_records(path, [])
        session = _Session(path, runner, tuner, seed, early_stopping or math.inf, progress)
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


@dataclass
class _Session:
    path: Path
    steward: Steward
    tuner: Tuner
    seed: int
    patience: float
    progress: Progress

    def __post_init__(self) -> None:
        self.learner = Learner()
        self.measured = 0

    def tune(self, task: Task, history: list[Record], trials: int, incumbent: Plans) -> TaskResult:
        """Brings the task up to `trials`, and holds a final if any came after the last one."""
        stage = f"Task {task.index}: {task.name}"
        default = plans_for(Chooser(), task.shapes)
        tried = [record for record in history if record.kind == "trial"]
        is_settled = bool(history) and history[-1].kind == "best"
        if len(tried) < trials:
            search = Search(task.space(), self.tuner, self.learner, self.seed + len(tried))
            search.learn(tried, default)
            while (wanted := min(trials - len(tried), self.patience - _since_gain(tried))) > 0:
                batch = search.propose(int(min(wanted, max(_BATCH, self.steward.width))))
                if not batch:
                    break
                heats = [[plans] for plans in batch]
                for record, _ in self.steward.run(task.shapes, heats, _TRIAL_ROUNDS):
                    self._keep(task, record)
                    tried.append(record)
                    self.measured += 1
                    gain = 1 / min(1, *(each.ratio for each in tried))
                    self.progress.advance(stage, len(tried), trials + 1, f"best so far {gain:.2f}x")
                search.learn(tried[-len(batch) :])
                is_settled = False

        best = next((record for record in reversed(history) if record.kind == "best"), None)
        if tried and not is_settled:
            self.progress.advance(stage, trials, trials + 1, "timing the finalists again")
            held = [incumbent, *([best.plans] if best else [])]
            best = self._final(task, tried, default, held)
        self.progress.advance(stage, trials + 1, trials + 1)
        return TaskResult(task, tuple(tried), best)

    def _final(
        self, task: Task, tried: Sequence[Record], default: Plans, held: Sequence[Plans]
    ) -> Record:
        timed = [record for record in tried if record.error is None]
        heat = final.finalists(timed, final.as_default(timed[-1], default)) if timed else []
        heat += [tuple(plan._replace(recorded=False) for plan in plans) for plans in held]
        heat = [plans for plans in dict.fromkeys(heat) if plans != default]
        outcomes = list(self.steward.run(task.shapes, [heat], _FINAL_ROUNDS)) if heat else []
        for record, _ in outcomes:
            self._note_rejection(task, record)
        timed += [record for record, _ in outcomes if record.error is None]
        if not timed:
            ((record, _),) = self.steward.run(task.shapes, [[default]], _TRIAL_ROUNDS)
            if record.error is not None:
                raise TvmQwenError(f"the default schedule of {task.name} failed: {record.error}")
            timed = [record]
        best = final.verdict(outcomes, final.as_default(timed[-1], default))
        self._keep(task, best)
        return best

    def _keep(self, task: Task, record: Record) -> None:
        append_records(self.path, [record])
        self._note_rejection(task, record)

    def _note_rejection(self, task: Task, record: Record) -> None:
        if record.error is not None:
            self.progress.note(f"Task {task.index}: rejected a candidate: {record.error}")


def _since_gain(tried: Sequence[Record]) -> int:
    """The trials since the best one, or all of them if none has beaten the default."""
    ratios = [1.0, *(record.ratio for record in tried)]
    return len(tried) - ratios.index(min(ratios))
