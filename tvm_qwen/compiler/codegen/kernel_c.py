"""Lowers a scheduled kernel, and has TVM print it as plain C functions."""

import math
import re
from dataclasses import dataclass

import numpy as np
import tvm
import tvm_ffi
from tvm import ir, s_tir, tirx

from tvm_qwen.compiler.ir.shapes import Expr
from tvm_qwen.compiler.passes.kernels import Kernel

_TARGET = tvm.target.Target("c")
_TO_LOOPS = tvm.transform.Sequential(
    [
        tirx.transform.BindTarget(_TARGET),
        s_tir.transform.LowerInitBlock(),
        s_tir.transform.PlanAndUpdateBufferAllocationLocation(),
        s_tir.transform.ConvertBlocksToOpaque(),
        s_tir.transform.CompactBufferAllocation(),
        s_tir.transform.LowerMatchBuffer(),
        tirx.transform.StmtSimplify(),
        s_tir.transform.LowerOpaqueBlock(),
    ]
)
_TO_FLAT = tvm.transform.Sequential(
    [
        tirx.transform.FlattenBuffer(),
        tirx.transform.StmtSimplify(),
        tirx.transform.RemoveNoOp(),
        tirx.transform.LowerIntrin(),
    ]
)


@dataclass(frozen=True)
class KernelSource:
    """The C function `void name(void *buffer, ..., int64_t rows)`, and what it needs."""

    prototype: str
    text: str
    stack_bytes: int


def kernel_source(kernel: Kernel) -> KernelSource:
    function = _run(_TO_FLAT, _with_pointers(_run(_TO_LOOPS, kernel.function)))
    *pointers, rows = function.params
    names = [pointer.name for pointer in pointers]
    prototype = f"void {kernel.name}({''.join(f'void *{n}, ' for n in names)}int64_t rows)"

    *declarations, last = tirx.stmt_list(function.body)
    is_parallel = (
        isinstance(last, tirx.For)
        and last.kind == tirx.ForKind.PARALLEL
        and all(isinstance(each, tirx.DeclBuffer) for each in declarations)
    )
    if is_parallel:
        task = tirx.Var("task", "int64")
        body = tvm_ffi.structural_map(
            last.body, (tirx.Var, lambda var: task if var.same_as(last.loop_var) else var)
        )
        parts = [
            _print(f"{kernel.name}_body", [task, *function.params], [*declarations, body]),
            _print(f"{kernel.name}_tasks", [rows], [tirx.Return(last.extent)], "int64"),
            _launcher(kernel.name, prototype, names),
        ]
    else:
        call = f"{kernel.name}_body({', '.join([*names, 'rows'])})"
        parts = [
            _print(f"{kernel.name}_body", function.params, [function.body]),
            f"{prototype} {{ {call}; }}\n",
        ]
    return KernelSource(prototype, "\n".join(parts), _stack_bytes(function))


def _run(passes: Expr, function: Expr) -> Expr:
    return passes(tvm.IRModule({"main": function}))["main"]


def _with_pointers(function: Expr) -> Expr:
    """Takes buffers as bare pointers. `tirx.build` would give TVM's packed calling convention."""
    *buffers, rows = function.params
    pointers = [
        tirx.Var(f"{each.name}_data", tirx.buffer_data_pointer_type(each)) for each in buffers
    ]
    declarations = [
        tirx.DeclBuffer(buffer, data=pointer)
        for buffer, pointer in zip(buffers, pointers, strict=True)
    ]
    body = tirx.stmt_seq(*declarations, function.body)
    return tirx.PrimFunc([*pointers, rows], body, attrs=function.attrs)


def _print(name: str, parameters: list[Expr], body: list[Expr], result: str = "void") -> str:
    function = tirx.PrimFunc(parameters, tirx.stmt_seq(*body), ret_type=ir.PrimType(result))
    module = tvm.IRModule({name: function.with_attr("global_symbol", name)})
    text = tvm.get_global_func("target.build.c")(module, _TARGET).inspect_source()
    # Only the definition is wanted: the rest is TVM's own runtime, and guesses at prototypes.
    definition = re.search(rf"(?ms)^TVM_DLL (\w+ {name}\([^;]*?\) \{{$.*?^\}}$)", text)
    assert definition, text
    return "static " + re.sub(r"\(int64_t\)(\d+)\b", r"\1L", definition[1]) + "\n"


def _launcher(name: str, prototype: str, buffers: list[str]) -> str:
    unpacked = "".join(f"call->buffers[{n}], " for n in range(len(buffers)))
    return f"""\
static void {name}_task(int64_t task, void *closure) {{
  const struct kernel_call *call = closure;
  {name}_body(task, {unpacked}call->rows);
}}

{prototype} {{
  struct kernel_call call = {{(void *[]){{{", ".join(buffers)}}}, rows}};
  TVMBackendParallelLaunch({name}_task, &call, {name}_tasks(rows));
}}
"""


def _stack_bytes(function: Expr) -> int:
    sizes = []

    def measure(allocation: Expr) -> None:
        buffer = allocation.buffer
        itemsize = np.dtype(str(buffer.dtype)).itemsize
        sizes.append(math.prod(int(extent) for extent in buffer.shape) * itemsize)

    tvm_ffi.structural_walk(function.body, (tirx.AllocBuffer, measure))
    return sum(sizes)
