"""Rocket's RTL under Verilator. All workers share one build of the simulator."""

import json
import re
import shlex
import subprocess

import numpy as np
import pytest
from onnx import helper
from safetensors.numpy import save_file

import tvm_qwen
from command_line import CHECKPOINT, save_graph
from tvm_qwen.generation.sampling import Sampling
from tvm_qwen.runner.guest import Guest
from tvm_qwen.runner.rtl import note_if_long
from tvm_qwen.target import simulator
from tvm_qwen.target.board import load_board

ROWS, DEPTH, COLUMNS = 4, 32, 12


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    weight = np.random.default_rng(0).standard_normal((DEPTH, COLUMNS), "float32")
    ports = {"x": ("float32", [ROWS, DEPTH])}, {"y": ("float32", [ROWS, COLUMNS])}
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    return save_graph(tmp_path_factory.mktemp("rocket") / "m.onnx", nodes, *ports, {"w": weight})


@pytest.fixture(scope="module")
def package(model):
    return tvm_qwen.compile(model, model.with_name("a, 'é' b"), target="rocket").package.path


def tiny_checkpoint(folder):
    """One layer of Qwen3, of the smallest sizes. Its untied head makes its answers vary."""
    width, inner, vocabulary, head = 8, 12, 24, 4
    config = json.loads((CHECKPOINT / "config.json").read_text()) | {
        "hidden_size": width,
        "intermediate_size": inner,
        "vocab_size": vocabulary,
        "head_dim": head,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "num_hidden_layers": 1,
        "layer_types": ["full_attention"],
        "tie_word_embeddings": False,
        "eos_token_id": None,
        "dtype": "float32",
    }
    attention = {f"{name}_proj": (width, width) for name in "qo"}
    attention |= {f"{name}_proj": (head, width) for name in "kv"}
    attention |= {f"{name}_norm": (head,) for name in "qk"}
    layer = {f"self_attn.{name}": shape for name, shape in attention.items()}
    layer |= {f"mlp.{name}_proj": (inner, width) for name in ("gate", "up")}
    layer |= {f"{name}_layernorm": (width,) for name in ("input", "post_attention")}
    layer["mlp.down_proj"] = width, inner
    shapes = {f"model.layers.0.{name}": shape for name, shape in layer.items()}
    shapes |= dict.fromkeys(("model.embed_tokens", "lm_head"), (vocabulary, width))
    shapes["model.norm"] = (width,)

    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    draw = np.random.default_rng(0).standard_normal
    tensors = {f"{name}.weight": draw(shape, "float32") for name, shape in shapes.items()}
    save_file(tensors, folder / "model.safetensors")
    return folder


def profile(cli, package, *words):
    return cli("run", package, "--fill-mode", "ones", "--json", *words).json["profile"]


def test_a_checkpoint_validates_and_generates_with_qemus_bits(tmp_path):
    checkpoint = tiny_checkpoint(tmp_path / "checkpoint")
    flags = {"numerics": "fp32", "max_length": 12, "max_batch": 1, "chunk_rows": 4, "harts": 1}
    rocket, qemu = (
        tvm_qwen.compile(checkpoint, tmp_path / target, target=target, **flags).package
        for target in ("rocket", "qemu-virt")
    )
    prompt, inputs = [5, 17], {"input_ids": np.int64([[3, 20]])}
    assert tvm_qwen.validate(rocket, inputs, reference=checkpoint).verdict == "PASS"
    logits = [tvm_qwen.run(each, inputs).outputs["logits"].tobytes() for each in (rocket, qemu)]
    assert logits[0] == logits[1]

    sampling = Sampling(max_new_tokens=6, temperature=0)
    (ours,), (theirs,) = (tvm_qwen.generate(each, [prompt], sampling) for each in (rocket, qemu))
    assert ours.token_ids == theirs.token_ids
    assert len(set(ours.token_ids)) > 2


def test_counts_repeat_exactly_and_see_the_memorys_delay(cli, package):
    first = profile(cli, package, "--count-cycles")
    assert profile(cli, package, "--count-cycles") == first
    assert first["cycles_source"] == "counter"
    total = first["total"]
    assert total["cycles"] == sum(kernel["cycles"] for kernel in first["kernels"])
    assert total["macs_per_cycle"] == ROWS * DEPTH * COLUMNS / total["cycles"]

    # Rocket retires at most one instruction a cycle, and each of them multiplies at most once.
    instructions = profile(cli, package, "--count-instructions")["total"]["instructions"]
    assert total["macs"] < instructions < total["cycles"]
    delayed = profile(cli, package, "--count-cycles", "--memory-delay", 80)
    weight_lines = DEPTH * COLUMNS * 4 // 64
    assert delayed["total"]["cycles"] > total["cycles"] + 80 * weight_lines
    assert "80 cycles of memory delay" in delayed["cycles_remark"]


