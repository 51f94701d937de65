"""Pseudo-labeling windows of unlabeled examples, for each output of a classifier."""

import collections
import math
import warnings
from typing import Any

import numpy as np

from keras_bayesreg._data import arrays
from keras_bayesreg._model.input_specs import get_fixed_batch_size
from keras_bayesreg._model.stateless import StatelessModel
from keras_bayesreg._types import Batch, Nest
from keras_bayesreg.losses.compile_config import CompiledLossConfig
from keras_bayesreg.losses.output_spec import OutputSpec
from keras_bayesreg.models.config import PROPAGATION, UNLABELED
from keras_bayesreg.models.features import FeatureExtractor
from keras_bayesreg.models.neighbor_graph import NeighborGraph
from keras_bayesreg.models.pseudo_labels import compute_pseudo_labels
from keras_bayesreg.penalties.targets import resolve_targets
from keras_bayesreg.penalties.transformed_inputs import TransformedInputs


class OutputLabeler:
    """Computes one output's pseudo-labels. Each unit of a sigmoid is a problem with two classes.

    Args:
        spec: The output.
        targets: Its targets for the labeled examples, sparse or one-hot.
        weights: Their sample weights. An example of weight 0 counts as unlabeled.

    Attributes:
        label_shape: The (problems, classes) of one example's pseudo-label.
        min_share: The smallest class's share of the latest pseudo-labels.
    """

    def __init__(self, spec: OutputSpec, targets: np.ndarray, weights: np.ndarray) -> None:
        self._is_categorical = spec.is_categorical
        targets = targets.reshape(len(targets), -1).astype("float32")
        is_valid = (targets >= 0) & (weights[:, None] > 0)  # False for NaN.
        if not spec.is_categorical:
            labels = np.where(is_valid, targets > 0.5, -1)
        elif targets.shape[1] == 1:
            is_valid &= targets != spec.loss_options.get("ignore_class")
            labels = np.where(is_valid & (targets < spec.shape[-1]), targets, -1)
        else:
            labels = np.where(is_valid.all(axis=1), targets.argmax(axis=1), -1)[:, None]
        self._labels, self._weights = labels.astype(int), weights
        self._shares: dict[int, np.ndarray | None] = collections.defaultdict(lambda: None)
        self.label_shape: tuple = labels.shape[1], spec.shape[-1] if spec.is_categorical else 2
        self.min_share = math.nan
        self._mean_prediction: np.ndarray | None = None

    def label_examples(self, features: np.ndarray, probabilities: np.ndarray) -> np.ndarray:
        """Return the weighted pseudo-labels of the examples that follow the labeled ones.

        The shape is (examples, problems, classes). Each class is weighted by the mean sample
        weight of its labeled examples, so that `class_weight` means the same in both terms.
        """
        num_labeled = len(self._labels)
        if self._is_categorical:
            probabilities = probabilities[:, None]
        else:
            probabilities = np.stack([1 - probabilities, probabilities], axis=-1)
        self._check_shift(probabilities[num_labeled:].mean(axis=0))
        # Copies of an example, as from a repeating data set, would be its only neighbors.
        labeled_rows = _find_unique_rows(features[:num_labeled])[0]
        unlabeled_rows, inverse = _find_unique_rows(features[num_labeled:])
        rows = np.concatenate([labeled_rows, num_labeled + unlabeled_rows])
        graph = NeighborGraph.from_features(features[rows], PROPAGATION)

        results, shares = [], []
        for index, labels in enumerate(self._labels.T):
            node_labels = np.pad(labels[labeled_rows], (0, len(unlabeled_rows)), constant_values=-1)
            q, self._shares[index] = compute_pseudo_labels(
                graph, node_labels, probabilities[rows, index], self._shares[index], PROPAGATION
            )
            q, num_classes = q[len(labeled_rows) + inverse], q.shape[1]
            shares.append(np.bincount(q.argmax(axis=1), minlength=num_classes).min() / len(q))
            is_member = labels[:, None] == np.arange(num_classes)
            counts = is_member.sum(axis=0)
            class_weights = np.where(counts, self._weights @ is_member / np.maximum(counts, 1), 1)
            results.append(q * class_weights)
        self.min_share = float(min(shares))
        return np.stack(results, axis=1, dtype="float32")

    def _check_shift(self, mean_prediction: np.ndarray) -> None:
        previous, self._mean_prediction = self._mean_prediction, mean_prediction
        shift = 0 if previous is None else np.abs(mean_prediction - previous).sum(-1).mean() / 2
        if shift > UNLABELED.max_share_shift:
            warnings.warn(
                f"The predicted classes of two consecutive parts of `unlabeled` differ by "
                f"{shift:.0%}. If that data set is sorted, shuffle it.",
                stacklevel=2,
            )


