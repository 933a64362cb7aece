"""The guest's sampler and token loop, against a sampler that sorts in NumPy."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from tvm_qwen.generation import scheduler
from tvm_qwen.generation.sampling import SamplerSettings
from tvm_qwen.generation.token_loop import TokenLoop
from tvm_qwen.package.language_model import LanguageModel
from tvm_qwen.runner.forward import logits
from tvm_qwen.runner.guest import Guest
from tvm_qwen.system.arrays import Array
from tvm_qwen.system.progress import SILENT, Progress

_STEPS = 4
# Of the whole probability. The guest's weights are right to 5 parts in a million.
_SLACK = 2e-5


@dataclass(frozen=True)
class SamplerCheck:
    draws: int
    # Why it fails, or None if it passes.
    failure: str | None


def check_sampler(guest: Guest, first_token: int, progress: Progress) -> SamplerCheck | None:
    """Judges each draw on the package's own logits. None if those are not finite."""
    model = LanguageModel.of(guest.package)
    # Half of the vocabulary counts as seen, which is more than a context or a window may hold.
    seen = list(range(0, model.vocab_size, 2))
    unbounded = replace(model, max_length=model.vocab_size, penalty_window=0)
    loop, steps = TokenLoop(guest, unbounded), min(_STEPS, model.max_length)
    first_logits = next(logits(guest, [first_token]))
    if not np.isfinite(first_logits).all():
        return None
    # So warm that every token has a chance, and a fault moves the draw however sure the model is.
    warm = float(np.float32(2 * first_logits.std(dtype=np.float64))) or 1.0
    trials = {
        "greedy decoding": SamplerSettings(1, 0, 0, 1),
        "top-k": SamplerSettings(1, 4 * warm, min(3, model.vocab_size - 1), 1),
        "top-p": SamplerSettings(1, warm, 0, 0.625),
        "a repetition penalty": SamplerSettings(1.75, warm, 0, 1),
    }
    draws = 0
    for seed, (name, settings) in enumerate(trials.items()):
        progress.advance("Checking the sampler", seed, len(trials), name)
        sequence = scheduler.Sequence(seen, limit=0)
        plan = scheduler.Plan([first_token], [0], [0], [sequence], [[0]], [0], steps)
        plan.lengths = [steps]
        loop.start(plan, settings, [seed])
        tokens = [drawn for (drawn,), _ in iter(partial(loop.receive, SILENT), None)]
        failure = _wrong_end(tokens, steps, model.defaults["end_ids"])
        rows = logits(guest, [first_token, *tokens][: min(len(tokens) or 1, steps)], chunk_rows=1)
        for step, (token, (row,)) in enumerate(zip(tokens, rows, strict=False)):
            penalized = _penalized(row, seen + tokens[:step], settings.repetition_penalty)
            right = _right_tokens(penalized, settings, uniform(seed, step + 1))
            if token not in right:
                failure = failure or f"it drew token {token}, and NumPy draws {right[0]}"
        draws += len(tokens)
        if failure:
            break
    progress.advance("Checking the sampler", len(trials), len(trials))
    return SamplerCheck(draws, failure and f"with {name}, {failure}")


def probabilities(logits: Array, temperature: float, top_k: int, top_p: float) -> Array:
    """Of each token, in float64. All that tie with the last of the top k stay."""
    values = np.asarray(logits, np.float32).astype(np.float64)
    order = np.argsort(-values, kind="stable")
    if top_k:
        order = order[values[order] >= values[order[min(top_k, len(order)) - 1]]]
    weights = np.exp((values[order] - values.max()) / np.float32(temperature))
    kept = np.cumsum(weights) - weights < np.float32(top_p) * weights.sum()
    result = np.zeros(len(values))
    result[order[kept]] = weights[kept] / weights[kept].sum()
    return result


def uniform(seed: int, position: int) -> float:
    """A sequence's random number in [0, 1), from SplitMix64."""

    def mix(x: int) -> int:
        x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
        x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
        return x ^ x >> 31

    return mix((mix(seed) + (position + 1) * 0x9E3779B97F4A7C15) % 2**64) / 2**64


def _penalized(logits: Array, seen: Sequence[int], penalty: float) -> Array:
    result, chosen = logits.copy(), logits[seen]
    result[seen] = np.where(chosen < 0, chosen * penalty, chosen / penalty)
    return result


def _right_tokens(logits: Array, settings: SamplerSettings, point: float) -> list[int]:
    """Those whose share of [0, 1) holds the point, or would after a rounding error."""
    if settings.temperature == 0:
        return [int(logits.argmax())]
    right = []
    for change in (0, -_SLACK, _SLACK):
        shares = probabilities(
            logits, settings.temperature, settings.top_k, settings.top_p + change
        )
        ends = np.cumsum(shares)
        is_near = (ends - shares - _SLACK < point) & (point < ends + _SLACK)
        right += np.flatnonzero(is_near & (shares > 0)).tolist()
    return right


def _wrong_end(tokens: Sequence[int], steps: int, end_ids: Sequence[int]) -> str | None:
    due = next((count for count, token in enumerate(tokens, 1) if token in end_ids), steps)
    return None if len(tokens) == due else f"the answer ended after {len(tokens)} tokens, not {due}"
