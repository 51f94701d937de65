"""The empirical constants of `tune_transform`."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class TuningConfig:
    """The tolerances were tuned on MNIST's validation data. The sizes bound time and memory.

    A network gains from larger transforms than the kernel does, which is smooth already, so
    decreasing a standard deviation takes more evidence than increasing it.

    Attributes:
        num_examples: The size of the data sample.
        num_copies: The number of transformed copies, over all examples.
        max_example_size: Larger examples are downsampled, if the transform allows it.
        num_components: The number of principal components on which distances are measured.
        factors: The multiples of each initial standard deviation in the coarse search.
        decrease_tolerance: The log evidence per example that may be lost to decrease σ less.
        increase_tolerance: The same, to increase σ less.
    """

    num_examples: int = 300
    num_copies: int = 4800
    max_example_size: int = 2400
    num_components: int = 96
    factors: tuple[float, ...] = (0, 1 / 16, 1 / 4, 1 / 2, 1, 2, 4, 8)
    decrease_tolerance: float = 0.05
    increase_tolerance: float = 0.005


CONFIG = TuningConfig()
