"""Quantizing a network to a file size.

Source: Nowlan and Hinton, 1992; Ullrich, Meeds and Welling, 2017.
"""

import math

import keras
import numpy as np

from keras_bayesreg._model import traversal
from keras_bayesreg.compression.distillation.distiller import Distiller
from keras_bayesreg.compression.distillation.latents import LatentWeight
from keras_bayesreg.compression.distillation.stages import StageController
from keras_bayesreg.compression.distillation.student import LatentFactory, Student
from keras_bayesreg.compression.distillation.teacher import Teacher
from keras_bayesreg.compression.quantization.config import CONFIG
from keras_bayesreg.compression.quantization.rate_control import RateController
from keras_bayesreg.compression.quantization.weights import (
    CodebookWeight,
    TiedWeight,
    UniformQuantizedWeight,
)
from keras_bayesreg.compression.report import describe_fractions
from keras_bayesreg.compression.serialization.coding import Encoder
from keras_bayesreg.compression.serialization.weights_file import serialize_weights


def share_weights(
    distiller: Distiller, weights: list[np.ndarray], ratio: float, num_steps: int, keep_zeros: bool
) -> list[np.ndarray]:
    """Return weights whose file is `ratio` times smaller than float32, trained from `weights`.

    With `keep_zeros`, zeros in the kernels stay zero, so that pruned units do not return.
    """
    max_bytes, bits_per_weight = 4 * sum(w.size for w in weights) / ratio, 32 / ratio
    num_components = 2 * round(2 ** np.clip(bits_per_weight - 0.5, 2, 5))
    vector_step = 2 * min(1.0, 0.1 / bits_per_weight) ** 0.7

    def make_codebook_latent(variable: keras.Variable, value: np.ndarray) -> LatentWeight:
        if traversal.is_float_matrix(variable):
            return CodebookWeight(value, variable.constraint, num_components, keep_zeros)
        return UniformQuantizedWeight(value, variable.constraint, vector_step)

    def make_tied_latent(variable: keras.Variable, value: np.ndarray) -> LatentWeight:
        is_matrix = traversal.is_float_matrix(variable)
        return TiedWeight(value) if is_matrix else make_codebook_latent(variable, value)

    def make_student(initial_weights: list[np.ndarray], make_latent: LatentFactory) -> Student:
        teacher = distiller.teacher
        return Student(
            teacher, teacher.network, initial_weights, make_latent, teacher.frozen_layers
        )

    rate_multiplier = min(1.0, distiller.max_rate_multiplier)
    tuning_steps = math.floor(CONFIG.fine_tuning_fraction * num_steps)
    controller: StageController = RateController(
        make_student(weights, make_codebook_latent), max_bytes
    )
    title = f"Quantizing for ratio={ratio:.4g}"
    weights = distiller.train(controller, num_steps - tuning_steps, title, rate_multiplier)
    if tuning_steps < CONFIG.min_fine_tuning_steps:
        return weights
    controller = StageController(make_student(weights, make_tied_latent))
    tuned = distiller.train(
        controller, tuning_steps, "Fine-tuning the codebooks", rate_multiplier / 10
    )
    return tuned if len(serialize_weights(tuned)) <= max_bytes else weights  # Biases can cost more.


def validate_ratio(teacher: Teacher, ratio: float | None, is_pruned: bool) -> None:
    """Raise if the network has no kernel to quantize, or if its other weights exceed the budget."""
    network = teacher.network
    if not any(traversal.is_float_matrix(w) and teacher.is_learnable(w) for w in network.weights):
        raise ValueError(f"Model '{network.name}' has no kernel to compress.")
    if ratio is None:
        return
    fixed_bytes: dict[str, float] = {}
    # Pruning also removes normalization statistics.
    for layer in teacher.kept_layers if is_pruned else traversal.list_layers(network):
        arrays = [
            w.numpy() for w in traversal.get_own_weights(layer) if not teacher.is_learnable(w)
        ]
        fixed_bytes[layer.name] = fixed_bytes.get(layer.name, 0) + Encoder(arrays).count_bits() / 8
    max_bytes = 4 * network.count_params() / ratio
    if sum(fixed_bytes.values()) > max_bytes:
        raise ValueError(
            f"Cannot reach ratio={ratio}, a file of {max_bytes:,.0f} bytes: weights that are kept "
            f"or not trained take {sum(fixed_bytes.values()):,.0f} bytes. As fractions of the "
            f"budget, they are in {describe_fractions(fixed_bytes, max_bytes)}."
        )
