"""Writes tests/data/quantized: one seeded matrix, as each quantisation library saves it.

Each file's metadata has its config.json. `probe` holds two seeded rows, and `expected` their
product with the matrix that the library itself dequantises.

The libraries need an environment of their own. The stored files are from gptqmodel 7.7.0,
autoawq 0.2.9, mlx[cpu] 0.32.5, compressed-tensors 0.21.0, bitsandbytes 0.51.0 and
transformers 5.27.1.
"""

import importlib.metadata
import importlib.util
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import bitsandbytes as bnb
import mlx.core as mx
import numpy as np
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
from compressed_tensors.quantization.utils import calculate_qparams
from gptqmodel import QuantizeConfig
from gptqmodel.nn_modules.qlinear.torch import TorchLinear
from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module
from safetensors.torch import save_file
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

DATA = Path(__file__).parent.parent / "tests" / "data" / "quantized"
OUTPUTS, INPUTS = 32, 128
# Its config, its tensors by their names within a module, and its weight in floats.
Saved = tuple[dict[str, Any], dict[str, torch.Tensor], torch.Tensor]


def linear(outputs: int = OUTPUTS, inputs: int = INPUTS) -> torch.nn.Linear:
    torch.manual_seed(0)
    return torch.nn.Linear(inputs, outputs, bias=False).requires_grad_(False)


def grid(bits: int, groups: int, *, symmetric: bool) -> tuple[torch.Tensor, torch.Tensor]:
    """Scales and zero points [N, groups]. The zero points reach both ends of the codes."""
    scales = ((1 + torch.rand(OUTPUTS, groups)) / (8 << bits)).half().float()
    zeros = torch.randint(1 << bits, (OUTPUTS, groups))
    return scales, torch.full_like(zeros, 1 << bits - 1) if symmetric else zeros


