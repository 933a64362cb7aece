"""Logits as distributions over the next token: their divergence, and a text's perplexity."""

from dataclasses import dataclass

import numpy as np

from tvm_qwen.system.arrays import Array
from tvm_qwen.validation.difference import blocks


@dataclass(frozen=True)
class Perplexities:
    """Of a text of so many tokens: exp of the mean negative log-likelihood of all but the first."""

    tokens: int
    perplexity: float
    reference_perplexity: float


class TextLikelihood:
    """Takes the package's and the reference's logits for a text, in pieces of rows, in order."""

    def __init__(self, token_ids: Array) -> None:
        self._next_ids, self._rows = token_ids[1:], 0
        self._totals = np.zeros(2)

    def add(self, actual: Array, expected: Array) -> None:
        for block in blocks(actual, expected):
            ids = self._next_ids[self._rows : self._rows + len(block.actual)]
            self._rows += len(block.actual)
            for side, logits in enumerate((block.actual, block.expected)):
                self._totals[side] += _log_softmax(logits)[np.arange(len(ids)), ids].sum()

    def finish(self) -> Perplexities | None:
        """None if the run stopped before the text's end."""
        if self._rows < len(self._next_ids):
            return None
        with np.errstate(over="ignore"):
            ours, theirs = np.exp(-self._totals / len(self._next_ids))
        return Perplexities(len(self._next_ids) + 1, float(ours), float(theirs))


def kl_divergence(expected: Array, actual: Array) -> Array:
    """Of each row. A logit of -inf is ordinary, and NaN gives NaN."""
    log_p, log_q = _log_softmax(expected), _log_softmax(actual)
    with np.errstate(invalid="ignore"):
        terms = np.where(log_p == -np.inf, 0, np.exp(log_p) * (log_p - log_q))
    return np.asarray(np.maximum(terms.sum(axis=1), 0))


def _log_softmax(logits: Array) -> Array:
    with np.errstate(invalid="ignore"):
        shifted = logits - logits.max(axis=1, keepdims=True)
        return np.asarray(shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True)))
