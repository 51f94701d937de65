"""The empirical constants of training with unlabeled examples."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class PropagationConfig:
    """How pseudo-labels are computed from features.

    Tuned jointly on the training splits of Banking77 and EuroSAT embeddings, the digits, breast
    cancer and concrete tables, and ItalyPowerDemand, with balanced and unbalanced classes.

    Attributes:
        max_features: Wider features are hashed to this size.
        offset: The coordinate that is appended to the centered features, in typical stddevs.
        num_components: The number of principal components that are kept.
        num_neighbors: The k of the nearest-neighbor graph.
        one_sided_weight: The weight of an edge that only one of its nodes selects.
        feature_steps: The number of diffusion steps that smooth the features and labels.
        feature_decay: The factor on each further one of those steps.
        label_steps: The same for class probabilities, in each refinement.
        label_decay: The factor on each further one of those steps.
        ridge: The L2 penalty of the linear probe, for features of unit mean square norm.
        margin: The probe's mean logit margin on the labeled examples.
        diffusion_weight: The exponent on the diffused labels, which multiply its probabilities.
        network_weight: The maximum weight of the network's predictions against the probe's.
        num_refinements: The number of rounds of smoothing, sharpening and balancing.
        label_weight: The weight of a labeled node in those rounds, against an unlabeled one.
        sharpening: The exponent on the smoothed probabilities.
        anchoring: The exponent on the initial probabilities, which they are multiplied by.
        share_tolerance: The factor by which a class's share may deviate from its estimate.
        share_sharpening: The exponent that makes mean probabilities approximate class counts.
        share_noise: The stddev of a predicted log share, if the labels predict one another.
        share_extrapolation: The factor on a significant deviation from the labels' log shares,
            which a classifier that was trained on those labels underestimates.
        num_sinkhorn_steps: The number of iterations that balance the shares.
    """

    max_features: int = 1024
    offset: float = 2.5
    num_components: int = 128
    num_neighbors: int = 20
    one_sided_weight: float = 0.1
    feature_steps: int = 30
    feature_decay: float = 0.98
    label_steps: int = 4
    label_decay: float = 0.8
    ridge: float = 1.5
    margin: float = 4.0
    diffusion_weight: float = 1.0
    network_weight: float = 0.7
    num_refinements: int = 6
    label_weight: float = 5.0
    sharpening: float = 1.25
    anchoring: float = 0.05
    share_tolerance: float = 1.1
    share_sharpening: float = 3.0
    share_noise: float = 0.27
    share_extrapolation: float = 1.1
    num_sinkhorn_steps: int = 15


@dataclasses.dataclass(frozen=True)
class UnlabeledConfig:
    """How unlabeled examples enter training.

    The warm-up was tuned on the same data as `PropagationConfig`, and `batch_ratio`,
    `consistency_ramp_steps` and `confidence_threshold` on MNIST. The windows bound memory and the
    cost of labeling.

    Attributes:
        batch_ratio: The number of unlabeled examples in a step, for each labeled one.
        min_steps_per_epoch: The default length of an epoch, unless the labeled data is longer.
        warmup_steps: The steps on labels alone, and also the length of the ramp that follows.
        max_warmup_fraction: The limit on `warmup_steps`, as a fraction of the run.
        window_examples: The number of unlabeled examples that are held and labeled at a time.
        window_bytes: The limit on their memory.
        labeled_buffer_bytes: The limit on the shuffle buffer of a labeled data set.
        max_labeled_examples: The number of labeled examples that join them in the graph.
        min_windows: The number of windows that a run should have, if its features change.
        min_window_examples: The limit on shrinking the windows to reach that.
        window_passes: The passes over a window before the next one is labeled.
        min_window_steps: The minimum number of steps on a window.
        consistency_ramp_steps: The ramp of outputs that are not pseudo-labeled over a graph.
        confidence_threshold: The probability from which a predicted label of a position counts.
        max_share_shift: A larger total variation between two windows' classes gives a warning.
        max_scale_ratio: Inputs this much larger or smaller than the labeled ones are an error.
    """

    batch_ratio: int = 3
    min_steps_per_epoch: int = 500
    warmup_steps: int = 100
    max_warmup_fraction: float = 0.2
    window_examples: int = 12_288
    window_bytes: int = 2**29
    labeled_buffer_bytes: int = 2**26
    max_labeled_examples: int = 4096
    min_windows: int = 5
    min_window_examples: int = 2048
    window_passes: int = 3
    min_window_steps: int = 150
    consistency_ramp_steps: int = 500
    confidence_threshold: float = 0.8
    max_share_shift: float = 0.5
    max_scale_ratio: float = 50.0


PROPAGATION = PropagationConfig()
UNLABELED = UnlabeledConfig()
