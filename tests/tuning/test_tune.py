"""`tune` on real images."""

import dataclasses
import json
import signal
import subprocess
import sys
import time
from pathlib import Path
from unittest.mock import Mock

import distributed
import pytest

import tvm_qwen
from one_matmul import SHAPE, save_model
from tvm_qwen.cli.main import main
from tvm_qwen.compiler.codegen import tiles
from tvm_qwen.compiler.options import CompileOptions
from tvm_qwen.compiler.records import Record, append_records, read_records
from tvm_qwen.measure.slices import KernelSlice, build_slices, sliced
from tvm_qwen.package.program import Call, Entry
from tvm_qwen.runner.guest import CallResult, CallTiming
from tvm_qwen.schedules.choices import Chooser, MatmulPlan, RowPlan, RowShape
from tvm_qwen.system.progress import SILENT
from tvm_qwen.target.board import load_board
from tvm_qwen.target.target import Target
from tvm_qwen.target.toolchain import Toolchain
from tvm_qwen.tuning.trials import TrialSetup, time_candidates

MOE = Path(__file__).parents[1] / "data/checkpoints/qwen3-moe"
ONE_HART = CompileOptions(harts=1)


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "<b>model.onnx")


def test_tune_resumes_after_an_interrupt_and_compile_uses_the_result(model, tmp_path, capsys):
    path, report = tmp_path / "records.jsonl", tmp_path / "report"
    words = [*map(str, ("tune", model, "-o", path, "--report", report)), "--harts=1", "--trials=5"]
    with subprocess.Popen([sys.executable, "-m", "tvm_qwen", *words]) as first:
        while first.poll() is None and not (path.exists() and path.stat().st_size):
            time.sleep(0.02)
        first.send_signal(signal.SIGINT)
    assert first.returncode == 130
    kept = read_records(path, SILENT)

    for new in (5 - len(kept), 0):
        assert main([*words, "--json"]) == 0
        assert json.loads(capsys.readouterr().out)["trials_measured"] == new
    *trials, best = read_records(path, SILENT)
    assert trials[: len(kept)] == kept != []
    assert len({trial.plans for trial in trials}) == len(trials) == 5
    assert best.kind == "best"
    assert best.ratio <= 1
    assert all(best.measured_on[name] for name in ("qemu", "cc", "host"))
    page = (report / "tuning.html").read_text()
    assert page.count("<svg") == 2
    assert "&lt;b&gt;model" in page
    assert tvm_qwen.compile(model, tmp_path / "package", tuning_records=path).kernels_from_records


