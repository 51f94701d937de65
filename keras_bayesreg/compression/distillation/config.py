"""The empirical constants of distillation."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class DistillationConfig:
    """The temperature and mixup were tuned on the validation data of MNIST and Fashion-MNIST.

    Attributes:
        temperature: The divisor of a classifier's logits.
        label_pseudo_count: The number of examples added to each label when its rarity is estimated.
        min_label_weight: The minimum weight of a frequent label, relative to an average one.
        num_scaled_targets: How many targets of an output count fully in their own units.
        min_relative_variance: The floor under the variance of the others, relative to the least of
            those. It keeps the blank pixels of an image from dominating.
        resolution: The relative variation of a float32 output that is rounding error.
        max_mixup_fraction: The maximum fraction of another example in a mixed input.
        batch_norm_mixup_power: With batch normalization, the fraction is uniform to this power.
        batch_norm_momentum: The maximum momentum, so that statistics keep up in a short run.
        vector_scale: The step of a bias or gain, relative to the learning rate.
        reference_num_weights: Beyond this many kernel weights, the learning rate falls as the
            inverse square root of their number. It leaves the LeNets' rate unchanged, and gives
            ResNet-18 and MiniLM about the rates that are usual for fine-tuning them.
        warmup_fraction: The fraction of each stage in which the learning rate rises.
        default_epochs, min_steps: The default length of a run is the longer of these two.
        min_batch_size, max_batch_size: The range of the default batch size.
        max_held_out: The maximum number of examples that are held out for the report.
        num_sample_batches: The number of batches on which the teacher's outputs are measured.
    """

    temperature: float = 2.0
    label_pseudo_count: float = 3.0
    min_label_weight: float = 0.3
    num_scaled_targets: int = 32
    min_relative_variance: float = 0.01
    resolution: float = 1e-6
    max_mixup_fraction: float = 0.25
    batch_norm_mixup_power: int = 3
    batch_norm_momentum: float = 0.9
    vector_scale: float = 0.07
    reference_num_weights: int = 500_000
    warmup_fraction: float = 0.02
    default_epochs: int = 60
    min_steps: int = 2000
    min_batch_size: int = 32
    max_batch_size: int = 128
    max_held_out: int = 2000
    num_sample_batches: int = 8


CONFIG = DistillationConfig()
