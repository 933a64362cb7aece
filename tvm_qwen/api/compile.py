"""The `compile` command, and `load`, which stops at the Relax module."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Unpack, cast

import tvm

from tvm_qwen.compiler.extensions import Extensions, Pass
from tvm_qwen.compiler.frontend.model import import_model
from tvm_qwen.compiler.frontend.relax.model import RelaxModel
from tvm_qwen.compiler.frontend.source import resolve, with_defaults
from tvm_qwen.compiler.options import IMPORT_FLAGS, CompileFlags, CompileOptions
from tvm_qwen.compiler.pipeline import CompileResult, build, design, read
from tvm_qwen.package.staging import check_destination
from tvm_qwen.schedules.rules import Rule
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.progress import SILENT, Progress


def compile(  # noqa: A001
    model: str | os.PathLike[str] | RelaxModel | tvm.IRModule,
    output: str | os.PathLike[str],
    *,
    passes: Sequence[Pass] = (),
    rules: Sequence[Rule] = (),
    progress: Progress = SILENT,
    **flags: Unpack[CompileFlags],
) -> CompileResult:
    """Compiles a MODEL, what `load` made of one, or a Relax module into the package `output`.

    `passes` and `rules` come before ours. `flags` are the fields of CompileOptions.
    """
    if isinstance(model, tvm.IRModule):
        model = RelaxModel(model)
    options = CompileOptions(
        **(
            _with_flags_of(model, flags)
            if isinstance(model, RelaxModel)
            else with_defaults(model, flags, progress)
        )
    )
    check_destination(Path(output))
    toolchain = options.resolve_toolchain()
    extensions = Extensions.of(options.plugins, passes, rules)
    imported = read(model, options, extensions, progress)
    plan = design(imported, options, extensions.rules, progress=progress)
    return build(plan, Path(output), toolchain, progress)


def _with_flags_of(model: RelaxModel, flags: CompileFlags) -> CompileFlags:
    given: dict[str, Any] = {**model.flags, **flags}
    for name in IMPORT_FLAGS:
        if given.get(name) != model.flags.get(name):
            raise InputError(
                f"{name} shapes a module, and this one is made already; give it to `load`"
            )
    return cast(CompileFlags, given)


def load(
    model: str | os.PathLike[str], *, progress: Progress = SILENT, **flags: Unpack[CompileFlags]
) -> RelaxModel:
    """A model as a Relax `.module` and its lazy `.weights`, for `compile` with these flags."""
    flags = with_defaults(model, flags, progress)
    options = CompileOptions(**flags)
    families = Extensions.of(options.plugins).families
    imported = import_model(
        resolve(os.fspath(model), progress, families), options, progress, families
    )
    return dataclasses.replace(imported.to_relax(), flags=flags)
