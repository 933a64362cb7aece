"""Quantised checkpoints: one reader for each `quant_method`."""

from collections.abc import Mapping
from pathlib import Path

from tvm_qwen.compiler.frontend.checkpoint.quantized.awq import Awq
from tvm_qwen.compiler.frontend.checkpoint.quantized.bitsandbytes import BitsAndBytes
from tvm_qwen.compiler.frontend.checkpoint.quantized.compressed_tensors import CompressedTensors
from tvm_qwen.compiler.frontend.checkpoint.quantized.fp8 import Fp8
from tvm_qwen.compiler.frontend.checkpoint.quantized.gptq import Gptq
from tvm_qwen.compiler.frontend.checkpoint.quantized.method import Method
from tvm_qwen.compiler.frontend.checkpoint.quantized.mlx import Mlx
from tvm_qwen.compiler.frontend.checkpoint.tensors import StoredTensor
from tvm_qwen.models.decoder import ModelConfig
from tvm_qwen.models.fields import Fields

METHODS: dict[str, type[Method]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
    "bitsandbytes": BitsAndBytes,
}
# How the methods end the keys of their scales.
_SCALES = (".scales", ".weight_scale", "_scale_inv", ".absmax", ".SCB")


def read_method(path: Path) -> Method | None:
    """How a config.json says that its checkpoint is quantised, if it is."""
    config = Fields.read(path)
    if "quantization" in config:  # MLX's field. It names no method
        return Mlx(config.section(config.spelling("quantization_config", "quantization")))
    place = config if "quantization_config" in config else config.section("text_config")
    fields = place.section("quantization_config")
    if not fields.values:
        return None
    # The first files of bitsandbytes are older than `quant_method`.
    unnamed = "bitsandbytes" if "load_in_8bit" in fields else None
    return METHODS[fields.choice("quant_method", METHODS, unnamed)](fields)


def decoded(
    path: Path, stored: Mapping[str, StoredTensor], config: ModelConfig
) -> Mapping[str, StoredTensor]:
    """With one tensor for each weight, however the config.json at `path` quantises it."""
    if method := read_method(path):
        return method.weights(stored, config)
    expected = config.weight_shapes()
    for key, tensor in stored.items():
        if key.endswith(_SCALES) and key not in expected:
            problem = f"it must name the method, since tensor {tensor.key!r} is a weight's scales"
            raise Fields.read(path).error("quantization_config", problem)
    return stored
