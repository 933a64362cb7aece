"""What a language model reads in one step, whoever drives it."""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike

from tvm_qwen.package.language_model import LanguageModel, SlotRoute
from tvm_qwen.package.signature import LENGTHS, SLOT_TABLE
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
    routes: Iterable[tuple[int, SlotRoute]] = (),
    lengths: Iterable[tuple[int, int]] = (),
) -> None:
    """`blocks` pairs each number in `sequences` with that sequence's blocks of the cache.

    Its recurrent state lies in the slot of that number, unless `routes` pairs it with others.
    `lengths` counts its tokens, with those still to be read. By default they fill the context.
    """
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
    if model.state_slots:
        given = dict(routes)
        inputs[SLOT_TABLE] = [given.get(each, SlotRoute(each)) for each in range(model.max_batch)]
    if model.rope_switch:
        counts = dict(lengths)
        inputs[LENGTHS] = [counts.get(each, model.max_length) for each in range(model.max_batch)]
    for name, values in inputs.items():
        if np.size(values):  # a step within a long prompt picks no row
            guest.write(model.tensors[name], values)
