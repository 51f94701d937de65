"""Transforms s(x, ξ), which augment data and supply tangents, and local receptive fields."""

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
from keras_bayesreg.layers.intensity import Brightness, Contrast, Noise, Thickness
from keras_bayesreg.layers.presets import handwriting, photos, time_series
from keras_bayesreg.layers.receptive_fields import LocallyConnected2D, Subsampling2D
from keras_bayesreg.layers.transform import Transform

__all__ = [
    "Brightness",
    "Compose",
    "Contrast",
    "Elastic",
    "Flip",
    "LocallyConnected2D",
    "Noise",
    "Rotation",
    "Scaling",
    "Shear",
    "Stretch",
    "Subsampling2D",
    "Thickness",
    "Transform",
    "Translation",
    "handwriting",
    "photos",
    "time_series",
]
