"""Groups of weights that share the precision α of a Gaussian prior."""

import dataclasses
import math
from collections.abc import Callable

import keras
import numpy as np

from keras_bayesreg.regularizers import CenteredPrior, GaussianPrior

type WeightFunction = Callable[[keras.Variable], np.ndarray]


@dataclasses.dataclass
class PriorGroup:
    """The weights of one `GaussianPrior`, or one tensor that has none.

    Attributes:
        prior: Their prior, or None.
        l2: The factor of their Keras `L2`, or 0. With neither, the evidence estimates α.
        precision_divisor: The prior's precision over the α that was in effect in training. It
            differs from 1 only in files from before priors followed the scale of the loss.
    """

    prior: GaussianPrior | None
    weights: list[keras.Variable]
    l2: float = 0.0
    precision_divisor: float = 1.0

    @property
    def sizes(self) -> np.ndarray:
        """The number of weights for each entry of α."""
        return self.sum_values(lambda weight: np.ones(()))

    def broadcast_alpha(self, alpha: np.ndarray, weight: keras.Variable) -> np.ndarray:
        """Reshape `alpha` so that it broadcasts over `weight`."""
        return alpha if self.prior is None else self.prior.spread(alpha, tuple(weight.shape))

    def sum_values(self, get_values: WeightFunction) -> np.ndarray:
        """Sum arrays that broadcast over each weight, for each entry of α."""
        alpha_shape = np.shape(self.prior.precision) if self.prior else ()

        def sum_weight(weight: keras.Variable) -> np.ndarray:
            values, shape = get_values(weight), tuple(weight.shape)
            if not alpha_shape:
                return values.sum(dtype="float64") * (math.prod(shape) / values.size)
            by_input = np.moveaxis(np.broadcast_to(values, shape), max(len(shape) - 2, 0), 0)
            return by_input.reshape(*alpha_shape, -1).sum(axis=1, dtype="float64")

        return np.asarray(sum(map(sum_weight, self.weights)))

    def compute_offset(self, weight: keras.Variable, get_value: WeightFunction) -> np.ndarray:
        """Return the difference between `weight` and the mean of its prior."""
        value = get_value(weight)
        value = value.astype(np.promote_types(value.dtype, "float32"), copy=False)
        if self.prior is not None and isinstance(weight.regularizer, CenteredPrior):
            value = value - get_value(weight.regularizer.center)
        return value - self.prior.mean if self.prior and np.any(self.prior.mean) else value

    def compute_squared_norm(self, get_value: WeightFunction) -> np.ndarray:
        """Return the sum of the squared offsets, for each entry of α."""
        return self.sum_values(lambda weight: np.square(self.compute_offset(weight, get_value)))


def make_prior_groups(weights: list[keras.Variable]) -> list[PriorGroup]:
    """Return a group for each `GaussianPrior`, and one for each tensor that has none."""
    groups: dict[int, PriorGroup] = {}
    for weight in weights:
        prior = weight.regularizer
        prior = prior.prior if isinstance(prior, CenteredPrior) else prior
        prior = prior if isinstance(prior, GaussianPrior) else None
        group = PriorGroup(prior, [], get_l2_factor(weight))
        groups.setdefault(id(prior or weight), group).weights.append(weight)
    return list(groups.values())


def get_l2_factor(weight: keras.Variable) -> float:
    """Return the factor on Σw² in the loss for a weight under Keras's `L2`, and otherwise 0."""
    regularizer = weight.regularizer
    is_l2 = type(regularizer) in (keras.regularizers.L2, keras.regularizers.L1L2)
    return float(regularizer.l2) if is_l2 and not getattr(regularizer, "l1", 0) else 0.0
