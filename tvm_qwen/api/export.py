"""The `export` command."""

import os
from pathlib import Path

from tvm_qwen.package import export as projects
from tvm_qwen.package.package import Package
from tvm_qwen.package.staging import check_vacant
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.progress import SILENT, Progress


def export(
    package: Package | str | os.PathLike[str],
    output: str | os.PathLike[str],
    *,
    kernel: str | None = None,
    rows: int | None = None,
    columns: int | None = None,
    progress: Progress = SILENT,
) -> Path:
    """Writes a C project to a new or empty folder: of the model, or of one `kernel` as a test."""
    for flag, size in {"--rows": rows, "--columns": columns}.items():
        if size is not None and kernel is None:
            raise InputError(f"{flag} cuts a kernel; name one with --kernel")
        if size is not None and size < 1:
            raise InputError(f"{flag} {size}: give a number from 1 up")
    if kernel is None:
        return projects.export(package, output)

    check_vacant(Path(output))
    opened = package if isinstance(package, Package) else Package.open(package)

    from tvm_qwen.validation.kernel_project import export_kernel

    return export_kernel(opened, Path(output), kernel, rows, columns, progress)
