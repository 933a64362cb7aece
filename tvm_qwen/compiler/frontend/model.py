"""Any MODEL as Relax entries, with what its package must carry besides."""

import dataclasses
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Self

from tvm import IRModule

from tvm_qwen.compiler.fitting import Fitted
from tvm_qwen.compiler.frontend.checkpoint.checkpoint import Checkpoint
from tvm_qwen.compiler.frontend.checkpoint.entries import Capacity, blocks_for, decoder_entries
from tvm_qwen.compiler.frontend.relax.model import RelaxModel
from tvm_qwen.compiler.frontend.relax.reader import read_module
from tvm_qwen.compiler.frontend.relax.writer import write_module
from tvm_qwen.compiler.frontend.source import is_checkpoint
from tvm_qwen.compiler.graph.function import Function
from tvm_qwen.compiler.graph.ops.paged import BLOCK_TOKENS
from tvm_qwen.compiler.options import DEFAULT_CHUNK_ROWS, DEFAULT_MAX_LENGTH, CompileOptions
from tvm_qwen.models.families import Families
from tvm_qwen.models.layers import Attention
from tvm_qwen.numerics.modes import Mode
from tvm_qwen.package.signature import EMBEDDING
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.progress import SILENT, Progress


@dataclass(frozen=True)
class Model:
    entries: Sequence[Function]
    extras: Mapping[str, Any] = field(default_factory=dict)
    files: Mapping[str, bytes] = field(default_factory=dict)
    # For a checkpoint as it was imported: the same model with the sizes of other options.
    resized: Callable[[CompileOptions], "Model"] | None = None
    # What it was made from, if that can be run on a text.
    checkpoint: Checkpoint | None = None
    # As `Context.fitted`. Empty unless the model is calibrated.
    fitted: Mapping[str, Fitted] = field(default_factory=dict)
    # What `entries` were decoded from, once they have been through Relax.
    module: IRModule | None = None

    @classmethod
    def from_relax(cls, model: RelaxModel) -> Self:
        carried = model.extras, model.files
        return cls(read_module(model), *carried, checkpoint=model.checkpoint, module=model.module)

    def to_relax(self) -> RelaxModel:
        return dataclasses.replace(
            write_module(self.entries),
            extras=self.extras,
            files=self.files,
            checkpoint=self.checkpoint,
        )


def import_model(
    path: Path, options: CompileOptions, progress: Progress = SILENT, families: Families = ()
) -> Model:
    """`path` is what `source.resolve` gives."""
    if not is_checkpoint(path):
        if flags := options.checkpoint_flags:
            raise InputError(
                f"{flags[0]} is for checkpoints, and {path} is an ONNX file; "
                "--input-shapes sets its sizes"
            )
        from tvm_qwen.compiler.frontend.onnx.importer import import_onnx

        return Model([import_onnx(path, options.flags["input_shapes"], progress)])

    if options.flags["input_shapes"]:
        raise InputError(
            f"--input-shapes is for ONNX files, and {path} is a checkpoint; "
            "--max-length and --max-batch set its sizes"
        )
    checkpoint = open_checkpoint(path, progress, families)
    _note_conversions(checkpoint, options.mode, progress)
    return _language_model(checkpoint, checkpoint.text_files(progress), options)


def outline_model(folder: Path, options: CompileOptions, families: Families = ()) -> Model:
    """One that can be planned but not built, from a config.json alone."""
    return _language_model(Checkpoint.outline(folder, families), {}, options)


def _language_model(
    checkpoint: Checkpoint, files: Mapping[str, bytes], options: CompileOptions
) -> Model:
    capacity = _capacity(options, checkpoint.config.max_positions)
    facts = {
        "vocab_size": checkpoint.config.vocab_size,
        "max_length": capacity.max_length,
        "max_batch": capacity.max_batch,
        "block_tokens": BLOCK_TOKENS,
        "cache_blocks": capacity.cache_blocks,
        "defaults": dataclasses.asdict(checkpoint.generation_defaults),
    }
    extras: dict[str, Any] = {"language_model": facts}
    if embedding := checkpoint.embedding:
        if capacity.max_batch > 1:
            raise InputError(
                f"--max-batch {capacity.max_batch}: {checkpoint.path} is an embedding model, "
                "which takes one sequence at a time"
            )
        extras[EMBEDDING] = {"width": embedding.width, "pooling": list(embedding.poolings)}
    entries = decoder_entries(checkpoint, capacity)
    if entries[0].state:
        facts["state_slots"] = capacity.state_slots
    for rope in (each.rope for each in checkpoint.config.find(Attention)):
        if rope and rope.switch and rope.switch < capacity.max_length:
            facts["rope_switch"] = rope.switch
    resized = partial(_language_model, checkpoint, files)
    return Model(entries, extras, files, resized, checkpoint)


def open_checkpoint(path: Path, progress: Progress = SILENT, families: Families = ()) -> Checkpoint:
    """A checkpoint's folder, or a GGUF file."""
    if path.is_dir():
        return Checkpoint.open(path, progress, families)

    from tvm_qwen.compiler.frontend.gguf.checkpoint import open_gguf

    return open_gguf(path, progress, families)


def _note_conversions(checkpoint: Checkpoint, mode: Mode, progress: Progress) -> None:
    converted = Counter(
        kind
        for key, kind in checkpoint.quantized_types.items()
        if not mode.keeping_format(checkpoint.use(key))
    )
    if converted:
        kinds = ", ".join(f"{count} of {kind}" for kind, count in converted.most_common())
        progress.note(
            f"Tensors of {checkpoint.path} that are dequantised, and converted for "
            f"--numerics {mode.numerics}: {kinds}."
        )


def _capacity(options: CompileOptions, max_positions: int) -> Capacity:
    length = options.flags["max_length"] or min(DEFAULT_MAX_LENGTH, max_positions)
    if length > max_positions:
        raise InputError(f"--max-length {length}: this model has only {max_positions} positions")
    batch = options.flags["max_batch"] or 1
    rows = options.flags["chunk_rows"] or max(DEFAULT_CHUNK_ROWS, batch)
    if rows < batch:
        raise InputError(f"--chunk-rows {rows}: a batch of {batch} needs at least as many rows")
    blocks = options.flags["cache_blocks"] or batch * blocks_for(length)
    if blocks < blocks_for(length):
        raise InputError(
            f"--cache-blocks {blocks}: one sequence of {length} tokens needs {blocks_for(length)}"
        )
    return Capacity(length, batch, rows, blocks)
