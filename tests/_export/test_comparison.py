"""The difference between two outputs, in each target's own units."""

import math

import numpy as np
import pytest
from helpers import normal
from hypothesis import given
from hypothesis import strategies as st

from keras_bayesreg._export.comparison import OutputUnits, compute_difference

EXPECTED, NOISE = normal(200, 3).astype("float64"), normal(200, 3, seed=1)


def compute_value(actual, expected, **options):
    return compute_difference([actual], [expected], OutputUnits("y", **options), 0.0).value


@given(st.lists(st.floats(1e-4, 1e4), min_size=3, max_size=3), st.floats(-1e3, 1e3))
def test_difference_is_invariant_to_the_units_of_each_target(scales, offset):
    actual = EXPECTED + NOISE * [0.01, 0.2, 0.03]
    value = math.sqrt(np.mean((0.2 * NOISE[:, 1]) ** 2)) / EXPECTED[:, 1].std()
    assert compute_value(actual * scales + offset, EXPECTED * scales + offset) == pytest.approx(
        value, 1e-4
    )


def test_difference_pools_targets_with_a_shared_unit():
    expected, actual = np.array([[1.0, 1e-6], [-1.0, 0.0]]), np.array([[1.0, 0.0], [-1.0, 0.0]])
    assert compute_value(actual, expected) == pytest.approx(math.sqrt(2))
    assert compute_value(actual, expected, is_shared=True) == pytest.approx(1e-6 / math.sqrt(2))


def test_difference_is_infinite_only_for_a_nan_that_the_model_lacks():
    with_nan = np.where(EXPECTED > 2, np.nan, EXPECTED)
    assert compute_value(with_nan, EXPECTED) == math.inf
    assert compute_value(with_nan, with_nan) == 0


def test_difference_of_a_constant_target_is_relative():
    assert compute_value(np.full((4, 1), 11.0), np.full((4, 1), 10.0)) == pytest.approx(0.1)


def test_difference_of_labels_is_the_fraction_that_changes():
    assert compute_value(np.array([1, 2, 3, 900]), np.array([1, 2, 3, 4])) == 0.25
