"""Which positions an attention mask marks as padding, and where they lie in a tensor."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from tvm_qwen.system.arrays import Array

# An additive mask at or below this hides a key.
HIDDEN = -1e4


@dataclass(frozen=True)
class Padding:
    # Each is [batch, positions]: for the new tokens, and for those together with the past.
    masks: tuple[Array, ...] = ()

    @classmethod
    def of(cls, inputs: Mapping[str, Array]) -> Self:
        """A position is padding if the mask hides it, even from itself."""
        mask = next((v for name, v in inputs.items() if "attention_mask" in name.lower()), None)
        if mask is None or not mask.size or mask.ndim not in (2, 4):
            return cls()
        if mask.ndim == 2:
            padded = mask == 0
        else:
            hidden = mask[:, 0] <= HIDDEN if mask.dtype.kind == "f" else mask[:, 0] == 0
            queries, keys = hidden.shape[1:]
            padded = hidden[:, 0] if queries == 1 else hidden.diagonal(keys - queries, 1, 2)
        if not padded.any():
            return cls()
        ids = next((v for v in inputs.values() if v.ndim == 2 and v is not mask), padded)
        return cls((padded[:, -ids.shape[1] :], padded))

    def rows(self, shape: tuple[int, ...]) -> Array:
        """For each row of a tensor, whether it is padding. None is, if its axes are ambiguous."""
        leading = shape[:-1]
        for mask in self.masks:
            batch, positions = mask.shape
            if leading == (mask.size,):
                return mask.reshape(-1)
            axes = [axis for axis in range(1, len(leading)) if leading[axis] == positions]
            if len(axes) == 1 and leading[0] == batch:
                spread = [batch, *(positions if a in axes else 1 for a in range(1, len(leading)))]
                return np.broadcast_to(mask.reshape(spread), leading).reshape(-1)
        return np.zeros(math.prod(leading), bool)
