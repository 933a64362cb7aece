"""TensorIR that none of our operators would write is printed as C that builds and is right."""

import ctypes
import subprocess

import numpy as np
import pytest
from tvm import s_tir, te, tirx, topi
from tvm.script import tirx as T

from graphs import needs_gcc
from tvm_qwen.compiler.codegen.c_text import laid_out
from tvm_qwen.compiler.codegen.kernel_c import PRELUDE, kernel_source
from tvm_qwen.compiler.codegen.lowering import stack_bytes, to_loops
from tvm_qwen.system import resources
from tvm_qwen.system.errors import InputError

pytestmark = needs_gcc

X = np.arange(32, dtype=np.float32).reshape(4, 8) - 9

LAUNCH = """
int64_t launches;
void tq_launch(struct tq_scope *scope, const struct tq_tile_hooks *hooks, tq_kernel_task task,
               void *closure, int64_t count) {
  for (launches++; count-- > 0;) task(scope, count, closure);
}
"""


@pytest.fixture
def run(tmp_path):
    """Calls a kernel on arrays and `rows`, and gives the number of its parallel launches."""

    def run(function, *arrays, rows=1):
        text = kernel_source("kernel", to_loops(function), -1).text
        (tmp_path / "kernel.c").write_text(laid_out(PRELUDE + text + LAUNCH))
        include = resources.folder("crt_runtime") / "include"
        flags = ["-Wall", "-Werror", "-shared", "-fPIC", f"-I{include}"]
        subprocess.run(["gcc", *flags, "kernel.c", "-o", "kernel.so"], cwd=tmp_path, check=True)
        library = ctypes.CDLL(tmp_path / "kernel.so")
        library.kernel(
            None, *(ctypes.c_void_p(a.ctypes.data) for a in arrays), ctypes.c_int64(rows)
        )
        return ctypes.c_int64.in_dll(library, "launches").value

    return run


def test_parallel_loops_in_a_row_share_a_temporary(run):
    @T.prim_func(s_tir=True)
    def kernel(x: T.Buffer((4, 8), "float32"), out: T.Buffer((4, 8), "float32"), rows: T.int64):
        doubled = T.sblock_alloc_buffer((4, 8), "float32", scope="local")
        for i in T.parallel(4):
            for j in T.vectorized(8):
                with T.sblock("doubled"):
                    a, b = T.axis.remap("SS", [i, j])
                    doubled[a, b] = x[a, b] + x[a, b]
        for i in T.parallel(4):
            for j in T.unroll(8):
                with T.sblock("out"):
                    a, b = T.axis.remap("SS", [i, j])
                    out[a, b] = T.max(doubled[3 - a, b], x[a, b])

    out = np.zeros_like(X)
    assert run(kernel, X, out) == 2
    np.testing.assert_array_equal(out, np.maximum(2 * X[::-1], X))


def test_only_the_outermost_parallel_loop_launches_wherever_it_lies(run):
    @T.prim_func(s_tir=True)
    def kernel(x: T.Buffer((4, 8), "float32"), out: T.Buffer((4, 8), "float32"), rows: T.int64):
        for i in range(1, 4):
            for j in T.parallel(1, 4):
                for k in T.parallel(2):
                    out[i, j * 2 + k] = out[i - 1, j * 2 + k] + x[i, j * 2 + k]

    out, expected = np.zeros_like(X), np.zeros_like(X)
    expected[1:, 2:] = X[1:, 2:].cumsum(0)
    assert run(kernel, X, out) == 3
    np.testing.assert_array_equal(out, expected)


def test_a_branch_that_leaves_its_loops_keeps_both_sides_names_apart(run):
    @T.prim_func(s_tir=True)
    def kernel(x: T.Buffer((4, 8), "float32"), out: T.Buffer((4, 8), "float32"), rows: T.int64):
        for i, value in T.grid(4, 8):
            out[i, value] = T.if_then_else(value < 4, x[i, value], x[i, 0])
            if rows > 1:
                out[i, value] = out[i, value] + x[i, value]

    for rows in (1, 2):
        out = np.zeros_like(X)
        run(kernel, X, out, rows=rows)
        np.testing.assert_array_equal(out, np.where(np.arange(8) < 4, X, X[:, :1]) + (rows - 1) * X)


def test_any_name_will_do(run):
    names = ["float", "INT32_MAX", "x", "x", "X", "rows", "task", "closure", "operands", "tq_exp"]
    names += ["int64_t", "2 */ é", "", "linux", "i", "condval", "kernel_task", "tq_variable0x"]
    inputs = [te.placeholder((4, 8), "float32", name) for name in names]

    def element(i, j):
        total = sum((each[i, j] for each in inputs[1:]), inputs[0][i, j])
        return tirx.if_then_else(i < j, total, inputs[0][i, j])

    sch = s_tir.Schedule(with_rows([*inputs, te.compute((4, 8), element, "if")]))
    sch.parallel(sch.get_loops(sch.get_sblock("if"))[0])
    arrays, out = [X + n for n in range(len(names))], np.zeros_like(X)
    run(sch.mod["main"], *arrays, out)
    np.testing.assert_array_equal(out, np.where(np.arange(4)[:, None] < range(8), sum(arrays), X))


def with_rows(tensors):
    function = te.create_prim_func(tensors)
    return tirx.PrimFunc([*function.params, tirx.Var("rows", "int64")], function.body)


def test_one_of_tvms_own_operators(run):
    x = te.placeholder((1, 1, 4, 8), "float32", "A")
    pooled = topi.nn.pool2d(x, (3, 3), (1, 1), (1, 1), (1, 1, 1, 1), "max")
    out = np.zeros_like(X)
    run(with_rows([x, pooled]), X, out)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(X, 1, "edge"), (3, 3))
    np.testing.assert_array_equal(out, windows.max((2, 3)))


def test_a_temporary_of_many_rows_is_as_large_as_the_most(run):
    rows = tirx.Var("rows", "int64")
    x = te.placeholder((rows, 8), "float32", "x")
    doubled = te.compute(x.shape, lambda i, j: x[i, j] + x[i, j], "doubled")
    turned = te.compute(x.shape, lambda i, j: doubled[i, 7 - j], "out")
    kernel = te.create_prim_func([x, turned, rows])
    with pytest.raises(InputError, match="'doubled' has no bound"):
        to_loops(kernel)

    kernel, out = kernel.with_attr("max_rows", 5), np.zeros_like(X[:3])
    assert stack_bytes(to_loops(kernel)) == 5 * 8 * 4
    run(kernel, X, out, rows=3)
    np.testing.assert_array_equal(out, 2 * X[:3, ::-1])
