"""Pseudo-labels from label propagation over a network's features.

The labels and the graph determine them anew each time, and the class shares are estimated only
once. Both limit the feedback by which self-training amplifies its own errors.

Source: Zhou et al., 2004; Iscen, Tolias, Avrithis and Chum, 2019; Asano, Rupprecht and Vedaldi,
2020.
"""

import numpy as np
from scipy import special

from keras_bayesreg.models.config import PropagationConfig
from keras_bayesreg.models.neighbor_graph import NeighborGraph, diffuse_values


def compute_pseudo_labels(
    graph: NeighborGraph,
    labels: np.ndarray,
    predictions: np.ndarray,
    shares: np.ndarray | None,
    config: PropagationConfig,
) -> tuple[np.ndarray, np.ndarray | None]:
    """Return class probabilities for every node, and the class shares that they were held to.

    Args:
        graph: The graph of the labeled and unlabeled examples.
        labels: The class of each node, or −1 if it is unknown.
        predictions: The network's probabilities, with shape (nodes, classes). A class that has no
            label keeps these.
        shares: The result of an earlier call with the same labels, or None to estimate them.
        config: The constants.
    """
    is_labeled = labels >= 0
    classes, indices = np.unique(labels[is_labeled], return_inverse=True)
    if len(classes) < 2:
        return predictions, None
    one_hot = np.eye(len(classes), dtype="float32")[indices]
    network = _normalize_sums(predictions[:, classes])
    probe, probe_error = _fit_probe(graph.features, is_labeled, one_hot, config)

    # The network is trusted once it fits the labels, and as far as those predict one another.
    network_error = _compute_balanced_error(network[is_labeled], one_hot)
    chance_error = 1 - 1 / len(classes)
    trust = max(0.0, 1 - max(probe_error, network_error) / chance_error)

    # A linear probe can cut across a cluster that only one class's labels diffuse into.
    sources = np.zeros_like(probe)
    sources[is_labeled] = one_hot / one_hot.sum(axis=0)
    diffused = diffuse_values(graph.adjacency, sources, config.feature_steps, config.feature_decay)
    probe = _normalize_sums(probe * _normalize_sums(diffused) ** config.diffusion_weight)
    if shares is None:
        counts = (1 - trust) * _count_classes(probe) + trust * _count_classes(network)
        shares = estimate_shares(counts, one_hot.sum(axis=0), probe_error, config)
    weight = config.network_weight * trust
    initial = balance_shares((1 - weight) * probe + weight * network, shares, config)

    q, anchor = initial, initial**config.anchoring
    for _ in range(config.num_refinements):
        q[is_labeled] = config.label_weight * one_hot
        smoothed = diffuse_values(graph.adjacency, q, config.label_steps, config.label_decay)
        q = balance_shares(smoothed**config.sharpening * anchor, shares, config)

    pseudo_labels = predictions.copy()
    pseudo_labels[:, classes] = q * predictions[:, classes].sum(axis=1, keepdims=True)
    return pseudo_labels, shares


def estimate_shares(
    predicted_counts: np.ndarray, label_counts: np.ndarray, error: float, config: PropagationConfig
) -> np.ndarray:
    """Return the labels' class shares, or the predicted ones as far as they differ significantly.

    Labels are often collected in equal numbers for each class, whatever the data holds. The noise
    of a predicted log share is taken to grow with the classifier's `error` rate.
    """
    deviations = np.log((predicted_counts + 1) / label_counts)
    variance = deviations.var(ddof=1)
    noise_variance = error**2 + config.share_noise**2
    significance = variance**3 / (variance**3 + noise_variance**3)
    exponent = config.share_extrapolation * significance
    return special.softmax(np.log(label_counts) + exponent * deviations).astype("float32")


def balance_shares(scores: np.ndarray, shares: np.ndarray, config: PropagationConfig) -> np.ndarray:
    """Rescale the columns of `scores` until each class is predicted about as often as `shares`.

    This is Sinkhorn's iteration with an interval for each column sum. The result's rows sum to 1.
    """
    p = _normalize_sums(scores)
    sharp = _normalize_sums(p**config.share_sharpening)
    bounds = shares / config.share_tolerance, shares * config.share_tolerance
    factors = np.ones_like(shares)
    for _ in range(config.num_sinkhorn_steps):
        unscaled_shares = (1 / (sharp @ factors)) @ sharp / len(p)
        factors = np.clip(unscaled_shares, *bounds) / unscaled_shares
    return _normalize_sums(p * factors ** (1 / config.share_sharpening))


def _fit_probe(
    features: np.ndarray, is_labeled: np.ndarray, one_hot: np.ndarray, config: PropagationConfig
) -> tuple[np.ndarray, float]:
    """Fit a class-balanced ridge classifier. Return its probabilities and leave-one-out error."""
    counts, num_classes = one_hot.sum(axis=0), one_hot.shape[1]
    w = (one_hot @ (counts.mean() / counts))[:, None]
    features = features - np.mean(w * features[is_labeled], axis=0)
    features /= np.sqrt(np.sum(w * features[is_labeled] ** 2) / len(w)) + 1e-12
    x, t = features[is_labeled], one_hot - 1 / num_classes
    gram = x.T @ (w * x) + config.ridge * np.eye(x.shape[1], dtype="float32")
    pseudo_inverse = np.linalg.solve(gram, (w * x).T)
    scores = features @ (pseudo_inverse @ t)

    leverage = np.sum(x * pseudo_inverse.T, axis=1, keepdims=True) + w / len(w)
    error = _compute_balanced_error(scores[is_labeled] - leverage * t, one_hot)
    scale = config.margin * np.sum(w * t * t) / (np.sum(w * t * scores[is_labeled]) + 1e-12)
    return special.softmax(scale * scores + np.log(counts) / 2, axis=1), error


def _compute_balanced_error(scores: np.ndarray, one_hot: np.ndarray) -> float:
    is_wrong = scores.argmax(axis=1) != one_hot.argmax(axis=1)
    return float(np.mean(is_wrong @ one_hot / one_hot.sum(axis=0)))


def _count_classes(p: np.ndarray) -> np.ndarray:
    return np.bincount(p.argmax(axis=1), minlength=p.shape[1])


def _normalize_sums(p: np.ndarray) -> np.ndarray:
    p = p + 1e-20  # A class that has no mass anywhere could not be rescaled.
    return p / p.sum(axis=1, keepdims=True)