def test_trials_that_went_to_one_task_count_towards_the_total(tmp_path, capsys):
    model, path = save_model(tmp_path / "model.onnx", softmax=True), tmp_path / "r"
    trial = Record("trial", "riscv64", (SHAPE,), (MatmulPlan(4, 4, 4, 2, 2),), (1,), (2,), None, {})
    append_records(path, [*[trial] * 8, dataclasses.replace(trial, kind="best")])
    assert main(["tune", str(model), "-o", str(path), "--trials=8", "--json"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["trials_measured"] == 0
    assert "1 of 2 tasks had no trial" in printed.err


def test_early_stopping_ends_a_task(model, tmp_path):
    result = tvm_qwen.tune(model, tmp_path / "r", trials=100, early_stopping=1, harts=1)
    ratios = [1, *(trial.ratio for trial in result.tasks[0].trials)]
    assert ratios[:-1] == sorted(ratios[:-1], reverse=True)
    assert ratios[-1] >= ratios[-2]


def test_a_checkpoints_prefill_and_decode_are_one_task(capsys):
    assert main(["tune", str(MOE), "--tasks", "list", "--json"]) == 0
    tasks = json.loads(capsys.readouterr().out)["tasks"]
    matmuls = [task for task in tasks if task["name"].startswith("matmul")]
    assert len(tasks) > len(matmuls) > 3
    assert all(len(task["calls"]) == 2 for task in matmuls)
    assert sum(task["share"] for task in tasks) == pytest.approx(1)


def test_wrong_trapping_and_hanging_candidates_are_rejected(monkeypatch):
    # Tiles of 1, 2 and 3 rows are sabotaged. The default has 4.
    faults = {
        1: "ld t0, 0(a0)\n xori t0, t0, 1\n slli t0, t0, 1\n sd t0, 0(a0)",
        2: "unimp",
        3: "j .",
    }
    honest = tiles.implement

    def sabotaged(target, shape):
        tile, source = honest(target, shape)
        return tile, source.replace("  ret\n", f" {faults.get(shape.rows, '')}\n ret\n")

    monkeypatch.setattr(tiles, "implement", sabotaged)
    batch = [(MatmulPlan(rows, 4, 4, 2, 2),) for rows in (1, 2, 3, 5)]
    wrong, trapped, hung, good = (
        outcome.record
        for outcome in time_candidates(TrialSetup(ONE_HART, timeout=4), (SHAPE,), batch, 3)
    )
    assert "differs" in wrong.error
    assert "illegal instruction" in trapped.error
    assert "4 s" in hung.error
    assert good.error is None
    assert good.ratios[0] > 0


def test_each_slice_of_an_image_keeps_its_own_plan(tmp_path):
    row = RowShape("softmax", 60, 8)
    slices = [KernelSlice(f"m{n}", SHAPE, SHAPE, MatmulPlan(n, 4, 4, 1, 1)) for n in (2, 3)]
    slices += [KernelSlice(f"r{n}", row, row, RowPlan(n)) for n in (2, 3)]
    package = build_slices(tmp_path / "p", slices, ONE_HART, Toolchain(load_board("qemu-virt")))
    bodies = (package.path / "src/kernels.c").read_text()
    for entry, mark in zip(
        package.program.entries, ("_2x4_", "_3x4_", "< 2;", "< 3;"), strict=True
    ):
        kernel = entry.calls[-1].kernel
        assert mark in bodies[bodies.index(f"{kernel}_body") : bodies.rindex(f"{kernel}_body")]


def test_a_slice_keeps_its_depth_and_small_kernels_stay_whole():
    head = SHAPE._replace(rows=256, columns=151936, depth=1024)
    assert sliced(head, 48 << 20) == head._replace(columns=192)
    assert sliced(SHAPE, 48 << 20) == SHAPE


@pytest.mark.parametrize(("constant_rhs", "elements"), [(True, 64 / 8), (False, 128 / 40)])
def test_each_kernel_of_a_slice_is_scaled_by_its_own_work(constant_rhs, elements):
    whole = SHAPE._replace(rows=64, columns=64, constant_rhs=constant_rhs)
    (plan,) = Chooser(Target.of()).matmuls([whole])
    kernel_slice = KernelSlice("part", whole, whole._replace(rows=8, columns=32), plan)
    entry = Entry("part", 1, (), (), (Call("pack", ""), Call("matmul", "", macs=1)))
    guest = Mock(**{"package.program.entry.return_value": entry})
    guest.call.return_value = CallResult(11, profile=(CallTiming(0, 1, ()), CallTiming(1, 11, ())))
    assert kernel_slice.seconds(guest) == pytest.approx(elements + 10 * 16)


def test_a_dask_cluster_may_lose_a_worker(model, tmp_path):
    class Saboteur:
        def advance(self, stage, done, *_):
            if stage.startswith("Task") and len(cluster.workers) == 2 and not lost:
                (busy, *_) = sorted(client.processing().items(), key=lambda item: -len(item[1]))
                nanny = next(n for n in cluster.workers.values() if n.worker_address == busy[0])
                lost.append(busy[1])
                nanny.process.process.kill()

        def note(self, message):
            pass

    lost = []
    options = {"threads_per_worker": 1, "host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(n_workers=2, **options) as cluster,
        cluster.get_client() as client,
    ):
        address = cluster.scheduler_address
        result = tvm_qwen.tune(
            model, tmp_path / "r", trials=4, harts=1, scheduler=address, progress=Saboteur()
        )
    assert lost[0], "the worker had a trial in hand"
    *trials, best = read_records(tmp_path / "r", SILENT)
    assert result.trials_measured == len({trial.plans for trial in trials}) == 4
    assert [trial.error for trial in trials] == [None] * 4
    assert best.kind == "best"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ([], "give -o RECORDS"),
        (["-o", "r", "--trials", "0"], "1 or more"),
        (["-o", "r", "--tasks", "7"], "no task 7"),
        (["-o", "r", "--matmul-tile", "1x4"], "overrides tuning records"),
        (["-o", "r", "--scheduler", "nonsense://"], "--scheduler"),
        (["-o", "."], "is a folder"),
        (["-o", "r/tuning.html", "--report", "r"], "would replace the records"),
    ],
)
def test_bad_usage_gets_one_message(model, words, message, capsys, monkeypatch):
    monkeypatch.chdir(model.parent)
    assert main(["tune", str(model), *words]) == 2
    assert message in capsys.readouterr().err
    assert list(model.parent.iterdir()) == [model]
