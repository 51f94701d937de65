"""Plots, on matplotlib. Each draws on the axes given, or on new ones, and returns them."""

from keras_bayesreg._utils.validation import require_extra

with require_extra("plot"):
    from keras_bayesreg.plot.activations import feature_maps
    from keras_bayesreg.plot.compression import size_against_error
    from keras_bayesreg.plot.posterior import error_bars, error_maps, relevance
    from keras_bayesreg.plot.priors import mixture, mixture_history, prior_functions
    from keras_bayesreg.plot.transforms import error_curve, tangents, widths

__all__ = [
    "error_bars",
    "error_curve",
    "error_maps",
    "feature_maps",
    "mixture",
    "mixture_history",
    "prior_functions",
    "relevance",
    "size_against_error",
    "tangents",
    "widths",
]
