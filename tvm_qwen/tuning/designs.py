"""A kernel's design spaces: the schedule that each rule gives it, with its sampling left open."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import tvm
from tvm import s_tir, tirx

from tvm_qwen.compiler.passes.scheduling import first_schedule
from tvm_qwen.schedules.rules import RULES, Rule
from tvm_qwen.schedules.spaces import Space
from tvm_qwen.schedules.trace import Trace, decide
from tvm_qwen.target.target import Target

_SAMPLES = ("SampleCategorical", "SamplePerfectTile")


class Designs:
    """Ours comes first, then each plugin's that takes the kernel.

    A candidate of ours is only its decisions, since they may change the kernel itself.
    """

    def __init__(self, function: Any, target: Target, space: Space, rules: Sequence[Rule]) -> None:
        # MetaSchedule takes no parameter but buffers.
        rows = {function.params[-1]: tirx.const(function.attrs["max_rows"], "int64")}
        self.workload, self._space = tvm.IRModule({"main": function.specialize(rows)}), space
        found = [first_schedule(RULES, function, target), *(r(function, target) for r in rules)]
        traces = [sch.trace.simplified(remove_postproc=False) for sch in found if sch is not None]
        self._traces = list(map(Trace.of, traces))
        self._traces[0] = Trace(self._traces[0].choices)
        self.schedules = []
        for number, trace in enumerate(traces):
            self.schedules.append(sch := s_tir.Schedule(self.workload))
            decide(sch, "rule", (), number)
            trace.apply_to_schedule(sch, remove_postproc=True)
        self._candidates: dict[tuple[int, ...], Trace] = {}

    @property
    def defaults(self) -> Sequence[Trace]:
        return self._traces

    @property
    def size(self) -> int:
        """How many draws there are, at least."""
        samples = ([s for s in _samples(sch.trace) if not s.inputs] for sch in self.schedules)
        return sum(math.prod(len(step.attrs[0]) for step in each) for each in samples)

    def candidate(self, drawn: s_tir.Trace) -> Trace:
        """What MetaSchedule's trace stands for."""
        values: list[int] = []
        for step in _samples(drawn):
            pick = drawn.get_decision(step)
            is_tiling = step.kind.name == "SamplePerfectTile"
            values += map(int, pick if is_tiling else [step.attrs[0][int(pick)]])
        return self._candidate(*values)

    def _candidate(self, rule: int, *values: int) -> Trace:
        if (key := (rule, *values)) not in self._candidates:
            trace = self._traces[rule]
            drawn = dict(zip(trace.decisions, values, strict=False))
            self._candidates[key] = trace.deciding(drawn if rule else self._space.fitted(drawn))
        return self._candidates[key]

    def nearest(self, other: Trace) -> Trace | None:
        """The candidate that is most like another task's, if that is of the same rule of ours."""
        names = self._traces[0].decisions
        if other.steps or other.decisions.keys() != names.keys():
            return None
        _, *samples = _samples(self.schedules[0].trace)
        values = (
            min(map(int, step.attrs[0]), key=lambda value: abs(value - other.decisions[name]))
            for name, step in zip(names, samples, strict=True)
        )
        return self._candidate(0, *values)

    def everything(self) -> list[Trace]:
        """All candidates of our own rule."""
        options = (map(int, step.attrs[0]) for step in _samples(self.schedules[0].trace))
        return list(dict.fromkeys(itertools.starmap(self._candidate, itertools.product(*options))))

    def features(self, candidate: Trace) -> list[float]:
        if rule := self._rule(candidate):
            return [-1.0 - rule, *candidate.decisions.values()]
        return self._space.features(candidate.decisions)

    def _rule(self, candidate: Trace) -> int | None:
        return next((n for n, t in enumerate(self._traces) if t.steps == candidate.steps), None)

    def schedule(self, candidate: Trace) -> s_tir.Schedule | None:
        """The way back from `candidate`. None for one that no rule here would give."""
        if (rule := self._rule(candidate)) is None:
            return None
        wanted = self._traces[rule].deciding(candidate.decisions).decisions.values()
        values = iter([rule, *wanted])
        steps, picks = [], dict[Any, Any]()
        for step in self.schedules[rule].trace.insts:
            steps.append(step)
            if step.kind.name == "SamplePerfectTile":
                picks[step] = [next(values) for _ in step.outputs]
            elif step.kind.name == "SampleCategorical":
                options = sorted({*map(int, step.attrs[0]), value := next(values)})
                chances = [tirx.FloatImm("float32", 1 / len(options))] * len(options)
                steps[-1] = s_tir.schedule.Instruction(
                    step.kind, [], [options, chances], step.outputs
                )
                picks[steps[-1]] = options.index(value)
        sch = s_tir.Schedule(self.workload)
        s_tir.Trace(steps, picks).apply_to_schedule(sch, remove_postproc=True)
        return sch


def _samples(trace: s_tir.Trace) -> Iterator[Any]:
    return (step for step in trace.insts if step.kind.name in _SAMPLES)
