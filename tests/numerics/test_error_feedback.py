import numpy as np
import pytest

from tvm_qwen.numerics.error_feedback import Moments, round_to_fit
from tvm_qwen.numerics.formats import FORMATS
from tvm_qwen.numerics.numbers import padded

DEPTH = 150
RNG = np.random.default_rng(0)
VECTORS = RNG.normal(0, 900, (40, DEPTH)).astype(np.float32)
MIXING = RNG.normal(size=(DEPTH, DEPTH)) / np.arange(1, DEPTH + 1)[:, None]
SEEN, UNSEEN = (RNG.normal(size=(2, 3000, DEPTH)) @ MIXING).astype(np.float32)
INT4 = FORMATS["int4"].weights


def fitted(rows, wanted, vectors=VECTORS, numbers=INT4):
    moments = Moments(len(rows), rows.T @ rows, rows.T @ wanted)
    levels, scales, _ = round_to_fit(vectors, moments, numbers)
    assert set(np.unique(levels)) <= set(numbers.levels)
    assert (numbers.field.nearest(scales) == scales).all()
    return (padded(levels, -1, numbers.group) * scales.repeat(numbers.group, -1))[:, :DEPTH]


def loss(rounded, rows=UNSEEN):
    return np.square(rows @ rounded.T - UNSEEN @ VECTORS.T).sum()


@pytest.mark.parametrize("format", ["int4", "int4-g128-a8"])
def test_later_features_make_up_for_earlier_ones_on_rows_it_has_not_seen(format):
    numbers = FORMATS[format].weights
    alone = numbers.rounded(VECTORS, np.square(SEEN).sum(axis=0, keepdims=True))
    assert loss(fitted(SEEN, SEEN @ VECTORS.T, numbers=numbers)) < 0.3 * loss(alone)


def test_it_makes_up_for_errors_in_its_rows():
    seen, unseen = (0.9 * rows for rows in (SEEN, UNSEEN))
    aware, unaware = (fitted(seen, rows @ VECTORS.T) for rows in (SEEN, seen))
    assert loss(aware, unseen) < 0.4 * loss(unaware, unseen)


@pytest.mark.parametrize("rows", [SEEN[:1], SEEN[:9], 0 * SEEN, SEEN * (np.arange(DEPTH) < 3)])
def test_rows_that_say_little_do_no_harm(rows):
    rows = rows.astype(np.float32)
    assert loss(fitted(rows, rows @ VECTORS.T)) < 1.2 * loss(INT4.rounded(VECTORS))


@pytest.mark.parametrize("scale", [0, 1, -3, 500])
def test_weights_that_fit_four_bits_are_kept(scale):
    vectors = np.float32(scale) * (np.arange(DEPTH, dtype=np.float32)[None] % 16 - 8)
    assert (fitted(SEEN, SEEN @ vectors.T, vectors) == vectors).all()
