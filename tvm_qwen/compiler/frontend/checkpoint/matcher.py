"""Compares the tensors that are stored with those that a config implies."""

from collections.abc import Callable, Collection, Mapping

import numpy as np

from tvm_qwen.compiler.frontend.checkpoint.shards import EMBEDDING, HEAD, Tensor
from tvm_qwen.system.arrays import Array
from tvm_qwen.system.errors import InputError


class TensorMatcher:
    """Hands out stored tensors, and remembers every way in which they differ from the config."""

    def __init__(self, stored: Mapping[str, Tensor], types: Collection[str]) -> None:
        self.stored, self.types = stored, types
        # Older checkpoints hold RoPE's frequencies, which transformers ignores too.
        self.claimed = {key for key in stored if key.endswith("rotary_emb.inv_freq")}
        # For each claim, in order.
        self.taken: list[Tensor | None] = []
        self.missing: list[str] = []
        self.misshapen: list[str] = []
        self.mistyped: list[str] = []

    def claim(self, key: str, shape: tuple[int, ...]) -> Callable[[], Array]:
        """What loads the tensor, once `check` has passed."""
        tensor = self.stored.get(key)
        if key in self.claimed:  # fused gate and up projections share a tensor
            pass
        elif tensor is None:
            self.missing.append(repr(key))
        elif tensor.shape != shape:
            self.misshapen.append(f"{key!r} is {list(tensor.shape)}, not {list(shape)}")
        elif tensor.dtype not in self.types:
            self.mistyped.append(f"{key!r} is {tensor.dtype}")
        self.claimed.add(key)
        self.taken.append(tensor)
        return lambda: finite(self.stored[key].read(), self.stored[key])

    def check(self, heading: str) -> None:
        faults = {
            "missing": self.missing,
            "unexpected": [
                repr(t.key) for key, t in self.stored.items() if key not in self.claimed
            ],
            "misshapen": self.misshapen,
            f"not one of {', '.join(self.types)}": self.mistyped,
        }
        lines = [f"\n  {kind}: {_first_few(found)}" for kind, found in faults.items() if found]
        if self.missing == [repr(HEAD)] and self.stored[EMBEDDING].key != EMBEDDING:
            lines.append("\nA base model is saved with no head, and this one's is not tied.")
        if lines:
            raise InputError(f"{heading}:{''.join(lines)}")


def _first_few(items: list[str]) -> str:
    return "; ".join(items if len(items) <= 5 else [*items[:4], f"and {len(items) - 4} more"])


def finite(values: Array, tensor: Tensor) -> Array:
    """What was read of `tensor`, in float32, if it is all finite."""
    if values.dtype.name == "bfloat16":  # the upper half of a float32; a cast takes twice as long
        values = np.left_shift(values.view(np.uint16), 16, dtype=np.uint32).view(np.float32)
    values = values.astype(np.float32, copy=False)
    if not (np.isfinite(values.min()) and np.isfinite(values.max())):
        first = np.unravel_index(np.isfinite(values).argmin(), values.shape)
        raise InputError(
            f"{tensor.path}: tensor {tensor.key!r} holds {values[first]} at "
            f"{list(map(int, first))}. Weights must be finite."
        )
    return values
