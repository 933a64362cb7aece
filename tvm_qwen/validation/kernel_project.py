"""One of a package's kernels as a C project that tests and times it, for a slow simulator."""

import contextlib
import difflib
import re
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import xxhash

from tvm_qwen.compiler.codegen.definitions import Definitions
from tvm_qwen.compiler.codegen.lowering import to_loops
from tvm_qwen.compiler.codegen.sources import generate_sources
from tvm_qwen.compiler.codegen.tiles import kernel_stack_bytes
from tvm_qwen.compiler.graph.function import Function, Node
from tvm_qwen.compiler.graph.graph import shape_of
from tvm_qwen.compiler.graph.ops.attention import CachedAttention
from tvm_qwen.compiler.graph.ops.paged import BLOCK_TOKENS, CacheStore
from tvm_qwen.compiler.graph.ops.tiled import TiledMatMul
from tvm_qwen.compiler.graph.shapes import at_rows
from tvm_qwen.compiler.passes.call_list import CallList, flatten
from tvm_qwen.compiler.passes.context import Context
from tvm_qwen.kernels.definition import KernelDefinition
from tvm_qwen.kernels.isolation import as_entry, shrunk
from tvm_qwen.kernels.operands import seeded_values
from tvm_qwen.kernels.tensor_ir import UndefinedError
from tvm_qwen.measure.c_package import c_package
from tvm_qwen.measure.rebuilding import rebuilding
from tvm_qwen.package.export import render, write_project
from tvm_qwen.package.package import Package
from tvm_qwen.package.program import Call, Entry
from tvm_qwen.system.arrays import Array
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.progress import Progress
from tvm_qwen.system.text import shape_text, size_text
from tvm_qwen.target.board import PAGE_BYTES, Board
from tvm_qwen.target.target import Target
from tvm_qwen.target.toolchain import Toolchain

_CODE_BYTES = 512 * 1024
# Code reaches its data with 32-bit offsets, and QEMU's device tree lies 1 GiB into RAM.
_MAX_DATA_BYTES = 1000 * 2**20
_FLOATS = {"float32": "float", "float64": "double"}


@dataclass(frozen=True)
class _Test:
    """The kernel as it is exported, with its operands and what it must make of them."""

    calls: CallList
    rows: int
    operands: list[Array]
    expected: Array
    # For each element. None asks for every bit.
    tolerance: Array | None

    @property
    def files(self) -> dict[str, bytes]:
        arrays = {f"operand_{n}": operand for n, operand in enumerate(self.operands)}
        arrays["expected"] = self.expected
        if self.tolerance is not None:
            arrays["tolerance"] = self.tolerance
        return {f"data/{name}.bin": array.tobytes() for name, array in arrays.items()}


def export_kernel(
    package: Package,
    output: Path,
    name: str,
    rows: int | None,
    columns: int | None,
    progress: Progress,
) -> Path:
    """Compiles the kernel again from its definition, for one hart of the package's own target."""
    function = _function(package, name)
    if rows and rows < (whole := _tile_rows(function)):
        progress.note(f"{name} keeps {whole} rows, since fewer would not run the model's own tile")
        rows = whole
    with (
        rebuilding(package, harts=1) as (context, toolchain_for),
        tempfile.TemporaryDirectory(prefix="tvm-qwen-") as scratch,
    ):
        progress.advance("Computing the expected output", 0, 1)
        test = _smallest_test(name, function, context, rows, columns, progress)
        progress.advance("Computing the expected output", 1, 1)

        files = test.files
        data_bytes = sum(map(len, files.values())) + test.expected.nbytes
        if data_bytes > _MAX_DATA_BYTES:
            raise InputError(
                f"{name} has {size_text(data_bytes)} of data; shrink it with --rows and --columns"
            )
        toolchain = toolchain_for(_sized(context.target.board, data_bytes))
        program = _program(
            Path(scratch, "package"), name, test, context.target, toolchain, progress
        )
        files["main.c"] = _main(name, test, files).encode()
        write_project(program, output, files, count_instructions=True)
    progress.note(
        f"{name} gives {shape_text(test.expected.shape)}, with {size_text(data_bytes)} of data"
    )
    return output


def _function(package: Package, name: str) -> Function:
    entries = {call.kernel: entry for entry in package.program.entries for call in entry.calls}
    if name not in entries:
        near = difflib.get_close_matches(name, entries)
        hint = f"did you mean {' or '.join(near)}? " if near else ""
        raise InputError(
            f"--kernel {name}: {package.path} has no such kernel; {hint}"
            "`tvm-qwen inspect --kernels` lists them"
        )
    definition = Definitions.needed_by("--kernel", package).functions[name]
    return as_entry(definition, "kernel", entries[name].max_rows)


