"""Tuning records: lines of JSON that are only ever appended. docs/tuning.md has the format."""

import codecs
import contextlib
import fcntl
import json
import math
import os
import typing
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, Literal

from tvm_qwen.compiler.options import MAX_TILE
from tvm_qwen.schedules.choices import MatmulPlan, MatmulShape, Numerics, RowPlan, RowShape
from tvm_qwen.system.errors import InputError, TvmQwenError
from tvm_qwen.system.progress import Progress
from tvm_qwen.system.schema import SchemaError, require
from tvm_qwen.system.whole_file import is_descriptor, whole_file

FORMAT = "tvm-qwen tuning record"
FORMAT_VERSION = 1

Kind = Literal["trial", "best"]

_OPENING = json.dumps({"format": FORMAT})[:-1].encode()
_MAX_FILE_BYTES = 256 << 20
_MAX_NOTES = 5
_LIMITS = {
    "tile_rows": MAX_TILE,
    "tile_columns": 2 * MAX_TILE,
    "panel": 256,
    "row_block": 1 << 20,
    "column_block": 1 << 20,
    "rows_per_task": 1 << 20,
}


@dataclass(frozen=True)
class Record:
    """Plans for kernels that are tuned together, and how they did beside the default plans."""

    kind: Kind
    isa: str
    shapes: tuple[Any, ...]
    plans: tuple[Any, ...]
    # For each kernel: its seconds at real size, and their ratio to the default plan's.
    seconds: tuple[float, ...]
    ratios: tuple[float, ...]
    # Why the plans were rejected, in which case there are no times.
    error: str | None
    # The QEMU, compiler, host and harts that measured them.
    measured_on: Mapping[str, str]

    @property
    def ratio(self) -> float:
        """What the search minimises. Prefill and decode count alike, whatever their rows."""
        return sum(self.ratios) / len(self.ratios) if self.error is None else math.inf

    def encode(self) -> bytes:
        kernels = []
        for n, (shape, plan) in enumerate(zip(self.shapes, self.plans, strict=True)):
            kernels.append({"shape": shape._asdict(), "plan": plan._asdict()})
            del kernels[-1]["plan"]["recorded"]
            if self.error is None:
                kernels[-1] |= {"seconds": _short(self.seconds[n]), "ratio": _short(self.ratios[n])}
        head = {"format": FORMAT, "format_version": FORMAT_VERSION, "kind": self.kind}
        tail = {"error": self.error, "measured_on": dict(self.measured_on)}
        return json.dumps({**head, "isa": self.isa, "kernels": kernels, **tail}).encode() + b"\n"


def _short(value: float) -> float:
    return float(f"{value:.4g}")


def read_records(path: Path, progress: Progress) -> list[Record]:
    """The records of a file, with a note for each line that cannot be used."""
    try:
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a file of tuning records")
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise InputError(f"{path} is too large to be a file of tuning records")
        content = path.read_bytes()
    except OSError as error:
        raise InputError(f"cannot read the tuning records {path}: {error.strerror}") from None
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InputError(f"{path} is in UTF-16; save it as UTF-8 to use it as tuning records")
    text = content.removeprefix(codecs.BOM_UTF8)
    if FORMAT.encode() not in text and not _OPENING.startswith(text.strip()):
        raise InputError(f"{path} holds no tuning records; `tvm-qwen tune -o` writes them")

    records, problems = [], []
    for number, line in enumerate(text.splitlines(), 1):
        try:
            if line.strip():
                records.append(_decode(line))
        except SchemaError as error:
            problems.append(f"{path}, line {number}: skipped, since {error}")
    for problem in problems[:_MAX_NOTES]:
        progress.note(problem)
    if len(problems) > _MAX_NOTES:
        progress.note(f"{path}: skipped {len(problems) - _MAX_NOTES} more lines")
    return records


