"""Rotary position embeddings: the frequencies of each kind, and the tables that follow from them.

The frequencies are rounded to float32 at the same steps as in transformers. A position multiplies
their last bit by thousands, so more exact ones would agree with it less.
"""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float32]


@dataclass(frozen=True)
class Linear:
    """Slows every pair by `factor`."""

    factor: float

    def frequencies(self, periods: Floats, theta: float) -> Floats:
        return np.asarray(np.reciprocal(periods) / self.factor, np.float32)


@dataclass(frozen=True)
class Yarn:
    """Slows the pairs that turn under `beta_slow` times in the original length, keeps those that
    turn over `beta_fast` times, and blends by index between them."""

    factor: float
    original_length: int
    beta_fast: float
    beta_slow: float
    truncate: bool

    def frequencies(self, periods: Floats, theta: float) -> Floats:
        pairs = len(periods)
        low, high = (
            pairs * math.log(self.original_length / (turns * math.tau)) / math.log(theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        if self.truncate:
            low, high = math.floor(low), math.ceil(high)
        low, high = max(low, 0), min(high, 2 * pairs - 1)
        ramp = (np.arange(pairs, dtype=np.float32) - low) / (high - low or 0.001)
        kept = 1 - ramp.clip(0, 1)
        slowed = np.reciprocal(self.factor * periods)
        return np.asarray(slowed * (1 - kept) + np.reciprocal(periods) * kept, np.float32)


@dataclass(frozen=True)
class Llama3:
    """Like YaRN, but blends by the number of turns."""

    factor: float
    original_length: int
    low_turns: float
    high_turns: float

    def frequencies(self, periods: Floats, theta: float) -> Floats:
        plain = np.reciprocal(periods)
        turns = np.reciprocal(np.reciprocal(plain) * math.tau) * self.original_length
        kept = ((turns - self.low_turns) / (self.high_turns - self.low_turns)).clip(0, 1)
        return np.asarray((1 - kept) * plain / self.factor + kept * plain, np.float32)


@dataclass(frozen=True)
class Rope:
    """Element i of a head is paired with element i + head_dim / 2."""

    head_dim: int
    theta: float
    scaling: Linear | Yarn | Llama3 | None = None
    attention_factor: float = 1.0

    def frequencies(self) -> Floats:
        """Radians per position, for each pair."""
        exponents = np.arange(0, self.head_dim, 2, dtype=np.float32) / self.head_dim
        # Powers, cosines and sines go through float64, so that every host rounds them alike.
        periods = np.power(np.float32(self.theta), exponents, dtype=np.float64).astype(np.float32)
        if self.scaling is None:
            return np.reciprocal(periods)
        return self.scaling.frequencies(periods, self.theta)

    def tables(self, length: int) -> tuple[Floats, Floats]:
        """Cosines and sines [length, head_dim / 2], times the attention factor."""
        angles = np.outer(np.arange(length, dtype=np.float32), self.frequencies())
        cos = np.cos(angles, dtype=np.float64).astype(np.float32)
        sin = np.sin(angles, dtype=np.float64).astype(np.float32)
        factor = np.float32(self.attention_factor)
        return cos * factor, sin * factor
