"""The words for which a chat template has rules that its fixed pieces do not follow.

Each text that the template looks at is tried in a message, an answer and a system message.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import jinja2

from tvm_qwen.generation.chat_template import ChatTemplate
from tvm_qwen.standalone.template_pieces import (
    REASONED,
    SystemPieces,
    TemplatePieces,
    conversation,
    refuse,
)

_WRITING = {"add", "tilde"}
_CLOSING = re.compile(r"[<[].?/.+")


@dataclass(frozen=True)
class RuledWord:
    """The board refuses a message that has it."""

    text: str
    only_at_start: bool


def ruled_in_messages(
    template: ChatTemplate, pieces: TemplatePieces, system: str | None, think: bool
) -> list[RuledWord]:
    """An answer cannot be refused, so a template with such a rule for answers is."""

    def ruled(turns: Callable[[str], list[str]]) -> list[RuledWord]:
        return _ruled(template, think, lambda text: (pieces, system, turns(text)))

    for word in ruled(lambda text: ["Why?", text, "Why?", text, "Why?"]):
        refuse(f"it has a rule of its own for an answer with {word.text!r:.60}")
    return ruled(lambda text: [text, REASONED, "Why?", REASONED, text])


def ruled_in_system(
    template: ChatTemplate, pieces: TemplatePieces, system: SystemPieces, think: bool
) -> list[RuledWord]:
    turns = ["Why?", REASONED, "Why?"]
    return _ruled(template, think, lambda text: (system.put_in(pieces, text), text, turns))


def _ruled(
    template: ChatTemplate,
    think: bool,
    sample: Callable[[str], tuple[TemplatePieces, str | None, Sequence[str]]],
) -> list[RuledWord]:
    """`sample` gives the pieces, the system message and the turns that try a text."""
    words = _words(template.source)
    endings = ["", " a", *(f" a {word}" for word in words if _CLOSING.fullmatch(word))]
    trials = [(RuledWord(w, False), text) for w in words for text in (f"a {w} b", f"a {w}")]
    trials += [(RuledWord(w, True), w + ending) for w in words for ending in endings]
    samples = [sample(text) for _, text in trials]
    prompts = template.render_each([conversation(*each[1:]) for each in samples], think)
    ruled: list[RuledWord] = []
    for (word, text), (pieces, _, turns), prompt in zip(trials, samples, prompts, strict=True):
        if not any(known.text in text for known in ruled) and pieces.render(turns) != prompt:
            ruled.append(word)
    return ruled


def _words(source: str) -> list[str]:
    """The template's strings, but for those that it only writes. The shortest first."""
    tokens = list(jinja2.Environment().lexer.tokenize(source))
    words = {
        token.value.strip()
        for before, token, after in zip(tokens, tokens[1:], tokens[2:], strict=False)
        if token.type == "string"
        and not {before.type, after.type} & _WRITING
        and (before.type, after.type) != ("variable_begin", "variable_end")
    }
    return sorted(words - {""}, key=lambda word: (len(word), word))
