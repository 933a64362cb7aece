"""A model's distinct MatMul and row kernels, and how often each of its passes calls them."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

from tvm_qwen.compiler.ir.function import Function
from tvm_qwen.compiler.passes.context import Context
from tvm_qwen.compiler.passes.lower_matmul import distinct, matmul_groups
from tvm_qwen.compiler.passes.phases import run_passes
from tvm_qwen.measure.slices import ROW_OPERATORS, Shape
from tvm_qwen.schedules.choices import Chooser, MatmulShape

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


def kernel_uses(entries: Sequence[Function], context: Context) -> list[Use]:
    """An entry and its head make one pass: forward, or prefill and decode."""
    phases: dict[str, Sequence[Function]] = {}
    calls = run_passes(entries, context, phases.__setitem__)
    entries = phases["recognized"]
    owners: dict[tuple[str, Group, Shape], list[str]] = defaultdict(list)
    for group in matmul_groups(entries, context.numerics).values():
        for var, shape in group.items():
            entry = next(each for each in entries if var in each.nodes)
            node, module = entry.origins[var]
            owners[_stage(entry.name), tuple(distinct(group)), shape].append(module or node)

    row_shapes = {kernel.name: kernel.row_shape for kernel in calls.kernels}
    for flat in calls.entries:
        for call in flat.calls:
            if (row := row_shapes[call.kernel]) and row.operator in ROW_OPERATORS:
                owners[_stage(flat.name), (row,), row].append(call.module or call.node)
    return [Use(*key, len(names), names[0]) for key, names in owners.items()]


def plans_for(chooser: Chooser, group: Group) -> tuple[Any, ...]:
    if isinstance(group[0], MatmulShape):
        return tuple(chooser.matmuls(group))
    return (chooser.rows(group[0]),)


def _stage(entry_name: str) -> str:
    return entry_name.removesuffix("_head")
