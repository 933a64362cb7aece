"""Reads parsed JSON or TOML into typed values, trusting nothing about it."""

from typing import Annotated, TypeVar

import msgspec

from tvm_qwen.system.escaping import one_line

T = TypeVar("T")
Natural = Annotated[int, msgspec.Meta(ge=0, le=2**63 - 1)]


class Table(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Refuses a misspelt field, which a dataclass would pass over."""


class SchemaError(ValueError):
    """A field is missing, unknown, of the wrong type or out of range."""


def require(condition: object, message: str) -> None:
    """For the checks of a `__post_init__`."""
    if not condition:
        raise SchemaError(message)


def decode(cls: type[T], value: object) -> T:
    try:
        return msgspec.convert(value, cls)
    except ValueError as error:
        raise SchemaError(one_line(error)) from None
