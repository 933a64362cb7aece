"""compressed-tensors, which llm-compressor writes: packed integers, bytes or 8-bit floats."""

from typing import Any, ClassVar

import numpy as np

from tvm_qwen.compiler.frontend.checkpoint.quantized.codes import (
    EvenCodes,
    Load,
    Spacing,
    by_blocks,
    floats,
    read_groups,
    unpacked,
)
from tvm_qwen.compiler.frontend.checkpoint.quantized.fp8 import (
    FP8_TYPES,
    block_of,
    blocks_in,
    scaled_floats,
)
from tvm_qwen.compiler.frontend.checkpoint.quantized.method import (
    Method,
    Parts,
    Setting,
    matches,
    matrix_shape,
    require_shape,
)
from tvm_qwen.compiler.frontend.checkpoint.tensors import FLOAT_TYPES, StoredTensor
from tvm_qwen.models.fields import Fields
from tvm_qwen.system.arrays import Array

_FORMATS = ("pack-quantized", "int-quantized", "float-quantized", "naive-quantized")


class CompressedTensors(Method):
    refused: ClassVar[dict[str, tuple[Any, str]]] = {
        "transform_config": ({}, "transforms of the activations are not supported"),
        "moe_sparsity_config": ({}, "sparse experts are not supported"),
    }

    def __init__(self, fields: Fields) -> None:
        super().__init__(fields)
        fields.section("sparsity_config").choice("format", ["dense"], "dense")
        groups = fields.section("config_groups")
        # By target: the settings of its weights.
        self._targets: dict[str, Fields] = {}
        for group in map(groups.section, groups.values):
            if "weights" in group:
                (group if "format" in group else fields).choice("format", _FORMATS)
                _spacing(weights := group.section("weights"))
                self._targets |= dict.fromkeys(group.texts("targets"), weights)
        if self._targets:
            fields.choice("format", (*_FORMATS, "mixed-precision"))
        self._by_groups = Setting(fields, "config_groups")

    def holds_codes(self, parts: Parts) -> bool:
        is_narrow = parts.codes.dtype in ("I8", *FP8_TYPES)
        return parts.name == "weight_packed" or (parts.name == "weight" and is_narrow)

    def covers(self, key: str) -> bool:
        return super().covers(key) and self._settings(key.removesuffix(".weight")) is not None

    def spacing(self, module: str) -> Spacing | None:
        weights = self._settings(module)
        return _spacing(weights) if weights and weights.get("type", "int") == "int" else None

    def decode(self, parts: Parts) -> StoredTensor:
        if not (weights := self._settings(parts.module)):
            raise self._by_groups.error(f"none has {parts.module!r} among its targets")
        spacing, by_type = _spacing(weights), Setting(weights, "type")
        scales = parts.take("weight_scale", FLOAT_TYPES, self.named)
        if weights.get("type") == "float":
            codes = parts.take("weight", FP8_TYPES, by_type)
            return scaled_floats(codes, scales, *_block(weights, matrix_shape(codes, by_type)))

        shape, load = _integers(parts, spacing, weights)
        block, by_block = _block(weights, shape)
        counts = blocks_in(shape, block, scales, by_block)

        def by_rows(read: Load) -> Load:
            return lambda: by_blocks(read().reshape(counts), (block[0], 1), (shape[-2], counts[-1]))

        zeros = None
        if spacing.has_zeros or "weight_zero_point" in parts:
            zeros = by_rows(_zeros(parts, spacing, scales, Setting(weights, "symmetric")))
        loads = load, by_rows(lambda: floats(scales)), zeros
        groups = _groups(parts, weights, shape[-1], counts[-1])
        return EvenCodes.of(parts.codes, shape, "integers", spacing, *loads, groups=groups)

    def _settings(self, module: str) -> Fields | None:
        """A module's name counts before a pattern, and a pattern before its class."""
        patterns = sorted(target for target in self._targets if target.startswith("re:"))
        fitting = [each for each in patterns if matches(each[3:], module, self._by_groups)]
        kind = "Embedding" if module.endswith("embed_tokens") else "Linear"
        return next(filter(None, map(self._targets.get, (module, *fitting, kind))), None)


