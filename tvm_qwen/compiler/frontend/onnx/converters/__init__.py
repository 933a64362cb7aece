"""One function for each ONNX operator. Importing a module registers its converters."""

from tvm_qwen.compiler.frontend.onnx.converters import (  # noqa: F401
    activations,
    arithmetic,
    attention,
    bert,
    branches,
    channels,
    einsum,
    indexing,
    integer_products,
    linear,
    norms,
    qlinear,
    quantized,
    reductions,
    resize,
    scatter,
    shapes,
    values,
    windows,
)
from tvm_qwen.compiler.frontend.onnx.registry import CONVERTERS, find

__all__ = ["CONVERTERS", "find"]