def test_the_host_and_the_cores_cache_see_each_others_writes(package):
    with Guest(tvm_qwen.Package.open(package)) as guest:
        entry, results = guest.package.program.entries[0], []
        for value in (1, 2):
            guest.write(entry.inputs[0], np.full((ROWS, DEPTH), value))
            guest.call(entry.name, entry.max_rows)
            results.append(guest.read(entry.outputs[0]))
    assert results[0].all()
    assert np.array_equal(results[1], 2 * results[0])


def test_the_harness_serves_as_a_users_own_machine(cli, package):
    machine = "--machine", f"{shlex.quote(str(simulator.simulator()))} {{elf}} {{ram_file}}"
    counted = profile(cli, package, "--count-instructions", *machine)["total"]["instructions"]
    own = profile(cli, package, "--count-instructions")["total"]["instructions"]
    assert counted == pytest.approx(own, rel=0.05)


def test_bench_and_tune_measure_cycles(cli, model, tmp_path):
    bench = cli("bench", model, "--target", "rocket", "--count-cycles", "--json").json
    assert bench["cycles_source"] == "counter"
    assert all(row["is_right"] and 0 < row["macs_per_cycle"] < 1 for row in bench["results"])

    words = "--target", "rocket", "--trials", 3, "--tasks", 0, "--tuner", "random", "--json"
    tuned = cli("tune", model, "-o", tmp_path / "records", *words).json
    (kernel,) = tuned["tasks"][0]["kernels"]
    assert (tuned["objective"], tuned["tasks"][0]["rejected"]) == ("cycles", 0)
    assert ROWS * DEPTH * COLUMNS < kernel["best_cycles"] <= kernel["default_cycles"]


def test_tune_keeps_its_winners_when_the_model_is_too_long_to_run(
    cli, model, tmp_path, monkeypatch
):
    monkeypatch.setattr("tvm_qwen.runner.rtl.LONG_SECONDS", 0)
    monkeypatch.setattr(
        "tvm_qwen.tuning.campaign.winner", lambda each: each[0].record if each else None
    )
    words = "--target", "rocket", "--trials", 1, "--tasks", 0, "--tuner", "random", "--json"
    outcome = cli("tune", model, "-o", tmp_path / "records", *words)
    assert "This run will take" in outcome.err
    assert "kernels won alone" in outcome.err
    assert outcome.json["whole_model"] is None
    trial, best = map(json.loads, (tmp_path / "records").read_text().splitlines())
    assert (best["kind"], best["cost"]) == ("best", trial["cost"])


def make_run(folder, *words):
    command = ["make", "-s", "-C", folder, "run", "CC=zig cc", *words]
    return subprocess.run(command, input="", capture_output=True, text=True, check=True).stdout


def test_an_exported_kernel_runs_on_the_rtl(package, tmp_path):
    simulator.simulator()
    name = tvm_qwen.Package.open(package).program.entries[0].calls[-1].kernel
    project = tvm_qwen.export(package, tmp_path / "one kernel", kernel=name)
    line = rf"PASS {name}: (\d+) cycles, (\d+) instructions\n"
    quick, slow = (re.fullmatch(line, make_run(project, f"MEMORY_DELAY={n}")) for n in (0, 80))
    assert int(quick[2]) == int(slow[2]) < int(quick[1]) < int(slow[1])


def test_a_long_run_says_so():
    class Notes(list):
        note = list.append

    board, notes = load_board("rocket").spec, Notes()
    note_if_long(board, {}, 10**6, notes)
    note_if_long(board, {"machine": "another"}, 10**9, notes)
    assert notes == []
    note_if_long(board, {}, 10**9, notes)
    assert "14 hours" in notes[0]


def test_an_extension_that_rocket_lacks_is_named_before_the_boot(cli, model, tmp_path):
    package = tvm_qwen.compile(model, tmp_path / "p", target="rocket", mcpu="+zbb").package.path
    assert cli("run", package, "--fill-mode", "ones", "--timeout", 20).refused("zbb", "RV64GC")


def test_what_is_missing_or_misplaced_gets_one_line(cli, package, tiny, tmp_path, monkeypatch):
    ones = "--fill-mode", "ones"
    assert cli("run", tiny, *ones, "--memory-delay", 3).refused("--target rocket")
    assert cli("run", package, *ones, "--gdb", 1234).refused("--gdb needs QEMU")

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PATH", str(tmp_path))
    assert cli("run", package, *ones).refused("verilator", "apt install", status=1)
    monkeypatch.setattr(simulator, "VERILOG_LIBRARY", "not-installed")
    assert cli("run", package, *ones).refused("pip install 'tvm-qwen[rtl]'", status=1)


def test_a_float_matmul_takes_at_most_two_cycles_a_product(cli, tmp_path):
    weight = np.random.default_rng(0).standard_normal((256, 32), "float32")
    ports = {"x": ("float32", [12, 256])}, {"y": ("float32", [12, 32])}
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"])]
    model = save_graph(tmp_path / "m.onnx", nodes, *ports, {"w": weight})
    package = tvm_qwen.compile(model, tmp_path / "p", target="rocket").package.path
    kernels = profile(cli, package, "--count-cycles")["kernels"]
    assert max(kernel["macs_per_cycle"] or 0 for kernel in kernels) >= 0.5