def _decode(line: bytes) -> Record:
    try:
        table = json.loads(line)
    except (ValueError, RecursionError):
        raise SchemaError("it is cut short or is not JSON") from None
    require(isinstance(table, dict) and table.get("format") == FORMAT, f"it is no {FORMAT}")
    version = table.get("format_version")
    require(version == FORMAT_VERSION, f"its format version is not {FORMAT_VERSION}")
    kind, isa, kernels, error = map(table.get, ("kind", "isa", "kernels", "error"))
    require(kind in typing.get_args(Kind), "its kind is unknown")
    require(isinstance(isa, str), "it names no instruction set")
    require(error is None or isinstance(error, str), "its error is not text")
    require(isinstance(kernels, list) and kernels, "it has no kernels")
    require(all(isinstance(kernel, dict) for kernel in kernels), "a kernel is malformed")

    is_rows = isinstance(kernels[0].get("shape"), dict) and "operator" in kernels[0]["shape"]
    shape_type, plan_type = (RowShape, RowPlan) if is_rows else (MatmulShape, MatmulPlan)
    shapes = tuple(_fields(shape_type, kernel.get("shape"), "shape") for kernel in kernels)
    plans = tuple(_fields(plan_type, kernel.get("plan"), "plan") for kernel in kernels)
    if not is_rows:
        _check_layout(shapes, plans)
    timed = kernels if error is None else []
    seconds, ratios = (tuple(_time(k.get(name)) for k in timed) for name in ("seconds", "ratio"))
    tools = table.get("measured_on")
    require(isinstance(tools, dict), "it does not say what measured it")
    return Record(kind, isa, shapes, plans, seconds, ratios, error, tools)


def _fields(cls: Any, table: Any, what: str) -> Any:
    hints = {name: hint for name, hint in typing.get_type_hints(cls).items() if name != "recorded"}
    require(isinstance(table, dict), f"a kernel has no {what}")
    require(table.keys() == hints.keys(), f"a {what} must have just {', '.join(hints)}")
    for name, value in table.items():
        if hints[name] is int:
            limit = _LIMITS.get(name, 1 << 62)
            require(type(value) is int and 0 < value <= limit, f"{name} must be from 1 to {limit}")
        elif hints[name] == Numerics:
            require(value in typing.get_args(Numerics), "its numerics mode is unknown")
        else:
            require(type(value) is hints[name], f"{name} has the wrong type")
    return cls(**table)


def _check_layout(shapes: Sequence[MatmulShape], plans: Sequence[MatmulPlan]) -> None:
    require(len({plan.panel for plan in plans}) == 1, "one weight cannot have two panel widths")
    for shape, plan in zip(shapes, plans, strict=True):
        require(plan.panel % plan.tile_columns == 0, "its tile does not divide its panel")
        require(shape.numerics != "int8" or plan.tile_columns % 2 == 0, "int8 needs even tiles")


def _time(value: Any) -> float:
    require(type(value) in (int, float) and 0 < value < 1e12, "a time is missing or out of range")
    return float(value)


def append_records(path: Path, records: Iterable[Record]) -> None:
    """Adds whole lines or nothing, and returns once they are on the disk."""
    if is_descriptor(path):
        with whole_file(path) as stream:
            stream.writelines(record.encode() for record in records)
        return
    with _locked(path) as file:
        end = _mend_last_line(file)
        try:
            for record in records:
                data = memoryview(record.encode())
                while data:
                    data = data[file.write(data) :]
            os.fsync(file.fileno())
        except OSError:
            file.truncate(end)
            raise


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[BinaryIO]:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b", buffering=0)
    except OSError as error:
        raise InputError(f"cannot write {path}: {error.strerror}") from None
    try:
        with file:
            with contextlib.suppress(OSError):  # some network file systems have no locks
                fcntl.flock(file, fcntl.LOCK_EX)
            yield file
    except OSError as error:
        raise TvmQwenError(f"cannot write {path}: {error.strerror}") from None


def _mend_last_line(file: BinaryIO) -> int:
    """Drops a record that a crash tore, or ends a line that an editor left open."""
    size = file.seek(0, os.SEEK_END)
    file.seek(max(0, size - (1 << 16)))
    last = file.read().rpartition(b"\n")[2]
    if last:
        try:
            json.loads(last)
        except (ValueError, RecursionError):
            if _OPENING.startswith(last[: len(_OPENING)]):
                return file.truncate(size - len(last))
        size += file.write(b"\n")
    return size
