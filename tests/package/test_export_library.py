"""An exported library, in programs that are not ours."""

import ctypes
import functools
import re
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest
from onnx import helper

import tvm_qwen
from command_line import save_graph
from exported_project import fnv_1a
from host_tools import GCC, ZIG, make_run
from tvm_qwen.numerics.formats import FIXED
from tvm_qwen.numerics.packing import Packing
from tvm_qwen.package.c_source import initializer
from tvm_qwen.package.c_symbols import global_symbols
from tvm_qwen.package.export import dense_weights_name
from tvm_qwen.schedules.tiles.paged import PLAIN_PAGED_TILE, PagedShape

CALLERS = Path(__file__).with_name("callers")
ROWS, DEPTH, WIDTH = 8, 128, 320
IDS = np.arange(ROWS) * 3 % 11
X = np.random.default_rng(0).standard_normal((ROWS, DEPTH), np.float32)
FLAGS = {"first": {"harts": 2}, "second": {"target": "linux", "numerics": "int8", "vlen": 256}}
FREESTANDING = {
    ZIG: "-target riscv64-freestanding-none -mcpu=generic_rv64+m+a+f+d+c -fno-sanitize=all",
    GCC: "-march=rv64imafdc -Wl,--no-warn-rwx-segments",
}


class Exported(NamedTuple):
    package: tvm_qwen.Package
    project: Path
    weights: Path
    expected: np.ndarray


def output_of(*command, **options):
    run = subprocess.run(
        command, capture_output=True, text=True, timeout=120, check=False, **options
    )
    assert run.returncode == 0, run.stdout + run.stderr
    return run.stdout


def needs(*programs):
    for program in programs:
        if not shutil.which(program.split()[0]):
            pytest.skip(f"needs {program}")


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """Two models of one graph, so that their kernels have the same names."""

    @functools.cache
    def library(name):
        folder, random = tmp_path_factory.mktemp(name), np.random.default_rng(len(name))
        shapes = {"table": (11, DEPTH), "w": (DEPTH, WIDTH)}
        nodes = [
            helper.make_node("Gather", ["table", "ids"], ["rows"]),
            helper.make_node("Add", ["rows", "x"], ["sum"]),
            helper.make_node("MatMul", ["sum", "w"], ["y"]),
        ]
        model = save_graph(
            folder / "model.onnx",
            nodes,
            {"ids": ("int64", [ROWS]), "x": ("float32", [ROWS, DEPTH])},
            {"y": ("float32", [ROWS, WIDTH])},
            {each: random.standard_normal(shape, np.float32) for each, shape in shapes.items()},
        )
        package = tvm_qwen.compile(model, folder / "package", **FLAGS[name]).package
        project = tvm_qwen.export(package, folder / "project", app="library", prefix=name)
        weights = "weights.bin" if name == "second" else dense_weights_name(package)
        expected = tvm_qwen.run(package, {"ids": IDS, "x": X}).outputs["y"]
        return Exported(package, project, project / weights, expected)

    return library


@pytest.fixture(scope="module")
def archive(library, tmp_path_factory):
    @functools.cache
    def archive(name, cc):
        needs(cc)
        project = library(name).project
        output_of("make", "-C", project, f"CC={cc}")
        return shutil.copy(project / f"build/lib{name}.a", tmp_path_factory.mktemp("archive"))

    return archive


@pytest.fixture
def inputs(tmp_path):
    """The option by which a caller finds inputs.h."""
    (tmp_path / "inputs.h").write_text(
        f"enum {{ ROWS = {ROWS}, DEPTH = {DEPTH}, WIDTH = {WIDTH} }};\n"
        f"static const int64_t ids[] = {initializer(IDS)};\n"
        f"static const float x[] = {initializer(float(each).hex() for each in X.flat)};\n"
    )
    return f"-I{tmp_path}"


