"""The empirical constants of export."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class VerificationConfig:
    """How a file is compared with its model. Tuned on the models of `benchmarks/export.py`.

    Attributes:
        float_tolerance: The default `tolerance`, which leaves room for a GPU's TensorFloat-32.
        reduced_tolerance: The default `tolerance` for quantized files and 16-bit models.
        rounding_errors: By dtype, the relative error that does not count as a difference.
        batch_size: The batch size, unless the signature fixes it.
        max_examples: The number of examples that are sampled from the user's data.
        max_values: The number of output values after which no further batch is compared.
        num_synthetic_examples: The batch size of synthetic inputs.
        open_sizes: Lengths for an unknown dimension. The first two that the model accepts are used.
        max_synthetic_index: The exclusive upper bound of synthetic embedding indices.
    """

    float_tolerance: float = 0.01
    reduced_tolerance: float = 0.05
    rounding_errors: tuple[tuple[str, float], ...] = (
        ("bfloat16", 3e-2),
        ("float16", 4e-3),
        ("float32", 5e-5),
        ("int8", 5e-7),
    )
    batch_size: int = 32
    max_examples: int = 256
    max_values: int = 50_000_000
    num_synthetic_examples: int = 4
    open_sizes: tuple[int, ...] = (32, 64, 128, 256, 224, 448, 16, 8, 4, 2, 1)
    max_synthetic_index: int = 8


@dataclasses.dataclass(frozen=True)
class QuantizationConfig:
    """The search for operations to keep in float. Tuned on the models of `benchmarks/export.py`.

    Attributes:
        max_calibration_examples: The number of examples that are sampled from `int8_data`.
        num_ranking_examples: The number of examples on which activations and kernels are ranked.
        max_float_fraction: The fraction of the weights that may stay in float.
        small_weight_count: A number of weights that may stay in float, whatever their fraction.
        preferred_float_fraction: Above this fraction, dynamic range is preferred if smaller.
        max_elimination_trials: The number of attempts to return a float tensor to int8.
    """

    max_calibration_examples: int = 1000
    num_ranking_examples: int = 32
    max_float_fraction: float = 0.5
    small_weight_count: int = 4096
    preferred_float_fraction: float = 0.1
    max_elimination_trials: int = 8


VERIFICATION = VerificationConfig()
QUANTIZATION = QuantizationConfig()
