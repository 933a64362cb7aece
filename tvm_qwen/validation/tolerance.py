"""How far a package may lie from its reference."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from tvm_qwen.schedules.formats import FORMATS
from tvm_qwen.schedules.formats.format import QuantizedFormat
from tvm_qwen.system.arrays import Array
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.text import flag

DEFAULT_ATOL = 1e-3
DEFAULT_MAX_KL = 0.02
# With int8 weights, for outputs that are not logits: the norm of the error over the output's.
MAX_RELATIVE_ERROR = 0.05
# Both for `int4`, which has a sixteenth of the levels.
FOUR_BIT_MAX_KL, _FOUR_BIT_RELATIVE_ERROR = 0.5, 0.3
# What rounding alone may cost one node, as a share of the largest value in a row of its result.
_NODE_NOISE = 1e-4
# A last bit decides which way an activation is rounded, so a package and its rounded reference lie
# about as far apart as that rounding moves either. This many times as far is allowed.
_DRIFTS = 3


@dataclass(frozen=True)
class Tolerance:
    """With quantised weights or cache, `max_kl` takes the place of `atol`, unless that is given."""

    atol: float | None
    rtol: float
    max_kl: float | None
    is_quantized: bool
    is_default_kl: bool = False
    max_relative_error: float = MAX_RELATIVE_ERROR

    @classmethod
    def of(
        cls,
        numerics: object,
        atol: float | None,
        rtol: float | None,
        max_kl: float | None,
        cache_bits: object = 32,
    ) -> Self:
        if not isinstance(FORMATS.get(str(numerics)), QuantizedFormat) and cache_bits == 32:
            return cls(DEFAULT_ATOL if atol is None else atol, rtol or 0.0, max_kl, False)
        if atol is None and rtol:
            atol = DEFAULT_ATOL
        kl, relative = DEFAULT_MAX_KL, MAX_RELATIVE_ERROR
        if numerics == "int4":
            kl, relative = FOUR_BIT_MAX_KL, _FOUR_BIT_RELATIVE_ERROR
        limit = kl if max_kl is None else max_kl
        return cls(atol, rtol or 0.0, limit, True, max_kl is None, relative)

    def as_compiled(self, drift: float = 0) -> Self:
        """Against a reference that rounds as the package does, with that much `drift`."""
        if not self.is_quantized:
            return self
        return type(self)(
            max(self.atol or 0, DEFAULT_ATOL) + _DRIFTS * drift, self.rtol, None, False
        )

    def for_node(self, size: Array, row_scale: Array, scale: float) -> Array:
        """The own error allowed to values of these sizes, given their rows' and tensor's largest.

        Intermediates come in all magnitudes, so `atol` shrinks with a small one.
        """
        atol = DEFAULT_ATOL if self.atol is None else self.atol
        allowed: Array = _NODE_NOISE * np.maximum(size, row_scale) + self.rtol * size
        return allowed + atol * min(1.0, scale or 1.0)


def check_limits(**limits: float | None) -> None:
    for name, value in limits.items():
        if value is not None and not 0 <= value < math.inf:
            raise InputError(f"{flag(name)} {value}: give a finite number, 0 or more")
