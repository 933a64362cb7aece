"""What a firmware engineer finds in a package's src/, and in its image under GDB."""

import re
import shutil
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tvm_qwen
from graphs import compile_function
from tvm_qwen.compiler.graph.function import Origin
from tvm_qwen.compiler.graph.graph import Graph
from tvm_qwen.compiler.graph.ops.elementwise import ADD
from tvm_qwen.compiler.graph.ops.matmul import MatMul


def layers():
    graph = Graph("forward")
    x = graph.input("x", (2, 16), "float32")
    for n in range(3):
        graph.origin = Origin(module=f"layers.{n}.proj")
        weight = graph.constant(np.eye(16, dtype=np.float32) * (n + 1))
        x = graph.apply(ADD, x, graph.apply(MatMul(), graph.apply(ADD, x, x), weight))
    return graph.finish({"y": x})


@pytest.fixture(scope="module")
def package(tmp_path_factory):
    return compile_function(layers(), tmp_path_factory.mktemp("readable") / "package")


def test_a_kernel_says_what_it_is_for(package):
    source = package.read_file("src/kernels.c").decode()
    (comment,) = re.findall(r"(?s)/\* matmul_add_\d+\n.*?\*/", source)
    assert "layers.{0..2}.proj" in comment
    assert re.search(r"residual +float32 \[2, 16\]", comment)
    tile = re.search(r"Tile: +(\w+)", comment)[1]
    assert re.search(rf"{tile}\(&sums\[0\],\s+&packed_rows\[", source)
    assert re.search(
        r"void matmul_add_\d+\(.+, const float \*residual,\s+const int32_t \*packed_",
        source,
    )
    assert "/* layers.2.proj */" in package.read_file("src/model.c").decode()


def test_lines_fit(package):
    for path in (package.path / "src").iterdir():
        assert max(map(len, path.read_text().splitlines())) <= 100, path


def test_a_users_style_is_not_ours(package, tmp_path, monkeypatch):
    (tmp_path / ".clang-format").write_text("IndentWidth: 7\nUseTab: Always\n")
    (tmp_path / ".clang-format-ignore").write_text("*\n")
    monkeypatch.chdir(tmp_path)
    assert compile_function(layers(), tmp_path / "p").metadata.files == package.metadata.files


@pytest.mark.skipif(not shutil.which("readelf"), reason="needs readelf")
@pytest.mark.parametrize("target", ["qemu-virt", "host"])
def test_debug_types_name_no_folder_of_this_machine(target, tmp_path):
    image = compile_function(layers(), tmp_path / "p", target=target).path / "model.elf"
    # The sections are compressed, so a search of the file's bytes would find nothing.
    tables = subprocess.check_output(["readelf", "--debug-dump=rawline,info", image], text=True)
    assert "stdint" in tables
    assert not re.findall(r"\s/\w+/\S*", tables)


@pytest.mark.skipif(not shutil.which("gdb-multiarch"), reason="needs gdb-multiarch")
def test_gdb_prints_a_tensor(package):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
    x = np.arange(32, dtype=np.float32).reshape(2, 16)
    kernel = package.program.entries[0].calls[-1].kernel
    commands = [f"target remote 127.0.0.1:{port}", f"break {kernel}", "continue"]
    commands += ["print *(float (*)[2][16]) residual", "set $out = out", "finish"]
    commands += ["print *$out@4", "delete", "detach"]
    gdb = ["gdb-multiarch", "-nx", "-batch", "model.elf", *(f"-ex={each}" for each in commands)]
    with ThreadPoolExecutor() as pool:
        # GDB tries again until the port is open.
        printed = pool.submit(subprocess.check_output, gdb, cwd=package.path, text=True, timeout=60)
        tvm_qwen.run(package, {"x": x}, gdb=port)
    assert "= {{0, 1, 2, 3, " in printed.result()
    assert "29, 30, 31}}" in printed.result()
    assert "= {0, 2, 4, 6}" in printed.result()
