"""Has TVM print a lowered kernel as plain C functions."""

import functools
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass

import tvm
import tvm_ffi
from tvm import ir, tirx

from tvm_qwen.compiler.codegen.c_expressions import tidy
from tvm_qwen.compiler.codegen.c_text import DECLARATION
from tvm_qwen.compiler.codegen.c_variables import Variables
from tvm_qwen.compiler.codegen.lowering import TARGET, over_pointers, to_flat
from tvm_qwen.compiler.codegen.rvv import with_vector_types
from tvm_qwen.compiler.codegen.vectorize import vectorize
from tvm_qwen.compiler.graph.kernel import c_call
from tvm_qwen.compiler.graph.shapes import Expr, int64
from tvm_qwen.schedules.walk import find
from tvm_qwen.system import resources

# What the text of any kernel relies on.
PRELUDE = """\
#include "tq_fixed.h"
#include "tq_vector.h"

#pragma GCC diagnostic ignored "-Wunused-variable"
#pragma GCC diagnostic ignored "-Wunused-but-set-variable"
/* A reduction sets its total in its first round. */
#pragma GCC diagnostic ignored "-Wuninitialized"

/* QEMU looks up every jump that leaves its page, so a task's loops should not straddle two. */
#define TASK static __attribute__((aligned(1024)))

/* Has the harts share loop_body(scope, task, ...), for each task from 0 to tasks - 1. */
#define PARALLEL(loop, tasks, ...) \\
  tq_launch(scope, 0, loop##_task, &(struct loop##_operands){__VA_ARGS__}, tasks)
/* The same, between the hooks of a board's own tile. */
#define PARALLEL_ON_TILE(tile, loop, tasks, ...) \\
  tq_launch(scope, &(struct tq_tile_hooks){tile##_setup, tile##_teardown}, loop##_task, \\
            &(struct loop##_operands){__VA_ARGS__}, tasks)
"""
_SCOPE = "struct tq_scope *scope"


@dataclass(frozen=True)
class KernelSource:
    """The C function `void name(scope, T *buffer, ..., int64_t rows)`, after what it needs."""

    prototype: str
    # The buffers' names in C.
    buffers: Sequence[str]
    text: str


def kernel_source(
    name: str,
    loops: tirx.PrimFunc,
    result: int,
    vlen: int | None = None,
    own_tile: str | None = None,
) -> KernelSource:
    """`loops` is from `lowering.to_loops`, and `result` is the index of its result's buffer.

    If it calls the board's `own_tile`, each hart does so between that tile's hooks.
    """
    variables = Variables(name)
    function = to_flat(variables.with_placeholders(loops))
    if vlen:
        function = variables.with_placeholders(vectorize(function, vlen), again=True)
    pointers = function.params[:-1]
    if own_tile and _calls_tile(_outlined(name, function)[0]):
        function = variables.with_placeholders(_as_one_task(function), again=True)
    function, parallel = _outlined(name, function)
    for outlined in parallel.values():
        variables.prefer(outlined.params[0], "task")
    printed = [_print(name, function), *(_print(f"{n}_body", f) for n, f in parallel.items())]
    named = variables.named(printed)

    buffers = [variables[pointer] for pointer in pointers]
    stored = {store.buffer for store in find(loops.body, tirx.BufferStore)}
    inputs = {
        buffer for buffer, var in zip(buffers, loops.params, strict=False) if var not in stored
    } - {buffers[result]}
    kernel, *bodies = (_with_const(text, inputs) for text in named)
    launch = f"PARALLEL_ON_TILE({own_tile}, " if own_tile else "PARALLEL("
    kernel = _with_scope(re.sub(rf"\b({name}\w*)_launch\(", rf"{launch}\1, ", kernel))
    parts = []
    for loop, body in zip(parallel, bodies, strict=True):
        parts += [f"static {_with_scope(body)}", _task(loop, body)]
    text = with_vector_types("\n".join([*parts, kernel]))
    return KernelSource(kernel.partition(" {\n")[0], buffers, text)


def _calls_tile(function: tirx.PrimFunc) -> bool:
    return any(each.value.startswith("tile_") for each in find(function.body, ir.StringImm))


