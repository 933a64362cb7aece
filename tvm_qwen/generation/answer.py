"""One prompt's answer: while it grows, and when it is complete."""

import secrets
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from tvm_qwen.generation.sampling import Sampling
from tvm_qwen.generation.scheduler import Sequence
from tvm_qwen.generation.text import TextStream, Tokenizer

FinishReason = Literal["eos", "stop", "length", "context"]


@dataclass(frozen=True)
class Completion:
    """A finished answer. Its times are the host's, and so include the rest of its batch."""

    token_ids: tuple[int, ...]
    """The new tokens, through the end token or the one that completed a stop text."""
    text: str | None
    """Without special tokens or the stop text; None if the package has no tokenizer."""
    finish_reason: FinishReason
    prefill_seconds: float
    """From the start of work on the prompt to the first token."""
    decode_seconds: float
    """From the first token to the last."""
    sampling_seconds: float
    """The part of those two that the guest spent choosing tokens."""
    prompt_tokens: int
    cached_tokens: int
    """Those of the prompt that did not have to be computed."""
    seed: int


@dataclass(frozen=True)
class Token:
    """One step of the answer to prompt number `index`. The last carries the `completion`."""

    index: int
    token_id: int
    text: str | None
    """What has become certain: perhaps nothing, or more than this token. None with no tokenizer."""
    completion: Completion | None


class Answer:
    """Follows a sequence, and says when and why it ends."""

    def __init__(
        self,
        index: int,
        prompt: list[int],
        sampling: Sampling,
        tokenizer: Tokenizer | None,
        end_ids: Collection[int],
        max_length: int,
    ) -> None:
        self._index, self._end_ids, self._prompt_tokens = index, end_ids, len(prompt)
        wanted = len(prompt) + (sampling.max_new_tokens or max_length)
        self._reason_at_limit: FinishReason = "length" if wanted <= max_length else "context"
        self.sequence = Sequence(list(prompt), min(wanted, max_length))
        self.seed = secrets.randbits(32) if sampling.seed is None else sampling.seed
        self._stream = tokenizer and TextStream(tokenizer, prompt, sampling.stop)
        self._started = self._first_token = self._sampling_seconds = 0.0
        self.finished = False

    def start(self) -> None:
        """Starts the clock, unless it runs already."""
        self._started = self._started or time.perf_counter()

    def report(self, sampling_seconds: float) -> Token:
        """Accounts for the token that the sequence has just gained."""
        now, token = time.perf_counter(), self.sequence.tokens[-1]
        self._first_token = self._first_token or now
        self._sampling_seconds += sampling_seconds

        reason: FinishReason | None = None
        if token in self._end_ids:
            reason = "eos"
        elif len(self.sequence.tokens) == self.sequence.limit:
            reason = self._reason_at_limit
        text = None
        if self._stream:
            text = self._stream.push(token, last=reason is not None, end=reason == "eos")
        if self._stream and self._stream.stopped:
            reason = "stop"
        self.finished = reason is not None
        return Token(self._index, token, text, self._complete(reason, now) if reason else None)

    def _complete(self, reason: FinishReason, now: float) -> Completion:
        return Completion(
            token_ids=tuple(self.sequence.tokens[self._prompt_tokens :]),
            text=self._stream.text if self._stream else None,
            finish_reason=reason,
            prefill_seconds=self._first_token - self._started,
            decode_seconds=now - self._first_token,
            sampling_seconds=self._sampling_seconds,
            prompt_tokens=self._prompt_tokens,
            cached_tokens=self.sequence.cached or 0,
            seed=self.seed,
        )
