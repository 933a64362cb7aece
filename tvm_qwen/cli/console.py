"""Where a command's text goes: results to standard output, all else to standard error."""

import contextlib
import io
import os
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, Self, TextIO

from tvm_qwen.cli.meters import Bars, Lines, Meter
from tvm_qwen.system.errors import TvmQwenError
from tvm_qwen.system.escaping import harmless, one_line
from tvm_qwen.system.text import aligned, strict_json


class Console:
    """Prints results, and is the command's `Progress`. No text through it can drive a terminal."""

    def __init__(self) -> None:
        for stream in (sys.stdout, sys.stderr):
            if isinstance(stream, io.TextIOWrapper):
                stream.reconfigure(errors="backslashreplace")
        is_live = sys.stderr and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._meter: Meter = Bars() if is_live else Lines(_tell)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.clear()

    def print(self, text: str = "", end: str = "\n") -> None:
        """Writes a result, and flushes it."""
        self.clear()
        try:
            print(harmless(text), end=end, flush=True)
        except OSError as error:
            _abandon(sys.stdout)
            if isinstance(error, BrokenPipeError):
                raise
            raise TvmQwenError(f"cannot write to standard output: {error.strerror}") from None

    def json(self, result: Mapping[str, Any]) -> None:
        """Writes one object on one line."""
        self.print(strict_json(result))

    def table(self, rows: Iterable[Sequence[object]], header: Sequence[str] = ()) -> None:
        """Writes rows in aligned columns."""
        self.print(aligned(rows, header))

    def advance(self, stage: str, done: int, total: int, detail: str = "") -> None:
        self._meter.advance(stage, done, total, one_line(detail))

    def note(self, message: str) -> None:
        self.clear()
        _tell(harmless(message))

    def clear(self) -> None:
        """Takes progress off the screen, as before asking for input. It returns with more news."""
        self._meter.clear()


def _tell(line: str) -> None:
    """A message that cannot be delivered is no reason to stop the work."""
    try:
        if sys.stderr:
            print(line, file=sys.stderr, flush=True)
    except OSError:
        _abandon(sys.stderr)


def _abandon(stream: TextIO) -> None:
    """Keeps Python from failing on the same buffered text again as it exits."""
    with contextlib.suppress(OSError), open(os.devnull, "wb") as nowhere:  # noqa: PTH123
        os.dup2(nowhere.fileno(), stream.fileno())
