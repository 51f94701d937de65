"""Plots of priors."""

import math
from typing import Any

import keras
import numpy as np
from matplotlib.axes import Axes

from keras_bayesreg._data import arrays
from keras_bayesreg._model import traversal
from keras_bayesreg._model.scopes import make_stateless_scope
from keras_bayesreg._utils.tensor_ops import to_numpy
from keras_bayesreg._utils.validation import validate_count
from keras_bayesreg.callbacks import MixtureHistory
from keras_bayesreg.plot.axes import add_legend, make_axes, sort_scalar_inputs
from keras_bayesreg.regularizers import MixtureOfGaussiansPrior, Prior


def mixture(
    model: keras.Model, prior: MixtureOfGaussiansPrior | None = None, ax: Axes | None = None
) -> Axes:
    """Plot the histogram of the weights that a mixture prior regularizes, and its density.

    Args:
        model: The model whose weights to show.
        prior: The mixture to plot, if the model has several.
        ax: The axes to draw on.
    """
    mixtures = [p for p in traversal.find_priors(model) if isinstance(p, MixtureOfGaussiansPrior)]
    matches = [p for p in mixtures if prior is None or p is prior]
    if len(matches) != 1:
        raise ValueError(f"`prior` must select one mixture of `model`, but {len(matches)} match.")
    prior = matches[0]
    w = np.concatenate([to_numpy(v).ravel() for v in model.weights if v.regularizer is prior])
    ax = make_axes(ax, "weight", "density")
    heights, edges, _ = ax.hist(w, bins=120, density=True, log=True, color="0.75", label="weights")
    points = np.linspace(edges[0], edges[-1], 2000, dtype="float32")
    density = np.exp(to_numpy(prior.log_prob(points)))
    component_densities = density[:, None] * to_numpy(prior.responsibilities(points))
    ax.plot(points, component_densities, "C0", linewidth=0.6)
    ax.plot(points, density, "C3", label="mixture")
    ax.set_ylim(0.3 / (len(w) * (edges[1] - edges[0])), 3 * np.max(heights))
    return add_legend(ax)


def mixture_history(history: MixtureHistory, ax: Axes | None = None) -> Axes:
    """Plot each component's μ ± σ over the epochs. Components with a larger π are darker."""
    ax = make_axes(ax, "epoch", "μ ± σ")
    means, stddevs, mixing = (
        np.array(v).T for v in (history.means, history.stddevs, history.mixing)
    )
    for j, (mu, sigma, pi) in enumerate(zip(means, stddevs, mixing, strict=True)):
        ax.plot(mu, color=f"C{j}", linewidth=0.5 + 2 * math.sqrt(pi[-1]))
        opacity = 0.05 + 0.4 * math.sqrt(pi[-1])
        ax.fill_between(range(len(mu)), mu - sigma, mu + sigma, color=f"C{j}", alpha=opacity, lw=0)
    return ax


def prior_functions(
    model: keras.Model, x: Any, samples: int = 8, seed: int | None = None, ax: Axes | None = None
) -> Axes:
    """Plot a model with one input and one output, for weights sampled from its priors.

    Weights without a prior keep their values, and the model is not modified (PRML figure 5.11).
    """
    x, sorted_values = sort_scalar_inputs(x)
    seed_generator = keras.random.SeedGenerator(seed)
    weights = [w for w in model.weights if isinstance(w.regularizer, Prior)]
    if not weights:
        raise ValueError(f"`model` must have a prior to sample from. '{model.name}' has no prior.")
    ax = make_axes(ax, "x", "y")
    for _ in range(validate_count("samples", samples)):
        overrides = [(w, w.regularizer.sample(w.shape, seed_generator)) for w in weights]
        with make_stateless_scope(model, overrides):
            y = to_numpy(model(arrays.convert_to_tensors(x)))
        ax.plot(sorted_values, y.reshape(len(x), -1), linewidth=1)
    return ax
