"""The `export` command."""

import os
from functools import partial
from pathlib import Path
from typing import Annotated, Literal

from tvm_qwen.api.keywords import PackageArgument, SystemMessage, Think
from tvm_qwen.generation.engine import DEFAULT_SAMPLING
from tvm_qwen.generation.sampling import Sampling
from tvm_qwen.package.export import CompilerChoice, write_project
from tvm_qwen.package.library import check_has_core, check_prefix, write_library
from tvm_qwen.package.package import Package
from tvm_qwen.package.staging import check_vacant
from tvm_qwen.standalone.chat_app import chat_command, chat_files
from tvm_qwen.standalone.language_library import language_extension
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.options import Option, Range, check_options
from tvm_qwen.system.progress import SILENT, Progress

_kernel = partial(Option, group="one kernel, for a slow simulator")


def export(
    package: PackageArgument,
    output: Annotated[
        str | os.PathLike[str], Option("a new or empty folder", "DIR", flags=("-o", "--output"))
    ],
    *,
    app: Annotated[
        Literal["forward", "chat", "library"],
        Option("run the model once, chat with no host, or be called from your own program"),
    ] = "forward",
    prefix: Annotated[str, Option("a library's name, which begins its symbols", "NAME")] = "model",
    sampling: Sampling = DEFAULT_SAMPLING,
    system: SystemMessage = None,
    think: Think = True,
    kernel: Annotated[
        str | None, _kernel("test and time one of `inspect --kernels`", "NAME")
    ] = None,
    rows: Annotated[int | None, _kernel("cut its result to at most N rows", "N", Range(1))] = None,
    columns: Annotated[
        int | None, _kernel("and to N columns; for attention, cached tokens", "N", Range(1))
    ] = None,
    progress: Progress = SILENT,
) -> Path:
    """Writes a C project to a new or empty folder: an `app`, or one `kernel` as a test.

    `sampling`, `system` and `think` fix the settings of the chat app. A library takes the first two
    at run time.
    """
    check_options(export, locals())
    if app != "forward" and kernel is not None:
        raise InputError(f"--kernel and --app {app} are different projects; give one of them")
    if app != "library" and prefix != "model":
        raise InputError("--prefix names a library; add --app library")
    check_prefix(prefix)
    if app == "library" and (sampling, system) != (DEFAULT_SAMPLING, None):
        raise InputError(
            "a library takes --system and the sampling settings at run time; leave them out"
        )
    if app == "forward" and (sampling, system, think) != (DEFAULT_SAMPLING, None, True):
        raise InputError("--system, --no-think and the sampling flags set a chat; add --app chat")
    if kernel is None and (rows or columns):
        raise InputError(f"--{'rows' if rows else 'columns'} cuts a kernel; name one with --kernel")

    check_vacant(Path(output))
    opened = package if isinstance(package, Package) else Package.open(package)
    if left_out := CompilerChoice.of(opened.metadata).left_out:
        progress.note(
            f"The project is built without these options of --cc, since a package may not choose "
            f"programs or files for you: {' '.join(left_out)}. Give them to make as CFLAGS."
        )
    if app == "chat":
        files = chat_files(opened, sampling, system, think, progress)
        return write_project(opened, Path(output), files, command=chat_command(opened))
    if app == "library":
        check_has_core(opened)
        extension = language_extension(opened, prefix, think, progress)
        return write_library(opened, Path(output), prefix, extension)
    if kernel is None:
        return write_project(opened, Path(output), {})

    from tvm_qwen.validation.kernel_project import export_kernel

    return export_kernel(opened, Path(output), kernel, rows, columns, progress)
