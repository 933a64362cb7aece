"""Files of kinds that people have, each with ONNX Runtime's outputs."""

import numpy as np
import pytest
from onnx_graphs import EXPORTS

import tvm_qwen
from graphs import run_functions
from tvm_qwen.compiler.frontend.onnx.importer import import_onnx

CASES = EXPORTS.parent / "cases"
RUNS = [
    ("gqa-norms", ""),
    ("gqa-positions", ""),
    ("gqa-total-from-mask", ""),
    ("gqa-window-0", ""),
    ("matmul-bnb4", ""),
    ("matmul-g-idx", ""),
    ("merged-decoder", ""),
    ("merged-decoder", "-with-past"),
    ("narrow-mask", ""),
    ("quantized-dynamic", ""),
    ("quantized-qdq", ""),
    ("resaved-basic", ""),
    ("resaved-extended", ""),
    ("scatter-mask", ""),
    ("wide-rotary-table", ""),
]


@pytest.fixture(scope="module")
def outputs():
    runs = [
        (import_onnx(CASES / name / "model.onnx"), np.load(CASES / name / f"inputs{variant}.npz"))
        for name, variant in RUNS
    ]
    return dict(zip(RUNS, run_functions(runs), strict=True))


@pytest.mark.parametrize(("name", "variant"), RUNS)
def test_a_case_gives_its_expected_outputs(outputs, name, variant):
    for key, expected in np.load(CASES / name / f"expected{variant}.npz").items():
        actual = outputs[name, variant][key]
        np.testing.assert_allclose(actual, expected, 0, 1e-4 * np.abs(expected).max(), strict=True)


def test_the_reference_takes_the_norms_that_onnx_runtime_refuses(private_cache):
    assert tvm_qwen.validate(CASES / "gqa-norms" / "model.onnx", harts=1).verdict == "PASS"
