"""The logits of every position of one sequence, for `run` and `validate`."""

from collections.abc import Iterable, Iterator

import numpy as np

from tvm_qwen.package.language_model import LanguageModel
from tvm_qwen.runner.guest import Guest
from tvm_qwen.runner.step_inputs import write_step
from tvm_qwen.system.arrays import Array


def logits(
    guest: Guest, token_ids: Iterable[int], *, chunk_rows: int | None = None
) -> Iterator[Array]:
    """Yields float32 [rows, vocab] for all positions in order, at most `chunk_rows` at a time.

    The bits do not depend on `chunk_rows`. This overwrites the cache, so the guest must not be
    one that an `Engine` uses.
    """
    model = LanguageModel.of(guest.package)
    ids = model.checked_ids(token_ids, "input_ids")
    tensors, step = model.tensors, min(chunk_rows or model.chunk_rows, model.chunk_rows)

    blocks = range(tensors["block_table"].shape[1])
    for start in range(0, len(ids), step):
        chunk = ids[start : start + step]
        rows = np.arange(len(chunk))
        write_step(
            guest,
            model,
            token_ids=chunk,
            positions=start + rows,
            sequences=np.zeros_like(rows),
            picks=(),
            blocks=[(0, blocks)],
        )
        entry = "decode" if len(chunk) == 1 else "prefill"
        guest.call(entry, len(chunk))
        yield np.concatenate(
            [head_logits(guest, model, entry, picks) for picks in head_calls(model, rows)]
        )


def head_calls(model: LanguageModel, picks: Array) -> list[Array]:
    """`picks` in parts that the head has room for, which with a large vocabulary is few rows."""
    most = model.tensors["picks"].shape[0]
    return np.split(picks, range(most, len(picks), most))


def head_logits(guest: Guest, model: LanguageModel, entry: str, picks: Array) -> Array:
    """The logits of some of the rows that `entry` has just run."""
    guest.write(model.tensors["picks"], picks)
    guest.call(f"{entry}_head", len(picks))
    return guest.read(model.tensors["logits"], len(picks))
