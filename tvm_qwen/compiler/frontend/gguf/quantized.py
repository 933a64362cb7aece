"""What becomes of a GGUF file's quantised tensors."""

from collections import Counter
from collections.abc import Mapping

from tvm_qwen.compiler.frontend.checkpoint.shards import FLOAT_TYPES
from tvm_qwen.compiler.frontend.gguf.files import GgufTensor
from tvm_qwen.schedules.choices import Numerics


def default_numerics(tensors: Mapping[str, GgufTensor]) -> Numerics | None:
    """By the type of most of the layers' weights. One that we lack loses least in 8 bits."""
    sizes: Counter[str] = Counter()
    for name, tensor in tensors.items():
        if name.startswith("blk."):
            sizes[tensor.dtype] += tensor.size
    kind = max(sizes, key=sizes.__getitem__, default="F32")
    return None if kind in FLOAT_TYPES else "int8"