def _tile_rows(function: Function) -> int:
    """The fewest rows with which a MatMul calls the tile that the model's own rows begin with."""
    tiled = (node.operator for node in function.nodes.values())
    heights = (
        min(each.plan.tile_rows, at_rows((each.rows,), function.max_rows)[0])
        for each in tiled
        if isinstance(each, TiledMatMul)
    )
    return max(heights, default=1)


def _sized(board: Board, data_bytes: int) -> Board:
    """With an image of the size that is needed, so that the stack lies just after it."""
    if board.platform.is_hosted:
        return board
    image_bytes = _CODE_BYTES + -(-data_bytes // PAGE_BYTES) * PAGE_BYTES
    try:
        ram = msgspec.structs.replace(board.spec.ram, image_bytes=image_bytes)
    except ValueError as error:
        raise InputError(f"{board.name}: {error}; shrink it with --rows and --columns") from None
    return replace(board, spec=msgspec.structs.replace(board.spec, ram=ram))


def _smallest_test(
    name: str,
    function: Function,
    context: Context,
    rows: int | None,
    columns: int | None,
    progress: Progress,
) -> _Test:
    count = min(rows or function.max_rows, function.max_rows)
    tokens = min(max(columns or BLOCK_TOKENS, count), _cache_tokens(function))
    # By what each leaves whole.
    limits = {"": (rows, columns)}
    if rows and columns:
        limits |= {"columns": (rows, None), "rows": (None, columns)}
    for whole, sizes in limits.items() if rows or columns else ():
        with contextlib.suppress(ValueError, IndexError):
            test = _test(shrunk(function, *sizes, tokens), context, count, tokens)
            if whole:
                progress.note(f"{name} cannot shrink along its {whole}, so it keeps them")
            return test
    if rows or columns:
        progress.note(f"{name} cannot shrink, so it keeps its size")
    try:
        return _test(function, context, count, tokens)
    except UndefinedError as error:
        raise InputError(f"--kernel {name} has no expected output, since {error}") from None


def _cache_tokens(function: Function) -> int:
    """The most that one sequence can hold."""
    for node in function.nodes.values():
        match node:
            case Node(CacheStore(), [*_, table]) | Node(
                CachedAttention(), [_, _, _, _, _, table, *_]
            ):
                return int(shape_of(table)[1]) * BLOCK_TOKENS
    return function.max_rows


def _test(function: Function, context: Context, rows: int, tokens: int) -> _Test:
    calls = flatten([function], context)
    if len(calls.entries[0].calls) != 1:
        raise ValueError("it no longer fuses into one kernel")
    kernel = KernelDefinition(calls.kernels[0].definition, rows)
    values = seeded_values(kernel, max(tokens, rows))
    expected, slack = values[kernel.result], kernel.slack(values)
    is_rounded = expected.dtype.name in _FLOATS and slack.any()
    tolerance = slack.astype(expected.dtype) if is_rounded else None
    return _Test(calls, rows, [values[var] for var in kernel.buffers], expected, tolerance)


def _program(
    folder: Path, name: str, test: _Test, target: Target, toolchain: Toolchain, progress: Progress
) -> Package:
    """A package whose one entry calls the kernel on the buffers that main.c names."""
    (kernel,) = test.calls.kernels
    loops = to_loops(kernel.function)
    sources = generate_sources(test.calls, {kernel.name: loops}, [], target, progress)
    # This program is itself a check of a board's tile, and the one at boot is far longer.
    for unused in ("model.c", "model.h", "tile_checks.c"):
        sources.pop(unused, None)
    count = len(test.operands) + (not kernel.in_place)
    sources["buffers.h"] = f"extern void *tq_buffers[{count}];\n"
    sources["buffers.c"] = f"void *tq_buffers[{count}];\n"
    call = f"{kernel.name}(scope, {''.join(f'tq_buffers[{n}], ' for n in range(count))}rows);"
    entry = Entry("run_kernel", test.rows, (), (), (Call(kernel.name, name),))
    stack = kernel_stack_bytes(loops, kernel, target)
    return c_package(folder, toolchain, 1, [(entry, call)], sources, stack_bytes=stack)


def _main(name: str, test: _Test, files: dict[str, bytes]) -> str:
    digest = xxhash.xxh3_64()
    for content in files.values():
        digest.update(content)
    return render(
        "kernel_main.c",
        name=re.sub(r"\W", "_", name, flags=re.ASCII),
        digest=digest.hexdigest(),
        case=test,
        in_place=test.calls.kernels[0].in_place,
        element=_FLOATS.get(test.expected.dtype.name) or f"uint{8 * test.expected.itemsize}_t",
        is_float=test.expected.dtype.name in _FLOATS,
    )
