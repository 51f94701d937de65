"""Finding the highest ratio at which a model's score stays near the original's."""

import dataclasses
import math
from collections.abc import Callable

import keras
import numpy as np

from keras_bayesreg._model import keras_internals


@dataclasses.dataclass(frozen=True)
class RatioSearchConfig:
    """Chosen for the LeNets on MNIST, and to take less than three full runs.

    Attributes:
        ratio_range: The interval that short runs bisect.
        num_short_runs: Their number.
        short_run_fraction: Their length, as a fraction of a full run.
        full_run_gain: How much higher a ratio a full run reaches than a short one.
        retry_gain: The factor on the ratio of the second full run, if the first succeeds.
    """

    ratio_range: tuple[float, float] = 3.0, 1500.0
    num_short_runs: int = 4
    short_run_fraction: float = 1 / 8
    full_run_gain: float = 1.6
    retry_gain: float = 1.5

    @property
    def num_full_run_equivalents(self) -> float:
        return 2 + self.num_short_runs * self.short_run_fraction


CONFIG = RatioSearchConfig()


def search_ratio(try_ratio: Callable[[float, float], bool]) -> None:
    """Call `try_ratio(ratio, run_fraction)`, which returns whether the result was acceptable."""
    low, high = CONFIG.ratio_range
    for _ in range(CONFIG.num_short_runs):
        ratio = math.sqrt(low * high)
        low, high = (ratio, high) if try_ratio(ratio, CONFIG.short_run_fraction) else (low, ratio)
    ratio = low * CONFIG.full_run_gain
    factor = CONFIG.retry_gain if try_ratio(ratio, 1.0) else CONFIG.full_run_gain**-0.5
    try_ratio(ratio * factor, 1.0)


def compute_drop(model: keras.Model, before: dict[str, float], after: dict[str, float]) -> float:
    """Return how much worse the first metric of an evaluated model, or else its loss, has become.

    A custom metric declares no direction, so any change in it is a drop.
    """
    name = next((name for name in model.get_metrics_result() if not name.endswith("loss")), "loss")
    direction = "down" if name == "loss" else keras_internals.get_metric_direction(model, name)
    change = float(np.mean(after[name]) - np.mean(before[name]))
    is_improved = {"up": change > 0, "down": change < 0, None: False}[direction]
    return 0.0 if is_improved else abs(change)
