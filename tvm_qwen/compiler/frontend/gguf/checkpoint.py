"""A GGUF model as a checkpoint: its metadata and its tensors, under transformers' names.

Each key is honoured or refused, and the tensors are checked against them.
"""

import contextlib
import math
from collections.abc import Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

import gguf
import numpy as np

from tvm_qwen.compiler.frontend.checkpoint.checkpoint import Checkpoint
from tvm_qwen.compiler.frontend.checkpoint.generation_defaults import gguf_defaults
from tvm_qwen.compiler.frontend.checkpoint.tensors import FLOAT_TYPES, TensorMatcher
from tvm_qwen.compiler.frontend.gguf.files import GgufFiles, GgufTensor
from tvm_qwen.compiler.frontend.gguf.tokenizer import Vocabulary
from tvm_qwen.models.decoder import ModelConfig, Shapes
from tvm_qwen.models.families import Families, find_family
from tvm_qwen.models.family import Family
from tvm_qwen.models.fields import Fields
from tvm_qwen.models.rope import GGUF_GAIN, GGUF_WIDTH
from tvm_qwen.system.errors import InputError
from tvm_qwen.system.progress import Progress

_EMBEDDING, _WINDOW = "token_embd.weight", "attention.sliding_window"
# By the field of config.json's `rope_scaling`.
_SCALING_KEYS = {
    "original_max_position_embeddings": "rope.scaling.original_context_length",
    **{name: f"rope.scaling.yarn_{name}" for name in ("beta_fast", "beta_slow", "truncate")},
}
# Besides those that are translated one to one.
_HONOURED = {
    "attention.value_length", GGUF_WIDTH, "rope.scale_linear", "rope.scaling.factor",
    "rope.scaling.type", "rope.scaling.yarn_attn_factor", _WINDOW, GGUF_GAIN, "vocab_size",
}  # fmt: skip
# llama.cpp never reads these for our architectures. Each is a remark of an old converter's, or
# describes a part that they lack, and that would be refused by its tensors or by another key.
_IDLE = {
    "use_parallel_residual", "tensor_data_layout", "rope.scaling.finetuned", "vocab_size_unpadded",
    "attention.layer_norm_epsilon", "attention.group_norm_epsilon", "attention.group_norm_groups",
    "post_norm_epsilon", "swin_norm", "rescale_every_n_layers",
    "expert_feed_forward_length", "expert_used_count", "expert_weights_norm",
    "expert_shared_count", "expert_shared_feed_forward_length", "expert_chunk_feed_forward_length",
    "leading_dense_block_count", "moe_every_n_layers", "interleave_moe_layer_step",
    "attention.q_lora_rank", "attention.kv_lora_rank", "attention.relative_buckets_count",
    "attention.key_length_mla", "attention.value_length_mla",
    "attention.sliding_window_pattern", "attention.key_length_swa", "attention.value_length_swa",
    "rope.dimension_count_swa", "rope.freq_base_swa",
    "decoder_start_token_id", "decoder_block_count", "features_length", "token_shift_count",
    "time_mix_extra_dim", "time_decay_extra_dim",
}  # fmt: skip
_IDLE_GROUPS = ("ssm.", "wkv.", "kda.", "shortconv.", "posnet.", "convnext.")
# The values at which a key does nothing. For any other key that is 0, which means "not set".
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "attention.causal": (True,),
    **dict.fromkeys(("embedding_scale", "logit_scale", "residual_scale"), (0, 1)),
    "hidden_activation": ("silu", "swish", "swiglu"),
    "expert_gating_func": (0, 1),  # softmax
    "expert_group_count": (0, 1),
    "expert_group_used_count": (0, 1),
    "expert_weights_scale": (0, 1),
    "rope.scaling.yarn_ext_factor": (-1, 1),
}


def open_gguf(path: Path, progress: Progress, families: Families) -> Checkpoint:
    files = GgufFiles.open(path)
    family, config = _read_config(files, families, progress)
    shapes = config.weight_shapes()
    names = {key: family.gguf_name(key) for key in shapes}
    changes = {key: family.gguf_change(key, shape) for key, shape in shapes.items()}
    stored_shapes = {names[key]: changes[key].shape or shape for key, shape in shapes.items()}
    tensors = _unfused(files.tensors, family, stored_shapes)
    matcher = TensorMatcher(tensors, _readable_types())
    for name, shape in stored_shapes.items():
        matcher.claim(name, shape)
    matcher.check(f"The tensors in {path} do not fit its metadata")
    weights = {key: tensors[names[key]].as_weight(key, shapes[key], changes[key]) for key in shapes}
    types = {key: tensors[name].dtype for key, name in names.items()}
    types = {key: kind for key, kind in types.items() if kind not in FLOAT_TYPES}
    vocabulary = Vocabulary.read(files.metadata, config.vocab_size)
    defaults = gguf_defaults(files.metadata, vocabulary.end_ids, config.vocab_size, progress)
    return Checkpoint(path, family, config, defaults, weights, vocabulary.text_files, None, types)


