"""What `tune` found."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvm_qwen.compiler.records import Record
from tvm_qwen.measure.slices import describe
from tvm_qwen.schedules.choices import MatmulPlan, RowPlan
from tvm_qwen.system.text import counted, duration_text
from tvm_qwen.tuning.tasks import Task

HEADER = ("task", "kernel", "calls", "trials", "default", "best", "gain", "schedule")


@dataclass(frozen=True)
class TaskResult:
    task: Task
    # Those of earlier runs too.
    trials: tuple[Record, ...]
    # None if the task has had no trial.
    best: Record | None

    def kernels(self) -> list[dict[str, Any]]:
        if self.best is None:
            return []
        best = self.best
        return [
            {
                "name": describe(shape),
                "calls": calls,
                "default_seconds": seconds / ratio,
                "best_seconds": seconds,
                "gain": 1 / ratio,
                "schedule": _schedule(plan),
            }
            for shape, calls, plan, seconds, ratio in zip(
                best.shapes, self.task.calls, best.plans, best.seconds, best.ratios, strict=True
            )
        ]


@dataclass(frozen=True)
class TuneResult:
    records: Path
    tasks: tuple[TaskResult, ...]
    # In this run, not counting what it resumed from.
    trials_measured: int

    def table(self) -> list[tuple[object, ...]]:
        """A row under HEADER for each kernel."""
        return [
            (
                each.task.index,
                kernel["name"],
                kernel["calls"],
                len(each.trials),
                duration_text(kernel["default_seconds"]),
                duration_text(kernel["best_seconds"]),
                f"{kernel['gain']:.2f}x",
                kernel["schedule"] if kernel["gain"] != 1 else f"default: {kernel['schedule']}",
            )
            for each in self.tasks
            for kernel in each.kernels()
        ]

    def to_json(self) -> dict[str, Any]:
        tasks = [
            {
                "task": each.task.index,
                "trials": len(each.trials),
                "rejected": sum(trial.error is not None for trial in each.trials),
                "kernels": each.kernels(),
            }
            for each in self.tasks
        ]
        summary = {"records": str(self.records), "trials_measured": self.trials_measured}
        return summary | {"tasks": tasks}


def _schedule(plan: MatmulPlan | RowPlan) -> str:
    if isinstance(plan, RowPlan):
        return f"{counted(plan.rows_per_task, 'row')} a task"
    parts = [
        f"tile {plan.tile_rows}x{plan.tile_columns}",
        f"panel {plan.panel}",
        f"blocks of {plan.row_block}x{plan.column_block} tiles",
        *([] if plan.rows_first else ["columns first"]),
        *([] if plan.winograd else ["plain products"]),
    ]
    return ", ".join(parts)
