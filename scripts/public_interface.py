"""What a user's script can lean on: JSON keys, flags and parameters, in forms that compare."""

import inspect
import json
import re
import sys
from collections.abc import Iterator

import tvm_qwen
from tvm_qwen.generation.engine import Engine

_KINDS = {
    bool: "boolean",
    int: "number",
    float: "number",
    str: "text",
    list: "list",
    dict: "object",
}


def json_keys(value: object, path: str = "") -> Iterator[str]:
    """Each key as `.outputs[].name`, and also as `.outputs[].name: text` unless it is null."""
    yield path
    if value is not None:
        yield f"{path}: {_KINDS[type(value)]}"
    if isinstance(value, dict):
        for key, member in value.items():
            yield from json_keys(member, f"{path}.{key}")
    elif isinstance(value, list):
        for member in value:
            yield from json_keys(member, f"{path}[]")


def flags(help_text: str) -> set[str]:
    return set(re.findall(r"(?:^  |, )(--?[a-z][\w-]*)", help_text, re.MULTILINE))


def parameters() -> Iterator[str]:
    """Of all that is public: each by its name, and by its place if it has one."""
    public = {name: getattr(tvm_qwen, name) for name in tvm_qwen.__all__} | {"Engine": Engine}
    yield from public
    yield from (f"CompileFlags[{key}]" for key in tvm_qwen.CompileFlags.__annotations__)
    for name, function in public.items():
        if inspect.isfunction(function) or name in ("Engine", "Sampling"):
            for place, parameter in enumerate(inspect.signature(function).parameters.values()):
                if parameter.kind == parameter.POSITIONAL_OR_KEYWORD:
                    yield f"{name}({parameter.name} at {place})"
                if parameter.kind != parameter.VAR_KEYWORD:
                    yield f"{name}({parameter.name}=)"


if __name__ == "__main__":
    json.dump(sorted(parameters()), sys.stdout)