def gptq(bits: int, size: int, *, sym: bool, desc_act: bool = False, format: str = "gptq") -> Saved:
    settings = {"bits": bits, "group_size": size, "sym": sym, "desc_act": desc_act}
    source, order = linear(), torch.randperm(INPUTS) if desc_act else torch.arange(INPUTS)
    groups = (order // (size if size > 0 else INPUTS)).int()
    layer = TorchLinear(
        **settings, in_features=INPUTS, out_features=OUTPUTS, bias=False, register_buffers=True
    )
    layer.pack_original(source, *grid(bits, int(groups.max()) + 1, symmetric=sym), groups)
    scales, layer.scales = layer.scales, layer.scales.float()
    weight = layer.dequantize_weight().T
    if format == "gptq":
        convert_gptq_v2_to_v1_format_module(layer, QuantizeConfig(bits=bits))
    config = {"quant_method": "gptq", "checkpoint_format": format, **settings}
    config["meta"] = {"quantizer": [f"gptqmodel:{importlib.metadata.version('gptqmodel')}"]}
    tensors = {name: getattr(layer, name) for name in ("qweight", "qzeros", "g_idx")}
    return {"quantization_config": config}, tensors | {"scales": scales}, weight


def awq(size: int) -> Saved:
    # The package's own __init__ needs transformers 4, and its packing does not.
    spec = importlib.util.find_spec("awq")
    assert spec
    sys.modules["awq"] = importlib.util.module_from_spec(spec)
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    source, (scales, zeros) = linear(), grid(4, INPUTS // size, symmetric=False)
    low, high = ((code - zeros) * scales for code in (0, 15))
    source.weight.clamp_(low.repeat_interleave(size, 1), high.repeat_interleave(size, 1))
    layer = WQLinear_GEMM.from_linear(source, 4, size, scales=scales.T, zeros=zeros.T)
    weight = dequantize_gemm(layer.qweight, layer.qzeros, layer.scales.float(), 4, size).T
    config = {"quant_method": "awq", "version": "GEMM", "bits": 4, "group_size": size}
    return {"quantization_config": config}, dict(layer.state_dict()), weight


def mlx(bits: int, size: int) -> Saved:
    parts = mx.quantize(mx.array(linear().weight.half().numpy()), size, bits)
    codes, *others = parts
    weight = mx.dequantize(codes, *(each.astype(mx.float32) for each in others), size, bits)
    *tensors, weight = (torch.from_numpy(np.array(each)) for each in (*parts, weight))
    config = {"quantization": {"bits": bits, "group_size": size}}
    return config, dict(zip(("weight", "scales", "biases"), tensors, strict=True)), weight


def compressed(format: str, block: tuple[int, int], **settings: Any) -> Saved:
    weight, arguments = linear().weight + 0.02, QuantizationArgs(**settings)
    blocks = weight.reshape(OUTPUTS // block[0], block[0], INPUTS // block[1], block[1])
    scales, zeros = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments)
    if arguments.strategy == "tensor":
        scales, zeros = scales.reshape(1), zeros.reshape(1)
    scheme = QuantizationScheme(targets=["Linear"], weights=arguments)
    compressor = BaseCompressor.get_value_from_registry(format)
    given = {"weight": weight, "weight_scale": scales, "weight_zero_point": zeros}
    tensors = compressor.compress(given, scheme)
    groups = {"group_0": scheme.model_dump(mode="json")}
    config = {"quant_method": "compressed-tensors", "format": format, "config_groups": groups}
    return (
        {"quantization_config": config},
        tensors,
        compressor.decompress(tensors, scheme)["weight"],
    )


def fp8(block: tuple[int, int]) -> Saved:
    codes = (4000 * linear().weight).to(torch.float8_e4m3fn)
    scales = torch.rand(OUTPUTS // block[0], INPUTS // block[1]) / 1000
    weight = Fp8Dequantize(None)._dequantize_one(codes, scales)
    config = {"quant_method": "fp8", "weight_block_size": block}
    return {"quantization_config": config}, {"weight": codes, "weight_scale_inv": scales}, weight


def nibbles(kind: str, shape: tuple[int, int], storage: torch.dtype, *, nested: bool) -> Saved:
    codes, state = bnb.functional.quantize_4bit(
        linear(*shape).weight, compress_statistics=nested, quant_type=kind, quant_storage=storage
    )
    tensors = {f"weight.{name}": each for name, each in state.as_dict(packed=True).items()}
    config = {"quant_method": "bitsandbytes", "load_in_4bit": True, "bnb_4bit_quant_type": kind}
    weight = bnb.functional.dequantize_4bit(codes, state)
    return {"quantization_config": config}, {"weight": codes} | tensors, weight


def bytes_by_rows() -> Saved:
    layer = bnb.nn.Linear8bitLt(INPUTS, OUTPUTS, bias=False, has_fp16_weights=False)
    layer.load_state_dict(linear().state_dict())
    tensors = dict(layer.to("cpu").state_dict())
    weight = bnb.functional.int8_vectorwise_dequant(tensors["weight"], tensors["SCB"])
    config = {"quant_method": "bitsandbytes", "load_in_8bit": True}
    return {"quantization_config": config}, tensors, weight


def cases() -> Iterator[tuple[str, Saved]]:
    for bits in (2, 3, 4, 8):
        yield f"gptq-{bits}-zeros", gptq(bits, 32, sym=False)
    yield "gptq-4-act-order", gptq(4, 64, sym=True, desc_act=True)
    yield "gptq-3-v2-act-order", gptq(3, 32, sym=False, desc_act=True, format="gptq_v2")
    yield "gptq-8-rows", gptq(8, -1, sym=True)
    yield "awq", awq(64)
    for bits, size in ((2, 32), (3, 64), (4, 128), (5, 64), (6, 32), (8, 64)):
        yield f"mlx-{bits}", mlx(bits, size)
    packed, whole, row = "pack-quantized", (OUTPUTS, INPUTS), (1, INPUTS)
    for bits in (3, 4):
        saved = compressed(packed, (1, 32), num_bits=bits, group_size=32, symmetric=False)
        yield f"compressed-{bits}-zeros", saved
    yield "compressed-8-rows", compressed(packed, row, num_bits=8, group_size=-1)
    yield "compressed-bytes-whole", compressed("int-quantized", whole, symmetric=False)
    blocks = {"strategy": "block", "block_structure": [16, 64]}
    yield "compressed-bytes-blocks", compressed("int-quantized", (16, 64), **blocks)
    yield "compressed-fp8-rows", compressed("float-quantized", row, type="float", group_size=-1)
    yield "fp8", fp8((16, 32))
    yield "bitsandbytes-nf4-nested", nibbles("nf4", (136, INPUTS), torch.uint8, nested=True)
    yield "bitsandbytes-fp4-as-floats", nibbles("fp4", (8, 96), torch.bfloat16, nested=False)
    yield "bitsandbytes-8", bytes_by_rows()


def main() -> None:
    DATA.mkdir(exist_ok=True)
    for name, (config, tensors, weight) in cases():
        probe = torch.randint(-99, 100, (2, weight.shape[1]), dtype=torch.int8)
        stored = {f"layer.{key}": each.contiguous() for key, each in tensors.items()}
        stored |= {"probe": probe, "expected": probe.double() @ weight.double().T}
        save_file(stored, DATA / f"{name}.safetensors", {"config": json.dumps(config)})


if __name__ == "__main__":
    main()
