"""A chat template as fixed pieces around the messages, checked against the template itself."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NoReturn

from tvm_qwen.generation.chat_template import ChatTemplate, render_prompt
from tvm_qwen.generation.text import Tokenizer
from tvm_qwen.system.errors import InputError

FENCE = "\udcff"
"""On either side of a piece's special tokens. In C it is the byte 0xFF, which no UTF-8 has."""
_SYSTEM_MARK = "@system@"
_MARKS = ("@first@", "@answer@", "@second@")
# Each serves as a message and as an answer.
_PROBES = (
    "Hello",
    " \n spaces around \t\n",
    "\n\nnewlines first",
    "<think>\nreasons\n</think>\n\n an answer \n",
    "one</think>two</think>\nthree",
    "<think>\nnever closed",
    "two\r\nlines\n\n\nand  <b>&'\"\\ {{ 1 }} UPPER 中文 e\u0301 🙂",
    "/think",
    "/no_think",
    "long " * 2000,
)
_LONG = [*(text for probe in _PROBES for text in (probe, probe)), "And?", "", _PROBES[1]]


@dataclass(frozen=True)
class TemplatePieces:
    """A prompt is `opening`, each earlier turn, the user's message and `prompt`.

    An earlier turn is the user's message, `before_answer`, the answer and `after_answer`.
    """

    opening: str
    before_answer: str
    after_answer: str
    prompt: str
    trims_messages: bool = False
    trims_answers: bool = False
    drops_reasoning: bool = False
    """An earlier answer loses all up to its last </think>, and the newlines after that."""
    drops_newlines: bool = False
    """It loses the newlines at its start even if it has no reasoning."""

    def render(self, turns: Sequence[str]) -> str:
        """What language/chat.c makes of messages and answers in turn."""
        parts = [self.opening]
        for index, text in enumerate(turns):
            if index % 2:
                parts += [self.before_answer, self._earlier_answer(text), self.after_answer]
            else:
                parts.append(text.strip() if self.trims_messages else text)
        return "".join([*parts, self.prompt])

    def _earlier_answer(self, text: str) -> str:
        kept = text.rsplit("</think>", maxsplit=1)[-1] if self.drops_reasoning else text
        if kept != text or self.drops_newlines:
            kept = kept.lstrip("\n")
        return kept.strip() if self.trims_answers else kept


@dataclass(frozen=True)
class SystemPieces:
    """The `opening` of a prompt, for any system message."""

    before: str
    after: str
    trims: bool

    def opening(self, system: str) -> str:
        return self.before + (system.strip() if self.trims else system) + self.after


def template_pieces(
    template: ChatTemplate, tokenizer: Tokenizer, system: str | None, think: bool
) -> TemplatePieces:
    """Refuses a template that does more to a conversation than the pieces can."""
    render = partial(_fenced, template, tokenizer, system, think)
    # The system message comes first, and may itself hold a mark.
    found = re.fullmatch("(.*)" + "(.*)".join(_MARKS) + "(.*)", render(_MARKS), re.DOTALL)
    if found is None:
        _refuse("it does not write each message, in order")
    opening, before_answer, after_answer, prompt = found.groups()
    candidates = [
        TemplatePieces(opening, before_answer, after_answer, prompt, *rules)
        for rules in itertools.product((False, True), repeat=4)
    ]
    for turns, fault in (
        (_PROBES[1:2], "it writes a first message in another way when more follow"),
        (_LONG, "it rewrites or numbers messages, beyond trimming them and dropping reasoning"),
    ):
        expected = render(turns)
        candidates = [pieces for pieces in candidates if pieces.render(turns) == expected]
        if not candidates:
            _refuse(fault)
    return candidates[0]


def system_pieces(
    template: ChatTemplate, tokenizer: Tokenizer, pieces: TemplatePieces, think: bool
) -> SystemPieces | None:
    """None if the template rejects a system message, or it changes more than `pieces.opening`."""
    probes = (" \n" + "".join(_PROBES), _LONG), ("", _MARKS)
    try:
        marked = _fenced(template, tokenizer, _SYSTEM_MARK, think, _MARKS)
        expected = [_fenced(template, tokenizer, system, think, turns) for system, turns in probes]
    except InputError:
        return None
    before, _, after = marked.partition(_MARKS[0])[0].partition(_SYSTEM_MARK)
    for found in (SystemPieces(before, after, trims) for trims in (False, True)):
        if expected == [replace(pieces, opening=found.opening(s)).render(t) for s, t in probes]:
            return found
    return None


def _fenced(
    template: ChatTemplate,
    tokenizer: Tokenizer,
    system: str | None,
    think: bool,
    turns: Sequence[str],
) -> str:
    """The template's own prompt for messages and answers in turn."""
    roles = itertools.cycle(("user", "assistant"))
    messages = [] if system is None else [{"role": "system", "content": system}]
    messages += [{"role": next(roles), "content": text} for text in turns]
    prompt = render_prompt(template, tokenizer, messages, think)
    return prompt.spelt(lambda id_: FENCE + tokenizer.reserved[id_] + FENCE)


def _refuse(reason: str) -> NoReturn:
    raise InputError(
        f"the chat template cannot become fixed pieces around the messages: {reason}; "
        "`tvm-qwen chat` runs it as it is"
    )
