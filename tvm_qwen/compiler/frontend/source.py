"""Finds what a MODEL argument names: an ONNX or GGUF file, a checkpoint folder or a hub id."""

import contextlib
import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

from tvm_qwen.compiler.frontend.gguf.parts import is_gguf, is_named_gguf, parts_of
from tvm_qwen.system.errors import InputError, os_errors
from tvm_qwen.system.progress import SILENT, Progress

if TYPE_CHECKING:
    from tvm_qwen.compiler.options import CompileFlags
    from tvm_qwen.models.families import Families

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w./+-]*)?", re.ASCII)
MODEL_HELP = (
    "an .onnx or .gguf file, a checkpoint folder, or a hub id such as Qwen/Qwen3-0.6B or "
    "Qwen/Qwen3-0.6B-GGUF:Q8_0"
)


def resolve(
    model: str | Path,
    progress: Progress = SILENT,
    families: "Families" = (),
    *,
    with_weights: bool = True,
) -> Path:
    """The file or the checkpoint folder, downloaded if need be. A local path comes first."""
    if model == "":  # which Path would read as the current folder
        raise InputError(f"The model's name is empty. Give {MODEL_HELP}.")
    path = Path(model)
    with os_errors(f"Cannot read {path}"):
        if path.is_dir():
            return _model_in(path)
        exists = path.is_file()

    if exists and (_is_onnx(path) or is_gguf(path)):
        return path
    if exists and (path.suffix == ".safetensors" or path.name == "config.json"):
        raise InputError(f"{path} is one part of a checkpoint. Give its folder, {path.parent}.")
    if exists:
        raise InputError(f"{path} is not a model that can be read. Give {MODEL_HELP}.")
    if not _is_hub_id(str(model)):
        raise InputError(f"{model} does not exist. Give {MODEL_HELP}.")

    from tvm_qwen.compiler.frontend.hub import download

    return download(str(model), progress, families, with_weights=with_weights)


def is_checkpoint(model: Path) -> bool:
    """Whether what `resolve` gave is a language model's config and weights, and not a graph."""
    return model.is_dir() or is_gguf(model)


def with_defaults(
    model: str | os.PathLike[str], flags: "CompileFlags", progress: Progress = SILENT
) -> "CompileFlags":
    """Adds what a model sets for itself where the user did not: a quantised file's numerics."""
    if "numerics" in flags or not (path := _description(os.fspath(model), progress)):
        return flags
    numerics = _own_numerics(path)
    return flags | {"numerics": numerics} if numerics else flags


def _own_numerics(model: Path) -> str | None:
    if is_gguf(model):
        from tvm_qwen.compiler.frontend.gguf.files import GgufFiles

        return GgufFiles.open(model).default_numerics()
    if model.is_dir():
        from tvm_qwen.compiler.frontend.checkpoint.quantized import read_method

        # Opening the checkpoint says what is wrong, unless the hub has an ONNX file in its place.
        with contextlib.suppress(InputError):
            # It keeps integers of any width, and does not round to 4 bits what the file left alone.
            return "int8" if read_method(model / "config.json") else None
    return None


def _description(model: str, progress: Progress) -> Path | None:
    """As `resolve`, but of a checkpoint on the hub it fetches only config.json."""
    if os.path.exists(model):  # noqa: PTH110 (never raises)
        return resolve(model)
    if not _is_hub_id(model):
        return None

    from tvm_qwen.compiler.frontend.hub import download_description

    return download_description(model, progress)


def _is_hub_id(name: str) -> bool:
    """A name such as out/model.gguf is more likely that of a missing file."""
    is_file_name = ":" not in name and (_is_onnx(Path(name)) or is_named_gguf(Path(name)))
    return bool(_HUB_ID.fullmatch(name)) and not is_file_name


def _is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def _model_in(folder: Path) -> Path:
    files = sorted(folder.iterdir())
    graphs = [path for path in files if _is_onnx(path)]
    # A download that was given up may lie beside the model, under a name of its own.
    found = list(filter(is_named_gguf, files)) or filter(is_gguf, files)
    ggufs = sorted({parts_of(path)[0] for path in found})
    # Exporters put a config.json beside their file.
    if (graphs or ggufs) and not any(path.suffix == ".safetensors" for path in files):
        kind, models = ("ONNX", graphs) if graphs else ("GGUF", ggufs)
        if len(models) > 1:
            names = ", ".join(path.name for path in models)
            raise InputError(f"{folder} holds several {kind} files. Give one of them: {names}.")
        return models[0]
    if folder / "config.json" not in files:
        raise InputError(f"{folder} has no config.json. Give {MODEL_HELP}.")
    return folder
