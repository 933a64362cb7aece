"""The search and its judgement, on made-up times."""

import signal

import pytest

from tvm_qwen.compiler.records import Record
from tvm_qwen.schedules.choices import Chooser, MatmulPlan, MatmulShape, RowPlan, RowShape
from tvm_qwen.schedules.spaces import MatmulSpace, RowSpace
from tvm_qwen.system.errors import InputError
from tvm_qwen.target.target import Target
from tvm_qwen.tuning import final
from tvm_qwen.tuning.search import Learner, Search
from tvm_qwen.tuning.tasks import Task, quota, select
from tvm_qwen.tuning.trials import Outcome, compare

PAIR = tuple(MatmulShape("int8", 1, rows, 3072, 1024, True) for rows in (1, 64))
DEFAULT = tuple(Chooser(Target.of()).matmuls(PAIR))


def timed(plans, *ratios):
    return Record("trial", "riscv64", PAIR[: len(plans)], plans, ratios, ratios, None, {})


def test_kernels_of_one_weight_get_one_panel_and_nothing_is_tried_twice():
    search = Search(MatmulSpace(PAIR, Target.of()), "random", Learner(), 0)
    search.learn([], DEFAULT)
    proposed = search.propose(6) + search.propose(6)
    assert len({*proposed, DEFAULT}) == 13
    for decode, prefill in proposed:
        assert decode.panel == prefill.panel
        assert all(p.panel % p.tile_columns == p.tile_columns % 2 == 0 for p in (decode, prefill))


@pytest.mark.parametrize("tuner", ["xgb", "random"])
def test_a_space_that_rules_out_nearly_every_draw_is_still_searched(tuner):
    # Two kernels of several rows on one int8 weight: about one draw in a thousand is allowed.
    shapes = [PAIR[0]._replace(rows=rows) for rows in (8, 64)]
    assert len(set(Search(MatmulSpace(shapes, Target.of()), tuner, Learner(), 0).propose(4))) == 4


def test_the_cost_model_learns_what_is_fast():
    shape = MatmulShape("fixed", 1, 64, 3072, 1024, True)
    taught = Search(MatmulSpace([shape], Target.of()), "random", Learner(), 1).propose(24)
    search = Search(MatmulSpace([shape], Target.of()), "xgb", Learner(), 0)
    search.learn([timed(p, 1.0 if p[0].winograd else 0.3) for p in taught])
    # The search keeps one of a round's sixteen candidates for a random plan.
    assert sum(not plan.winograd for (plan,) in search.propose(12)) >= 11


@pytest.mark.parametrize("tuner", ["xgb", "random"])
def test_a_small_space_runs_out(tuner):
    search = Search(RowSpace(RowShape("softmax", 128, 1024), Target.of()), tuner, Learner(), 0)
    assert sorted(plan.rows_per_task for (plan,) in search.propose(10)) == [1, 2, 4]
    assert search.propose(1) == []


def test_an_interrupt_is_not_raised_inside_metaschedule():
    class Interrupted(RowSpace):
        def features(self, plans):
            signal.raise_signal(signal.SIGINT)
            survived.append(True)
            return super().features(plans)

    survived = []
    space = Interrupted(RowShape("softmax", 128, 1024), Target.of())
    search = Search(space, "xgb", Learner(), 0)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            search.learn([], (RowPlan(4),))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)
    assert survived


def test_noise_that_falls_mostly_on_one_side_moves_no_ratio():
    noisy_default = [(1.0, 2.3)] * 5 + [(2.3, 1.0)] * 3 + [(1.0, 1.0)]
    assert compare(noisy_default) == (1.0, 1.0, 0.0)
    assert compare([(0.9 * own, default) for own, default in noisy_default]) == (0.9, 0.9, 1.0)
    one_lucky_run = [(0.5, 1.0)] + [(1.1, 1.0)] * 8
    assert compare(one_lucky_run)[2] == 1 / 3


def test_finalists_join_the_best_plan_of_each_kernel():
    a, b = (tuple(p._replace(column_block=n) for p in DEFAULT) for n in (7, 9))
    chosen = final.finalists([timed(a, 0.8, 1.5), timed(b, 1.5, 0.8)], timed(DEFAULT, 1.0, 1.0))
    assert chosen[0] == (a[0], b[1])


def test_the_default_stays_unless_it_is_clearly_beaten():
    default, other = timed(DEFAULT, 1.0, 1.0), (MatmulPlan(1, 10, 10, 1, 1),) * 2

    def winner(plans, ratios, wins):
        return final.verdict([Outcome(timed(plans, *ratios), wins)], default).plans

    assert winner(other, (0.9, 0.9), (0.9, 0.9)) == other
    assert winner(other, (0.995, 0.995), (0.9, 0.9)) == DEFAULT
    assert winner(other, (0.9, 0.9), (0.55, 0.55)) == DEFAULT
    assert winner(other, (0.5, 1.05), (1.0, 0.1)) == DEFAULT
    same_panel = tuple(plan._replace(column_block=7) for plan in DEFAULT)
    assert winner(same_panel, (0.5, 1.05), (1.0, 0.1)) == (same_panel[0], DEFAULT[1])


TASKS = [Task(n, PAIR, (1, 1), share, "") for n, share in enumerate([0.7, 0.2, 0.09, 0.01, 1e-4])]


@pytest.mark.parametrize("trials", [1, 3, 5, 19, 48, 1000])
def test_all_trials_are_spent_and_most_where_the_time_is(trials):
    waiting, quotas = list(TASKS), []
    while waiting:
        quotas.append(quota(waiting.pop(), waiting, trials - sum(quotas)))
    assert sum(quotas) == trials
    assert quotas[-1] == max(quotas)
    assert min(quotas) >= min(4, trials // len(TASKS))


def test_tasks_are_chosen_by_number_and_range():
    assert [task.index for task in select(TASKS, "0, 2-4")] == [0, 2, 3, 4]
    assert select(TASKS, "all") == list(TASKS)
    for wrong in ("", "5", "3-1", "a", "1,,2", "-1", "0-99"):
        with pytest.raises(InputError, match="--tasks"):
            select(TASKS, wrong)


@pytest.mark.parametrize("vlen", [256, 1024])
def test_a_vector_targets_space_varies_rows_lmul_and_panel(vlen):
    space = MatmulSpace(PAIR, Target.of(vlen=vlen))
    plans = [prefill for _, prefill in Search(space, "random", Learner(), 0).propose(12)]
    for field in ("tile_rows", "tile_columns", "panel"):
        assert len({getattr(plan, field) for plan in plans}) > 1
    assert {plan.tile_columns * 32 / vlen for plan in plans} <= {1, 2, 4, 8}
