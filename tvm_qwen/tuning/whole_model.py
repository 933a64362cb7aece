"""Runs the whole model with and without new records, since a kernel alone can mislead."""

import contextlib
import hashlib
import math
import tempfile
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tvm_qwen.compiler.frontend.model import Model
from tvm_qwen.compiler.pipeline import BuildPlan, build, design
from tvm_qwen.compiler.records import Record
from tvm_qwen.kernels.kinds import pass_of
from tvm_qwen.kernels.task import Task
from tvm_qwen.package.language_model import LanguageModel
from tvm_qwen.package.signature import is_language_model
from tvm_qwen.runner.guest import Guest
from tvm_qwen.runner.objectives import Objective
from tvm_qwen.runner.rtl import is_long, runs_on_rtl
from tvm_qwen.runner.step_inputs import write_step
from tvm_qwen.schedules.choices import Planner, TaskKey
from tvm_qwen.schedules.rules import Rule
from tvm_qwen.system.arrays import Array
from tvm_qwen.system.errors import TvmQwenError
from tvm_qwen.system.progress import Progress
from tvm_qwen.tuning.trials import TrialSetup

_STAGE = "Running the whole model"
_FEWEST_ROUNDS, _MOST_ROUNDS = 3, 31
_SECONDS_FOR_EACH = 2.0


class Passes(NamedTuple):
    """By the name of each pass, such as prefill: its cost without the new records and with them."""

    before: Mapping[str, float]
    after: Mapping[str, float]

    @property
    def gain(self) -> float:
        """All passes count alike."""
        gains = [self.before[name] / self.after[name] for name in self.before]
        return float(math.prod(gains) ** (1 / len(gains)))


class Judgement(NamedTuple):
    # The records that win in the model too, each with its real kernel's trace.
    winners: dict[Task, Record]
    # None if the model is too large to run.
    passes: Passes | None
    # The kernels that the model has with them. A new tile may do without one that packs for it.
    keys: Collection[TaskKey | None]


@dataclass
class BootedModel:
    build_plan: BuildPlan
    guest: Guest
    objective: Objective
    # By entry, the least that each call has cost.
    costs: dict[str, Array]
    outputs: bytes = b""

    @property
    def keys(self) -> set[TaskKey | None]:
        return {kernel.key for kernel in self.build_plan.calls.kernels}

    def run(self) -> None:
        outputs = hashlib.sha256()
        for name, rows in _steps(self.guest):
            costs = np.array(self.objective.measure(self.guest, name, rows))
            self.costs[name] = np.minimum(self.costs.get(name, costs), costs)
            for tensor in self.guest.package.program.entry(name).outputs:
                outputs.update(self.guest.read(tensor, rows).tobytes())
        self.outputs = outputs.digest()

    def calls(self) -> Iterator[tuple[str, str, TaskKey | None, float]]:
        """Each one's pass, node, key and cost."""
        keys = {kernel.name: kernel.key for kernel in self.build_plan.calls.kernels}
        for entry in self.build_plan.calls.entries:
            for call, cost in zip(entry.calls, self.costs[entry.name], strict=True):
                node = f"{call.module} {call.node}"
                yield pass_of(entry.name), node, keys[call.kernel], float(cost)

    def cost(self, task: Task | None = None) -> dict[str, float]:
        """By pass. A MatMul answers for all kernels of its node, which pack what its tile reads."""
        calls, costs = list(self.calls()), defaultdict[str, float](float)
        nodes = {(stage, node) for stage, node, key, _ in calls if task and key in task.group}
        for stage, node, key, cost in calls:
            if task is None or key == task.key or (stage, node) in nodes:
                costs[stage] += cost
        return {stage: self.objective.rounded(cost) for stage, cost in costs.items()}


