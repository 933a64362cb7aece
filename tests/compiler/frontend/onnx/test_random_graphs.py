"""Random graphs of the supported operators agree with ONNX Runtime."""

import numpy as np
import pytest
from onnx_graphs import run_ours, run_reference
from random_graphs import RandomGraph


def check(seed, **flags):
    graph = RandomGraph(seed)
    model = graph.grow(40)
    actual = run_ours(model, graph.inputs, **flags)
    for name, expected in run_reference(model, graph.inputs).items():
        tolerance = 1e-4 if name in graph.inexact else 0
        np.testing.assert_allclose(actual[name], expected, 0, tolerance, err_msg=name, strict=True)


@pytest.mark.parametrize("seed", range(9))
def test_a_random_graph_agrees_with_onnx_runtime(seed):
    vlen = (None, 128, None, 512)[seed % 4]
    check(seed, numerics=("fixed", "fp32", "fp32-seq")[seed % 3], harts=1 + seed % 2, vlen=vlen)
