"""Plots of error bars and of input relevance."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from keras_bayesreg._utils.tensor_ops import to_numpy
from keras_bayesreg.plot.axes import add_legend, make_axes, make_axes_grid, sort_scalar_inputs
from keras_bayesreg.posterior import Posterior
from keras_bayesreg.regularizers import GaussianPrior


def error_bars(posterior: Posterior, x: Any, data: Any = None, ax: Axes | None = None) -> Axes:
    """Draw the predictive mean and its 95% interval, for a regressor with one input and output.

    Args:
        posterior: The posterior.
        x: The inputs to predict at.
        data: `(inputs, targets)` to show as points.
        ax: The axes to draw on.
    """
    x, sorted_values = sort_scalar_inputs(x)
    lower, upper = posterior.predict_interval(x, confidence_level=0.95)
    if np.size(lower) != len(x):
        raise ValueError(f"`posterior` must have one output. Received shape {np.shape(lower)}.")
    ax = make_axes(ax, "x", "t")
    ax.fill_between(
        sorted_values, lower.ravel(), upper.ravel(), alpha=0.25, lw=0, label="95% interval"
    )
    ax.plot(sorted_values, posterior.predict(x).mean.ravel(), label="mean")
    if data is not None:
        ax.plot(np.ravel(data[0]), np.ravel(data[1]), "k.", markersize=4, label="data")
    return add_legend(ax)


def error_maps(posterior: Posterior, images: Any, axes: Any = None) -> np.ndarray:
    """Show each image beside its per-pixel prediction, and the uncertainty of that prediction.

    For labels, the columns are the most probable class, the probability that it is wrong, and the
    standard deviation of that probability. For real values they are the first channel's mean, its
    standard deviation, and the part of that which more data would remove.

    Args:
        posterior: The posterior of a model with one output of shape (height, width, channels).
        images: A few inputs, with shape (examples, height, width, channels).
        axes: A grid with one row for each image, and four columns.
    """
    images, prediction = to_numpy(images), posterior.predict(images)
    mean, model_variance = prediction.mean, prediction.model_variance
    if images.ndim != 4 or not isinstance(mean, np.ndarray) or mean.ndim != 4:
        raise ValueError(
            "`images` and the one output of `posterior` must have shape (examples, height, width, "
            f"channels). Received: images.shape={images.shape}"
        )
    if posterior.noise_precision is None and np.array_equal(prediction.variance, model_variance):
        p = mean if mean.shape[-1] > 1 else np.concatenate([1 - mean, mean], axis=-1)
        maps = {"class": p.argmax(-1), "P(wrong)": 1 - p.max(-1)}
        maps["model stddev"] = np.sqrt(model_variance.max(-1))
    else:
        maps = {"mean": mean[..., 0], "stddev": np.sqrt(prediction.variance[..., 0])}
        maps["model stddev"] = np.sqrt(model_variance[..., 0])
    scaled = (images - images.min()) / (np.ptp(images) or 1)
    columns = {"image": scaled if images.shape[-1] == 3 else scaled[..., 0], **maps}
    axes = make_axes_grid(axes, len(images), len(columns))
    colormaps = "gray", "viridis", "magma", "magma"
    for column, (title, values), cmap in zip(axes.T, columns.items(), colormaps, strict=True):
        column[0].set_title(title, fontsize="medium")
        for ax, picture in zip(column, values, strict=True):
            image = ax.imshow(picture, cmap=cmap, vmin=values.min(), vmax=values.max())
        if cmap == "magma":
            column[0].figure.colorbar(image, ax=column, location="bottom", pad=0.02)
    return axes


def relevance(
    prior: GaussianPrior, names: Sequence[str] | None = None, ax: Axes | None = None
) -> Axes:
    """Draw 1/√α, the prior stddev of each input's weights, with the most relevant input on top."""
    stddevs = np.asarray(prior.precision) ** -0.5
    labels = [str(name) for name in (range(stddevs.size) if names is None else names)]
    if stddevs.shape != (len(labels),):
        raise ValueError(
            f"`prior` must have a vector of precisions, with one for each of the {len(labels)} "
            f"`names`. Received shape {stddevs.shape}."
        )
    order = np.argsort(stddevs)
    ax = make_axes(ax, "relevance, 1/√α", "input")
    ax.barh(range(len(order)), stddevs[order])
    ax.set_yticks(range(len(order)), [labels[i] for i in order], parse_math=False)
    return ax
