"""How long work reports itself, without knowing who is watching."""

from typing import Protocol


class Progress(Protocol):
    """Receives the progress of one command."""

    def advance(self, stage: str, done: int, total: int, detail: str = "") -> None:
        """`done` of the `total` steps of `stage` are finished."""

    def note(self, message: str) -> None:
        """Something that the user should know, though the work goes on."""


class Silent:
    """The `Progress` of a caller who wants none."""

    def advance(self, stage: str, done: int, total: int, detail: str = "") -> None:
        pass

    def note(self, message: str) -> None:
        pass


SILENT: Progress = Silent()
