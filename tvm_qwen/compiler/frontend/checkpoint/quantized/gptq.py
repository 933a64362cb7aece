"""GPTQ: `qweight` [K·bits/32, N], `qzeros` [groups, N·bits/32], `scales` [groups, N], `g_idx`."""

from typing import Any, ClassVar

import numpy as np

from tvm_qwen.compiler.frontend.checkpoint.quantized.codes import (
    EvenCodes,
    Spacing,
    floats,
    read_groups,
    unpacked,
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
from tvm_qwen.models.decoder import HEAD
from tvm_qwen.models.fields import Fields
from tvm_qwen.system.arrays import Array


class Gptq(Method):
    refused: ClassVar[dict[str, tuple[Any, str]]] = {
        "is_marlin_format": (False, "weights that are repacked for Marlin are not read"),
        "pack_dtype": ("int32", "only codes in 32-bit words are read"),
        "rotation": ("", "rotating the activations is not supported"),
        "adapter": ({}, "only a PEFT adapter beside the weights is merged"),
    }

    def __init__(self, fields: Fields) -> None:
        super().__init__(fields)
        name = fields.spelling("checkpoint_format", "format")
        self._is_first_version = fields.choice(name, ("gptq", "gptq_v2"), "gptq") == "gptq"
        self._by_gptqmodel = "gptqmodel" in str(fields.section("meta").get("quantizer"))
        fields.flag("desc_act")
        self.spacing("")

    def holds_codes(self, parts: Parts) -> bool:
        return parts.name == "qweight"

    def spacing(self, module: str) -> Spacing:
        bits = self._setting(module, "bits").among((2, 3, 4, 8))
        is_symmetric = self._setting(module, "sym").fields.flag("sym", True)
        return Spacing(bits, self._setting(module, "group_size").group_size(128), not is_symmetric)

    def covers(self, key: str) -> bool:
        if key == HEAD:
            return self.fields.flag("lm_head")
        return super().covers(key) and not self._rule(key.removesuffix(".weight")).startswith("-:")

    def decode(self, parts: Parts) -> StoredTensor:
        spacing, named = self.spacing(parts.module), self.named
        by_bits, by_size, by_order = (
            self._setting(parts.module, name) for name in ("bits", "group_size", "desc_act")
        )
        packed, zeros = (parts.take(name, ["I32"], named) for name in ("qweight", "qzeros"))
        scales = parts.take("scales", FLOAT_TYPES, named)
        words, outputs = matrix_shape(packed, named, 2)
        count = matrix_shape(scales, named, 2)[0]
        require_shape(scales, (count, outputs), named)
        require_shape(zeros, (count, spacing.words_for(outputs)), by_bits)
        depth, index = words * 32 // spacing.bits, None
        if "g_idx" in parts or by_order.fields.flag("desc_act"):
            index = parts.take("g_idx", ["I32", "I64"], by_order)
            require_shape(index, (depth := max(index.shape, default=0),), named)
        require_shape(packed, (spacing.words_for(depth), outputs), by_bits)
        require_shape(scales, (spacing.groups_in(depth), outputs), by_size)
        return EvenCodes.of(
            packed,
            (outputs, depth),
            "GPTQ",
            spacing,
            lambda: unpacked(packed.read().T, spacing.bits, depth),
            lambda: floats(scales).T,
            lambda: self._zeros(zeros.read(), spacing.bits, outputs).T,
            groups=read_groups(index, count) if index else None,
        )

    def _zeros(self, words: Array, bits: int, count: int) -> Array:
        """The first version stores each less 1."""
        if not self._is_first_version:
            return unpacked(words, bits, count)
        if self._by_gptqmodel and bits != 3:
            # It subtracts from whole words, so a zero point of 0 borrows from its neighbour.
            ones = np.uint32(0xFFFFFFFF // ((1 << bits) - 1))
            return unpacked(words.view(np.uint32) + ones, bits, count)
        return np.asarray(unpacked(words, bits, count) + 1 & (1 << bits) - 1)

    def _rule(self, module: str) -> str:
        """The first pattern of `dynamic` that a module's name begins with, or ""."""
        cause = Setting(self.fields, "dynamic")
        for rule in self.fields.section("dynamic").values:
            if matches(rule.removeprefix("+:").removeprefix("-:"), module, cause) and module:
                return rule
        return ""

    def _setting(self, module: str, name: str) -> Setting:
        own = self.fields.section("dynamic").section(self._rule(module))
        return Setting(own if name in own else self.fields, name)
