"""Cycles on QEMU, by LLVM's model of a core."""

import os
import shutil
from pathlib import Path

import numpy as np
import pytest
import whole_trace

import tvm_qwen
from child_processes import script
from command_line import CHECKPOINT
from one_matmul import DEPTH, ROWS, save_model
from slow_cases import slow_case
from tvm_qwen.compiler.options import CompileOptions
from tvm_qwen.compiler.records import read_records
from tvm_qwen.kernels.kinds import MatmulTask
from tvm_qwen.kernels.task import build_cases
from tvm_qwen.measure.c_package import c_package
from tvm_qwen.package.program import Call, Entry
from tvm_qwen.runner.cycles import model_source
from tvm_qwen.runner.guest import Guest
from tvm_qwen.runner.objectives import CYCLES
from tvm_qwen.schedules.choices import Choice, MatmulKey, Planner
from tvm_qwen.system.errors import InputError, TvmQwenError
from tvm_qwen.system.progress import SILENT
from tvm_qwen.target.board import load_board
from tvm_qwen.target.target import Target
from tvm_qwen.target.toolchain import Toolchain
from tvm_qwen.timing.llvm import find_llvm_mca

MATRIX_UNIT = Path(__file__).parents[2] / "examples" / "matrix_unit"
KEY = MatmulKey("fixed", 1, 12, 120, 256, True)
PROMPT = [list(range(5, 17))]
ONE_TOKEN = tvm_qwen.Sampling(max_new_tokens=1, temperature=0)


@pytest.mark.parametrize(
    ("core", "flags"),
    [
        ("spacemit-x60", {"vlen": 256, "numerics": "int8"}),
        slow_case("tt-ascalon-d8", {"numerics": "fp32"}),
    ],
)
def test_the_model_is_near_llvm_mca_over_the_whole_trace(tmp_path, core, flags):
    sizes = {"harts": 1, "max_length": 32, "chunk_rows": 16}
    package = tvm_qwen.compile(CHECKPOINT, tmp_path / "p", mtune=core, **sizes, **flags).package
    profile = tvm_qwen.generate(package, PROMPT, ONE_TOKEN, count_cycles=True).profile
    qemu = whole_trace.logging_qemu(tmp_path)
    tvm_qwen.generate(package, PROMPT, ONE_TOKEN, profile=True, qemu=qemu)
    traces = whole_trace.traces(tmp_path / "log", package.path / "model.elf")
    (tmp_path / "log").unlink()
    calls = list(zip(profile.prefill.profile.spans, traces, strict=True))
    for kind in ("matmul", "attention", "rms_norm"):
        own = (call for call in calls if call[0].call.kernel.startswith(kind))
        span, trace = max(own, key=lambda call: len(call[1]))
        assert len(trace) > 2000
        assert span.seconds * 1e9 == pytest.approx(whole_trace.cycles(trace, core), rel=0.1), kind


def test_counts_repeat_exactly_on_two_harts_and_say_where_they_come_from(tmp_path):
    model = save_model(tmp_path / "model.onnx", softmax=True)
    package = tvm_qwen.compile(model, tmp_path / "p", mtune="sifive-u74", harts=2).package
    x = {"x": np.random.default_rng(0).standard_normal((ROWS, DEPTH), np.float32)}
    first, second = (tvm_qwen.run(package, x, profile=True, count_cycles=True) for _ in range(2))
    found = first.profile.to_json()
    assert found == second.profile.to_json()
    assert found["cycles_source"] == "model"
    assert "no caches" in found["cycles_remark"]
    assert found["total"]["cycles"] == sum(kernel["cycles"] for kernel in found["kernels"])
    # It has one unit for floats.
    assert 0.3 < found["kernels"][0]["macs_per_cycle"] <= 1
    assert first.outputs["y"].tobytes() == tvm_qwen.run(package, x).outputs["y"].tobytes()


def cycles_of_loop(folder, instruction, core, costs=""):
    """Of a thousand rounds, on a board that emulates a made-up instruction."""
    board = shutil.copytree(MATRIX_UNIT, folder / "board", ignore=shutil.ignore_patterns("tiles"))
    toml = board / "board.toml"
    toml.write_text(f'mtune = "{core}"\ninstructions = [{costs}]\n{toml.read_text()}')
    body = f'for (int n = 0; n < 1000; n++) __asm__ volatile("{instruction}" ::: "t0");'
    entry = Entry("loop", 1, (), (), (Call("loop", "loop"),))
    package = c_package(folder / "p", Toolchain(load_board(board)), 1, [(entry, body)], {})
    with Guest(package, count_cycles=True) as guest:
        cycles = guest.call("loop").cycles
        assert guest.call("loop").cycles == cycles
    return cycles


