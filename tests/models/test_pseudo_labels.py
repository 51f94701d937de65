import dataclasses

import keras
import numpy as np
import pytest
from helpers import assert_close
from hypothesis import given
from hypothesis import strategies as st
from sklearn import datasets
from sklearn.linear_model import LogisticRegression

from keras_bayesreg.losses.output_spec import OutputSpec
from keras_bayesreg.models import pseudo_labels
from keras_bayesreg.models.config import PROPAGATION
from keras_bayesreg.models.labeler import OutputLabeler
from keras_bayesreg.models.neighbor_graph import NeighborGraph, diffuse_values

X, Y = (array[:600] for array in datasets.load_digits(return_X_y=True))
X = X.astype("float32")


def label_digits(features=X, num_classes=10, weights=None, probabilities=None):
    """Pseudo-label all but the first 20 digits, which hold two of each class."""
    spec = OutputSpec((None, num_classes), keras.losses.sparse_categorical_crossentropy)
    labeler = OutputLabeler(spec, Y[:20], np.ones(20) if weights is None else weights)
    if probabilities is None:
        probabilities = np.full((len(features), num_classes), 1 / num_classes, "float32")
    return labeler.label_examples(features, probabilities)[:, 0]


def test_diffuse_values_converges_to_the_resolvent():
    adjacency = NeighborGraph.from_features(X[:50], PROPAGATION).adjacency
    expected = np.linalg.solve(np.eye(50) - 0.8 * adjacency.toarray(), X[:50])
    assert_close(diffuse_values(adjacency, X[:50], 80, 0.8), expected)


def test_neighbor_graph_is_symmetric_with_spectral_radius_one():
    adjacency = NeighborGraph.from_features(X[:50], PROPAGATION).adjacency.toarray()
    assert_close(adjacency, adjacency.T)
    assert np.linalg.eigvalsh(adjacency).max() == pytest.approx(1, 1e-5)
    assert not adjacency.diagonal().any()


def test_pseudo_labels_halve_the_error_of_logistic_regression():
    baseline = 1 - LogisticRegression().fit(X[:20], Y[:20]).score(X[20:], Y[20:])
    assert np.mean(label_digits().argmax(1) != Y[20:]) < baseline / 2


@pytest.mark.parametrize("scale", [2.0**-12, 2.0**12])
def test_pseudo_labels_ignore_the_scale_and_origin_of_features(scale):
    assert_close(label_digits(scale * (X + 64)), label_digits(), 0.01)


def test_pseudo_labels_ignore_repeated_examples():
    actual = label_digits(np.concatenate([X, *[X[20:]] * 25]))
    assert_close(actual[-580:], label_digits())


def test_pseudo_labels_keep_the_prediction_for_a_class_without_labels():
    actual = label_digits(num_classes=11)
    assert_close(actual[:, 10], np.full(580, 1 / 11))
    assert_close(actual.sum(1), np.ones(580))


def test_pseudo_labels_carry_the_mean_weight_of_each_class():
    class_weights = np.arange(1.0, 11)
    assert_close(label_digits(weights=class_weights[Y[:20]]), label_digits() * class_weights)


def test_pseudo_labels_ignore_labels_of_weight_zero():
    assert_close(label_digits(weights=1.0 * (Y[:20] != 3))[:, 3], np.full(580, 0.1))


@pytest.mark.parametrize("num_examples", [21, 40])
def test_pseudo_labels_are_finite_for_constant_features(num_examples):
    assert_close(
        label_digits(np.ones((num_examples, 1), "float32")).sum(1), np.ones(num_examples - 20)
    )


def test_output_labeler_warns_about_sorted_data():
    spec = OutputSpec((None, 10), keras.losses.sparse_categorical_crossentropy)
    labeler, one_hot = OutputLabeler(spec, Y[:20], np.ones(20)), np.eye(10, dtype="float32")
    labeler.label_examples(X[:40], one_hot[[0] * 40])
    with pytest.warns(UserWarning, match="differ by 100%.* shuffle"):
        labeler.label_examples(X[:40], one_hot[[1] * 40])


@given(st.integers(0, 999), st.integers(2, 6))
def test_balance_shares_bounds_the_sharpened_class_shares(seed, num_classes):
    rng = np.random.default_rng(seed)
    shares = rng.dirichlet(np.full(num_classes, 5.0))
    config = dataclasses.replace(PROPAGATION, num_sinkhorn_steps=300)
    p = pseudo_labels.balance_shares(rng.uniform(size=(200, num_classes)), shares, config)
    sharp = p**PROPAGATION.share_sharpening
    ratios = np.mean(sharp / sharp.sum(1, keepdims=True), axis=0) / shares
    assert np.abs(np.log(ratios)).max() < 1.01 * np.log(PROPAGATION.share_tolerance)


@pytest.mark.parametrize(
    ("counts", "error", "expected"), [([550, 450], 0.3, 0.5), ([900, 100], 0.05, 0.9)]
)
def test_estimate_shares_follows_only_significant_deviations(counts, error, expected):
    shares = pseudo_labels.estimate_shares(np.array(counts), np.array([5, 5]), error, PROPAGATION)
    assert shares[0] == pytest.approx(expected, abs=0.02)
