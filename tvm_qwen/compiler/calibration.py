"""Chooses the text that `int4`'s weights are fitted on, and which weights those are."""

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from pathlib import Path

from tvm_qwen.compiler.fitting import Fitted, fit
from tvm_qwen.compiler.frontend.model import Model
from tvm_qwen.compiler.graph.weight_uses import weight_uses
from tvm_qwen.compiler.options import CompileOptions
from tvm_qwen.generation.text import Tokenizer
from tvm_qwen.generation.text_file import TextFile
from tvm_qwen.models.decoder import ModelConfig
from tvm_qwen.models.layers import Linear
from tvm_qwen.numerics.modes import Mode
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.progress import Progress

BUILT_IN_TEXT = Path(__file__).with_suffix(".txt")
MAX_TOKENS = 8192
_SEQUENCE_TOKENS = 256
# A narrow model needs less of the built-in text: so many tokens for each feature of a matrix.
_TOKENS_PER_FEATURE = 6


class _OnFirstUse(Mapping[str, Fitted]):
    """Its keys are free, so that planning a package costs nothing."""

    def __init__(self, keys: Collection[str], make: Callable[[], Mapping[str, Fitted]]) -> None:
        self._keys, self._make = keys, cache(make)

    def __getitem__(self, key: str) -> Fitted:
        return self._make()[key]

    def __contains__(self, key: object) -> bool:
        return key in self._keys

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)


def with_calibration(model: Model, options: CompileOptions, progress: Progress) -> Model:
    """A model that cannot read the built-in text gets a note, and one given another is refused."""
    given = options.flags["calibration"]
    if not options.mode.format.is_searched:
        if given is not None:
            raise InputError(
                f"--calibration goes with --numerics int4, not {options.flags['numerics']}"
            )
        return model
    text = TextFile.read(BUILT_IN_TEXT if given is None else given)
    if not _has_searched_weights(model, options.mode):
        if given is not None:
            progress.note(f"{text.name} is not used, since no weight has to be rounded to 4 bits.")
        return model
    try:
        fitted = _fitted(model, options.mode, text, progress, is_users=given is not None)
    except InputError as error:
        if given is not None:
            raise InputError(f"--calibration {text.name}: {error}; leave it out") from None
        progress.note(f"The search for 4-bit scales is unweighted, since {error}.")
        return model
    return replace(model, fitted=fitted)


def _has_searched_weights(model: Model, mode: Mode) -> bool:
    """It has none if its file is in 4 bits already."""
    uses = (use for use in weight_uses(model.entries).values() if not mode.keeping_format(use))
    return any(format.is_searched for format in map(mode.format_for, uses) if format)


def _fitted(
    model: Model, mode: Mode, text: TextFile, progress: Progress, *, is_users: bool
) -> Mapping[str, Fitted]:
    if (checkpoint := model.checkpoint) is None or "tokenizer.json" not in model.files:
        raise InputError("this model has no tokenizer to read a calibration text with")
    depths = {
        each.key: each.shape[-1]
        for each in checkpoint.config.find(Linear)
        if each.is_rounded and not mode.keeping_format(checkpoint.use(each.key))
    }
    enough = max(_TOKENS_PER_FEATURE * max(depths.values(), default=0), 2 * _SEQUENCE_TOKENS)
    count = MAX_TOKENS if is_users else min(enough, MAX_TOKENS)
    tokenizer = Tokenizer(model.files["tokenizer.json"].decode())
    ids = text.first_tokens(tokenizer, count + 1)
    if is_users and len(ids) > count:
        progress.note(f"Calibrating on the first {count:,} tokens of {text.name}.")
    texts = _sequences(ids[:count], tokenizer, checkpoint.config)
    return _OnFirstUse(depths, partial(fit, checkpoint, depths, mode.format, texts, progress))


def _sequences(ids: list[int], tokenizer: Tokenizer, config: ModelConfig) -> list[list[int]]:
    """Each begins with any token that the tokenizer puts before a text."""
    # A tokenizer may have more tokens than its model.
    if not (known := [each for each in ids if each < config.vocab_size]):
        raise InputError("this model has none of the calibration text's tokens")
    lead = known[:1] if known[:1] == tokenizer.encode("", "")[:1] else []
    body = known[len(lead) :] or known
    step = max(min(_SEQUENCE_TOKENS, config.max_positions) - len(lead), 1)
    return [lead + body[start : start + step] for start in range(0, len(body), step)]
