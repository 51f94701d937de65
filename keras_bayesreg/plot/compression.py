"""Plots of compression reports."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.ticker import LogLocator

from keras_bayesreg.compression import Report
from keras_bayesreg.plot.axes import add_legend, make_axes


def size_against_error(
    reports: Sequence[Report],
    metric: str = "accuracy",
    label: str | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a metric against the compression ratio, with the original model's as a dashed line.

    An accuracy is shown as the error rate.
    """
    if not reports or metric not in reports[0].after:
        raise ValueError(f"`reports` must be one or more that hold the metric {metric!r}.")
    ordered = sorted(reports, key=lambda report: report.ratio)
    values = np.array([ordered[0].before[metric], *(report.after[metric] for report in ordered)])
    if "accuracy" in metric:
        values, metric = 100 * (1 - values), "error, %"
    ax = make_axes(ax, "times smaller than float32", metric)
    (line,) = ax.plot([report.ratio for report in ordered], values[1:], marker="o", label=label)
    ax.axhline(values[0], color=line.get_color(), linestyle="--", linewidth=1)
    ax.set_xscale("log")
    ax.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    ax.xaxis.set(major_formatter="{x:g}×", minor_formatter="")
    return add_legend(ax)
