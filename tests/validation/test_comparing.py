"""The arithmetic of a validation, and its reports' text, with no guest."""

import math
import xml.etree.ElementTree as ET

import numpy as np
import pytest

from tvm_qwen.reports.charts import Point, Series, bar_chart, line_chart
from tvm_qwen.reports.page import Page
from tvm_qwen.validation import difference
from tvm_qwen.validation.outputs import OutputComparison
from tvm_qwen.validation.padding import Padding
from tvm_qwen.validation.tolerance import Tolerance


def compare(actual, expected, name="logits", numerics="fixed", padded=None):
    rows = math.prod(actual.shape[:-1])
    padded = np.zeros(rows, bool) if padded is None else np.array(padded)
    tolerance = Tolerance.of(numerics, None, None, None)
    comparison = OutputComparison(name, actual.dtype, actual.shape, padded, tolerance)
    comparison.add(actual, expected)
    return comparison.finish()


def test_every_element_counts_whatever_the_blocks(monkeypatch):
    monkeypatch.setattr(difference, "_BLOCK_ELEMENTS", 8)
    expected = np.zeros((1, 5, 4), "float32")
    for index in np.ndindex(expected.shape):
        actual = expected.copy()
        actual[index] = 2e-3
        check = compare(actual, expected)
        assert (check.at, check.failure[:7]) == (index, "1 of 20")


def test_kl_divergence_and_top_1():
    expected = np.log([[0.5, 0.25, 0.25], [0.1, 0.1, 0.8]])
    check = compare(np.log([[0.1, 0.6, 0.3], [0.1, 0.1, 0.8]]) + 7, expected)
    first_row = 0.5 * math.log(5) + 0.25 * math.log(0.25 / 0.6) + 0.25 * math.log(0.25 / 0.3)
    assert (check.mean_kl, check.top1_agreement) == (pytest.approx(first_row / 2), 0.5)


@pytest.mark.parametrize("numerics", ["fixed", "int8"])
@pytest.mark.parametrize(
    ("actual", "expected", "passes"),
    [
        ([1, -math.inf], [1, -math.inf], True),
        ([1, -math.inf], [1, -99], False),
        ([1, 2], [1, math.inf], False),
        ([1, math.nan], [1, 2], False),
        ([1, 2], [1, math.nan], False),
        ([2**62], [2**62 + 1], False),
        ([True], [False], False),
        (3.0, 3.0, True),
        ([], [], True),
    ],
)
def test_special_values(actual, expected, passes, numerics):
    check = compare(np.array(actual), np.array(expected), numerics=numerics)
    assert (check.failure is None) == passes


def test_int8_outputs_that_are_not_logits_are_gated_by_norm():
    expected = np.full((2, 3), 1e-3)
    assert compare(expected * 1.04, expected, "hidden", "int8").failure is None
    assert "6.0%" in compare(expected * 1.06, expected, "hidden", "int8").failure


def test_an_error_only_in_padding_fails_and_says_so():
    check = compare(np.array([[[0.0], [1.0]]]), np.zeros((1, 2, 1)), padded=[False, True])
    assert (check.real_error, check.padded_error) == (0, 1)
    assert "all at padded positions" in check.failure


def test_padding_follows_the_axis_of_positions():
    inputs = {"input_ids": np.zeros((1, 3)), "attention_mask": np.array([[0, 1, 1, 1, 0]])}
    rows = Padding.of(inputs).rows
    assert rows((1, 3, 8)).tolist() == rows((3, 8)).tolist() == [0, 0, 1]
    assert rows((1, 2, 3, 8)).tolist() == [0, 0, 1, 0, 0, 1]
    assert rows((1, 3, 2, 8)).tolist() == [0, 0, 0, 0, 1, 1]
    assert rows((1, 1, 5, 8)).tolist() == [1, 0, 0, 0, 1]
    assert not rows((1, 3, 3, 8)).any()
    assert not Padding.of({"attention_mask": np.tri(4, dtype=bool)[None, None]}).masks


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("values", [[], [0], [1e-9, 0, math.nan, math.inf, 3e38], [-2, 5]])
def test_charts_are_well_formed_for_any_values(values, log):
    name = '</svg>&"'
    points = [Point(index, value, name) for index, value in enumerate(values)]
    line = ET.fromstring(line_chart([Series(name, points)], name, name, log=log))
    assert all(0 <= float(dot.get("cy")) <= 320 for dot in line.iter("circle"))
    assert name in [text.text for text in line.iter("text")]
    bars = ET.fromstring(bar_chart([(name, value) for value in values], name))
    assert all(0 <= float(bar.get("width")) <= 880 for bar in bars.iter("rect"))


def test_names_stay_text_in_markdown():
    page = Page("t")
    page.table(["name", "n"], [["a|b\n[c](d) <e> _f_ up_proj @g", 1]])
    row = r"| a\|b\\n\[c\](d) &lt;e&gt; \_f\_ up_proj \@g | 1 |"
    assert page.markdown().splitlines()[-2:] == ["| --- | --: |", row]
