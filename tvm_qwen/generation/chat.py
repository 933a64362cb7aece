"""A conversation over an engine."""

from collections.abc import Generator
from contextlib import closing, suppress
from functools import partial

from tvm_qwen.generation.answer import Completion, Token
from tvm_qwen.generation.block_pool import common_length
from tvm_qwen.generation.chat_template import ChatTemplate, Message, render_prompt
from tvm_qwen.generation.engine import DEFAULT_SAMPLING, Engine, in_order
from tvm_qwen.generation.prompts import Prompt
from tvm_qwen.generation.sampling import Sampling
from tvm_qwen.system.errors import InputError


class Chat:
    """Keeps the messages, and renders all of them for each turn.

    The engine's cache supplies whatever prefix is unchanged, so a template may rewrite old turns.
    """

    def __init__(
        self,
        engine: Engine,
        sampling: Sampling = DEFAULT_SAMPLING,
        *,
        system: str | None = None,
        think: bool = True,
    ) -> None:
        if engine.tokenizer is None:
            raise InputError(
                "this checkpoint has no tokenizer.json, so it cannot chat; "
                "`tvm-qwen generate --prompt-ids` works without one"
            )
        self._engine, self._tokenizer = engine, engine.tokenizer
        self._template = ChatTemplate.of(engine.package)
        # Many checkpoints name the end of a turn only as their tokenizer's `eos_token`.
        end = self._tokenizer.id_of(self._template.special_tokens.get("eos_token", ""))
        self._end_ids = [] if end is None else [end]
        self._sampling, self._think = sampling, think
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self.messages: list[Message] = list(self._opening)
        # A template or system message that can never work is refused before the user types.
        self._template.check_writes_messages(self._opening)
        if len(self._encode([{"role": "user", "content": ""}])) >= engine.model.max_length:
            raise InputError(
                f"the system message and the chat template alone fill the context of "
                f"{engine.model.max_length:,} tokens; shorten --system, or raise --max-length"
            )

    def reset(self) -> None:
        """Forgets all but the system message."""
        self.messages = list(self._opening)

    def interrupt(self) -> None:
        """Makes the answer under way raise KeyboardInterrupt. Safe in a signal handler."""
        self._engine.interrupt()

    def ask(self, message: str) -> Completion:
        """The whole answer to the user's next message."""
        (completion,) = in_order(self.stream(message))
        return completion

    def stream(self, message: str) -> Generator[Token, None, None]:
        """Yields the answer's tokens. If it is cut short, the conversation keeps what was said.

        A message that is refused, or that gets no token at all, leaves no trace.
        """
        if not message.strip():
            raise InputError("the message is empty; type something to send")
        question = {"role": "user", "content": message}
        prompt, limit = self._encode([question]), self._engine.model.max_length
        if len(prompt) >= limit:
            remedy = "shorten it" if self.messages == self._opening else "start again with /reset"
            raise InputError(
                f"with this message the conversation has {len(prompt):,} tokens, and the context "
                f"holds {limit:,} with the answer; {remedy}, or use a larger --max-length"
            )
        conversation = Prompt(prompt, "the conversation", self._settled(question, prompt))
        tokens = self._engine.stream([conversation], self._sampling, end_ids=self._end_ids)
        return self._record(question, tokens)

    def _settled(self, question: Message, prompt: list[int]) -> int | None:
        """How much of the prompt the next turn's begins with, whatever the answer."""
        if self._engine.model.state_slots:
            answer, other = ({"role": role, "content": "."} for role in ("assistant", "user"))
            with suppress(InputError):  # which is that turn's to report
                # The last token that they share may merge with another answer's first.
                return common_length(prompt, self._encode([question, answer, other])) - 1
        return None

    def _encode(self, new: list[Message]) -> list[int]:
        for message in new:  # on its own, so that a bad character is counted from its start
            self._engine.model.check_length(message["content"], "the message")
            self._tokenizer.encode(message["content"], "the message")
        check = partial(self._engine.model.check_length, name="the conversation")
        messages = [*self.messages, *new]
        prompt = render_prompt(self._template, self._tokenizer, messages, self._think, check)
        return self._tokenizer.encode_marked(prompt, "the conversation")

    def _record(self, question: Message, tokens: Generator[Token, None, None]) -> Generator[Token]:
        answer = {"role": "assistant", "content": ""}
        with closing(tokens):
            for count, token in enumerate(tokens):
                if count == 0:
                    self.messages += [question, answer]
                answer["content"] += token.text or ""
                yield token
