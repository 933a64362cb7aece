"""MLX: `weight` [..., N, K·bits/32], and `scales` and `biases` [..., N, groups]."""

from collections.abc import Mapping
from functools import partial

import numpy as np

from tvm_qwen.compiler.frontend.checkpoint.quantized.codes import (
    Computed,
    EvenCodes,
    Spacing,
    floats,
    unpacked,
)
from tvm_qwen.compiler.frontend.checkpoint.quantized.method import (
    Method,
    Parts,
    Setting,
    matrix_shape,
    require_shape,
)
from tvm_qwen.compiler.frontend.checkpoint.tensors import FLOAT_TYPES, StoredTensor
from tvm_qwen.models.decoder import ModelConfig
from tvm_qwen.models.fields import Fields
from tvm_qwen.models.layers import RmsNorm


class Mlx(Method):
    def __init__(self, fields: Fields) -> None:
        super().__init__(fields)
        fields.require_neutral(
            "quant_method", None, 'beside "quantization", which is MLX\'s, none is known'
        )
        self.spacing("")

    def holds_codes(self, parts: Parts) -> bool:
        return (parts.name, parts.codes.dtype) == ("weight", "U32")

    def spacing(self, module: str) -> Spacing:
        fields = self._settings(module)
        fields.choice("mode", ["affine"], "affine")
        # What a module's own entry leaves out is MLX's default, and not the model's setting.
        is_own = fields is not self.fields
        bits = Setting(fields, "bits").among((2, 3, 4, 5, 6, 8), 4 if is_own else None)
        return Spacing(
            bits,
            fields.integer("group_size", 64 if is_own else None),
            has_zeros=True,
            has_offsets=True,
        )

    def covers(self, key: str) -> bool:
        return self.fields.get(key.removesuffix(".weight")) is not False

    def decode(self, parts: Parts) -> StoredTensor:
        spacing, fields = self.spacing(parts.module), self._settings(parts.module)
        cause = Setting(fields, "bits")
        packed = parts.take("weight", ["U32"], cause)
        scales, biases = (parts.take(name, FLOAT_TYPES, cause) for name in ("scales", "biases"))
        *outputs, words = matrix_shape(packed, cause)
        count = matrix_shape(scales, cause)[-1]
        for tensor in (scales, biases):
            require_shape(tensor, (*outputs, count), cause)
        depth = words * 32 // spacing.bits
        if count * (spacing.group or 0) * spacing.bits != words * 32:
            raise cause.error(
                f'with a "group_size" of {spacing.group} that does not fit tensor {packed.key!r}, '
                f"whose rows have {words} words and {count} scales"
            )
        return EvenCodes.of(
            packed,
            (*outputs, depth),
            "MLX",
            spacing,
            lambda: unpacked(packed.read(), spacing.bits, depth),
            partial(floats, scales),
            partial(np.zeros, scales.shape, np.uint8),
            partial(floats, biases),
        )

    def weights(
        self, stored: Mapping[str, StoredTensor], config: ModelConfig
    ) -> dict[str, StoredTensor]:
        """MLX stacks the experts under a name of its own, and puts a convolution's taps second."""
        renamed = {key.replace(".switch_mlp.", ".experts."): each for key, each in stored.items()}
        tensors = super().weights(renamed, config)
        turned = {
            key: shape
            for key, shape in config.weight_shapes().items()
            if shape[1:-1] == (1,) and key in tensors and tensors[key].shape == (*shape[::2], 1)
        }
        tensors |= {key: _restored(tensors[key], shape) for key, shape in turned.items()}
        # Along with Qwen3.5's convolutions it changes its norms, by adding their 1. Gemma's stay.
        if any(".conv1d." in key for key in turned):
            for norm in config.find(RmsNorm):
                if norm.offset and (key := f"{norm.path}.weight") in tensors:
                    tensors[key] = _restored(tensors[key], tensors[key].shape, norm.offset)
        return tensors

    def _settings(self, module: str) -> Fields:
        is_plain = isinstance(self.fields.get(module, True), bool)
        return self.fields if is_plain else self.fields.section(module)


def _restored(tensor: StoredTensor, shape: tuple[int, ...], added: float = 0) -> StoredTensor:
    return Computed.of(tensor, shape, tensor.dtype, lambda: floats(tensor).reshape(shape) - added)