def _strategy(weights: Fields) -> str:
    size = weights.get("group_size")
    implied = "tensor" if size is None else "channel" if size == -1 else "group"
    return weights.choice("strategy", ("tensor", "channel", "group", "block"), implied)


def _spacing(weights: Fields) -> Spacing:
    is_float = weights.choice("type", ("int", "float"), "int") == "float"
    bits = Setting(weights, "num_bits").among([8] if is_float else range(2, 9), 8)
    weights.require_neutral("dynamic", False, "a weight's scales must be in the file")
    if is_float:
        weights.require_neutral("symmetric", True, "floats have no zero points")
    group = None
    if (strategy := _strategy(weights)) == "group":
        group = weights.integer("group_size")
    elif strategy == "block":
        group = block_of(Setting(weights, "block_structure"))[1]
    return Spacing(bits, group, not weights.flag("symmetric", True))


def _block(weights: Fields, shape: tuple[int, ...]) -> tuple[tuple[int, ...], Setting]:
    """The rows and columns that share a scale, and the field that says so."""
    match _strategy(weights):
        case "block":
            return block_of(cause := Setting(weights, "block_structure")), cause
        case "group":
            return (1, weights.integer("group_size")), Setting(weights, "group_size")
        case whole:
            return (1 if whole == "channel" else shape[-2], shape[-1]), Setting(weights, "strategy")


def _integers(parts: Parts, spacing: Spacing, weights: Fields) -> tuple[tuple[int, ...], Load]:
    by_type, by_bits = Setting(weights, "type"), Setting(weights, "num_bits")
    is_packed = parts.name == "weight_packed"
    codes = parts.take(parts.name, ["I32" if is_packed else "I8"], by_type)
    *outputs, depth = matrix_shape(codes, by_type)
    if not is_packed:
        return codes.shape, lambda: _unsigned(codes, spacing, by_bits)
    sizes = parts.take("weight_shape", ["I64", "I32"], by_type)
    require_shape(sizes, (len(codes.shape),), by_type)
    *outputs, depth = sizes.read().tolist()
    require_shape(codes, (*outputs, spacing.words_for(depth)), by_bits)
    return (*outputs, depth), lambda: unpacked(codes.read(), spacing.bits, depth)


def _unsigned(tensor: StoredTensor, spacing: Spacing, cause: Setting) -> Array:
    codes: Array = tensor.read().view(np.uint8) + np.uint8(1 << spacing.bits - 1)
    if int(codes.max()) >> spacing.bits:
        raise cause.error(f"tensor {tensor.key!r} has more than {spacing.bits} bits")
    return codes


def _zeros(parts: Parts, spacing: Spacing, scales: StoredTensor, cause: Setting) -> Load:
    """Where they are packed, it is along the outputs."""
    zeros = parts.take("weight_zero_point", ["I32", "I8"], cause)
    if zeros.dtype == "I8":
        require_shape(zeros, scales.shape, cause)
        return lambda: _unsigned(zeros, spacing, cause)
    *stack, rows, count = matrix_shape(scales, cause)
    require_shape(zeros, (*stack, spacing.words_for(rows), count), cause)
    return lambda: unpacked(zeros.read().mT, spacing.bits, rows).mT


def _groups(parts: Parts, weights: Fields, depth: int, count: int) -> Array | None:
    cause = Setting(weights, "actorder")
    if "weight_g_idx" not in parts and weights.get("actorder") not in (True, "group", "dynamic"):
        return None
    index = parts.take("weight_g_idx", ["I32", "I64"], cause)
    require_shape(index, (depth,), cause)
    return None if (index.read() == -1).all() else read_groups(index, count)  # -1 is "not set"
