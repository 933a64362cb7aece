"""compile, inspect, export and doctor, from the command line."""

import os
import shutil
import subprocess

import numpy as np
import pytest
from onnx import helper

import tvm_qwen
from command_line import CHECKPOINT, EXPORT, EXPORT_INPUTS, finish, save_graph, save_tiny, start
from exported_project import fnv_1a
from tvm_qwen.package.checksum import checksum

LFS_POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 12\n"


def test_compile_then_inspect_then_export(cli, tmp_path):
    model = save_tiny(tmp_path / "m.onnx", rows="rows")
    flags = "--input-shapes", "file:[5,3]", "--harts", 3, "--numerics", "fp32"
    planned = cli("inspect", model, *flags, "--json").json
    assert list(tmp_path.iterdir()) == [model]

    compiled = cli("compile", model, "-o", tmp_path / "p", *flags, "--json").json
    assert (compiled["kernels"], compiled["kernels_from_records"]) == (2, 0)
    assert (
        "0 from tuning records, 2 from default"
        in cli("compile", model, "-o", tmp_path / "p", *flags).out
    )

    built = cli("inspect", tmp_path / "p", "--json").json
    assert built["inputs"][0] == {"name": "file", "dtype": "float32", "shape": [5, 3]}
    assert (built["harts"], built["options"]["numerics"]) == (3, "fp32")
    assert planned == built | {"kind": "model", "tools": None}
    assert cli("inspect", tmp_path / "p", "--harts", 2).refused("--harts", "compiled already")

    assert cli("export", tmp_path / "p", "-o", tmp_path / "c").status == 0
    assert (tmp_path / "c" / "Makefile").exists()


@pytest.mark.parametrize(
    ("first", "model", "flags"),
    [
        ("exported", EXPORT.parent, ()),
        ("language", CHECKPOINT, ("--max-length", 96, "--chunk-rows", 16)),
    ],
)
def test_another_process_in_another_folder_writes_the_same_bytes(
    request, tmp_path, first, model, flags
):
    def files(folder):
        return {p.relative_to(folder): checksum(p) for p in folder.rglob("*") if p.is_file()}

    shutil.copytree(model, tmp_path / "a copy")
    place = {"cwd": tmp_path, "env": os.environ | {"PYTHONHASHSEED": "7"}}
    assert finish(start("compile", "a copy", "-o", "q", "--harts", 1, *flags, **place)).status == 0
    assert files(tmp_path / "q") == files(request.getfixturevalue(first))


@pytest.mark.skipif(not shutil.which("riscv64-unknown-elf-gcc"), reason="needs the RISC-V GCC")
def test_an_exported_qwen_built_with_gcc_gives_the_same_bits(exported, tmp_path):
    project, inputs = tvm_qwen.export(exported, tmp_path / "c"), np.load(EXPORT_INPUTS)
    result, variables = tvm_qwen.run(exported, inputs), []
    for index, tensor in enumerate(result.package.program.entries[0].inputs):
        inputs[tensor.name].astype(tensor.dtype).tofile(project / f"{index}.bin")
        variables.append(f"INPUT_{index}={index}.bin")
    command = ["make", "-C", project, "run", *variables]
    printed = subprocess.check_output(command, stdin=subprocess.DEVNULL, text=True)
    assert f"(FNV-1a {fnv_1a(result.outputs['logits'].tobytes()):08x})" in printed


def test_inspect_a_checkpoint(cli, language):
    planned = cli("inspect", CHECKPOINT, "--max-length", 192, "--json").json
    assert planned["cache_bytes"] > 1.9 * cli("inspect", language, "--json").json["cache_bytes"] > 0
    text = cli("inspect", language, "--kernels").out
    assert all(word in text for word in ("[1, n, 397]", "KV cache", "workspace", "matmul"))


def unsupported(path):
    nodes = [helper.make_node("Det", ["x"], ["d"]), helper.make_node("Strange", ["d"], ["y"])]
    save_graph(path, nodes, {"x": ("float32", [2, 2])}, {"y": ("float32", [])})
    return "Det", "Strange"


def with_data(path):
    save_tiny(path, save_as_external_data=True, location="m.data", size_threshold=0)
    return path.with_name("m.data")


def missing_data(path):
    with_data(path).unlink()
    return "m.data", "missing"


def short_data(path):
    with_data(path).write_bytes(b"1234")
    return "m.data", "cut short"


def lfs_pointer(path):
    path.write_text(LFS_POINTER)
    return "m.onnx", "git lfs pull"


def symbolic_shape(path):
    save_tiny(path, rows="rows")
    return "--input-shapes", "file:[rows,3]"


@pytest.mark.parametrize(
    "make", [unsupported, missing_data, short_data, lfs_pointer, symbolic_shape]
)
def test_a_bad_model_gets_one_message_and_no_package(cli, tmp_path, make):
    words = make(tmp_path / "m.onnx")
    before = set(tmp_path.iterdir())
    assert cli("compile", tmp_path / "m.onnx", "-o", tmp_path / "p").refused(*words)
    assert cli("validate", tmp_path / "m.onnx").refused(*words)
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize(("shapes", "named"), [("x:[2,3]", "'x'"), ("file:[2,4]", "[2,3]")])
def test_wrong_input_shapes(cli, tiny_model, tmp_path, shapes, named):
    assert cli("compile", tiny_model, "-o", tmp_path / "p", "--input-shapes", shapes).refused(named)
    assert not any(tmp_path.iterdir())


def test_doctor_names_just_what_is_wrong(cli):
    outcome = cli("doctor", "--qemu", "true", "--cc", "no-such-compiler", "--json")
    assert outcome.status == 1
    failed = {each["name"] for each in outcome.json["checks"] if not each["ok"]}
    assert failed == {"QEMU", "C compiler"}
