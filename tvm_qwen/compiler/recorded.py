"""Chooses schedules by tuning records: the user's first, then the shipped ones, then the rules."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from tvm_qwen.compiler.records import Record, read_records
from tvm_qwen.schedules.choices import Chooser, MatmulPlan, MatmulShape, RowPlan, RowShape
from tvm_qwen.system import resources
from tvm_qwen.system.progress import SILENT, Progress
from tvm_qwen.target.target import Target


def shipped_files() -> list[Path]:
    return sorted(resources.folder("tuning_logs").glob("*.jsonl"))


class Recorded(Chooser):
    """Follows the last `best` record of each task. A trial alone may have been lucky."""

    def __init__(
        self,
        target: Target,
        path: str | os.PathLike[str] | None = None,
        progress: Progress = SILENT,
    ) -> None:
        super().__init__(target)
        self._path, self._progress = path, progress
        shipped = [record for file in shipped_files() for record in read_records(file, progress)]
        self._own = [] if path is None else read_records(Path(path), progress)
        self._best = {
            record.shapes: record
            for record in (*shipped, *self._own)
            if record.kind == "best" and self.applies(record) and record.error is None
        }
        self._asked: set[tuple[Any, ...]] = set()

    def applies(self, record: Record) -> bool:
        is_for_target = (record.isa, record.vlen) == (self.target.isa, self.target.vlen)
        return is_for_target and all(map(self.allows, record.shapes, record.plans))

    def matmuls(self, shapes: Sequence[MatmulShape]) -> list[MatmulPlan]:
        return self._plans(tuple(shapes)) or super().matmuls(shapes)

    def rows(self, shape: RowShape) -> RowPlan:
        plans: list[RowPlan] = self._plans((shape,)) or [super().rows(shape)]
        return plans[0]

    def _plans(self, shapes: tuple[Any, ...]) -> list[Any]:
        self._asked.add(shapes)
        record = self._best.get(shapes)
        return [plan._replace(recorded=True) for plan in record.plans] if record else []

    def note_unused(self) -> None:
        """Says which of the user's records the model had no use for, once it is scheduled."""

        def tasks(records: Sequence[Record]) -> set[tuple[Any, ...]]:
            return {(record.isa, record.vlen, record.shapes) for record in records}

        needed = {(self.target.isa, self.target.vlen, shapes) for shapes in self._asked}
        if foreign := tasks(self._own) - needed:
            self._progress.note(
                f"{self._path}: skipped the records of {len(foreign)} of {len(tasks(self._own))} "
                "tasks, which are for other shapes, numerics, instruction sets or vector lengths"
            )
        if untiled := (tasks(self._own) & needed) - tasks(list(filter(self.applies, self._own))):
            self._progress.note(
                f"{self._path}: skipped the records of {len(untiled)} tasks, which are for "
                f"tiles that {self.target.board.name} does not have"
            )
        finished = tasks([record for record in self._own if record.kind == "best"])
        if unfinished := (tasks(self._own) & needed) - finished:
            self._progress.note(
                f"{self._path}: skipped the trials of {len(unfinished)} unfinished tasks; "
                "run the same `tvm-qwen tune` again to finish them"
            )
