"""Tunes one task after another: trials, and then a final."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from tvm_qwen.compiler.records import Record, append_records
from tvm_qwen.measure.workload import plans_for
from tvm_qwen.schedules.choices import Chooser
from tvm_qwen.system.errors import TvmQwenError
from tvm_qwen.system.progress import Progress
from tvm_qwen.target.target import Target
from tvm_qwen.tuning import final
from tvm_qwen.tuning.cluster import Executor
from tvm_qwen.tuning.result import TaskResult
from tvm_qwen.tuning.search import Learner, Search, Tuner
from tvm_qwen.tuning.tasks import Task
from tvm_qwen.tuning.trials import Plans

# The cost model learns after this many trials, or after one on each worker of a cluster.
_BATCH = 4
_TRIAL_ROUNDS = 7
_FINAL_ROUNDS = 31


@dataclass
class Session:
    path: Path
    target: Target
    executor: Executor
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
        default = plans_for(Chooser(self.target), task.shapes)
        tried = [record for record in history if record.kind == "trial"]
        is_settled = bool(history) and history[-1].kind == "best"
        if len(tried) < trials:
            search = Search(
                task.space(self.target), self.tuner, self.learner, self.seed + len(tried)
            )
            search.learn(tried, default)
            while (wanted := min(trials - len(tried), self.patience - _since_gain(tried))) > 0:
                batch = search.propose(int(min(wanted, max(_BATCH, self.executor.width))))
                if not batch:
                    break
                alone = [[plans] for plans in batch]
                for record, _ in self.executor.run(task.shapes, alone, _TRIAL_ROUNDS):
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
        batch = final.finalists(timed, final.as_default(timed[-1], default)) if timed else []
        batch += [tuple(plan._replace(recorded=False) for plan in plans) for plans in held]
        batch = [plans for plans in dict.fromkeys(batch) if plans != default]
        outcomes = list(self.executor.run(task.shapes, [batch], _FINAL_ROUNDS)) if batch else []
        for record, _ in outcomes:
            self._note_rejection(task, record)
        timed += [record for record, _ in outcomes if record.error is None]
        if not timed:
            ((record, _),) = self.executor.run(task.shapes, [[default]], _TRIAL_ROUNDS)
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
