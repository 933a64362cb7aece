"""A model's distinct MatMul and row kernels, and how often each of its passes calls them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tvm_qwen.compiler.ir.function import Function
from tvm_qwen.compiler.passes.lower_matmul import distinct, matmul_groups
from tvm_qwen.compiler.passes.pipeline import run_passes
from tvm_qwen.measure.slices import ROW_OPERATORS, Shape
from tvm_qwen.schedules.choices import Chooser, MatmulShape, Numerics, RowPlan, RowShape
from tvm_qwen.system.progress import SILENT, Progress

# The kernels that are planned together: all that read one weight, or a row kernel alone.
Group: TypeAlias = tuple[Any, ...]


@dataclass(frozen=True)
class Use:
    """`count` calls of the kernel for `shape`, each time that the pass `stage` runs."""

    stage: str
    group: Group
    shape: Shape
    count: int
    # The module or node of the first of them.
    example: str


def census(
    entries: Sequence[Function], numerics: Numerics, progress: Progress = SILENT
) -> list[Use]:
    """An entry and its head make one pass: forward, or prefill and decode."""
    phases: dict[str, Sequence[Function]] = {}
    chooser = _RowLog()
    calls = run_passes(entries, numerics, chooser, progress, phases.__setitem__)
    names = list(phases)
    functions = phases[names[names.index("matmul") - 1]]

    owners: dict[tuple[str, Group, Shape], list[str]] = defaultdict(list)
    for group in matmul_groups(functions, numerics).values():
        for var, shape in group.items():
            function = next(each for each in functions if var in each.nodes)
            node, module = function.origins[var]
            owners[_stage(function.name), tuple(distinct(group)), shape].append(module or node)

    marked = (kernel.name for kernel in calls.kernels if kernel.recorded)
    row_shapes = dict(zip(marked, chooser.asked, strict=True))
    for entry in calls.entries:
        for call in entry.calls:
            if (row := row_shapes.get(call.kernel)) and row.operator in ROW_OPERATORS:
                owners[_stage(entry.name), (row,), row].append(call.module or call.node)
    return [Use(*key, len(names), names[0]) for key, names in owners.items()]


def plans_for(chooser: Chooser, group: Group) -> tuple[Any, ...]:
    if isinstance(group[0], MatmulShape):
        return tuple(chooser.matmuls(group))
    return (chooser.rows(group[0]),)


def _stage(entry_name: str) -> str:
    return entry_name.removesuffix("_head")


class _RowLog(Chooser):
    """Marks each plan that it gives, so that the marked kernels line up with its questions."""

    def __init__(self) -> None:
        self.asked: list[RowShape] = []

    def rows(self, shape: RowShape) -> RowPlan:
        self.asked.append(shape)
        return super().rows(shape)._replace(recorded=True)
