"""The empirical constants of pruning."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class PruningConfig:
    """Set by design and not tuned, except `macs_per_weight` and `normalized_rate_multiplier`.

    Those two were tuned on the validation data of MNIST and Fashion-MNIST.

    Attributes:
        gated_fraction: The fraction of the steps in which units are removed. The rest train the
            sliced network.
        warmup_fraction: The fraction of those steps in which importance is only measured.
        gate_stddev: The stddev of the noise on the gates. Without it, a student that equals the
            teacher would have no gradient, and every unit an importance of zero.
        num_updates: How often units are removed.
        schedule_power: ln(cost) approaches its target as the remaining steps to this power.
        max_cost_reduction: The factor by which the cost may fall before units are ranked again.
        importance_decay: The factor on the accumulated importance after each removal.
        macs_per_weight: The cost of storing and fetching a weight, in multiply-adds.
        normalized_rate_multiplier: The learning rate of a layer that `BatchNormalization` follows,
            relative to other layers, whose units would die at that rate.
        num_calibration_examples: The number of examples on which batch statistics are measured.
    """

    gated_fraction: float = 0.33
    warmup_fraction: float = 0.05
    gate_stddev: float = 0.1
    num_updates: int = 50
    schedule_power: float = 1.5
    max_cost_reduction: float = 1.15
    importance_decay: float = 0.7
    macs_per_weight: float = 4.0
    normalized_rate_multiplier: float = 3.5
    num_calibration_examples: int = 128


CONFIG = PruningConfig()