@dataclass(frozen=True)
class WholeModel:
    model: Model
    rules: Sequence[Rule]
    setup: TrialSetup
    progress: Progress

    def judge(
        self, challengers: Mapping[Task, Record], planner: Callable[[Sequence[Record]], Planner]
    ) -> Judgement:
        """A record is judged by the kernels of its group. `planner` follows records."""
        board, boot = self.setup.options.resolve_target().board.spec, self.setup.boot
        if runs_on_rtl(board, boot):
            plan = self._design(planner(list(challengers.values())))
            if is_long(board, boot, sum(c.macs for e in plan.calls.entries for c in e.calls)):
                self.progress.note("The whole model is too large for RTL, so kernels won alone.")
                built = {task: _as_built(record, plan) for task, record in challengers.items()}
                return Judgement(built, None, {kernel.key for kernel in plan.calls.kernels})
        with self.booted(planner([])) as before:
            kept = dict(challengers)
            # A loser may have slowed its neighbours, so the others are measured again without it.
            for is_last in (False, True):
                with self.booted(planner(list(kept.values()))) as after:
                    self.alternate(before, after)
                passes = Passes(before.cost(), after.cost())
                winners = {task: r for task, r in kept.items() if _wins(before, after, task)}
                if passes.gain > 1 and (is_last or winners == kept):
                    built = {
                        task: _as_built(record, after.build_plan) for task, record in kept.items()
                    }
                    return Judgement(built, passes, after.keys)
                if is_last or winners == kept or not winners:
                    break
                kept = winners
            return Judgement({}, Passes(before.cost(), before.cost()), before.keys)

    def _design(self, planner: Planner) -> BuildPlan:
        options = self.setup.options.replace(dump_code=())
        # No timing depends on how well the weights were rounded.
        return design(replace(self.model, fitted={}), options, self.rules, planner=planner)

    @contextlib.contextmanager
    def booted(self, planner: Planner) -> Iterator[BootedModel]:
        self.progress.advance(_STAGE, 0, 1, "compiling")
        build_plan, options = self._design(planner), self.setup.options
        with tempfile.TemporaryDirectory(prefix="tvm-qwen-") as folder:
            built = build(build_plan, Path(folder) / "package", options.resolve_toolchain())
            patient = replace(self.setup, boot=self.setup.boot | {"timeout": None})
            with patient.guest(built.package) as guest:
                yield BootedModel(build_plan, guest, self.setup.objective, {})

    def alternate(self, before: BootedModel, after: BootedModel) -> None:
        if not self.setup.objective.is_count:
            before.costs.clear()
        if not before.costs:
            before.run()
        after.run()
        if before.outputs != after.outputs:
            raise TvmQwenError("the new records change the model's output, so none is marked best")
        once = max(sum(before.cost().values()), 1e-6)
        rounds = min(_MOST_ROUNDS, max(_FEWEST_ROUNDS, round(_SECONDS_FOR_EACH / once)))
        for done in range(1, 1 if self.setup.objective.is_count else rounds):
            self.progress.advance(_STAGE, done, rounds, "with and without the new records")
            for each in (after, before) if done % 2 else (before, after):
                each.run()
        self.progress.advance(_STAGE, 1, 1)


def _wins(before: BootedModel, after: BootedModel, task: Task) -> bool:
    old, new = before.cost(task), after.cost(task)
    return old.keys() == new.keys() and Passes(old, new).gain > 1


def _as_built(record: Record, built: BuildPlan) -> Record:
    for kernel in built.calls.kernels:
        if kernel.key == record.key and kernel.scheduled and kernel.recorded:
            return replace(record, trace=kernel.scheduled.trace)
    return record


def _steps(guest: Guest) -> Iterator[tuple[str, int]]:
    """Writes the inputs of each entry, and yields it with its rows.

    A checkpoint reads a chunk, and decodes a token, in the middle of its context.
    """
    package, generator = guest.package, np.random.default_rng(0)
    if not is_language_model(package.extras):
        for entry in package.program.entries:
            for tensor in entry.inputs:  # whole numbers are 0, which suits any index
                is_float = np.dtype(tensor.dtype).kind == "f"
                values = generator.standard_normal(tensor.shape) * is_float
                guest.write(tensor, values.astype(tensor.dtype))
            yield entry.name, entry.max_rows
        return
    model = LanguageModel.of(package)
    for name, count in (("prefill", min(model.chunk_rows, model.max_length)), ("decode", 1)):
        rows = np.arange(count)
        write_step(
            guest,
            model,
            token_ids=rows % model.vocab_size,
            positions=(model.max_length - count) // 2 + rows,
            sequences=np.zeros_like(rows),
            picks=rows[: package.program.entry(f"{name}_head").max_rows],
            blocks=[(0, range(model.tensors["block_table"].shape[1]))],
        )
        yield name, count
        yield f"{name}_head", min(count, package.program.entry(f"{name}_head").max_rows)
