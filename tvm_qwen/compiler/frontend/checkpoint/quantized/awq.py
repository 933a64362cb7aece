"""AWQ's `gemm`: `qweight` [K, N/8], `qzeros` [groups, N/8] and `scales` [groups, N]."""

from functools import partial

from tvm_qwen.compiler.frontend.checkpoint.quantized.codes import (
    EvenCodes,
    Spacing,
    floats,
    unpacked,
)
from tvm_qwen.compiler.frontend.checkpoint.quantized.gptq import Gptq
from tvm_qwen.compiler.frontend.checkpoint.quantized.method import (
    Method,
    Parts,
    Setting,
    matrix_shape,
    require_shape,
)
from tvm_qwen.compiler.frontend.checkpoint.tensors import FLOAT_TYPES, StoredTensor
from tvm_qwen.models.fields import Fields
from tvm_qwen.system.arrays import Array


class Awq(Method):
    refused = Gptq.refused  # GPTQModel writes these files too

    def __init__(self, fields: Fields) -> None:
        super().__init__(fields)
        for name in ("version", "format", "checkpoint_format"):
            if str(fields.get(name, "gemm")).lower() != "gemm":
                raise fields.error(name, "only the layout gemm is read")
        if fields.get("backend") == "llm-awq":
            raise fields.error("backend", "only AutoAWQ's layout is read")
        bits = Setting(fields, "bits").among([4], 4)
        self._by_size = Setting(fields, "group_size")
        self._spacing = Spacing(
            bits, self._by_size.group_size(128), fields.flag("zero_point", True)
        )

    def holds_codes(self, parts: Parts) -> bool:
        return parts.name == "qweight"

    def spacing(self, module: str) -> Spacing:
        return self._spacing

    def decode(self, parts: Parts) -> StoredTensor:
        packed, zeros = (parts.take(name, ["I32"], self.named) for name in ("qweight", "qzeros"))
        scales = parts.take("scales", FLOAT_TYPES, self.named)
        depth, words = matrix_shape(packed, self.named, 2)
        count = matrix_shape(scales, self.named, 2)[0]
        require_shape(scales, (count, 8 * words), self.named)
        require_shape(zeros, (count, words), self.named)
        require_shape(scales, (self._spacing.groups_in(depth), 8 * words), self._by_size)
        loads = partial(_by_output, packed), lambda: floats(scales).T, partial(_by_output, zeros)
        return EvenCodes.of(packed, (8 * words, depth), "AWQ", self._spacing, *loads)


def _by_output(packed: StoredTensor) -> Array:
    """A word's fields are outputs 0, 2, 4, 6, 1, 3, 5 and 7."""
    rows, words = packed.shape
    fields = unpacked(packed.read(), 4, 8 * words).reshape(rows, words, 2, 4)
    return fields.transpose(1, 3, 2, 0).reshape(8 * words, rows)