class WindowLabeler:
    """Computes the pseudo-labels of a window, from the network's current features.

    Args:
        extractor: Reads the features of the outputs in `labelers`.
        labeled_inputs: The labeled examples, in groups of one shape.
        labelers: The labeler of each classifier output, by its flat index.
    """

    def __init__(
        self,
        extractor: FeatureExtractor,
        labeled_inputs: list[Nest],
        labelers: dict[int, OutputLabeler],
    ) -> None:
        self._extractor, self._labeled_inputs, self.labelers = extractor, labeled_inputs, labelers

    def has_constant_features(self) -> bool:
        """Return whether training leaves the features as they are, as for a frozen backbone."""
        return not self.labelers or self._extractor.has_constant_features(self._labeled_inputs[0])

    def make_placeholders(self, num_examples: int) -> dict[str, np.ndarray]:
        """Return what `label_window` would, with zeros, which give no loss."""
        return {
            str(index): np.zeros((num_examples, *labeler.label_shape), "float32")
            for index, labeler in self.labelers.items()
        }

    def label_window(self, window: list[Nest]) -> dict[str, np.ndarray]:
        """Return the pseudo-labels of all groups of `window`, keyed by output index."""
        if not self.labelers:
            return {}
        pairs = self._extractor([*self._labeled_inputs, *window])
        if not all(np.isfinite(array).all() for pair in pairs for array in pair):
            raise FloatingPointError(
                "The network's features are NaN or infinite, so `unlabeled` cannot be "
                "pseudo-labeled. Lower the learning rate, and check the inputs."
            )
        return {
            str(index): labeler.label_examples(*pair)
            for (index, labeler), pair in zip(self.labelers.items(), pairs, strict=True)
        }


def make_window_labeler(model: Any, labeled_groups: list[Batch], batch_size: int) -> WindowLabeler:
    """Return a labeler for each output of a `TangentPropModel` that classifies whole examples."""
    loss_config = CompiledLossConfig.from_model(model, "`fit` minimizes it")
    network, indices = StatelessModel(model.model), np.zeros(get_fixed_batch_size(model) or 1, int)
    x = arrays.convert_to_tensors(arrays.slice_examples(labeled_groups[0][0], indices))
    heads = loss_config.make_heads(network, network.run_symbolically() or network(x))
    specs = {
        index: head.spec
        for index, head in enumerate(heads)
        if head.spec.loss is not None and head.spec.is_classifier and len(head.spec.shape) <= 2
    }
    if model.transform is not None:  # A vector of sigmoids can be a map of a signal.
        inputs = TransformedInputs(x, model.transform, model.model)
        targets = resolve_targets(network, heads, inputs, model.targets, model.on)
        specs = {index: spec for index, spec in specs.items() if not targets[index].is_transformed}
    elif not specs:
        raise ValueError(
            "Without a `transform`, `unlabeled` needs an output that classifies whole examples, "
            f"with a cross-entropy loss. Received: loss={model.loss!r}, output shapes "
            f"{[head.spec.shape for head in heads]}. Pass a `transform`."
        )

    labelers = {}
    for index, spec in specs.items():
        batches = [
            (x, network.match_outputs(y)[index], network.match_outputs(weights)[index])
            for x, y, weights in labeled_groups
        ]
        weights = np.concatenate([arrays.compute_example_weights(batch) for batch in batches])
        labelers[index] = OutputLabeler(spec, np.concatenate([b[1] for b in batches]), weights)
    extractor = FeatureExtractor(model.model, loss_config, list(specs), batch_size)
    return WindowLabeler(extractor, [group[0] for group in labeled_groups], labelers)


def _find_unique_rows(x: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the index of the first copy of each distinct row, and each row's index in those."""
    rows = np.ascontiguousarray(x).view(f"V{x[0].nbytes}")[:, 0]
    return np.unique(rows, return_index=True, return_inverse=True)[1:]