def _unfused(
    stored: Mapping[str, GgufTensor], family: Family, shapes: Shapes
) -> dict[str, GgufTensor]:
    """The family's tensors, with those apart that it has apart."""
    names = (n for n in stored if n not in family.gguf_rope_tensors and not family.gguf_ignores(n))
    tensors = {name: stored[name] for name in names}
    for name, tensor in stored.items():
        parts = _fused_parts(name, type(family))
        counts = {part: shapes[part][0] for part in parts if part in shapes}
        if not counts or counts.keys() & stored.keys():
            continue
        if tensor.shape[:1] != (total := sum(counts.values()),):
            raise InputError(
                f"{tensor.path}: tensor {name!r} is {list(tensor.shape)}, but the metadata's "
                f"{', '.join(counts)} have {total} rows."
            )
        del tensors[name]
        for (part, count), end in zip(counts.items(), accumulate(counts.values()), strict=True):
            tensors[part] = tensor.rows(end - count, count)
    return tensors


def _readable_types() -> list[str]:
    """Those that the package can dequantise."""
    names = []
    for kind, (_, block_bytes) in gguf.GGML_QUANT_SIZES.items():
        with contextlib.suppress(NotImplementedError):
            gguf.dequantize(np.zeros((1, block_bytes), np.uint8), kind)
            names.append(kind.name)
    return names


def _read_config(
    files: GgufFiles, added: Families, progress: Progress
) -> tuple[Family, ModelConfig]:
    metadata, tensors = files.metadata, files.tensors
    metadata.require_neutral("general.type", "model", "only a whole model can be compiled")
    kind = find_family(metadata, "general.architecture", added)
    keys, names = metadata.below(str(kind.architecture)), kind.gguf_keys
    known = {*names.values(), *_SCALING_KEYS.values(), *_HONOURED, *_IDLE}
    for key, value in keys.values.items():
        is_known = key in known or key.startswith(_IDLE_GROUPS)
        if not is_known and value not in _NEUTRAL.get(key, (0,)):
            raise keys.error(key, "that is not supported, and may change what the model computes")
    if _EMBEDDING not in tensors:
        raise InputError(f"{keys.path} has no tensor {_EMBEDDING!r}, so it is no whole model.")

    factor = keys.spelling("rope.scaling.factor", "rope.scale_linear")
    scaling = {f"rope_scaling.{n}": key for n, key in (_SCALING_KEYS | {"factor": factor}).items()}
    fields = keys.renamed(names | scaling)
    fields.values.setdefault("vocab_size", math.prod(tensors[_EMBEDDING].shape[:-1]))
    fields.values["rope_scaling"] = _rope_scaling(keys, factor, progress)
    stored = {*tensors, *(part for name in tensors for part in _fused_parts(name, kind))}
    family = kind(fields, stored)

    size = family.head_dim
    keys.require_neutral("attention.value_length", size, f"a key has {size} elements")
    for name in filter(tensors.__contains__, family.gguf_rope_tensors):
        fields.values[name] = _read_divisors(tensors[name], family.rotary_width)
    config = family.config()
    if (
        _WINDOW not in names.values()
        and 0 < keys.integer(_WINDOW, 0, least=0) < config.max_positions
    ):
        raise keys.error(_WINDOW, "a sliding window is not supported")
    return family, config


def _fused_parts(name: str, family: type[Family]) -> list[str]:
    module = name.rpartition(".")[0].rpartition(".")[2]
    return [name.replace(module, part) for part in family.gguf_fused.get(module, ())]


def _rope_scaling(keys: Fields, factor_key: str, progress: Progress) -> dict[str, Any]:
    kind = keys.choice("rope.scaling.type", ("none", "linear", "yarn"), "linear")
    factor = keys.number(factor_key) if kind != "none" and keys.get(factor_key) else 1.0
    if kind != "yarn":
        return {} if factor == 1 else {"rope_type": kind, "factor": factor}
    # The converter writes config.json's `attention_factor` here, which replaces the usual gain, or
    # its `attn_factor`, which transformers ignores. The file does not say which.
    key, usual = "rope.scaling.yarn_attn_factor", 0.1 * math.log(factor) + 1
    if not math.isclose(keys.number(key, usual), usual, rel_tol=1e-6):
        progress.note(f'{keys.path}: "{keys.prefix}{key}" is not applied, as in llama.cpp.')
    given = {name: keys.get(key) for name, key in _SCALING_KEYS.items()}
    return {"rope_type": kind, "factor": factor, **given}


def _read_divisors(tensor: GgufTensor, width: int) -> list[float]:
    fits = tensor.shape == (width // 2,) and tensor.dtype == "F32"
    if not (fits and np.isfinite(values := tensor.read()).all() and values.min() > 0):
        raise InputError(
            f"{tensor.path}: tensor {tensor.key!r} must be {width // 2} positive F32 numbers."
        )
    return list(values.tolist())
