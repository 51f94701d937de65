"""Reading and validating the data of `fit(unlabeled=)`, in bounded memory."""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import keras
import numpy as np

from keras_bayesreg._data import adapters, arrays, dataframes
from keras_bayesreg._types import Config, Nest
from keras_bayesreg.models.config import UNLABELED

_NUM_SLICE_EXAMPLES = 64  # The granularity of a window.
_NUM_SAMPLE_EXAMPLES = 256


def open_unlabeled(unlabeled: Any, x: Any) -> adapters.DataSource:
    """Return a reader of `unlabeled`, with the columns of data frames in the order of `x`."""
    if isinstance(unlabeled, keras.utils.PyDataset) and unlabeled.num_batches:
        unlabeled = _ShuffledDataset(unlabeled)
    try:
        unlabeled = dataframes.reorder_columns(unlabeled, dataframes.get_column_names(x))
        return adapters.DataSource(unlabeled, require_targets=False, name="unlabeled")
    except ValueError as error:
        raise ValueError(f"`unlabeled` cannot be read. {error}") from error


class _ShuffledDataset(keras.utils.PyDataset):
    """The batches of `dataset` in random order, so that windows of sorted data are unbiased."""

    def __init__(self, dataset: keras.utils.PyDataset) -> None:
        super().__init__()
        self._dataset, self._rng = dataset, np.random.default_rng(0)
        self._order = np.arange(dataset.num_batches)
        self.on_epoch_end = dataset.on_epoch_end

    @property
    def num_batches(self) -> int:
        return len(self._order)

    def on_epoch_begin(self) -> None:
        self._dataset.on_epoch_begin()
        self._order = self._rng.permutation(self._dataset.num_batches)

    def __getitem__(self, index: int) -> Any:
        return self._dataset[int(self._order[index])]


def read_windows(
    read_chunks: Callable[[], Iterable[Nest]], max_examples: int, rng: np.random.Generator
) -> Iterator[list[Nest]]:
    """Yield windows of about `max_examples` forever, each as a list of groups of one shape.

    A window is a random sample of an array, and a consecutive part of a data set. Data that fits
    in one window is yielded whole, so no window is a small remainder.
    """
    slices: list[Nest] = []
    num_examples = num_bytes = 0
    while True:
        fits_in_window = True
        for chunk in read_chunks():
            order = rng.permutation(arrays.count_examples(chunk))
            for start in range(0, len(order), _NUM_SLICE_EXAMPLES):
                if num_examples >= max_examples or num_bytes >= UNLABELED.window_bytes:
                    window, slices = arrays.concatenate_by_shape(slices), []
                    num_examples, num_bytes, fits_in_window = 0, 0, False
                    yield window
                indices = np.sort(order[start : start + _NUM_SLICE_EXAMPLES])
                slices.append(arrays.slice_examples(chunk, indices))
                num_examples += len(indices)
                num_bytes += arrays.count_bytes(slices[-1])
        if not slices:
            raise ValueError(adapters.EMPTY_DATA_MESSAGE)
        if fits_in_window:
            window, slices = arrays.concatenate_by_shape(slices), []
            num_examples = num_bytes = 0
            yield window


def sample_inputs(x: Nest) -> Nest:
    """Return evenly spaced examples of `x`, as dense arrays."""
    num_examples = arrays.count_examples(x)
    stride = 1 + num_examples // _NUM_SAMPLE_EXAMPLES
    return arrays.slice_examples(x, np.arange(0, num_examples, stride))


def split_validation_data(arguments: Config) -> Config:
    """Replace `validation_split` by the last examples as `validation_data`, as Keras does."""
    arguments = dict(arguments)
    fraction = arguments.pop("validation_split", None)
    if not fraction or arguments.get("validation_data") is not None:
        return arguments
    if adapters.is_dataset(arguments["x"]) or not 0 < fraction < 1:
        raise ValueError(
            "`validation_split` must be between 0 and 1, and needs arrays as `x`. Received: "
            f"validation_split={fraction!r}, x of type {type(arguments['x']).__name__}"
        )
    names = ("x", "y", "sample_weight")
    data = tuple(arrays.convert_to_arrays(arguments.get(name)) for name in names)
    end = math.floor(arrays.count_examples(data) * (1 - fraction))
    arguments.update(zip(names, arrays.slice_examples(data, slice(end)), strict=True))
    return {**arguments, "validation_data": arrays.slice_examples(data, slice(end, None))}


def validate_compatible_inputs(labeled: Nest, unlabeled: Nest, has_open_sizes: bool) -> None:
    """Raise if the samples differ in structure, in scale, or in shape unless `has_open_sizes`."""

    def get_paths(x: Nest) -> list[tuple]:
        return [path for path, _ in keras.tree.flatten_with_path(x)]

    def get_shapes(x: Nest) -> Nest:
        return keras.tree.map_structure(lambda array: array.shape[1:], x)

    pairs = list(zip(*map(keras.tree.flatten, (labeled, unlabeled)), strict=False))
    if get_paths(labeled) != get_paths(unlabeled) or any(
        a.ndim != b.ndim or not (has_open_sizes or a.shape[1:] == b.shape[1:]) for a, b in pairs
    ):
        raise ValueError(
            "`unlabeled` must hold inputs like those of `x`. A data set must be batched, and yield "
            f"several inputs as `((a, b),)`. Received example shapes: `x` {get_shapes(labeled)}, "
            f"`unlabeled` {get_shapes(unlabeled)}."
        )
    for pair in (pair for pair in pairs if all(array.dtype.kind in "fiu" for array in pair)):
        scales = [float(np.nanmean(np.abs(array, dtype="float64"))) for array in pair]
        if max(scales) > UNLABELED.max_scale_ratio * min(scales) > 0:
            raise ValueError(
                "`unlabeled` must be in the units of `x`. Received mean absolute values of "
                f"{scales[1]:.3g} and {scales[0]:.3g}. Scale both in the same way."
            )
