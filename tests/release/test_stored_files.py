"""What users stored with each release still works. scripts/make_release_fixtures.py made it so.

These tests know only public names and the command line. If one fails, mend the product.
"""

import json
import shlex
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
import ziglang

import tvm_qwen
from slow_cases import slow_case

HERE = Path(__file__).parent
ZIG = f"{Path(ziglang.__file__).with_name('zig')} cc"

CHECKPOINTS = ("fixed", "fp32", "int8", "int4", "int8-a8", "int4-a8")
VERSION_2 = (
    *("onnx-fixed", "onnx-fp32-seq", "onnx-own-tile", "nbits-int4"),
    *(f"checkpoint-{mode}" for mode in CHECKPOINTS),
)
PACKAGES = [(1, "onnx-fixed"), (1, "checkpoint-int8"), *((2, name) for name in VERSION_2)]
# By the first word of a package's name: its model, and its inputs.
SOURCES = {
    "onnx": ("model.onnx", "ids.npz"),
    "nbits": ("nbits.onnx", "x.npz"),
    "checkpoint": ("checkpoint", "tokens.npz"),
}
each_version = pytest.mark.parametrize("version", [1, 2])


@pytest.fixture
def unpack(tmp_path, monkeypatch):
    """Goes among a version's files. Of its packages, only those that are named are there."""

    def extract(version, *packages):
        others = set(VERSION_2) - set(packages)
        with tarfile.open(HERE / f"version-{version}.tar.xz") as archive:
            members = (each for each in archive if not others & set(Path(each.name).parts[:1]))
            archive.extractall(tmp_path, members, filter="data")

    monkeypatch.chdir(tmp_path)
    yield extract
    for weights in tmp_path.glob("*/weights.bin"):  # 20 MiB each, and no longer sparse
        weights.unlink()


def output_of(*words):
    done = subprocess.run(
        words, stdin=subprocess.DEVNULL, capture_output=True, text=True, check=False
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def make_run(project):
    return output_of("make", "-s", "--no-print-directory", "-C", project, "run", f"CC={ZIG}")


def released_logits(name):
    return np.load(f"expected/{name}.npz")["logits"]


def logits(package, inputs):
    return tvm_qwen.run(package, inputs).outputs["logits"]


@pytest.mark.parametrize(("version", "package"), PACKAGES)
def test_a_stored_package_keeps_its_bits_and_passes_layer_by_layer(unpack, version, package):
    unpack(version, package)
    model, inputs = SOURCES[package.split("-")[0]]
    assert logits(package, inputs).tobytes() == released_logits(package).tobytes()
    validation = tvm_qwen.validate(package, inputs, reference=model, per_layer=True)
    assert validation.verdict == "PASS"
    assert version == 1 or validation.kernels


@each_version
def test_a_stored_package_says_that_it_cannot_count_cycles(unpack, cli, version):
    unpack(version, "onnx-fixed")
    outcome = cli("run", "onnx-fixed", "-i", "ids.npz", "--count-cycles")
    assert outcome.refused("cannot count cycles", "compile the model again")


@pytest.mark.parametrize("package", [*VERSION_2[::2], *map(slow_case, VERSION_2[1::2])])
def test_a_stored_package_keeps_its_estimate_and_exports_a_kernel(unpack, cli, package):
    unpack(2, package)
    released = json.loads(Path("expected/estimates.json").read_text())[package]
    estimate = json.loads(cli("inspect", package, "--estimate", "--json").out)["estimate"]
    for phase in ("prefill", "decode"):
        assert released[phase].items() <= estimate[phase].items()
    kernel = max(tvm_qwen.inspect(package).kernels, key=lambda each: each.macs).kernel
    tvm_qwen.export(package, "project", kernel=kernel, rows=3, columns=8)
    assert f"PASS {kernel}" in make_run("project")


@each_version
def test_a_stored_package_keeps_its_tokens(unpack, cli, version):
    unpack(version, "checkpoint-int8")
    for line, released in json.loads(Path("expected/generations.json").read_text()).items():
        answers = map(json.loads, cli(*shlex.split(line), "--json").out.splitlines())
        assert [{key: each[key] for key in ("token_ids", "text")} for each in answers] == released


def test_a_new_checkpoint_in_fp32_seq_keeps_the_bits(unpack):
    unpack(1)
    tvm_qwen.compile("checkpoint", "new", numerics="fp32-seq", harts=1, max_length=32)
    assert logits("new", "tokens.npz").tobytes() == released_logits("checkpoint-fp32-seq").tobytes()


@each_version
def test_the_plan_of_a_record_takes_effect(unpack, version):
    def compiled(package, **more):
        result = tvm_qwen.compile(
            "matmul.onnx", package, harts=1, input_shapes={"x": (9, 40)}, dump_code=["c"], **more
        )
        code = "".join(path.read_text() for path in Path(package, "dump").iterdir())
        product = tvm_qwen.run(package, fill_mode="random").outputs["y"]
        return result.kernels_from_records > 0, "3x6" in code, product.tobytes()

    unpack(version)
    *by_default, bits = compiled("default")
    assert by_default == [False, False]
    assert compiled("recorded", tuning_records="records.jsonl") == (True, True, bits)


@pytest.mark.parametrize(
    ("version", "symbols"),
    [(1, [b"my_start_hart", b"my_bss_end"]), (2, [b"my_hart", b"my_tlb", b"my_devicetree"])],
    ids=["start, hart and linker script", "hart, TLB and device tree"],
)
def test_a_board_that_replaces_files_of_ours(unpack, version, symbols):
    unpack(version)
    tvm_qwen.compile("model.onnx", "new", target="./my-board", harts=2)
    image = Path("new/model.elf").read_bytes()
    assert [symbol for symbol in symbols if symbol not in image] == []
    assert np.abs(logits("new", "ids.npz") - released_logits("onnx-fixed")).max() < 1e-5


@pytest.mark.parametrize(
    "mode",
    [{"numerics": "int8"}, {"numerics": "int4", "activation_bits": 8}, {"numerics": "fixed"}],
    ids=lambda mode: mode["numerics"],
)
def test_a_board_with_its_own_tiles(unpack, mode):
    unpack(2)
    tvm_qwen.compile("model.onnx", "own", target="./tile-board", harts=1, **mode)
    tvm_qwen.compile("model.onnx", "ours", harts=1, **mode)
    assert b"board/tiles/" in Path("own/metadata.json").read_bytes()
    assert logits("own", "ids.npz").tobytes() == logits("ours", "ids.npz").tobytes()


@pytest.mark.parametrize(
    ("version", "package"), [(1, "onnx-fixed"), (2, "onnx-fixed"), (1, "onnx-fp32-seq")]
)
def test_a_main_c_of_the_users_own(unpack, version, package):
    unpack(version, package)
    if not Path(package).exists():
        tvm_qwen.compile("model.onnx", package, numerics="fp32-seq", harts=2)
    tvm_qwen.export(package, "project")
    shutil.copy(HERE / "user" / "main.c", "project")
    assert make_run("project").strip() == released_logits(package).tobytes().hex()


@each_version
def test_a_stored_package_says_what_a_library_needs(unpack, cli, version):
    unpack(version, "checkpoint-int8")
    outcome = cli("export", "checkpoint-int8", "--app", "library", "-o", "project")
    assert outcome.refused("compile the model again")


def test_a_program_that_follows_the_manual(unpack):
    unpack(1, "onnx-fixed", "checkpoint-int8")
    output_of(sys.executable, HERE / "user" / "program.py")
