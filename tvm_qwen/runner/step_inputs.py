"""What a language model reads in one step, whoever drives it."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from tvm_qwen.package.language_model import LanguageModel
from tvm_qwen.runner.guest import Guest


def write_step(
    guest: Guest,
    model: LanguageModel,
    *,
    token_ids: ArrayLike,
    positions: ArrayLike,
    sequences: ArrayLike,
    picks: ArrayLike,
    blocks: Iterable[tuple[int, Sequence[int]]],
) -> None:
    """`blocks` pairs each number in `sequences` with that sequence's blocks of the cache."""
    table = np.zeros(model.tensors["block_table"].shape, np.int32)
    for sequence, own in blocks:
        table[sequence, : len(own)] = own
    inputs = {
        "token_ids": token_ids,
        "positions": positions,
        "sequences": sequences,
        "picks": picks,
        "block_table": table,
    }
    for name, values in inputs.items():
        if np.size(values):  # a step within a long prompt picks no row
            guest.write(model.tensors[name], values)
