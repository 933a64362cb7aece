"""A convolution along the positions, which several recurrent layers begin with."""

import math
from dataclasses import dataclass

import numpy as np

from tvm_qwen.models.decoder import Builder, Layer, NumpyModel, Shapes, Value
from tvm_qwen.system.arrays import Array

_TASK_CHANNELS = 256


@dataclass(frozen=True)
class CausalConvolution(Layer):
    """Mixes each channel of a row with that channel of the `taps` - 1 rows before it."""

    channels: int
    taps: int
    has_bias: bool = False

    def weights(self) -> Shapes:
        bias: Shapes = {f"{self.path}.bias": (self.channels,)} if self.has_bias else {}
        return {f"{self.path}.weight": (self.channels, 1, self.taps), **bias}

    def build(self, graph: Builder, x: Value) -> Value:
        weights = graph.apply("permute_dims", graph.weight(f"{self.path}.weight"), axes=(2, 1, 0))
        width = math.gcd(self.channels, _TASK_CHANNELS)
        y = graph.recur("convolve", (self.channels // width, self.taps - 1, width), x, weights)
        return graph.apply("add", y, graph.weight(f"{self.path}.bias")) if self.has_bias else y

    def reference(self, model: NumpyModel, x: Array) -> Array:
        weights, y = model.weight(f"{self.path}.weight"), np.zeros_like(x)
        for rows in model.texts:
            for age in range(min(self.taps, len(rows))):
                y[rows[age:]] += x[rows[: len(rows) - age]] * weights[:, 0, -1 - age]
        return y + model.weight(f"{self.path}.bias") if self.has_bias else y
