"""Type aliases for the values that Keras leaves untyped."""

from typing import Any

type Tensor = Any
"""A tensor of the active backend, or anything that converts to one."""

type Nest = Any
"""A tensor, or a list, tuple or dict of nests."""

type Batch = tuple[Nest, Nest, Nest]
"""`(x, y, sample_weight)` as NumPy arrays. The last two may be None."""

type Shape = tuple[int | None, ...]
type Config = dict[str, Any]
