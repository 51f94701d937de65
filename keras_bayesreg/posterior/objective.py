"""The quantity that training minimizes, as a total over the data."""

import math
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_bayesreg._data import adapters, arrays
from keras_bayesreg._utils.tensor_ops import to_numpy
from keras_bayesreg.posterior.jacobians import get_trainable_weights
from keras_bayesreg.posterior.outputs import ModelLikelihood
from keras_bayesreg.posterior.prior_groups import get_l2_factor
from keras_bayesreg.regularizers import Prior


def negative_log_posterior(
    model: keras.Model, x: Any, y: Any = None, batch_size: int = 256, *, sample_weight: Any = None
) -> float:
    """Return −ln P(D|w) − ln P(w), with both densities normalized.

    Keras's `L2` counts as a Gaussian prior. Weights that have no prior add nothing, and a mixture's
    `strength` is omitted.

    Args:
        model: A model compiled with a likelihood, as for `Posterior`, but not mean squared error.
        x: The inputs, or a batched data set.
        y: Their targets, or None for a data set.
        batch_size: The maximum number of examples to process at once.
        sample_weight: As for `Posterior`.

    Source: PRML 5.164 and 5.165.
    """
    batches = adapters.BatchReader(
        x, y, batch_size, sample_weight=sample_weight, allow_nan_inputs=True
    )
    likelihood = ModelLikelihood(model, batches.peek_chunk()[0])
    if any(o.has_noise_precision and o.compiled is not o.spec.loss for o in likelihood):
        raise ValueError(
            "Mean squared error has no noise precision. Compile the model with "
            "`kbr.losses.GaussianLikelihood`."
        )
    total, betas = 0.0, [output.get_compiled_precision() for output in likelihood]
    for batch in batches:
        latents = likelihood.extract_latents(
            likelihood.network(arrays.convert_to_tensors(batch[0]))
        )
        total -= likelihood.compute_log_likelihood(latents, batch, betas)
    for weight in get_trainable_weights(model):
        if isinstance(weight.regularizer, Prior):
            total -= float(to_numpy(ops.sum(weight.regularizer.log_prob(weight.value))))
        elif l2 := get_l2_factor(weight):
            alpha = 2 * batches.num_examples * l2 / likelihood.loss_scale
            total += np.sum(alpha * np.square(to_numpy(weight)) - math.log(alpha / math.tau)) / 2
    return float(total)
