"""MetaSchedule's search over one of our spaces. It proposes plans, and learns from their times."""

import itertools
import math
import random
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import tvm
from tvm import s_tir
from tvm.ir.utils import derived_object
from tvm.s_tir import meta_schedule as ms

from tvm_qwen.compiler.records import Record
from tvm_qwen.schedules.spaces import Space
from tvm_qwen.system import signals
from tvm_qwen.tuning.trials import Plans

Tuner = Literal["xgb", "random"]

_POPULATION = 64
_WARMUP_TRIALS = 8
# A space is taken to be used up after this many rounds that propose nothing new.
_FRUITLESS_ROUNDS = 4
_RANDOM_DRAWS = 8
_UNBOUNDED = 1 << 30
_SPARES = 256
_MOST_DRAWS = 100_000
_MUTATION_DRAWS = 32

# For each of a space's decisions, the position of one of its options.
_Picks = tuple[int, ...]


class Learner:
    """One XGBoost model for all tasks, so that each starts with what the others have taught."""

    def __init__(self) -> None:
        self.readers: dict[str, _Reader] = {}
        config = ms.cost_model.xgb_model.XGBConfig(max_depth=4, gamma=0, eta=0.3, nthread=1)
        self.model = ms.cost_model.XGBModel(
            extractor=_Features(self.readers),
            config=config,
            num_warmup_samples=_WARMUP_TRIALS,
            early_stopping_rounds=5,
            adaptive_training=False,
        )


class Search:
    @signals.held()
    def __init__(self, space: Space, tuner: Tuner, learner: Learner, seed: int) -> None:
        self._space, self._tuner, self._model = space, tuner, learner.model
        self._workload, self._target = space.workload(), tvm.target.Target("c")
        self._seen: set[Plans] = set()
        name, chance = f"task{len(learner.readers)}", random.Random(seed)
        self._reader = learner.readers[name] = _Reader(space, chance)

        generator = ms.space_generator.ScheduleFn(
            lambda sch: space.schedule(sch),  # noqa: PLW0108 (the FFI takes no bound method)
            sch_rules=[],
            postprocs=[],
            mutator_probs={_Redecide(self._reader, chance): 1.0},
        )
        strategy = ms.search_strategy.ReplayTrace()
        if tuner == "xgb":
            strategy = ms.search_strategy.EvolutionarySearch(
                population_size=_POPULATION,
                init_measured_ratio=0.3,
                init_min_unmeasured=_POPULATION // 4,
                genetic_num_iters=3,
                eps_greedy=0.1,
            )
        # TuneContext's own constructor spends half a minute importing intrinsics for GPUs.
        self._context = ms._ffi_api.TuneContext(
            self._workload, self._target, generator, strategy, name, 1, seed + 1, lambda *_: None
        )
        ms._ffi_api.TuneContextInitialize(self._context)
        self._database = ms.database.MemoryDatabase()
        draws = _POPULATION // 4 if tuner == "xgb" else _RANDOM_DRAWS
        self._context.pre_tuning(_UNBOUNDED, draws, None, self._database, self._model)

    def propose(self, count: int) -> list[Plans]:
        """The most promising plans that have not been tried: fewer, if the space runs out."""
        proposed: list[Plans] = []
        for _ in range(_FRUITLESS_ROUNDS if self._reader.spares else 0):
            with signals.held():
                candidates = self._context.generate_measure_candidates()
            for candidate in candidates or ():
                plans = self._reader.plans(candidate.sch.trace)
                if plans and plans not in self._seen and len(proposed) < count:
                    self._seen.add(plans)
                    proposed.append(plans)
            if len(proposed) == count:
                break
        return proposed

    @signals.held()
    def learn(self, records: Sequence[Record], default: Plans | None = None) -> None:
        """The `default` plans need no trial, since every ratio is to them."""
        ratios = {record.plans: record.ratio for record in records}
        ratios |= {default: 1.0} if default else {}
        self._seen.update(ratios)
        if self._tuner != "xgb":
            return
        workload = self._database.commit_workload(self._workload)
        candidates, results = [], []
        for plans, ratio in ratios.items():
            sch = s_tir.Schedule(self._workload)
            self._space.schedule(sch, plans)
            if (same := self._reader.literally(sch.trace)) is None:
                continue
            self._seen.add(same)
            candidates.append(ms.MeasureCandidate(sch, []))
            if math.isfinite(ratio):
                results.append(ms.runner.RunnerResult([ratio], None))
                known = ms.database.TuningRecord(sch.trace, workload, [ratio], self._target, [])
                self._database.commit_tuning_record(known)
            else:
                results.append(ms.runner.RunnerResult(None, "rejected"))
        self._model.update(self._context, candidates, results)