SWITCH = "; ".join(f"li t0, {on}; .insn r4 CUSTOM_0, 0, 0, x0, t0, x0, x0" for on in (1, 0))


def test_an_unknown_instruction_is_named_or_has_the_boards_cost_and_not_its_emulators(tmp_path):
    with pytest.raises(InputError, match=r"know the instruction 0x0002800b; .*board\.toml"):
        cycles_of_loop(tmp_path / "none", SWITCH, "rocket-rv64")
    cost = "{ match = 0xb, mask = 0x707f, cycles = 25 }"
    assert 50_000 < cycles_of_loop(tmp_path / "given", SWITCH, "rocket-rv64", cost) < 57_000


def test_a_board_can_replace_llvms_cost(tmp_path):
    cost = '{ name = "div", cycles = 500 }'
    assert 500_000 < cycles_of_loop(tmp_path, "div t0, t0, t0", "rocket-rv64", cost) < 504_000


@pytest.mark.parametrize("board", ["qemu-virt", "linux"])
def test_vmadot_is_assumed_to_take_a_cycle_on_the_x60(tmp_path, board):
    toolchain = Toolchain(load_board(board), None, "+xsmtvdot", 256, "spacemit-x60")
    vmadots = ".rept 500; .insn r 0x2b, 3, 0x71, x8, x1, x2; .endr"
    body = f'__asm__ volatile("vsetvli t0, zero, e8, m1, ta, ma; {vmadots}" ::: "t0");'
    entry = Entry("all", 1, (), (), (Call("all", "all"),))
    package = c_package(tmp_path / "p", toolchain, 1, [(entry, body)], {})
    with Guest(package, count_cycles=True) as guest:
        assert 500 <= guest.call("all").cycles < 600
        assert "smt.vmadot is assumed to cost 1" in guest.cycle_source.remark


@pytest.mark.parametrize("core", ["sifive-u74", "spacemit-x60"])
def test_a_model_for_other_vectors_or_for_none_says_so(core):
    assert "wrong for a VLEN of 128" in model_source(core, 128).remark
    assert "wrong" not in model_source(core, None).remark


def test_a_core_without_vectors_names_the_instruction(tmp_path):
    model, x = save_model(tmp_path / "model.onnx"), {"x": np.ones((ROWS, DEPTH), np.float32)}
    package = tvm_qwen.compile(model, tmp_path / "p", mtune="rocket-rv64", vlen=128).package
    with pytest.raises(InputError, match=r"model of rocket-rv64 has no cost for `v\w+"):
        tvm_qwen.run(package, x, profile=True, count_cycles=True)


@pytest.mark.parametrize("core", ["sifive-u74", "tt-ascalon-d8"])
def test_a_cores_default_tile_beats_the_one_for_qemu(tmp_path, core):
    options, task = CompileOptions(mtune=core, numerics="fixed", harts=1), MatmulTask(KEY)
    cases = [
        task.isolate(name, None, Choice(Planner(target).matmuls([KEY])[0].trace))
        for name, target in (("own", Target.of(mtune=core)), ("qemus", Target.of()))
    ]
    package = build_cases(tmp_path / "p", cases, options, options.resolve_toolchain())
    with Guest(package, count_cycles=True) as guest:
        cases[0].load(guest)
        own, qemus = (case.cost(guest, CYCLES) for case in cases)
    assert own < 0.9 * qemus


def test_tuning_for_cycles_keeps_its_records_by_core(tmp_path):
    model, path = save_model(tmp_path / "model.onnx"), tmp_path / "records.jsonl"
    with pytest.raises(InputError, match="--mtune CORE"):
        tvm_qwen.tune(model, path, objective="cycles")
    flags = {"objective": "cycles", "mtune": "sifive-u74", "tuner": "random"}
    result = tvm_qwen.tune(model, path, trials=2, **flags)
    assert result.to_json()["cycles_source"] == "model"
    assert "no caches" in result.summary()
    found = {(r.target.mtune, r.objective, r.error) for r in read_records(path, SILENT)}
    assert found == {("sifive-u74", "cycles", None)}


def test_qemu_needs_a_core(cli, tiny, tiny_npz):
    outcome = cli("run", tiny, "--inputs", tiny_npz, "--profile", "--count-cycles")
    assert "--mtune CORE" in outcome[2]
    assert outcome[2].count("\n") == 1


def test_a_missing_or_old_llvm_mca_gets_one_line(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", os.fspath(tmp_path))
    with pytest.raises(TvmQwenError, match=r"^llvm-mca was not found; .*install llvm-22`\)$"):
        find_llvm_mca()
    script(tmp_path / "llvm-mca", "echo LLVM version 14.0.6")
    with pytest.raises(TvmQwenError, match=r"is version 14\.0\.6; .*LLVM 22 or later"):
        find_llvm_mca()
