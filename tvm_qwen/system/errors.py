"""The failures that a user is expected to meet. Each carries one finished message."""


class TvmQwenError(Exception):
    """The guest or a tool failed."""

    exit_status = 1


class InputError(TvmQwenError):
    """A file, tensor, field or option that the user gave cannot be used."""

    exit_status = 2