def _decisions(trace: Any) -> list[Any]:
    return [step for step in trace.insts if step.kind.name == "SampleCategorical"]


def _options(trace: Any) -> list[list[int]]:
    return [list(map(int, step.attrs[0])) for step in _decisions(trace)]


def _picks(trace: Any) -> _Picks:
    return tuple(int(trace.get_decision(step)) for step in _decisions(trace))


class _Reader:
    """Reads traces as plans.

    Where several kernels read one weight, the space rules out all but one draw in hundreds, and
    MetaSchedule takes milliseconds for each. So a draw that is ruled out stands for a spare one.
    """

    def __init__(self, space: Space, chance: random.Random) -> None:
        self.space = space
        sch = s_tir.Schedule(space.workload())
        space.schedule(sch)
        options = _options(sch.trace)
        draws = (tuple(chance.randrange(len(o)) for o in options) for _ in range(_MOST_DRAWS))
        allowed = (picks for picks in draws if self.read(options, picks))
        self.spares = list(itertools.islice(allowed, _SPARES))

    def read(self, options: Sequence[Sequence[int]], picks: _Picks) -> Plans | None:
        return self.space.plans(each[n] for each, n in zip(options, picks, strict=True))

    def allowed(self, options: Sequence[Sequence[int]], picks: _Picks) -> _Picks:
        return picks if self.read(options, picks) else self.spares[hash(picks) % len(self.spares)]

    def literally(self, trace: Any) -> Plans | None:
        return self.read(_options(trace), _picks(trace))

    def plans(self, trace: Any) -> Plans:
        options = _options(trace)
        return self.read(options, self.allowed(options, _picks(trace))) or ()


@derived_object
class _Redecide(ms.mutator.PyMutator):  # type: ignore[misc]
    """Changes one decision. TVM's mutators know only the decisions of TVM's rules."""

    def __init__(self, reader: _Reader, chance: random.Random) -> None:
        self.reader, self.chance = reader, chance

    def _initialize_with_tune_context(self, context: Any) -> None:
        pass

    def apply(self, trace: Any, _: object = None) -> Any:
        options, drawn = _options(trace), _picks(trace)
        start = self.reader.allowed(options, drawn)
        for _ in range(_MUTATION_DRAWS):
            n = self.chance.randrange(len(start))
            picks = (*start[:n], self.chance.randrange(len(options[n])), *start[n + 1 :])
            if picks != start and self.reader.read(options, picks):
                for step, old, new in zip(_decisions(trace), drawn, picks, strict=True):
                    if new != old:
                        trace = trace.with_decision(step, new, True)
                return trace
        return None

    def clone(self) -> Any:
        return _Redecide(self.reader, self.chance)


@derived_object
class _Features(ms.feature_extractor.PyFeatureExtractor):  # type: ignore[misc]
    """TVM's own features describe loops, and cannot see inside a tensorized tile."""

    def __init__(self, readers: dict[str, _Reader]) -> None:
        self.readers = readers

    def extract_from(self, context: Any, candidates: Sequence[Any]) -> list[Any]:
        reader = self.readers[context.task_name]
        rows = (reader.space.features(reader.plans(each.sch.trace)) for each in candidates)
        return [tvm.runtime.tensor(np.array(each, np.float32)) for each in rows]
