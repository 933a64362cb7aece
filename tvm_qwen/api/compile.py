"""The `compile` command."""

import os
from pathlib import Path
from typing import Unpack

from tvm_qwen.compiler.frontend.model import import_model
from tvm_qwen.compiler.frontend.source import resolve
from tvm_qwen.compiler.options import CompileFlags, CompileOptions
from tvm_qwen.compiler.pipeline import CompileResult, build, design
from tvm_qwen.package.staging import check_destination
from tvm_qwen.system.progress import SILENT, Progress
from tvm_qwen.target.board import load_board
from tvm_qwen.target.toolchain import Toolchain


def compile(  # noqa: A001
    model: str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    progress: Progress = SILENT,
    **flags: Unpack[CompileFlags],
) -> CompileResult:
    """Compiles `model` into the package `output`. `flags` are the fields of CompileOptions."""
    options = CompileOptions(**flags)
    check_destination(Path(output))
    toolchain = Toolchain(load_board(options.target), options.cc, options.mcpu)
    imported = import_model(resolve(os.fspath(model), progress), options, progress)
    return build(design(imported, options, progress=progress), Path(output), toolchain, progress)
