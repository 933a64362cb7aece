"""The failures that a user is expected to meet. Each carries one finished message."""


class TvmQwenError(Exception):
    """The guest or a tool failed."""

    exit_status = 1


class InputError(TvmQwenError):
    """A file, tensor, field or option that the user gave cannot be used."""

    exit_status = 2


def last_line(error: BaseException) -> str:
    """What a library's exception says in the end. TVM's may begin with a page of source."""
    return str(error).strip().rpartition("\n")[2]
