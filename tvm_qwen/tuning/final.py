"""The last word on a task. The best of many noisy trials was partly lucky, so it is timed anew."""

from collections.abc import Sequence

from tvm_qwen.compiler.records import Objective, Record
from tvm_qwen.schedules.trace import Trace
from tvm_qwen.tuning.trials import Outcome

_FINALISTS = 4
# Trials this much slower than the default need no second look.
_OUT_OF_REACH = 1.03
# To win, a kernel must be this much cheaper than the default, and win this share of quiet runs.
_MARGIN: dict[Objective, float] = {"time": 0.985, "instructions": 0.995}
_RUNS_WON = 0.7


def finalists(trials: Sequence[Record]) -> list[Trace]:
    hopeful = [trial for trial in trials if trial.ratio < _OUT_OF_REACH]
    ranked = dict.fromkeys(trial.trace for trial in sorted(hopeful, key=lambda trial: trial.ratio))
    return list(ranked)[:_FINALISTS]


def winner(outcomes: Sequence[Outcome]) -> Record | None:
    """The best finalist that clearly beats the default."""
    clear = [r for r, wins in outcomes if r.ratio < _MARGIN[r.objective] and wins >= _RUNS_WON]
    return min(clear, key=lambda record: record.ratio, default=None)
