"""Plots of transforms and of a model's sensitivity to them."""

from typing import Any

import keras
import numpy as np
from matplotlib.axes import Axes

from keras_bayesreg import penalties
from keras_bayesreg._types import Nest
from keras_bayesreg._utils.layout import Grid, Layout
from keras_bayesreg._utils.tensor_ops import to_numpy
from keras_bayesreg._utils.validation import validate_finite
from keras_bayesreg.layers import Transform
from keras_bayesreg.layers.builtin import SpatialTransform
from keras_bayesreg.plot.axes import add_legend, make_axes, make_axes_grid, show_signed_image

_MAX_TANGENTS = 12


def tangents(
    transform: Transform, example: Any, sigmas: float = 2.0, axes: Any = None
) -> np.ndarray:
    """Show each of a transform's first 12 parameters: s(x, ξ), the tangent τ, and x + ξτ.

    Args:
        transform: The transform.
        example: One signal, image or volume, without a batch axis. A volume shows its middle slice.
        sigmas: ξ, in standard deviations.
        axes: A grid of 3 rows, and a column for each parameter.
    """
    x = to_numpy(example)[None].astype("float32")
    stddevs, names = to_numpy(transform.scales(x)), []
    for leaf in transform.leaves():
        size, name = leaf.scales(x).shape[0], type(leaf).__name__
        names += [f"{name} {j}" if size > 1 else name for j in range(min(size, _MAX_TANGENTS))]
    names = names[:_MAX_TANGENTS]
    axes, original = make_axes_grid(axes, 3, len(names)), _format_example(transform, x)
    for j, name in enumerate(names):
        xi = sigmas * stddevs * np.eye(1, len(stddevs), j)
        step = _format_example(transform, transform.tangent(x, xi))
        panels = _format_example(transform, transform.apply_to(x, xi)), step, original + step
        for row, (ax, panel) in enumerate(zip(axes[:, j], panels, strict=True)):
            if original.ndim == 2:
                ax.plot(original if row != 1 else 0 * original, color="0.8", linewidth=1)
                ax.plot(panel, linewidth=1)
            elif row == 1:
                show_signed_image(ax, panel.mean(axis=-1))
            else:
                normalized = (panel - original.min()) / (np.ptp(original) or 1)
                ax.imshow(normalized.clip(0, 1), cmap="gray_r", vmin=0, vmax=1)
        axes[0, j].set_title(name, fontsize="small")
    for ax, label in zip(axes[:, 0], ("s(x, ξ)", "tangent τ", "x + ξτ"), strict=True):
        ax.set_ylabel(label)
    return axes


def widths(transform: Transform, ax: Axes | None = None) -> Axes:
    """Plot the evidence against each standard deviation of a result of `kbr.tune_transform`.

    The evidence is relative to σ = 0, and a dotted line marks the selected σ.
    """
    if transform.evidence is None:
        raise ValueError("`transform` must be one that `kbr.tune_transform` returned.")
    ax = make_axes(ax, "standard deviation σ", "log evidence, relative to σ = 0")
    for name, gains in transform.evidence.gains.items():
        stddevs, chosen = sorted(filter(None, gains)), transform.evidence.chosen[name]
        label = f"{name}: {chosen:.2g}" if chosen else f"{name}: off"
        (line,) = ax.plot(stddevs, [gains[s] for s in stddevs], marker=".", label=label)
        if chosen:
            ax.axvline(chosen, color=line.get_color(), linestyle=":", linewidth=1)
    ax.axhline(0, color="0.6", linewidth=1)
    ax.set(xscale="log")
    ax.set_yscale("symlog", linthresh=10)
    return add_legend(ax)


def error_curve(
    model: keras.Model,
    x: Any,
    y: Any,
    transform: Nest,
    xi: Any,
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot the error against ξ. `xi` is a vector; see `kbr.penalties.error_curve`."""
    xi = validate_finite("xi", xi, max_ndim=1)
    ax = make_axes(ax, "ξ", "error")
    ax.plot(xi, penalties.error_curve(model, x, y, transform, xi), marker=".", label=label)
    return add_legend(ax)


def _format_example(transform: Transform, batch: Any) -> np.ndarray:
    """Return the first example as a signal (steps, channels) or an image of 1 or 3 channels."""
    if any(isinstance(leaf, SpatialTransform) for leaf in transform.leaves()):
        grid = transform.get_grid(batch)
    else:
        is_signal = len(batch.shape) == 2 or (len(batch.shape) == 3 and min(batch.shape[1:]) <= 4)
        grid = Grid(batch.shape[1 : 2 if is_signal else 3], Layout.CHANNELS_LAST)
    x = to_numpy(grid.to_channels_last(batch))[0]
    x = x[len(x) // 2] if x.ndim == 4 else x
    return x if grid.rank == 1 or x.shape[-1] == 3 else x.mean(axis=-1, keepdims=True)
