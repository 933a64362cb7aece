"""What a cached package is found by, and whether that still held when it had been compiled."""

import importlib.metadata
import os
import stat
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import xxhash

from tvm_qwen.compiler.frontend.hashes import content_hash, model_files, stamp, tree_files
from tvm_qwen.compiler.options import CompileOptions
from tvm_qwen.system import resources
from tvm_qwen.system.errors import InputError, reading
from tvm_qwen.system.progress import Progress
from tvm_qwen.target.board import load_board


@dataclass(frozen=True)
class CacheKey:
    """All that a compile reads, at one moment."""

    name: str
    # Each file's stamp and hash. Folders have a stamp too, which shows a file that came and went.
    states: Mapping[Path, object]

    @classmethod
    def of(cls, model: Path, options: CompileOptions, progress: Progress) -> Self:
        board = load_board(options.target)
        records = Path(options.tuning_records or "")
        texts = _calibration_files(options)
        groups = (
            model_files(model),
            board.files() | {"board.toml": board.folder / "board.toml"},
            {"records": records} if os.path.isfile(records) else {},  # noqa: PTH113 (never raises)
            {str(n): path for n, path in enumerate(options.plugins) if path.is_file()},
            texts,
            # Our own files stand for our version, since a checkout changes under one number.
            tree_files(resources.ROOT),
        )
        files = {
            path: (stamp(path), content_hash(path, progress))
            for group in groups
            for path in group.values()
        }
        of_model, *others = ({name: files[path][1] for name, path in g.items()} for g in groups)
        compiler = {}
        if options.cc:
            compiler[Path(options.cc)] = options.resolve_toolchain().version
        parts = (
            of_model if model.is_dir() else list(of_model.values()),
            others,
            options.to_json(),
            compiler,
            [importlib.metadata.version(name) for name in ("apache-tvm", "ziglang", "numpy")],
        )
        folders = {
            folder: stamp(folder)
            for folder in (model, board.folder, board.folder / "tiles")
            if folder.is_dir()
        }
        watched = {
            p: state for p, state in files.items() if p in texts.values() or not _may_be_log(p)
        }
        return cls(
            xxhash.xxh3_128_hexdigest(repr(parts).encode(errors="backslashreplace")),
            {**watched, **folders, **compiler},
        )

    def first_change(self, later: Self) -> Path | None:
        paths = sorted({**self.states, **later.states}, key=os.path.isdir)  # a file says more
        return next((p for p in paths if self.states.get(p) != later.states.get(p)), None)


def _calibration_files(options: CompileOptions) -> dict[str, Path]:
    if options.calibration is None:
        return {}
    path = Path(options.calibration)
    with reading(path):
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError(f"--calibration {path}: give a regular file, which can be read twice")
    return {"calibration": path}


def _may_be_log(path: Path) -> bool:
    """A text file that no compile reads may grow meanwhile, as with `2> log.txt`."""
    if path.suffix != ".txt":
        return False

    from tvm_qwen.compiler.frontend.checkpoint.checkpoint import OPTIONAL_FILES

    return path.name not in OPTIONAL_FILES
