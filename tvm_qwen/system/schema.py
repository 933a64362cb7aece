"""Reads parsed JSON or TOML into dataclasses, trusting nothing about it."""

import dataclasses
import functools
import types
import typing
from collections.abc import Mapping
from typing import Any, Literal, TypeVar

T = TypeVar("T")

_KINDS = {
    int: "a whole number",
    str: "text",
    bool: "true or false",
    list: "a list",
    dict: "a table",
}


class SchemaError(ValueError):
    """A field is missing, unknown, of the wrong type or out of range."""


def require(condition: object, message: str) -> None:
    """For the checks of a dataclass's `__post_init__`."""
    if not condition:
        raise SchemaError(message)


def decode(cls: type[T], value: object) -> T:
    """The inverse of `dataclasses.asdict`. Every integer must fit 63 bits, unsigned."""
    return typing.cast(T, _decode(cls, value, ""))


def _decode(hint: Any, value: Any, where: str) -> Any:
    if hint in _KINDS:
        _expect(hint, value, where)
        if hint is int and not 0 <= value < 2**63:
            raise SchemaError(f"{where} is out of range")
        return value
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin is Literal:
        require(value in arguments, f"{where} must be one of {', '.join(arguments)}")
        return value
    if origin in (types.UnionType, typing.Union):
        return None if value is None else _decode(arguments[0], value, where)
    if origin is tuple:
        _expect(list, value, where)
        return tuple(_decode(arguments[0], item, f"{where}[{i}]") for i, item in enumerate(value))
    if origin is Mapping:
        _expect(dict, value, where)
        return {
            key: _decode(arguments[1], item, f"{where}[{key!r}]") for key, item in value.items()
        }
    return value if hint is Any else _decode_fields(hint, value, where)


def _decode_fields(cls: Any, table: Any, where: str) -> Any:
    _expect(dict, table, where or "the top level")
    prefix = f"{where}." if where else ""
    hints, required = _fields(cls)
    if unknown := table.keys() - hints.keys():
        raise SchemaError(f"{prefix + min(unknown)!r} is not a known field")
    if missing := required - table.keys():
        raise SchemaError(f"{prefix}{min(missing)} is missing")
    return cls(**{name: _decode(hints[name], item, prefix + name) for name, item in table.items()})


@functools.cache
def _fields(cls: Any) -> tuple[dict[str, Any], set[str]]:
    required = {f.name for f in dataclasses.fields(cls) if f.default is dataclasses.MISSING}
    return typing.get_type_hints(cls), required


def _expect(kind: type, value: object, where: str) -> None:
    if type(value) is not kind:
        raise SchemaError(f"{where} must be {_KINDS[kind]}")
