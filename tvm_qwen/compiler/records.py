"""Tuning records: lines of JSON that are only ever appended. docs/tuning.md has the format."""

import codecs
import contextlib
import functools
import json
import math
import os
import typing
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, BinaryIO, Literal

import filelock
import msgspec

from tvm_qwen.compiler.options import MAX_TILE, MAX_TILE_COLUMNS
from tvm_qwen.schedules.choices import MatmulPlan, MatmulShape, RowPlan, RowShape
from tvm_qwen.schedules.formats import FORMATS
from tvm_qwen.system.errors import InputError, TvmQwenError, os_errors
from tvm_qwen.system.progress import Progress
from tvm_qwen.system.schema import SchemaError, Table, decode, json_object, require
from tvm_qwen.system.whole_file import is_descriptor, whole_file

FORMAT = "tvm-qwen tuning record"
# Version 1 has no `vlen`: all its records are for scalar code.
FORMAT_VERSION = 2

Kind = Literal["trial", "best"]
_Time = Annotated[float, msgspec.Meta(gt=0, lt=1e12)]

_OPENING = json.dumps({"format": FORMAT})[:-1].encode()
_MAX_FILE_BYTES = 256 << 20
_MAX_NOTES = 5
_LIMITS = {
    "tile_rows": MAX_TILE,
    "tile_columns": MAX_TILE_COLUMNS,
    "panel": 4 * MAX_TILE_COLUMNS,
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
    # The vector length that they were compiled for. None is scalar code.
    vlen: int | None = None

    @property
    def ratio(self) -> float:
        """What the search minimises. Prefill and decode count alike, whatever their rows."""
        return sum(self.ratios) / len(self.ratios) if self.error is None else math.inf

    def encode(self) -> bytes:
        kernels = []
        for n, (shape, plan) in enumerate(zip(self.shapes, self.plans, strict=True)):
            kernels.append({"shape": shape._asdict(), "plan": plan._asdict()})
            del kernels[-1]["plan"]["recorded"]
            kernels[-1]["plan"].pop("depth_block", None)
            if self.error is None:
                kernels[-1] |= {"seconds": _short(self.seconds[n]), "ratio": _short(self.ratios[n])}
        head = {
            "format": FORMAT,
            "format_version": FORMAT_VERSION,
            "kind": self.kind,
        }
        tail = {"error": self.error, "measured_on": dict(self.measured_on)}
        target = {"isa": self.isa, "vlen": self.vlen}
        return json.dumps({**head, **target, "kernels": kernels, **tail}).encode() + b"\n"


class _Kernel(msgspec.Struct):
    shape: dict[str, Any]
    plan: dict[str, Any]
    seconds: _Time | None = None
    ratio: _Time | None = None


class _Line(msgspec.Struct):
    format: Literal["tvm-qwen tuning record"]
    format_version: Literal[1, 2]
    kind: Kind
    isa: str
    kernels: Annotated[list[_Kernel], msgspec.Meta(min_length=1)]
    measured_on: dict[str, Any]
    error: str | None = None
    vlen: Annotated[int, msgspec.Meta(gt=0, le=1 << 16)] | None = None


def _short(value: float) -> float:
    return float(f"{value:.4g}")


def read_records(path: Path, progress: Progress) -> list[Record]:
    """The records of a file, with a note for each line that cannot be used."""
    with os_errors(f"cannot read the tuning records {path}"):
        if path.exists() and not path.is_file():
            raise InputError(f"{path} is not a file of tuning records")
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise InputError(f"{path} is too large to be a file of tuning records")
        content = path.read_bytes()
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        raise InputError(f"{path} is in UTF-16; save it as UTF-8 to use it as tuning records")
    text = content.removeprefix(codecs.BOM_UTF8)
    if FORMAT.encode() not in text and not _OPENING.startswith(text.strip()):
        raise InputError(f"{path} holds no tuning records; `tvm-qwen tune -o` writes them")

    records, problems = [], []
    for number, line in enumerate(text.splitlines(), 1):
        try:
            if line.strip():
                records.append(_decode(decode(_Line, json_object(line))))
        except SchemaError as error:
            problems.append(f"{path}, line {number}: skipped, since {error}")
    for problem in problems[:_MAX_NOTES]:
        progress.note(problem)
    if len(problems) > _MAX_NOTES:
        progress.note(f"{path}: skipped {len(problems) - _MAX_NOTES} more lines")
    return records


def _decode(line: _Line) -> Record:
    is_rows = "operator" in line.kernels[0].shape
    shape_type, plan_type = (RowShape, RowPlan) if is_rows else (MatmulShape, MatmulPlan)
    shapes = tuple(_named_tuple(shape_type, kernel.shape) for kernel in line.kernels)
    plans = tuple(_named_tuple(plan_type, kernel.plan) for kernel in line.kernels)
    if not is_rows:
        _check_layout(shapes, plans)
    timed = line.kernels if line.error is None else []
    seconds = tuple(kernel.seconds for kernel in timed if kernel.seconds)
    ratios = tuple(kernel.ratio for kernel in timed if kernel.ratio)
    require(len(seconds) == len(ratios) == len(timed), "a kernel lacks its seconds or its ratio")
    require(line.format_version > 1 or line.vlen is None, "version 1 has no vlen")
    outcome = seconds, ratios, line.error, line.measured_on
    return Record(line.kind, line.isa, shapes, plans, *outcome, line.vlen)


def _named_tuple(cls: Any, table: dict[str, Any]) -> Any:
    return cls(**msgspec.structs.asdict(decode(_schema(cls), table)))


@functools.cache
def _schema(cls: type) -> type[msgspec.Struct]:
    """A shape's or a plan's fields, each required, and each number within its limit."""
    fields: list[Any] = []
    for name, hint in typing.get_type_hints(cls).items():
        count = Annotated[int, msgspec.Meta(ge=1, le=_LIMITS.get(name, 1 << 62))]
        if name not in ("recorded", "depth_block"):
            fields.append((name, count if hint is int else hint))
    return msgspec.defstruct(cls.__name__, fields, bases=(Table,))


def _check_layout(shapes: Sequence[MatmulShape], plans: Sequence[MatmulPlan]) -> None:
    require(len({plan.panel for plan in plans}) == 1, "one weight cannot have two panel widths")
    for shape, plan in zip(shapes, plans, strict=True):
        require(plan.panel % plan.tile_columns == 0, "its tile does not divide its panel")
        require(shape.numerics in FORMATS, "its numerics mode is unknown")


def append_records(path: Path, records: Iterable[Record]) -> None:
    """Adds whole lines or nothing, and returns once they are on the disk."""
    if is_descriptor(path):
        with whole_file(path) as stream:
            stream.writelines(record.encode() for record in records)
        return
    with os_errors(f"cannot write {path}"):
        path.parent.mkdir(parents=True, exist_ok=True)
        file = path.open("a+b", buffering=0)
    with os_errors(f"cannot write {path}", TvmQwenError), file:
        with contextlib.suppress(OSError):  # some network file systems have no locks
            filelock.lock_descriptor(file.fileno())
        end, data = _mend_last_line(file), b"".join(record.encode() for record in records)
        try:
            while data:
                data = data[file.write(data) :]
            os.fsync(file.fileno())
        except OSError:
            file.truncate(end)
            raise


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
