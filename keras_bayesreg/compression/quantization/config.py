"""The empirical constants of soft weight sharing."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class QuantizationConfig:
    """Tuned on the validation data of MNIST.

    A *threshold* is the latent magnitude below which a weight is quantized to zero. A schedule is
    a pair `(fractions of the run, values at those fractions)`.

    Attributes:
        num_updates: How often the rate controller runs.
        hardness_schedule: How far the forward pass moves from latent to quantized weights.
        stddev_schedule: The stddev of the free mixture components, in thresholds.
        min_stddev: The minimum stddev of any component, in latent units.
        assignment_stddev: The stddev at which weights choose a component, in thresholds.
        threshold_phase, threshold_gain: From this fraction of the run, ln strength changes at this
            rate for each e-fold by which the threshold exceeds its target.
        size_phase, size_gain: From this fraction, it follows the relative excess size instead.
        cluster_freeze: The fraction of the run after which the means stay fixed.
        initial_budget_loss: The loss that the whole size budget is worth at the start.
        threshold_growth: The target threshold over the one that fits the initial weights.
        group_penalty: The cost in nats of a row or column with one weight at the target threshold.
        target_density: The density of non-zero rows and columns at which that cost fades.
        budget_fraction: The fraction of the budget to fill. The rest is for fine-tuned biases.
        max_vector_value: Biases and gains beyond this carry the units of the data.
        fine_tuning_fraction: The fraction of the steps in which only codebook values are trained.
        min_fine_tuning_steps: Fewer steps than this are not worth tracing another model.
    """

    num_updates: int = 200
    hardness_schedule: tuple = (0.05, 0.3), (0.0, 1.0)
    stddev_schedule: tuple = (0.5, 1.0), (1.0, 0.1)
    min_stddev: float = 2e-3
    assignment_stddev: float = 0.2
    threshold_phase: float = 0.1
    threshold_gain: float = 10.0
    size_phase: float = 0.7
    size_gain: float = 1000.0
    cluster_freeze: float = 0.9
    initial_budget_loss: float = 0.01
    threshold_growth: float = 1.4
    group_penalty: float = 20.0
    target_density: float = 0.2
    budget_fraction: float = 0.995
    max_vector_value: float = 4.0
    fine_tuning_fraction: float = 0.05
    min_fine_tuning_steps: int = 10


CONFIG = QuantizationConfig()
