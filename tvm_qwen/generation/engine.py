"""The one request loop behind `generate`, batches and `chat`."""

import contextlib
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Unpack

from tvm_qwen.generation.answer import Answer, Completion, Token
from tvm_qwen.generation.block_pool import BlockPool
from tvm_qwen.generation.profiling_loop import ProfiledStep, ProfilingLoop, check_profiling
from tvm_qwen.generation.prompts import Prompt
from tvm_qwen.generation.sampling import SamplerSettings, Sampling, note_not_applied
from tvm_qwen.generation.scheduler import Plan, Scheduler
from tvm_qwen.generation.slot_pool import SlotPool
from tvm_qwen.generation.text import Tokenizer
from tvm_qwen.generation.token_loop import TokenLoop
from tvm_qwen.package.language_model import LanguageModel
from tvm_qwen.package.package import Package
from tvm_qwen.runner.boot_flags import BootFlags
from tvm_qwen.runner.forward import token_macs
from tvm_qwen.runner.guest import Guest
from tvm_qwen.system.errors import InputError, TvmQwenError
from tvm_qwen.system.progress import SILENT, Progress

PromptLike = str | Sequence[int] | Prompt
DEFAULT_SAMPLING = Sampling()
_READING = "Reading the prompt"


class Engine(contextlib.AbstractContextManager["Engine"]):
    """A package, booted once on first use, whose cache lasts until the `with` block ends.

    `timeout` bounds the boot and each pass through the model, in seconds. With `profile`,
    `count_instructions` or `count_cycles`, `steps` gains what each pass cost.
    """

    def __init__(
        self,
        package: Package,
        *,
        profile: bool = False,
        count_instructions: bool = False,
        count_cycles: bool = False,
        progress: Progress = SILENT,
        **boot: Unpack[BootFlags],
    ) -> None:
        self.package = package
        self.model = LanguageModel.for_generating(package)
        self.tokenizer = Tokenizer.of(package)
        self.steps: list[ProfiledStep] = []
        self._profiling = profile or count_instructions or count_cycles
        if self._profiling:
            check_profiling(package)
        self._guest = Guest(
            package,
            count_instructions=count_instructions,
            count_cycles=count_cycles,
            progress=progress,
            **boot,
        )
        self._watcher = _Watcher(progress)
        self._cleanup = contextlib.ExitStack()
        self._loop: TokenLoop | None = None
        self._empty_pools()
        self._streaming = False
        note_not_applied(self.model.not_applied, progress)

    def __exit__(self, *exception: object) -> None:
        self._loop = None
        self._empty_pools()
        self._cleanup.close()

    def boot(self) -> TokenLoop:
        """Starts the guest unless it runs already, as the first prompt does."""
        if self._loop is None:
            guest = self._cleanup.enter_context(self._guest)
            if self._profiling:
                self._loop = ProfilingLoop(guest, self.model, self.steps)
            else:
                self._loop = TokenLoop(guest, self.model)
        return self._loop

    def stream(
        self,
        prompts: Iterable[PromptLike],
        sampling: Sampling = DEFAULT_SAMPLING,
        *,
        end_ids: Iterable[int] = (),
    ) -> Generator[Token, None, None]:
        """Checks every prompt at once, then yields the tokens of all answers as they come.

        An answer is the same whatever else is in its batch. Closing the stream abandons the rest.
        `end_ids` end an answer as the checkpoint's own do.
        """
        if isinstance(prompts, str):
            raise TypeError("prompts is a list of prompts, not one text")
        if sampling.stop and not self.tokenizer:
            raise InputError("--stop needs a tokenizer, and this checkpoint has no tokenizer.json")
        end_ids, max_length = {*self.model.defaults["end_ids"], *end_ids}, self.model.max_length
        answers = []
        for index, given in enumerate(prompts):
            prompt = given if isinstance(given, Prompt) else Prompt(given)
            ids = self._encode(prompt)
            answers.append(Answer(index, ids, sampling, self.tokenizer, end_ids, max_length))
            answers[-1].sequence.settled = prompt.settled
        lengths = (
            len(answer.sequence.tokens) + (sampling.max_new_tokens or max_length)
            for answer in answers
        )
        tokens = sum(min(length, max_length) for length in lengths)
        self._guest.announce(tokens * token_macs(self.package.program), "At its longest, this run")
        return self._run(answers, sampling.resolve(self.model.defaults, self.model.vocab_size))

    def generate(
        self, prompts: Iterable[PromptLike], sampling: Sampling = DEFAULT_SAMPLING
    ) -> Iterator[Completion]:
        """Yields the answers in the prompts' order, each as soon as those before it are done."""
        return in_order(self.stream(prompts, sampling))

    def interrupt(self) -> None:
        """Makes the stream raise KeyboardInterrupt, within 0.2 s and where that harms nothing.

        It is for signal handlers and other threads. The engine and its cache stay usable.
        """
        self._watcher.interrupted = True

    def _encode(self, prompt: Prompt) -> list[int]:
        content, name = prompt.content, prompt.name
        if isinstance(content, str) and content:
            if not self.tokenizer:
                raise InputError(
                    f"{name} is text, but this checkpoint has no tokenizer.json; give token ids "
                    "with --prompt-ids"
                )
            self.model.check_length(content, name)
            content = self.tokenizer.encode(content, name)
        ids = self.model.checked_ids(content, name)
        if len(ids) == self.model.max_length:
            raise InputError(
                f"{name} has {len(ids):,} tokens, which fill the context and leave no room for an "
                "answer; shorten it, or compile with a larger --max-length"
            )
        return ids

    def _empty_pools(self) -> None:
        self._pool = BlockPool(self.model.cache_blocks, self.model.block_tokens)
        self._slots = SlotPool(self.model.state_slots) if self.model.state_slots else None

    def _run(
        self, answers: list[Answer], settings: SamplerSettings
    ) -> Generator[Token, None, None]:
        if self._streaming:
            raise RuntimeError("an engine serves one stream at a time; close the other one first")
        loop = self.boot()
        by_sequence = {answer.sequence: answer for answer in answers}
        scheduler = Scheduler(
            self._pool,
            by_sequence,
            loop.max_batch(settings),
            self.model.chunk_rows,
            self._slots,
            self.model.rope_switch,
        )
        self._streaming, self._watcher.interrupted, unsent = True, False, False
        try:
            loop.drain(self._watcher)
            while scheduler.has_work:
                unsent = True
                plan = scheduler.plan()
                for sequence in plan.running:
                    by_sequence[sequence].start()
                picked = [by_sequence[sequence] for sequence in plan.picked]
                loop.start(plan, settings, [answer.seed for answer in picked])
                unsent = False
                if len(answers) == 1 and len(plan.token_ids) > 1:
                    self._watcher.show_reading(plan)
                yield from self._follow(loop, scheduler, picked)
        finally:
            self._streaming = False
            self._watcher.end_reading()
            scheduler.abandon()
            if unsent:  # the pool counts rows as cached that the guest never saw
                self._empty_pools()
            with contextlib.suppress(TvmQwenError):
                loop.cancel()

    def _follow(
        self, loop: TokenLoop, scheduler: Scheduler, picked: list[Answer]
    ) -> Iterator[Token]:
        """The tokens of one request, for as long as anyone wants them."""
        while step := loop.receive(self._watcher):
            tokens, seconds = step
            reports = []
            for answer, token in zip(picked, tokens, strict=True):
                if not answer.finished:
                    scheduler.append(answer.sequence, token)
                    reports.append(answer.report(seconds / len(tokens)))
                    if answer.finished:
                        scheduler.finish(answer.sequence, may_overrun=loop.steps_left > 0)
                        loop.cancel()  # only the host sees a stop text, or a stream's own end ids
            if reports:
                self._watcher.end_reading()
            yield from reports
            if not scheduler.has_work:
                return
            self._watcher.check()


