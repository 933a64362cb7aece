"""Tunes one task: trials, and then a final."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

from tvm_qwen.compiler.recorded import Recorded
from tvm_qwen.compiler.records import Record, append_records
from tvm_qwen.measure.workload import choice_for
from tvm_qwen.schedules.rules import Rule
from tvm_qwen.schedules.trace import Trace
from tvm_qwen.system.errors import TvmQwenError
from tvm_qwen.system.progress import Progress
from tvm_qwen.tuning import final
from tvm_qwen.tuning.cluster import Executor
from tvm_qwen.tuning.search import Learner, Search, Tuner
from tvm_qwen.tuning.tasks import Task
from tvm_qwen.tuning.trials import Outcome, TrialSetup

# The cost model learns after this many trials, or after one on each worker of a cluster.
BATCH = 6
_TRIAL_ROUNDS = 7
_FINAL_ROUNDS = 31


class Verdict(NamedTuple):
    # What holds for the kernel unless a challenger also wins in the whole model.
    standing: Record
    challenger: Record | None


@dataclass
class Session:
    path: Path
    setup: TrialSetup
    executor: Executor
    rules: Sequence[Rule]
    tuner: Tuner
    seed: int
    patience: float
    progress: Progress
    # Raises again what a signal raised, in case a library has swallowed it.
    check_signals: Callable[[], None]

    def __post_init__(self) -> None:
        self._target = self.setup.options.resolve_target()
        self._learner = Learner()
        self.measured = 0
        self._winners: list[Record] = []

    def search(
        self, task: Task, known: Sequence[Record], trials: int, now: Recorded
    ) -> list[Record]:
        """Brings the task up to `trials`, and returns them all."""
        tried = [record for record in known if record.kind == "trial"]
        if len(tried) >= trials:
            return tried
        designs = task.designs(now, self.rules)
        search = Search(designs, self.tuner, self._learner, self.seed + len(tried))
        # Every ratio is to the first plugin that takes the kernel, or else to our own default.
        default = designs.defaults[min(1, len(designs.defaults) - 1)]
        search.learn([(default, 1.0), *((record.trace, record.ratio) for record in tried)])
        hints = [record.trace for record in sorted(self._winners, key=lambda r: r.ratio)]
        stage = f"Task {task.index}: {task.name}"
        while (wanted := min(trials - len(tried), self.patience - _since_gain(tried))) > 0:
            batch = search.propose(int(min(wanted, max(BATCH, self.executor.width))), hints)
            if not batch:
                break
            for record, _ in self._measure(task, batch, _TRIAL_ROUNDS, apart=True):
                append_records(self.path, [record])
                tried.append(record)
                self.measured += 1
                gain = 1 / min(1, *(each.ratio for each in tried))
                self.progress.advance(stage, len(tried), trials + 1, f"best so far {gain:.2f}x")
            if len(tried) < trials:
                search.learn([(record.trace, record.ratio) for record in tried[-len(batch) :]])
        self.progress.advance(stage, trials + 1, trials + 1)
        return tried

    def final(self, task: Task, trials: Sequence[Record], before: Recorded) -> Verdict:
        """The best trials meet the default again, and so does the record that is in force."""
        in_force = choice_for(before, task.group, task.shape)
        held = [in_force.trace] if in_force.is_recorded else []
        outcomes = [Outcome(trial, wins=1) for trial in trials if self.setup.counts]
        finalists = [] if self.setup.counts else final.finalists(trials)  # a count is never lucky
        if batch := list(dict.fromkeys([*finalists, *held])):
            outcomes += self._measure(task, batch, _FINAL_ROUNDS)
        timed = [r for r in (*trials, *(record for record, _ in outcomes)) if r.error is None]
        if not timed:
            ((record, _),) = self._measure(task, [in_force.trace], _TRIAL_ROUNDS)
            if record.error is not None:
                raise TvmQwenError(f"the default schedule of {task.name} failed: {record.error}")
            timed = [record]
        last = timed[-1]
        standing = replace(last, trace=task.default, cost=last.cost / last.ratio, ratio=1.0)
        if in_force.is_recorded:
            standing = (
                final.winner([o for o in outcomes if o.record.trace == in_force.trace]) or standing
            )
        challenger = final.winner(outcomes)
        self._winners += [challenger] if challenger else []
        return Verdict(standing, None if challenger is standing else challenger)

    def _measure(
        self, task: Task, traces: Sequence[Trace], rounds: int, *, apart: bool = False
    ) -> Iterator[Outcome]:
        """With `apart`, the traces are shared among a cluster's workers."""
        parts = min(len(traces), max(1, self.executor.width)) if apart else 1
        default = task.slice(self._target, self.setup.objective)
        self.check_signals()
        batches = [traces[n::parts] for n in range(parts)]
        for outcome in self.executor.run(self.setup, default, batches, rounds):
            self.check_signals()  # an interrupted build must not be logged as a failed one
            if (error := outcome.record.error) is not None:
                self.progress.note(f"Task {task.index}: rejected a candidate: {error}")
            yield outcome


def _since_gain(tried: Sequence[Record]) -> int:
    """The trials since the best one, or all of them if none has beaten the default."""
    ratios = [1.0, *(record.ratio for record in tried)]
    return len(tried) - ratios.index(min(ratios))
