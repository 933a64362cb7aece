"""A checkpoint's chat template, run in Jinja's sandbox with what transformers offers to one."""

import contextlib
import json
import re
import signal
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Self

from tvm_qwen.generation import template_process
from tvm_qwen.generation.text import MarkedText, Tokenizer, read_json
from tvm_qwen.package.package import Package
from tvm_qwen.system.errors import InputError, TvmQwenError
from tvm_qwen.system.process import describe_exit, run_to_end
from tvm_qwen.system.text import harmless

Message = Mapping[str, str]
"""A `role` and its `content`."""
ADDS_BOS = "add_bos_token_to_chat"
"""Our key in tokenizer_config.json. llama.cpp adds a BOS to a chat, and transformers does not."""
# Ideographs, which have no case and are not white space, so a template's filters keep them.
_STAND_INS = range(0x20000, 0x2A6D0)
_SHARING = 400
_TAG = re.compile(r"<[^<>\s]+>|\[[^][\s]+\]")


class ChatTemplate:
    def __init__(self, source: str, special_tokens: Mapping[str, str], bos: str = "") -> None:
        """`bos` starts every prompt that the template does not itself start with it."""
        self.source, self.special_tokens, self._bos = source, special_tokens, bos

    @classmethod
    def of(cls, package: Package) -> Self:
        """Looks where each generation of transformers has saved it, the newest first."""
        config = read_json(package, "tokenizer_config.json")
        file = package.read_file("chat_template.jinja")
        source = (
            (file and file.decode())
            or config.get("chat_template")
            or read_json(package, "chat_template.json").get("chat_template")
        )
        if isinstance(source, list):
            named = (each for each in source if isinstance(each, dict))
            source = next((t.get("template") for t in named if t.get("name") == "default"), None)
        if not isinstance(source, str):
            raise InputError(
                "this checkpoint has no chat template; use `tvm-qwen generate`, which takes a "
                "prompt as it is, or an instruction-tuned checkpoint"
            )
        special_tokens = {}
        for name, value in [
            *read_json(package, "special_tokens_map.json").items(),
            *config.items(),
        ]:
            token = value.get("content") if isinstance(value, dict) else value
            if name.endswith("_token") and isinstance(token, str):
                special_tokens[name] = token
        bos = special_tokens.get("bos_token", "") if config.get(ADDS_BOS) else ""
        return cls(source, special_tokens, bos)

    def check_writes_messages(self, opening: Sequence[Message]) -> None:
        """Refuses a template whose prompt is the same whatever is typed."""
        one, other = (self.render([*opening, {"role": "user", "content": text}]) for text in "12")
        if one == other:
            raise InputError(
                f"the chat template {json.dumps(self.source[:60])} leaves the user's message out "
                "of the prompt; use `tvm-qwen generate`, which takes a prompt as it is"
            )

    def render(self, messages: Sequence[Message], *, think: bool = True) -> str:
        """The prompt for the assistant's next answer."""
        (prompt,) = self.render_each([messages], think)
        if isinstance(prompt, InputError):
            raise prompt
        return prompt

    def render_each(
        self, conversations: Sequence[Sequence[Message]], think: bool
    ) -> list[str | InputError]:
        """Each one's prompt, or why it has none. Many share a process, and so its limits."""
        starts = range(0, len(conversations), _SHARING)
        replies = (r for at in starts for r in self._run(conversations[at : at + _SHARING], think))
        return [
            InputError(f"the chat template {harmless(reply['problem'])}")
            if "problem" in reply
            else self._bos * (not reply["text"].lstrip().startswith(self._bos)) + reply["text"]
            for reply in replies
        ]

    def _run(self, conversations: Sequence[Sequence[Message]], think: bool) -> list[dict[str, str]]:
        variables = {
            **self.special_tokens,
            "add_generation_prompt": True,
            "tools": None,
            "documents": None,
            # Some templates ask only whether `enable_thinking` is defined.
            **({} if think else {"enable_thinking": False}),
        }
        each = [variables | {"messages": list(map(dict, messages))} for messages in conversations]
        request = json.dumps({"source": self.source, "each": each}).encode()
        # -P keeps the modules beside the script from hiding the standard library's.
        process = run_to_end([sys.executable, "-P", template_process.__file__], request)
        if process.returncode == -signal.SIGXCPU:
            raise InputError(
                "the chat template takes more than the limit of "
                f"{template_process.MAX_CPU_SECONDS} s of processor time"
            )
        if process.returncode:
            raise TvmQwenError(f"the chat template's process {describe_exit(process.returncode)}")
        return list(json.loads(process.stdout))


def render_prompt(
    template: ChatTemplate,
    tokenizer: Tokenizer,
    messages: Sequence[Message],
    think: bool,
    check: Callable[[str], None] = lambda text: None,
) -> MarkedText:
    """A prompt in which only the template's own special tokens are tokens. `check` may refuse it.

    A template may trim, cut or join messages, so their place in its text cannot be known before.
    It is therefore run again on messages in which nothing can begin a special token: each character
    that could has a stand-in. The special tokens that are still written are the template's.
    """
    text = template.render(messages, think=think)
    check(text)
    special = set(tokenizer.reserved.values())
    taken = {*text, *"".join(special), *"".join(message["content"] for message in messages)}
    free = (chr(code) for code in _STAND_INS if chr(code) not in taken)
    stand_ins = dict(zip({token[0] for token in special}, free, strict=False))
    originals = str.maketrans({stand_in: first for first, stand_in in stand_ins.items()})

    def masked(where: str) -> str:
        pattern = re.compile(f"(?:{where})(?:{_any_of(stand_ins)})")
        changed = [
            {**message, "content": pattern.sub(lambda m: stand_ins[m[0]], message["content"])}
            for message in messages
        ]
        if changed == list(messages):
            return text
        copy = template.render(changed, think=think)
        for stand_in in stand_ins.values():  # as `tojson` may write it
            copy = copy.replace(json.dumps(stand_in).strip('"'), stand_in)
        return copy

    # The template must still find the tags that it looks for, such as </think>.
    spelt, tags = f"(?={_any_of(special)})", _any_of(set(_TAG.findall(template.source)))
    with contextlib.suppress(InputError):
        if (copy := masked(f"{spelt}|(?!{tags})")).translate(originals) == text:
            return MarkedText(text, tokenizer.find_special(copy))
    copy = masked(spelt)  # it looks for more than those
    return MarkedText(copy.translate(originals), tokenizer.find_special(copy))


def _any_of(texts: Collection[str]) -> str:
    return "|".join(map(re.escape, texts)) or "(?!)"