def _as_one_task(function: tirx.PrimFunc) -> tirx.PrimFunc:
    """Only a launch calls a tile's hooks."""
    task = tirx.Var("task", "int64")
    loop = tirx.For(task, int64(0), int64(1), tirx.ForKind.PARALLEL, function.body)
    return function.with_body(loop)


def _outlined(name: str, function: tirx.PrimFunc) -> tuple[tirx.PrimFunc, dict[str, tirx.PrimFunc]]:
    """Makes a launch of each parallel loop that lies in no other, since tasks launch no tasks."""
    # The body of each loop, as a function of its counter and of what it uses from outside.
    outlined: dict[str, tirx.PrimFunc] = {}
    # The loops take the kernel's buffers in the order that it does.
    declared = [each.buffer for each in find(function.body, tirx.DeclBuffer)]
    rank = {var: n for n, var in enumerate(declared)}

    def launch(loop: tirx.For) -> tirx.Stmt:
        if loop.kind != tirx.ForKind.PARALLEL:
            return loop
        # With `rows` there is always at least one.
        used = dict.fromkeys([*tirx.analysis.undefined_vars(loop.body), function.params[-1]])
        used.pop(loop.loop_var, None)
        operands = sorted(used, key=lambda var: rank.get(var, len(rank)))
        label = f"{name}_loop{len(outlined) + 1}" if outlined else name
        outlined[label] = over_pointers([loop.loop_var, *operands], loop.body)
        arguments = (var.data if tirx.is_buffer_var(var) else var for var in operands)
        return tirx.Evaluate(tirx.call_extern("void", f"{label}_launch", loop.extent, *arguments))

    return tvm_ffi.structural_map(function, (tirx.For, launch), order="pre"), outlined


def _print(name: str, function: tirx.PrimFunc) -> str:
    body = tvm_ffi.structural_map(function.body, [(tirx.Min, _as_call), (tirx.Max, _as_call)])
    function = tirx.PrimFunc(function.params, body, ret_type=ir.PrimType("void"))
    module = tvm.IRModule({name: function.with_attr("global_symbol", name)})
    text = tvm.get_global_func("target.build.c")(module, TARGET).inspect_source()
    # Only the definition is wanted: the rest is TVM's own runtime, and guesses at prototypes.
    definition = re.search(rf"(?ms)^TVM_DLL (void {name}\([^;]*?\) \{{$.*?^\}}$)", text)
    assert definition, text
    return tidy(definition[1]) + "\n"


def _as_call(extreme: tirx.Min | tirx.Max) -> Expr:
    """TVM would print each operand of a loop's bound as a variable of its own."""
    if str(extreme.ty.dtype) != "int64":
        return extreme
    name = "tq_minimum_signed" if isinstance(extreme, tirx.Min) else "tq_maximum_signed"
    return c_call("int64", name, extreme.a, extreme.b)


def _with_const(function: str, inputs: Collection[str]) -> str:
    """TensorIR has no `const`."""
    head, brace, body = function.partition("{")
    head = DECLARATION.sub(lambda found: "const " * (found["name"] in inputs) + found[0], head)
    return head + brace + body


def _with_scope(function: str) -> str:
    """Gives it the scope that a fault leaves by, to pass to each function that may have one."""
    head, _, rest = function.partition("(")
    return f"{head}({_SCOPE}, " + _failing_call().sub(r"\g<0>scope, ", rest)


@functools.cache
def _failing_call() -> re.Pattern[str]:
    """The runtime's headers are the only list of such functions."""
    headers = (resources.folder("crt_runtime") / "include").rglob("*.h")
    text = "".join(header.read_text() for header in headers)
    names = re.findall(rf"(\w+)\(\s*{re.escape(_SCOPE)}", text)
    return re.compile(rf"\b(?:{'|'.join(sorted(names))})\(")


def _task(name: str, body: str) -> str:
    """The runtime hands a task one pointer, and this unpacks it for the function `body`."""
    _, *fields = body[body.index("(") + 1 : body.index(")")].split(", ")
    operands = (f"operands->{field.split()[-1]}" for field in fields)
    return f"""\
struct {name}_operands {{ {"; ".join(fields)}; }};

TASK void {name}_task({_SCOPE}, int64_t task, void *closure) {{
  const struct {name}_operands *operands = closure;
  {name}_body(scope, task, {", ".join(operands)});
}}
"""
