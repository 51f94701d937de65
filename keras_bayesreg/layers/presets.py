"""The usual transforms for handwriting, photographs and time series."""

from typing import Any

from keras_bayesreg._types import Config
from keras_bayesreg._utils.validation import validate_non_negative
from keras_bayesreg.layers.compose import Compose
from keras_bayesreg.layers.geometric import (
    Elastic,
    Flip,
    Rotation,
    Scaling,
    Shear,
    Stretch,
    Translation,
)
from keras_bayesreg.layers.intensity import Brightness, Contrast, Thickness
from keras_bayesreg.layers.transform import Transform


def handwriting(amount: float = 1.0, *, seed: int | None = None, **kwargs: Any) -> Compose:
    """Return the seven distortions that preserve the class of a handwritten character.

    They are two shifts, rotation, scaling, stretch, shear and stroke thickness, for images with or
    without a channel axis.

    Args:
        amount: Multiplies every standard deviation.
        seed: Seeds the samples of ξ.
        **kwargs: Passed to each transform, such as `distribution`, `fill_mode` or `data_format`.

    Example:
        >>> len(kbr.layers.handwriting().stddevs)
        7

    Source: Simard, Victorri, LeCun and Denker, "Tangent Prop", 1992.
    """
    stddevs = {Translation: 0.045, Rotation: 0.17, Scaling: 0.11, Stretch: 0.09, Shear: 0.09}
    transforms = _make_transforms({**stddevs, Thickness: 0.005}, amount, rank=2, **kwargs)
    return Compose(transforms, seed=seed)


def photos(amount: float = 1.0, *, seed: int | None = None, **kwargs: Any) -> Compose:
    """Return the variations between photographs of one object, for pixels in any range.

    They are a horizontal flip, two shifts, rotation, scaling, stretch, contrast and brightness. The
    arguments are those of `handwriting`.
    """
    stddevs = {Translation: 0.05, Rotation: 0.08, Scaling: 0.1, Stretch: 0.04}
    warps = _make_transforms(stddevs, amount, rank=2, **kwargs)
    options = _select_keys(kwargs, "distribution", "data_format")
    contrast = Contrast(0.15 * amount, rank=2, **options)
    brightness = Brightness(0.06 * amount, relative=True, **_select_keys(kwargs, "distribution"))
    flip = Flip(stddev=float(amount > 0), rank=2, **kwargs)
    return Compose([flip, *warps, contrast, brightness], seed=seed)


def time_series(amount: float = 1.0, *, seed: int | None = None, **kwargs: Any) -> Compose:
    """Return a shift, a stretch and a warp of time, and a change of amplitude, for any units.

    Signals differ in which of these they allow, so pass the result to `kbr.tune_transform`. The
    arguments are those of `handwriting`.
    """
    stddevs = {Translation: 0.04, Scaling: 0.05, Elastic: 0.015}
    warps = _make_transforms(stddevs, amount, rank=1, **kwargs)
    options = _select_keys(kwargs, "distribution", "data_format")
    return Compose([*warps, Contrast(0.1 * amount, rank=1, **options)], seed=seed)


def _make_transforms(stddevs: dict[Any, float], amount: float, **kwargs: Any) -> list[Transform]:
    amount = float(validate_non_negative("amount", amount))
    return [cls(amount * stddev, **kwargs) for cls, stddev in stddevs.items()]


def _select_keys(kwargs: Config, *keys: str) -> Config:
    return {key: kwargs[key] for key in keys if key in kwargs}
