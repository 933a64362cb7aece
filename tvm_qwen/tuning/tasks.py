"""What there is to tune in a model, and how the trials are shared out."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from tvm_qwen.measure.slices import describe, work
from tvm_qwen.measure.workload import Group, Use
from tvm_qwen.schedules.choices import RowShape
from tvm_qwen.schedules.spaces import MatmulSpace, RowSpace, Space
from tvm_qwen.system.errors import InputError
from tvm_qwen.target.target import Target

# What every task gets, however little of the time is its own, if there are trials enough.
_FEWEST_TRIALS = 4


@dataclass(frozen=True)
class Task:
    """Kernels that are tuned together, since they read one weight."""

    index: int
    shapes: Group
    # For each kernel, its calls in one pass.
    calls: tuple[int, ...]
    # An estimate of its part in the run time, with all passes counting alike.
    share: float
    example: str

    @property
    def name(self) -> str:
        return " + ".join(map(describe, self.shapes))

    def space(self, target: Target) -> Space:
        first = self.shapes[0]
        return (
            RowSpace(first, target)
            if isinstance(first, RowShape)
            else MatmulSpace(self.shapes, target)
        )


def tasks_of(uses: Sequence[Use]) -> list[Task]:
    """The heaviest first. A row kernel with one row has nothing to choose."""
    uses = [use for use in uses if not (isinstance(use.shape, RowShape) and use.shape.rows == 1)]
    stages = {use.stage for use in uses}
    totals = {s: sum(u.count * work(u.shape) for u in uses if u.stage == s) for s in stages}
    found = []
    for group in dict.fromkeys(use.group for use in uses):
        own = [use for use in uses if use.group == group]
        calls = tuple(max(use.count for use in own if use.shape == shape) for shape in group)
        share = sum(use.count * work(use.shape) / totals[use.stage] for use in own) / len(stages)
        found.append((group, calls, share, own[0].example))
    found.sort(key=lambda task: -task[2])
    return [Task(index, *task) for index, task in enumerate(found)]


def select(tasks: Sequence[Task], wanted: str | Sequence[int] | None) -> list[Task]:
    """`wanted` is a list of indices, "all", or text such as "0,2-4"."""
    if wanted is None or (isinstance(wanted, str) and wanted == "all"):
        return list(tasks)
    text = wanted if isinstance(wanted, str) else ",".join(map(str, wanted))
    chosen: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?", part)
        if not match or int(match[1]) > int(match[2] or match[1]):
            raise InputError(
                f"--tasks {text}: give `list`, `all`, or numbers and ranges such as 0,2-4"
            )
        first, last = int(match[1]), int(match[2] or match[1])
        if last >= len(tasks):
            raise InputError(
                f"--tasks {text}: there is no task {last}, since the model has {len(tasks)}; "
                "`--tasks list` shows them"
            )
        chosen.update(range(first, last + 1))
    return [task for task in tasks if task.index in chosen]


def quota(task: Task, others: Sequence[Task], trials: int) -> int:
    """The part of `trials` that falls to `task`, when `others` are still to come."""
    floor = min(_FEWEST_TRIALS, trials // (len(others) + 1))
    spare = trials - floor * (len(others) + 1)
    return floor + round(spare * task.share / sum(each.share for each in (task, *others)))
