"""A pass, for a chip with no quick exp: each sigmoid becomes clip(x / 4 + 1/2, 0, 1).

tvm-qwen validate model.onnx --plugin examples/hard_sigmoid_pass.py shows what that costs.
"""

from typing import Any

from tvm import IRModule, relax
from tvm.relax.dpl import is_op, rewrite_call, wildcard


def hard_sigmoid(module: IRModule) -> IRModule:
    x = wildcard()

    def replacement(call: Any, matches: Any) -> Any:
        line = matches[x] * relax.const(0.25) + relax.const(0.5)
        return relax.op.minimum(relax.op.maximum(line, relax.const(0.0)), relax.const(1.0))

    for name, function in module.functions_items():
        if isinstance(function, relax.Function):
            module[name] = rewrite_call(is_op("relax.sigmoid")(x), replacement, function)
    return module


PASSES = [hard_sigmoid]
