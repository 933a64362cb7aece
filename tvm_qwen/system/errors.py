"""The failures that a user is expected to meet. Each carries one finished message."""

import contextlib
from collections.abc import Iterator


class TvmQwenError(Exception):
    """The guest or a tool failed."""

    exit_status = 1


class InputError(TvmQwenError):
    """A file, tensor, field or option that the user gave cannot be used."""

    exit_status = 2


def last_line(error: BaseException) -> str:
    """What a library's exception says in the end. TVM's may begin with a page of source."""
    return str(error).strip().rpartition("\n")[2]


@contextlib.contextmanager
def os_errors(failure: str, kind: type[TvmQwenError] = InputError) -> Iterator[None]:
    """Reports an OSError as `failure` and the system's reason."""
    try:
        yield
    except OSError as error:
        raise kind(f"{failure}: {error.strerror or error}") from None


@contextlib.contextmanager
def reading(path: object) -> Iterator[None]:
    """Names the very file that could not be read, which may lie below `path`."""
    try:
        yield
    except OSError as error:
        raise InputError(f"cannot read {error.filename or path}: {error.strerror}") from None
