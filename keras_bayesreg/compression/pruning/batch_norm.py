"""Preparing `BatchNormalization` layers to train on batch statistics."""

import collections
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_bayesreg._data import arrays
from keras_bayesreg._model import hooks
from keras_bayesreg._types import Tensor
from keras_bayesreg._utils.tensor_ops import to_numpy, upcast_to_float32
from keras_bayesreg.compression.distillation.student import find_batch_norms
from keras_bayesreg.compression.distillation.teacher import Teacher
from keras_bayesreg.compression.pruning.config import CONFIG


def calibrate_batch_norms(teacher: Teacher) -> list[np.ndarray]:
    """Return the teacher's weights, with the same function but the statistics of the data.

    A base that was frozen for fine-tuning still has the statistics of its pretraining data. A
    student, which normalizes by each batch, would otherwise start far from the teacher.
    """
    layers = [
        c
        for c in find_batch_norms(teacher.network)
        if c.scale and c.center and c not in teacher.kept_layers
    ]
    moments = collections.defaultdict(list)

    def record_moments(layer: keras.Layer, call: Callable, x: Tensor, **kwargs: Any) -> Tensor:
        axes = [axis for axis in range(len(x.shape)) if axis != layer.axis % len(x.shape)]
        moments[layer].append(list(map(to_numpy, ops.moments(upcast_to_float32(x), axes))))
        return call(x, **kwargs)

    num_batches = -(
        -CONFIG.num_calibration_examples // arrays.count_examples(teacher.sample_inputs[0])
    )
    with hooks.intercept_calls(layers, record_moments):
        for x in teacher.sample_inputs[:num_batches] if layers else ():
            teacher.compute_targets(arrays.convert_to_tensors(x))

    values = {id(weight): weight.numpy() for weight in teacher.network.weights}
    for layer, batches in moments.items():
        means, variances = np.transpose(batches, (1, 0, 2))
        mean, variance = means.mean(axis=0), variances.mean(axis=0) + means.var(axis=0)
        slope = to_numpy(layer.gamma) / np.sqrt(to_numpy(layer.moving_variance) + layer.epsilon)
        gamma = slope * np.sqrt(variance + layer.epsilon)
        beta = to_numpy(layer.beta) + slope * (mean - to_numpy(layer.moving_mean))
        variables = layer.gamma, layer.beta, layer.moving_mean, layer.moving_variance
        for variable, value in zip(variables, (gamma, beta, mean, variance), strict=True):
            values[id(variable)] = value.astype(variable.dtype)
    return list(values.values())
