"""Axes and drawing helpers that the plots share."""

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes

from keras_bayesreg._utils.tensor_ops import to_numpy


def make_axes(ax: Axes | None, xlabel: str, ylabel: str) -> Axes:
    ax = ax or plt.subplots(figsize=(5.5, 3.4), layout="constrained")[1]
    ax.set_xlabel(xlabel)
    ax.set_ylabel(ylabel, parse_math=False)
    ax.spines[["top", "right"]].set_visible(False)
    return ax


def make_axes_grid(axes: Any, num_rows: int, num_columns: int) -> np.ndarray:
    if axes is None:
        size = (1.25 * num_columns + 0.3, 1.25 * num_rows + 0.2)
        axes = plt.subplots(num_rows, num_columns, figsize=size, layout="constrained")[1]
    if np.size(axes) != num_rows * num_columns:
        raise ValueError(
            f"`axes` must be a grid of {num_rows} by {num_columns}. "
            f"Received axes of shape {np.shape(axes)}."
        )
    axes = np.reshape(axes, (num_rows, num_columns))
    for ax in axes.flat:
        ax.set(xticks=[], yticks=[])
    return axes


def add_legend(ax: Axes) -> Axes:
    if ax.get_legend_handles_labels()[0]:
        for text in ax.legend(frameon=False).get_texts():
            text.set_parse_math(False)
    return ax


def show_signed_image(ax: Axes, values: np.ndarray, limit: float | None = None) -> None:
    limit = limit or np.abs(values).max() or 1
    ax.imshow(values, cmap="RdBu_r", vmin=-limit, vmax=limit)


def sort_scalar_inputs(x: Any) -> tuple[np.ndarray, np.ndarray]:
    """Return `x` in ascending order, with shape (n, 1) and with shape (n,)."""
    x = to_numpy(x)
    if x.size != len(x):
        raise ValueError(f"`x` must have one feature. Received: x.shape={x.shape}")
    values = np.sort(x.ravel())
    return values[:, None], values