def test_two_libraries_share_a_program_and_its_threads(library, archive, inputs, tmp_path):
    needs("qemu-riscv64")
    first, second = map(library, FLAGS)
    includes = (f"-I{each.project}/include" for each in (first, second))
    archives = (archive(name, ZIG) for name in FLAGS)
    linking = [*ZIG.split(), "-target", "riscv64-linux-musl", "-static", "-O1", inputs, *includes]
    output_of(*linking, CALLERS / "two_libraries.c", *archives, "-o", tmp_path / "program")

    def command(vlen):
        emulator = ["qemu-riscv64", "-cpu", f"rv64,v=true,vlen={vlen},vext_spec=v1.0"]
        return [*emulator, tmp_path / "program", first.weights, second.weights, tmp_path / "y"]

    assert output_of(*command(256)).splitlines() == [
        "foreign: the weights are not those that this library was exported with",
        "truncated: the weights are truncated",
        "damaged: the weights are damaged",
        "short: a buffer is too short",
        "misaligned: a buffer or a tensor is misaligned",
        "null: an argument is null or out of range",
        "index: an index is out of range, 0x63, in a kernel",
        "infinity: a non-finite value entered a MatMul, 0x7f800000, in a kernel",
        "overflow: a MatMul gave a non-finite value, 0x7f800000, in a kernel",
        "rows: the number of rows is out of range, 0x2",
        "tensor: a buffer or a tensor is misaligned, 0",
        "afterwards: no error, 0",
    ]
    expected = (each.expected.tobytes() for each in (first, first, second, first))
    assert (tmp_path / "y").read_bytes() == b"".join(expected)
    refused = subprocess.run(command(128), capture_output=True, text=True, check=False, timeout=60)
    assert "second: the vector registers are not of the length" in refused.stdout


@pytest.mark.parametrize("cc", [ZIG, GCC], ids=["zig", "gcc"])
def test_firmware_with_its_own_start_up_and_a_timer(library, archive, inputs, tmp_path, cc):
    first, image = library("first"), tmp_path / "firmware.elf"
    assert re.search(r"\bgp\b", first.package.read_file("src/tiles_riscv64.S").decode())
    flags = f"{FREESTANDING[cc]} -mabi=lp64d -mcmodel=medany -O2 -ffreestanding -nostdlib -static"
    sources = CALLERS / "firmware.c", archive("first", cc), "-T", CALLERS / "firmware.ld"
    output_of(
        *cc.split(), *flags.split(), inputs, f"-I{first.project}/include", *sources, "-o", image
    )
    machine = "qemu-system-riscv64 -M virt -bios none -nographic -icount shift=0"
    loader = f"loader,file={first.weights},addr=0x81000000,force-raw=on"
    printed = output_of(
        *machine.split(), "-kernel", image, "-device", loader, stdin=subprocess.DEVNULL
    )
    *figures, y = printed.split()
    *statuses, interrupts, wrong_registers, stack_overran = (int(each, 16) for each in figures)
    assert (statuses, wrong_registers, stack_overran) == ([0, 1, 0], 0, 0)
    assert interrupts > 1000
    assert bytes.fromhex(y) == first.expected.tobytes()


@pytest.mark.parametrize(
    ("name", "cc"), [("first", ZIG), ("first", GCC), ("second", ZIG)], ids=["zig", "gcc", "vectors"]
)
def test_the_archive_has_only_prefixed_code_and_constants(archive, name, cc):
    needs(GCC)
    path = archive(name, cc)

    def shown(tool, *options):
        return output_of(GCC.replace("gcc", tool), *options, path)

    symbols = re.findall(r"(?m)^(\S+) (\w)\b", shown("nm", "--extern-only", "--portability"))
    defined = {symbol for symbol, kind in symbols if kind != "U"}
    assert f"{name}_forward" in defined
    assert [symbol for symbol in defined if not symbol.startswith(f"{name}_")] == []
    assert {symbol for symbol, _ in symbols} - defined <= {"memcpy", "memmove", "memset"}

    sections = re.findall(
        r"\] (\S+) +\w+ +\w{16} \w+ (\w+) \w\w +(\w*A\w*)", shown("readelf", "-SW")
    )
    assert {flags for _, size, flags in sections if int(size, 16)} <= {"A", "AM", "AMS", "AX"}
    assert any(flags == "AX" for *_, flags in sections)
    assert not re.search(r"R_RISCV_(64|HI20|GOT_HI20|TPREL\w*)\b", shown("readelf", "-rW"))
    assert not re.findall(
        r"(?m)^.*\t.*\b(?:gp|tp|ecall|[msu]ret|wfi|csr[wsc]i?)\b.*", shown("objdump", "-d")
    )


