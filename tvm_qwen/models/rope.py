"""Rotary position embeddings: their fields in a config, their frequencies and their tables.

The frequencies are rounded to float32 at the same steps as in transformers. A position multiplies
their last bit by thousands, so more exact ones would agree with it less.
"""

import math
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from tvm_qwen.models.fields import Fields

Floats = NDArray[np.float32]
# Settings of a GGUF file that config.json has no name for.
GGUF_GAIN, GGUF_DIVISORS = "rope.scaling.attn_factor", "rope_freqs.weight"
GGUF_WIDTH = "rope.dimension_count"
_TYPES = ("default", "linear", "yarn", "llama3")
_ORIGINAL_LENGTH = "original_max_position_embeddings"


@dataclass(frozen=True)
class Interpolation:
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
class LongRope:
    """Slows each pair by a factor of its own, and by another in a text over the original length."""

    factors: tuple[float, ...]
    long_factors: tuple[float, ...]
    original_length: int

    def frequencies(self, periods: Floats, theta: float) -> Floats:
        return np.asarray(np.reciprocal(np.array(self.factors, np.float32) * periods), np.float32)


RopeScaling = Interpolation | Yarn | Llama3 | LongRope


@dataclass(frozen=True)
class Rope:
    """Turns the first `width` elements of a head, and pairs element i with i + width / 2."""

    width: int
    theta: float
    scaling: RopeScaling | None = None
    attention_factor: float = 1.0
    divisors: tuple[float, ...] = ()
    """Slow each pair by a factor of its own too. That is how GGUF holds Llama 3's scaling."""

    @property
    def reach(self) -> int:
        """The positions that YaRN stretches a model to."""
        yarn = self.scaling
        return int(yarn.factor * yarn.original_length) if isinstance(yarn, Yarn) else 0

    @property
    def switch(self) -> int | None:
        """The length beyond which a text turns otherwise, from its first position on."""
        return self.scaling.original_length if isinstance(self.scaling, LongRope) else None

    def for_length(self, length: int) -> "Rope":
        """As it turns a text of so many tokens."""
        scaling = self.scaling
        if isinstance(scaling, LongRope) and length > scaling.original_length:
            return replace(self, scaling=replace(scaling, factors=scaling.long_factors))
        return self

    def frequencies(self) -> Floats:
        """Radians per position, for each pair."""
        exponents = np.arange(0, self.width, 2, dtype=np.float32) / self.width
        # Powers, cosines and sines go through float64, so that every host rounds them alike.
        periods = np.power(np.float32(self.theta), exponents, dtype=np.float64).astype(np.float32)
        scaled = (self.scaling or Interpolation(1)).frequencies(periods, self.theta)
        return np.asarray(scaled / (self.divisors or 1), np.float32)

    def tables(self, length: int) -> tuple[Floats, Floats]:
        """Cosines and sines [length, width / 2], times the attention factor."""
        angles = np.outer(np.arange(length, dtype=np.float32), self.frequencies())
        cos = np.cos(angles, dtype=np.float64).astype(np.float32)
        sin = np.sin(angles, dtype=np.float64).astype(np.float32)
        factor = np.float32(self.attention_factor)
        return cos * factor, sin * factor


def read_width(config: Fields, head_dim: int, default_factor: float | None) -> int:
    """How many of a head's elements turn. With no default factor, all of them must."""
    place, name = _place_of(config, "partial_rotary_factor"), "partial_rotary_factor"
    if GGUF_WIDTH in config:
        place, name, width = config, GGUF_WIDTH, config.integer(GGUF_WIDTH, most=head_dim)
    else:
        width = int(head_dim * place.number(name, default_factor or 1, most=1))
    if width < head_dim and not default_factor:
        raise place.error(name, "this family rotates whole heads")
    if width % 2 or not width:
        raise place.error(name, f"RoPE turns pairs of elements, and that makes {width}")
    return width


def scaling_fields(config: Fields) -> Fields:
    return config.section("rope_scaling" if config.get("rope_scaling") else "rope_parameters")


def read_rope(
    config: Fields, width: int, max_positions: int, default_theta: float | None = None
) -> Rope:
    """Reads transformers 4's `rope_theta` and `rope_scaling`, or 5's `rope_parameters`."""
    fields = scaling_fields(config)
    kind = fields.choice(fields.spelling("rope_type", "type"), _TYPES, "default")
    # transformers ignores the fields that a type does not have, such as vLLM's `attn_factor`.
    for name, value in fields.values.items():
        if isinstance(value, dict):
            raise fields.error(name, "all layers must have the same RoPE")
    scaling = _read_scaling(kind, config, fields, max_positions)
    gain = config.number(GGUF_GAIN, 1)
    if isinstance(scaling, Yarn):
        gain *= _read_attention_factor(fields, scaling.factor)
    return Rope(
        width, read_theta(config, default_theta), scaling, gain, config.numbers(GGUF_DIVISORS)
    )


def _read_scaling(
    kind: str, config: Fields, fields: Fields, max_positions: int
) -> RopeScaling | None:
    if kind in ("default", "linear"):
        return Interpolation(_read_factor(fields)) if kind == "linear" else None
    place = config if _ORIGINAL_LENGTH in config else fields
    original = place.integer(_ORIGINAL_LENGTH, max_positions)
    if kind == "llama3":
        low = fields.number("low_freq_factor")
        high = fields.number("high_freq_factor", above=low)
        return Llama3(_read_factor(fields), original, low, high)
    factor = _read_factor(fields, max_positions / original)
    fast, slow = fields.number("beta_fast", 32), fields.number("beta_slow", 1)
    return Yarn(factor, original, fast, slow, fields.flag("truncate", True))


def read_theta(config: Fields, default: float | None = None) -> float:
    return _place_of(config, "rope_theta").number("rope_theta", default or 10000, above=1)


def _place_of(config: Fields, name: str) -> Fields:
    """Versions of transformers prefer different places, so all that give a field must agree."""
    places = [config, config.section("rope_parameters"), config.section("rope_scaling")]
    first, *others = [place for place in places if name in place] or [config]
    for place in others:
        place.require_neutral(name, first.get(name), f'"{first.prefix}{name}" is {first.get(name)}')
    return first


def _read_factor(fields: Fields, default: float | None = None) -> float:
    factor = fields.number("factor", default)
    if factor < 1:
        raise fields.error("factor", "it must be at least 1")
    return factor


def _read_attention_factor(fields: Fields, factor: float) -> float:
    def gain(mscale: float) -> float:
        return 0.1 * mscale * math.log(factor) + 1

    default = gain(1)
    if fields.get("mscale") and fields.get("mscale_all_dim"):
        default = gain(fields.number("mscale")) / gain(fields.number("mscale_all_dim"))
    return fields.number("attention_factor", default)
