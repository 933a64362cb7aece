"""The last word on a task. The best of many noisy trials was partly lucky, so it is timed anew."""

import dataclasses
from collections.abc import Sequence

from tvm_qwen.compiler.records import Record
from tvm_qwen.tuning.trials import Outcome, Plans

_FINALISTS = 3
# Trials this much slower than the default need no second look.
_OUT_OF_REACH = 1.03
# To win, a kernel must be this much faster than the default, and win this share of quiet runs.
_MARGIN = 0.985
_RUNS_WON = 0.7


def finalists(trials: Sequence[Record], default: Record) -> list[Plans]:
    """For each panel width, the best plan of each kernel may come from a different trial."""
    timed = [record for record in (default, *trials) if record.error is None]
    scored: dict[Plans, float] = {}
    for panel in {_panel(record.plans) for record in timed}:
        rivals = [record for record in timed if _panel(record.plans) == panel]
        kernels = [
            sorted({(record.ratios[n], record.plans[n]) for record in rivals})
            for n in range(len(default.plans))
        ]
        for rank in range(_FINALISTS):
            ratios, plans = zip(*(each[min(rank, len(each) - 1)] for each in kernels), strict=True)
            scored.setdefault(plans, sum(ratios) / len(ratios))
    hopeful = (p for p in scored if p != default.plans and scored[p] < _OUT_OF_REACH)
    return sorted(hopeful, key=scored.__getitem__)[:_FINALISTS]


def verdict(outcomes: Sequence[Outcome], default: Record) -> Record:
    """The default, unless a finalist clearly beats it in one kernel and loses in none."""
    winners = []
    for record, wins in outcomes:
        if record.error is not None:
            continue
        won = [r < _MARGIN and w >= _RUNS_WON for r, w in zip(record.ratios, wins, strict=True)]
        if _panel(record.plans) == _panel(default.plans):
            # The weight is laid out as by default, so a kernel that did not win can go back.
            picks = [record if has_won else default for has_won in won]
            record = dataclasses.replace(  # noqa: PLW2901
                record,
                plans=tuple(pick.plans[n] for n, pick in enumerate(picks)),
                seconds=tuple(pick.seconds[n] for n, pick in enumerate(picks)),
                ratios=tuple(pick.ratios[n] for n, pick in enumerate(picks)),
            )
        if any(won) and max(record.ratios) <= 1:
            winners.append(record)
    best = min(winners, key=lambda record: record.ratio, default=default)
    return dataclasses.replace(best, kind="best")


def as_default(timed: Record, plans: Plans) -> Record:
    """The default `plans`, with the times that they had beside `timed`."""
    seconds = tuple(own / ratio for own, ratio in zip(timed.seconds, timed.ratios, strict=True))
    return dataclasses.replace(timed, plans=plans, seconds=seconds, ratios=(1.0,) * len(plans))


def _panel(plans: Plans) -> int:
    return getattr(plans[0], "panel", 0)
