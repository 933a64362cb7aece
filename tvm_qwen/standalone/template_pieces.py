"""A chat template as fixed pieces around the messages, checked against the template itself."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import IntFlag
from typing import NoReturn

from tvm_qwen.generation.chat_template import ChatTemplate, Message, render_prompt
from tvm_qwen.generation.text import Tokenizer
from tvm_qwen.system.errors import InputError

FENCE = "\udcff"
"""On either side of a piece's special tokens. In C it is the byte 0xFF, which no UTF-8 has."""
REASONED = "<think>\nreasons\n</think>\n\n an answer \n"
_SYSTEM_MARK = "@system@"
_MARKS = ("@first@", "@answer@", "@second@")
_SPACED = "\n \n spaces around \t\n"
# Each serves as a message and as an answer.
_PROBES = (
    _SPACED,
    "Hello",
    REASONED,
    "one</think>two</think>\nthree",
    "<think>\nnever closed",
    "two\r\nlines\n\n\nand  <b>&'\"\\ {{ 1 }} UPPER 中文 e\u0301 🙂",
    "long " * 2000,
)
_LONG = [*(text for probe in _PROBES for text in (probe, probe)), "And?", "", _SPACED]
_REWRITES = "it rewrites or numbers messages, beyond trimming them and dropping reasoning"
_SAMPLES = (
    ([_SPACED], "it writes a first message in another way when more follow"),
    (["Why?", REASONED, "Why?", REASONED, "Why?"], _REWRITES),
    (["Why?", _SPACED, "Why?"], _REWRITES),
    (_LONG, _REWRITES),
)


class Trim(IntFlag):
    """`enum tq_trim`."""

    NOTHING = 0
    START = 1
    END = 2
    ONLY_NEWLINES = 4

    def of(self, text: str) -> str:
        characters = "\n" if Trim.ONLY_NEWLINES in self else None
        text = text.lstrip(characters) if Trim.START in self else text
        return text.rstrip(characters) if Trim.END in self else text


_TRIMS = [Trim(bits) for bits in range(8) if bits != Trim.ONLY_NEWLINES]


@dataclass(frozen=True)
class TemplatePieces:
    """A prompt is `opening`, each earlier turn, `lead`, the user's message and `prompt`.

    An earlier turn is the user's message, `before_answer`, the answer and `after_answer`.
    """

    opening: str
    before_answer: str
    after_answer: str
    lead: str
    prompt: str
    first_trim: Trim
    message_trim: Trim
    answer_trim: Trim
    reasoned_trim: Trim | None
    """Unless None, an answer then loses all up to its last </think>, and is trimmed again."""
    keeps_latest_reasoning: bool

    def render(self, turns: Sequence[str]) -> str:
        """What language/chat.c makes of messages and answers in turn, without the fences."""
        parts = [self.opening]
        for index, text in enumerate(turns):
            if index % 2:
                answer = self._answer(text, is_latest=index == len(turns) - 2)
                parts += [self.before_answer, answer, self.after_answer]
            else:
                parts.append((self.message_trim if index else self.first_trim).of(text))
        return "".join([*parts[:-1], self.lead, parts[-1], self.prompt]).replace(FENCE, "")

    def _answer(self, text: str, *, is_latest: bool) -> str:
        text = self.answer_trim.of(text)
        if self.reasoned_trim is None or (is_latest and self.keeps_latest_reasoning):
            return text
        _, mark, rest = text.rpartition("</think>")
        return self.reasoned_trim.of(rest) if mark else text


@dataclass(frozen=True)
class SystemPieces:
    """How any system message takes the place of the `opening`, or else of the `lead`."""

    before: str = ""
    after: str = ""
    is_lead: bool = False
    trim: Trim = Trim.NOTHING
    first_trim: Trim = Trim.NOTHING
    may_be_blank: bool = False

    def put_in(self, pieces: TemplatePieces, system: str) -> TemplatePieces:
        text = self.before + self.trim.of(system) + self.after
        pieces = replace(pieces, first_trim=self.first_trim)
        return replace(pieces, lead=text) if self.is_lead else replace(pieces, opening=text)


def conversation(system: str | None, turns: Sequence[str]) -> list[Message]:
    """Of messages and answers in turn."""
    roles = itertools.cycle(("user", "assistant"))
    opening = [] if system is None else [{"role": "system", "content": system}]
    return [*opening, *({"role": next(roles), "content": text} for text in turns)]


def template_pieces(
    template: ChatTemplate, tokenizer: Tokenizer, system: str | None, think: bool
) -> TemplatePieces:
    """Refuses a template that does more to a conversation than the pieces can."""
    texts = _texts(template, tokenizer, system, think)
    candidates = [
        TemplatePieces(*texts, *rules)
        for rules in itertools.product(_TRIMS, _TRIMS, _TRIMS, (None, *_TRIMS), (False, True))
    ]
    prompts = template.render_each([conversation(system, turns) for turns, _ in _SAMPLES], think)
    for (turns, fault), expected in zip(_SAMPLES, prompts, strict=True):
        if isinstance(expected, InputError):
            raise expected
        candidates = [pieces for pieces in candidates if pieces.render(turns) == expected]
        if not candidates:
            refuse(fault)
    return candidates[0]


def system_pieces(
    template: ChatTemplate, tokenizer: Tokenizer, pieces: TemplatePieces, think: bool
) -> SystemPieces | None:
    """None if the template rejects a system message, or does more with it than the pieces can."""
    try:
        opening, _, _, lead, _ = _texts(template, tokenizer, _SYSTEM_MARK, think)
    except InputError:
        return None
    before, _, after = (lead if _SYSTEM_MARK in lead else opening).partition(_SYSTEM_MARK)
    # A system message may have rules for "/think", which is part of "</think>".
    probe = "".join(text for text in (*_PROBES, _SPACED) if "think" not in text)
    samples = [(probe, _LONG), ("", _MARKS), (" \n", _MARKS)]
    expected = template.render_each([conversation(*sample) for sample in samples], think)
    for trims in itertools.product(_TRIMS, _TRIMS):
        found = SystemPieces(before, after, _SYSTEM_MARK in lead, *trims)
        prompts = [found.put_in(pieces, system).render(turns) for system, turns in samples]
        if prompts[0] == expected[0]:
            return replace(found, may_be_blank=prompts == expected)
    return None


def _texts(
    template: ChatTemplate, tokenizer: Tokenizer, system: str | None, think: bool
) -> tuple[str, str, str, str, str]:
    """The fixed texts of `TemplatePieces`."""

    def around(marks: Sequence[str]) -> tuple[str, ...]:
        prompt = render_prompt(template, tokenizer, conversation(system, marks), think)
        fenced = prompt.spelt(lambda id_: FENCE + tokenizer.reserved[id_] + FENCE)
        # The system message may itself hold a mark.
        found = re.fullmatch("(.*)" + "(.*)".join(marks) + "(.*)", fenced, re.DOTALL)
        if found is None:
            refuse("it does not write each message, in order")
        return found.groups()

    opening, before_answer, between, prompt = around(_MARKS)
    lead = around(_MARKS[:1])[0].removeprefix(opening)
    return opening, before_answer, between.removesuffix(lead), lead, prompt


def refuse(reason: str) -> NoReturn:
    raise InputError(
        f"the chat template cannot become fixed pieces around the messages: {reason}; "
        "`tvm-qwen chat` runs it as it is"
    )
