"""A task is all of a model's kernels that have one key. A case is a task as an entry of its own."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, Self

from tvm import relax, tirx

from tvm_qwen.compiler.extensions import Extensions
from tvm_qwen.compiler.frontend.model import Model
from tvm_qwen.compiler.graph.function import Function
from tvm_qwen.compiler.options import CompileOptions
from tvm_qwen.compiler.pipeline import build, design
from tvm_qwen.compiler.recorded import Recorded
from tvm_qwen.kernels.definition import KernelDefinition
from tvm_qwen.kernels.operands import seeded_operands
from tvm_qwen.models.matrix import Rounding, unrounded
from tvm_qwen.package.package import Package
from tvm_qwen.runner.guest import Guest
from tvm_qwen.runner.objectives import Objective
from tvm_qwen.schedules.choices import Choice, MatmulKey, Planner, TaskKey
from tvm_qwen.schedules.spaces import PlainSpace, Space
from tvm_qwen.schedules.trace import Trace
from tvm_qwen.system.arrays import Array
from tvm_qwen.target.toolchain import Toolchain

# About 12 ms of each hart's time: short enough to fit between two of a shared host's disturbances.
QUICK_WORK = 24 << 20
# A few seconds of a core's RTL.
_RTL_MACS = 1 << 17
_WORK_OF_A_FLOAT = 32
# The context that attention is tuned for, and that its part in the run time is estimated at.
CONTEXT_TOKENS = 512
# Of a model's flags, those that decide how one kernel is compiled.
_KERNEL_FLAGS = {
    "target",
    "harts",
    "mcpu",
    "mtune",
    "vlen",
    "cc",
    "numerics",
    "cache_bits",
    "activation_bits",
    "group_size",
}


class Budget(NamedTuple):
    """How far to shrink a kernel. It keeps enough for every tile and block to show what it does."""

    work: int
    fewest_rows: int = 32
    fewest_columns: int = 96


@dataclass(frozen=True)
class Task:
    """Each kind of kernel has a subclass. A task travels to Dask's workers, so it is only data."""

    key: TaskKey
    # The MatMuls that read one weight, and so share its panel. Empty for any other kernel.
    group: tuple[MatmulKey, ...] = ()
    # Of its first kernel in the model: the Relax function, and the TensorIR that rules are given.
    definition: relax.Function | None = field(default=None, repr=False)
    tensor_ir: tirx.PrimFunc | None = field(default=None, compare=False, repr=False)
    default: Trace = field(default_factory=Trace, compare=False, repr=False)
    # The module or node of its first call, and its calls in each pass that has any.
    example: str = field(default="", compare=False)
    passes: Mapping[str, int] = field(default_factory=dict, compare=False)
    # Its number in `tune --tasks`, and its estimated part in the run time.
    index: int = field(default=0, compare=False)
    share: float = field(default=0.0, compare=False)

    @property
    def name(self) -> str:
        raise NotImplementedError

    @property
    def work(self) -> int:
        """An estimate of one call's cost, in integer multiply-accumulates."""
        raise NotImplementedError

    def function(self, name: str) -> Function:
        """The kernel as an entry, with whatever packs its operands."""
        raise NotImplementedError

    @property
    def calls(self) -> tuple[int, ...]:
        return tuple(self.passes.values())

    @property
    def macs(self) -> int:
        return 0

    @property
    def has_float_products(self) -> bool:
        return False

    @property
    def rtl_work(self) -> int:
        """`work` is weighed for QEMU. To a real core, one multiply-accumulate is like another."""
        return self.macs or max(1, self.work // _WORK_OF_A_FLOAT)

    @property
    def rtl_budget(self) -> Budget:
        return Budget(_RTL_MACS * self.work // self.rtl_work, 12, 24)

    def space(self, planner: Recorded) -> Space:
        return PlainSpace(self.key)

    def choice(self, planner: Planner) -> Choice:
        """How `planner` has the kernel built in its model."""
        return planner.choice(self.key) or Choice(Trace(), "default")

    def isolate(self, name: str, budget: Budget | None, choice: Choice | None = None) -> "Case":
        """With no budget, the kernel keeps its size."""
        part = replace(self, key=self._within(budget)) if budget else self
        return Case(name, self, part, choice)

    def _within(self, budget: Budget) -> TaskKey:
        return self.key

    def _fewer(self, extent: int, fewest: int, budget: Budget) -> int:
        """The multiple of `fewest` that an extent must fall to, for the work to fit."""
        return min(extent, max(fewest, extent * budget.work // self.work // fewest * fewest))

    def size(self, decisions: Mapping[str, int], *, multiplies: bool) -> int:
        """What the cost of one of the entry's calls is proportional to."""
        return self.key.rows

    def load(self, guest: Guest, entry: str) -> None:
        inputs = guest.package.program.entry(entry).inputs
        for tensor, values in zip(inputs, operands(self), strict=False):
            guest.write(tensor, values.reshape(tensor.shape))

    def for_bench(self) -> "Task | None":
        """What `bench` runs for this task, if hand-written C has a function for it."""
        return None

    def in_format(self, name: str) -> Self:
        return self

    def expected(self, rounding: Rounding = unrounded) -> Array:
        """The result in float64, of a task that `bench` runs."""
        raise NotImplementedError


@functools.lru_cache(maxsize=4)
def operands(task: Task) -> list[Array]:
    """The entry's inputs and then its weights: the same for every schedule and every format."""
    function = task.function("seeded")
    kernel = KernelDefinition(function.to_relax(), function.max_rows)
    return seeded_operands(kernel, max(CONTEXT_TOKENS, function.max_rows))


@dataclass(frozen=True)
class Case:
    """The entry `name` computes `part`, to stand for `task` under `choice`."""

    name: str
    task: Task
    part: Task
    choice: Choice | None

    def load(self, guest: Guest) -> None:
        self.part.load(guest, self.name)

    def result(self, guest: Guest) -> Array:
        return guest.read(guest.package.program.entry(self.name).outputs[0])

    def cost(self, guest: Guest, objective: Objective) -> float:
        """Runs the entry, and scales the cost of each of its calls to the task's real size."""
        entry = guest.package.program.entry(self.name)
        decisions = self.choice.trace.decisions if self.choice else {}
        costs, total = objective.measure(guest, self.name, entry.max_rows), 0.0
        for call, cost in zip(entry.calls, costs, strict=True):
            real, run = (
                t.size(decisions, multiplies=call.macs > 0) for t in (self.task, self.part)
            )
            total += cost * real / run
        return objective.rounded(total)


def build_cases(
    output: Path,
    cases: Sequence[Case],
    options: CompileOptions,
    toolchain: Toolchain,
    others: Sequence[Function] = (),
) -> Package:
    """One image with an entry for each, made by the passes and code generator that models get."""
    flags: dict[str, Any] = {name: v for name, v in options.flags.items() if name in _KERNEL_FLAGS}
    bare = CompileOptions(**flags)
    model = Model([*(case.part.function(case.name) for case in cases), *others])
    given = {case.name: (case.part.key, case.choice) for case in cases if case.choice}
    rules, planner = Extensions.of(options.plugins).rules, Planner(bare.resolve_target())
    build_plan = design(model, bare, rules, planner=planner, given=given)
    return build(build_plan, output, toolchain).package