def test_make_run_runs_the_example(library, archive):
    first, second = map(library, FLAGS)
    for name, array in (("ids", IDS), ("x", X)):
        array.tofile(first.project / name)
    printed = f"out_y: FNV-1a {fnv_1a(first.expected.tobytes()):08x}\n"
    assert make_run(first.project, GCC, "INPUT_0=ids", "INPUT_1=x") == (0, printed)

    needs("qemu-riscv64")
    zeros = tvm_qwen.run(second.package, fill_mode="zeros").outputs["y"]
    assert make_run(second.project, ZIG) == (0, f"out_y: FNV-1a {fnv_1a(zeros.tobytes()):08x}\n")


def test_a_cmake_project_in_cpp_links_it(library, tmp_path):
    needs("cmake", GCC, gxx := GCC.replace("gcc", "g++"))
    (tmp_path / "main.cpp").write_text(
        '#include "first.h"\n'
        "int size() { return first_query().weights.size + *first_describe(FIRST_OK); }\n"
    )
    (tmp_path / "CMakeLists.txt").write_text(f"""
        cmake_minimum_required(VERSION 3.19)
        project(theirs C CXX)
        add_subdirectory({library("first").project} first)
        add_executable(theirs main.cpp)
        target_compile_options(theirs PRIVATE -ffreestanding -Wall -Wextra -Wpedantic -Werror)
        target_link_options(theirs PRIVATE -nostdlib -Wl,--gc-sections,--entry=_Z4sizev)
        target_link_libraries(theirs PRIVATE first)
    """)
    settings = {
        "SYSTEM_NAME": "Generic",
        "TRY_COMPILE_TARGET_TYPE": "STATIC_LIBRARY",
        "C_COMPILER": GCC,
        "CXX_COMPILER": gxx,
    }
    output_of(
        "cmake", "-B", "build", *(f"-DCMAKE_{k}={v}" for k, v in settings.items()), cwd=tmp_path
    )
    output_of("cmake", "--build", "build", cwd=tmp_path)
    assert "T first_query" in output_of(GCC.replace("gcc", "nm"), tmp_path / "build/theirs")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--app", "library", "--prefix", "my-model"), "cannot begin a name in C"),
        (("--app", "library", "--prefix", "tq"), "choose another"),
        (("--prefix", "mine"), "add --app library"),
        (("--app", "library", "--kernel", "add_0"), "different projects"),
    ],
)
def test_bad_flags_are_refused(cli, tiny, tmp_path, flags, words):
    assert cli("export", tiny, "-o", tmp_path / "project", *flags).refused(words)
    assert not (tmp_path / "project").exists()


@pytest.mark.parametrize("bits", [16, 32])
def test_the_plain_stand_in_of_a_paged_tile_reads_each_block(tmp_path, bits):
    needs("gcc")
    shape = PagedShape(Packing.usual(FIXED), 3, 4, 6, lines=5, rhs_bits=bits)
    (tmp_path / "tile.c").write_text("#include <stdint.h>\n" + PLAIN_PAGED_TILE.source(shape))
    output_of("gcc", "-shared", "-fPIC", "tile.c", "-o", "tile.so", cwd=tmp_path)
    draw, order = np.random.default_rng(0).integers, np.array([2, 0])
    lhs = draw(-(2**28), 2**28, (10, 3, 2), np.int32)
    rhs = draw(-(2**15), 2**15, (3, 5, 6, 2), f"int{bits}")
    sums, starts = np.ones((3, 4), np.int64), order * rhs[0].size
    pointers = (ctypes.c_void_p(each.ctypes.data) for each in (sums, lhs, rhs, starts))
    ctypes.CDLL(tmp_path / "tile.so")[shape.name](*pointers, ctypes.c_int64(10))
    lines = rhs[order].reshape(10, 6, 2)[:, :4]
    np.testing.assert_array_equal(sums, 1 + np.einsum("lik,ljk->ij", lhs, lines, dtype=np.int64))


def test_the_globals_of_a_boards_tile_are_found():
    source = """
        #define HIDDEN(x) int x(void) { return 0; }
        /* int commented(void) {} */
        struct pair { int low, high; };
        typedef struct { int a; } thing;
        enum { ONE = 1 };
        extern const int elsewhere[];
        void declared(int);
        static int quiet(void) { return '}'; }
        const int32_t table[4] = {1, 2}, *last;
        __attribute__((noinline)) const char *
        helper(void (*then)(int)) { if (then) { return "};"; } }
        void tile(void) {}
    """
    assert global_symbols("tile.c", source) == {"table", "last", "helper", "tile"}
    assert global_symbols("tile.S", ".globl one, two\n.weak three\nlocal:") == {
        "one",
        "two",
        "three",
    }