def in_order(tokens: Iterable[Token]) -> Iterator[Completion]:
    """The completions of a stream, by their prompts' order."""
    ready: dict[int, Completion] = {}
    index = 0
    for token in tokens:
        if token.completion:
            ready[token.index] = token.completion
        while index in ready:
            yield ready.pop(index)
            index += 1


class _Watcher:
    """Hears from the link while it waits: the place to show progress, and to be interrupted."""

    def __init__(self, progress: Progress) -> None:
        self.interrupted = False
        self._progress = progress
        self._reading: tuple[int, int, int] | None = None  # first position, rows, all tokens
        self._shown = self._read = 0

    def check(self) -> None:
        if self.interrupted:
            raise KeyboardInterrupt

    def show_reading(self, plan: Plan) -> None:
        self._reading = plan.positions[0], len(plan.positions), len(plan.running[0].tokens)

    def end_reading(self) -> None:
        if self._shown:
            self._progress.advance(_READING, self._shown, self._shown)
        self._reading, self._shown, self._read = None, 0, 0

    def advance(self, stage: str, done: int, total: int, detail: str = "") -> None:
        self.check()
        if self._reading:
            first, rows, self._shown = self._reading
            # The head follows the layers as an entry of its own, which counts from 0 again.
            self._read = max(self._read, first + rows * done // total)
            self._progress.advance(_READING, self._read, self._shown)

    def note(self, message: str) -> None:
        self._progress.note(message)
