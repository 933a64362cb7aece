"""Finds what a MODEL argument names: an ONNX file, a checkpoint folder or a hub id."""

import re
from pathlib import Path

from tvm_qwen.system.errors import InputError, os_errors
from tvm_qwen.system.progress import SILENT, Progress

_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
_WHAT_A_MODEL_IS = "an .onnx file, a checkpoint folder, or a hub id such as Qwen/Qwen3-0.6B"


def resolve(model: str | Path, progress: Progress = SILENT) -> Path:
    """The .onnx file or the checkpoint folder, downloaded if need be. A local path comes first."""
    if model == "":  # which Path would read as the current folder
        raise InputError(f"The model's name is empty. Give {_WHAT_A_MODEL_IS}.")
    path = Path(model)
    with os_errors(f"Cannot read {path}"):
        if path.is_dir():
            return _model_in(path)
        exists = path.is_file()

    if exists and _is_onnx(path):
        return path
    if exists and (path.suffix == ".safetensors" or path.name == "config.json"):
        raise InputError(f"{path} is one part of a checkpoint. Give its folder, {path.parent}.")
    if exists:
        raise InputError(f"{path} is not a model that can be read. Give {_WHAT_A_MODEL_IS}.")
    if _is_onnx(path) or not _HUB_ID.fullmatch(str(model)):
        raise InputError(f"{model} does not exist. Give {_WHAT_A_MODEL_IS}.")

    from tvm_qwen.compiler.frontend.hub import download

    return download(str(model), progress)


def _is_onnx(path: Path) -> bool:
    return path.suffix.lower() == ".onnx"


def _model_in(folder: Path) -> Path:
    files = sorted(folder.iterdir())
    graphs = [path for path in files if _is_onnx(path)]
    # Exporters put a config.json beside their ONNX file.
    if graphs and not any(path.suffix == ".safetensors" for path in files):
        if len(graphs) > 1:
            names = ", ".join(path.name for path in graphs)
            raise InputError(f"{folder} holds several ONNX files. Give one of them: {names}.")
        return graphs[0]
    if folder / "config.json" not in files:
        raise InputError(f"{folder} has no config.json. Give {_WHAT_A_MODEL_IS}.")
    return folder
