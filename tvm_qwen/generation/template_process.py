"""The program that renders one chat template: conversations in, and replies out, both as JSON.

A template is a stranger's program. Jinja's sandbox keeps it from our files, but one expression can
take hours or all memory, and only a process of its own can be stopped within one.
"""

import contextlib
import functools
import json
import resource
import sys
from collections.abc import Mapping
from datetime import datetime
from types import FrameType
from typing import Any, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MAX_STEPS = 500_000
MAX_CHARACTERS = 1 << 24
MAX_MEMORY_BYTES = 1 << 30
MAX_CPU_SECONDS = 5
_PROBE = "70582913"


class _StepCounter:
    """A trace function that counts the lines run of the Python that Jinja made of the template."""

    def __init__(self) -> None:
        self._steps = 0

    def __call__(self, frame: FrameType, event: str, argument: object) -> "_StepCounter | None":
        if frame.f_code.co_filename != "<template>":
            return None
        self._steps += 1
        if self._steps > MAX_STEPS:
            raise jinja2.TemplateError(f"it takes more than the limit of {MAX_STEPS:,} steps")
        return self


class _GenerationTag(jinja2.ext.Extension):
    """{% generation %} marks the assistant's words for training, and changes no text."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it)

    def parse(self, parser: jinja2.parser.Parser) -> list[jinja2.nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Unlike Jinja's own filter, this escapes nothing for HTML."""
    layout = {
        name: options[name] for name in ("indent", "separators", "sort_keys") if name in options
    }
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _strftime_now(pattern: str) -> str:
    return datetime.now().astimezone().strftime(pattern)


def _render(template: jinja2.Template, variables: Mapping[str, Any], in_parts: bool) -> str:
    messages = [
        message | {"content": [{"type": "text", "text": message["content"]}]}
        if in_parts
        else message
        for message in variables["messages"]
    ]
    sys.settrace(_StepCounter())
    return template.render(variables, messages=messages)


def _wants_parts(template: jinja2.Template, variables: Mapping[str, Any]) -> bool:
    """Whether it writes a message only when that is a list of parts, as for a model that sees."""
    *earlier, last = variables["messages"]
    probe = {**variables, "messages": [*earlier, last | {"content": _PROBE}]}
    for in_parts in (False, True):
        with contextlib.suppress(Exception):
            if _PROBE in _render(template, probe, in_parts):
                return in_parts
    return False


@functools.cache
def _compiled(source: str) -> jinja2.Template:
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True,
        lstrip_blocks=True,
        extensions=[jinja2.ext.loopcontrols, _GenerationTag],
    )
    environment.filters["tojson"] = _to_json
    helpers = {"raise_exception": _raise_exception, "strftime_now": _strftime_now}
    return environment.from_string(source, helpers)


def _reply(source: str, variables: Mapping[str, Any]) -> dict[str, str]:
    verdict = "is not valid"
    try:
        template = _compiled(source)
        verdict = "failed"
        text = _render(template, variables, _wants_parts(template, variables))
    except MemoryError:
        return {"problem": f"needs more than the limit of {MAX_MEMORY_BYTES >> 20:,} MiB"}
    except Exception as error:  # noqa: BLE001 (a template is a program, and can fail in any way)
        return {"problem": f"{verdict}: {str(error)[:1000] or type(error).__name__}"}
    if len(text) > MAX_CHARACTERS:
        return {"problem": f"writes more than the limit of {MAX_CHARACTERS:,} characters"}
    return {"text": text}


def _main() -> None:
    request = json.load(sys.stdin)
    limits = {
        resource.RLIMIT_AS: MAX_MEMORY_BYTES,
        resource.RLIMIT_CPU: MAX_CPU_SECONDS,
        resource.RLIMIT_CORE: 0,
    }
    for kind, limit in limits.items():
        with contextlib.suppress(ValueError):  # the user's own limit is lower
            resource.setrlimit(kind, (limit, resource.getrlimit(kind)[1]))
    json.dump([_reply(request["source"], each) for each in request["each"]], sys.stdout)


if __name__ == "__main__":
    _main()
