"""What `tune` found."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tvm_qwen.compiler.records import Objective, Record
from tvm_qwen.schedules.trace import Trace
from tvm_qwen.system.text import duration_text
from tvm_qwen.tuning.tasks import Task
from tvm_qwen.tuning.whole_model import Passes

HEADER = ("task", "kernel", "calls", "trials", "default", "best", "gain", "schedule")
_UNITS = {"time": "seconds", "instructions": "instructions"}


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
        best, unit = self.best, _UNITS[self.best.objective]
        return [
            {
                "name": self.task.name,
                "calls": max(self.task.calls),
                f"default_{unit}": best.cost / best.ratio,
                f"best_{unit}": best.cost,
                "gain": 1 / best.ratio,
                "schedule": _schedule(best.trace),
            }
        ]


@dataclass(frozen=True)
class TuneResult:
    records: Path
    tasks: tuple[TaskResult, ...]
    # In this run, not counting what it resumed from.
    trials_measured: int
    objective: Objective = "time"
    # None if this run had no new record to try there.
    whole_model: Passes | None = None

    def summary(self) -> str:
        if (passes := self.whole_model) is None:
            return "No new record beats those in force, so the whole model was not run."
        each = ", ".join(
            f"{name} {cost_text(cost, self.objective)} to "
            f"{cost_text(passes.after[name], self.objective)}"
            for name, cost in passes.before.items()
        )
        return f"The whole model gains {passes.gain:.3f}x in {self.objective}: {each}."

    def table(self) -> list[tuple[object, ...]]:
        """A row under HEADER for each kernel."""
        return [
            (
                each.task.index,
                kernel["name"],
                kernel["calls"],
                len(each.trials),
                cost_text(kernel[f"default_{_UNITS[self.objective]}"], self.objective),
                cost_text(kernel[f"best_{_UNITS[self.objective]}"], self.objective),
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
        passes = self.whole_model
        whole = passes and {"gain": passes.gain, "before": passes.before, "after": passes.after}
        return summary | {"objective": self.objective, "whole_model": whole, "tasks": tasks}


def cost_text(cost: float, objective: Objective) -> str:
    return duration_text(cost) if objective == "time" else f"{round(cost):,}"


def _schedule(trace: Trace) -> str:
    """A MatMul's decisions in words, and any others by their names."""
    decisions, parts = trace.decisions, []
    if decisions.keys() >= {"tile_rows", "tile_columns", "tiles_across"}:
        columns = decisions.pop("tile_columns")
        parts.append(f"tile {decisions.pop('tile_rows')}x{columns}")
        parts.append(f"panel {columns * decisions.pop('tiles_across')}")
    if decisions.keys() >= {"row_block", "column_block"}:
        parts.append(
            f"blocks of {decisions.pop('row_block')}x{decisions.pop('column_block')} tiles"
        )
    if not decisions.pop("rows_first", 1):
        parts.append("columns first")
    if not decisions.pop("winograd", 1):
        parts.append("plain products")
    parts += (f"{name.replace('_', ' ')} {value}" for name, value in decisions.items() if value)
    return ", ".join(parts) or "no decisions"
