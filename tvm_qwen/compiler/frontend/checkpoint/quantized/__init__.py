"""Quantised checkpoints: one reader for each `quant_method`."""

from pathlib import Path

from tvm_qwen.compiler.frontend.checkpoint.quantized.awq import Awq
from tvm_qwen.compiler.frontend.checkpoint.quantized.bitsandbytes import BitsAndBytes
from tvm_qwen.compiler.frontend.checkpoint.quantized.compressed_tensors import CompressedTensors
from tvm_qwen.compiler.frontend.checkpoint.quantized.fp8 import Fp8
from tvm_qwen.compiler.frontend.checkpoint.quantized.gptq import Gptq
from tvm_qwen.compiler.frontend.checkpoint.quantized.method import Method
from tvm_qwen.compiler.frontend.checkpoint.quantized.mlx import Mlx
from tvm_qwen.models.fields import Fields

METHODS: dict[str, type[Method]] = {
    "gptq": Gptq,
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fp8": Fp8,
    "fbgemm_fp8": Fp8,
    "bitsandbytes": BitsAndBytes,
}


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
