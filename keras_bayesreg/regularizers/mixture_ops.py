"""Ω = −Σ_i ln Σ_j π_j N(w_i | μ_j, σ_j²) and its gradients, at a cost almost independent of j.

Ω sums one smooth function over the weights. A large tensor is therefore binned, and each bin is
replaced by three quadrature nodes with its count, mean and variance. That is exact where one
component dominates or a bin holds one value, and the bins are narrowest where neither holds.
"""

import dataclasses
import functools
import math
from typing import NamedTuple

from keras import ops

from keras_bayesreg._backend import backend
from keras_bayesreg._types import Tensor
from keras_bayesreg._utils.tensor_ops import cast_like


@dataclasses.dataclass(frozen=True)
class BinningConfig:
    """Tuned on LeNet-300-100 for CPU time, and on random 17-component mixtures for accuracy."""

    max_direct_size: int = 8192  # Up to this many weights, the direct formula is as fast.
    num_cells: int = 256  # Coarse intervals that cover the real line.
    num_bins: int = 1536  # Distributed over the cells in proportion to their demand.
    max_cell_demand: float = 400
    log_density_margin: float = 12  # A component this far below the largest one is ignored.
    tolerance: float = 5e-4  # The relative error of ∂Ω/∂w above which the bins are not used.
    block_bits: int = 16  # Each partial sum takes 2¹⁶ weights, so that float32 stays accurate.


BINNING = BinningConfig()


class Mixture(NamedTuple):
    """μ, σ and ln π, each of shape (components,)."""

    means: Tensor
    stddevs: Tensor
    log_mixing: Tensor


class _GradientTable(NamedTuple):
    """∂Ω/∂w ≈ a + b t + c t² in each bin, where t is the offset from the bin's mean."""

    mean: Tensor
    a: Tensor
    b: Tensor
    c: Tensor
    is_accurate: Tensor


def compute_log_joint(w: Tensor, mixture: Mixture) -> Tensor:
    """Return ln π_j N(w | μ_j, σ_j²) for a vector `w`, with shape (components, len(w))."""
    means, stddevs, log_mixing = (parameter[:, None] for parameter in mixture)
    z = ops.clip((w - means) / stddevs, -1e15, 1e15)  # Keeps z² finite in float32.
    return log_mixing - ops.log(stddevs * math.sqrt(2 * math.pi)) - ops.square(z) / 2


@ops.custom_gradient
def compute_penalty(w: Tensor, means: Tensor, stddevs: Tensor, log_mixing: Tensor) -> Tensor:
    """Return Ω, which is differentiable once in every argument."""
    vector = ops.stop_gradient(ops.reshape(w, (-1,)))  # Tensors of equal size share a kernel.
    mixture = Mixture(*map(ops.stop_gradient, (means, stddevs, log_mixing)))
    if (vector.shape[0] or 0) <= BINNING.max_direct_size:
        omega, w_gradient, *gradients = _evaluate_small(vector, mixture)
        w_vjp_fn = functools.partial(ops.multiply, w_gradient)
    else:
        table, (omega, positions, *gradients) = _evaluate_large(vector, mixture)
        w_vjp_fn = functools.partial(_look_up_gradients, table, positions)

    def vjp_fn(*args: Tensor, upstream: Tensor = None) -> tuple[Tensor, ...]:
        upstream = args[0] if upstream is None else upstream
        return ops.reshape(w_vjp_fn(upstream), ops.shape(w)), *(upstream * g for g in gradients)

    return omega, vjp_fn


def compute_weight_gradients(w: Tensor, mixture: Mixture) -> Tensor:
    """Return ∂Ω/∂w for each entry of a short vector (PRML 5.141)."""
    return _evaluate_small(w, mixture)[1]


@backend.jit_kernel
def _evaluate_small(w: Tensor, mixture: Mixture) -> tuple[Tensor, ...]:
    return _evaluate_directly(w, mixture, ops.ones_like(w))


@backend.compile_inference  # Outside the kernels, the rare branch need not be compiled.
def _evaluate_large(w: Tensor, mixture: Mixture) -> tuple[_GradientTable, tuple[Tensor, ...]]:
    """Like `_evaluate_directly`, with bin positions for ∂Ω/∂w if the table `is_accurate`."""
    table, results = _evaluate_binned(w, mixture)
    return table, ops.cond(table.is_accurate, lambda: results, lambda: _evaluate_blocks(w, mixture))


@backend.jit_kernel
def _look_up_gradients(table: _GradientTable, positions: Tensor, upstream: Tensor) -> Tensor:
    """Return `upstream` · ∂Ω/∂w from the results of `_evaluate_large`."""
    bins, offsets = _split_positions(positions)
    *columns, is_accurate = table
    mean, a, b, c = (backend.take(column, bins) for column in columns)
    t = offsets - mean
    return upstream * ops.where(is_accurate, a + t * (b + t * c), positions)


def _evaluate_directly(w: Tensor, mixture: Mixture, counts: Tensor) -> tuple[Tensor, ...]:
    """Return Ω, ∂Ω/∂w for one weight at each point, and ∂Ω in μ, σ and ln π (PRML 5.141–5.147)."""
    log_joint = compute_log_joint(w, mixture)
    max_log_joint = ops.max(log_joint, axis=0)
    joint = ops.exp(log_joint - max_log_joint)
    marginal = ops.sum(joint, axis=0)
    gamma = joint / marginal
    means, stddevs, _ = mixture
    z = (w - means[:, None]) / stddevs[:, None]
    gamma_z = gamma * z
    m0, m1, m2 = (ops.matmul(t, counts[:, None])[:, 0] for t in (gamma, gamma_z, gamma_z * z))
    omega = -ops.sum(counts * (max_log_joint + ops.log(marginal)))
    w_gradient = ops.matmul(1 / stddevs[None], gamma_z)[0]
    return omega, w_gradient, -m1 / stddevs, (m0 - m2) / stddevs, -m0


@backend.jit_kernel
def _evaluate_binned(w: Tensor, mixture: Mixture) -> tuple[_GradientTable, tuple[Tensor, ...]]:
    positions, (origin, width, rate) = _assign_bins(w, mixture)
    counts, mean, stddev = _compute_bin_moments(*_split_positions(positions))
    # This is the three-point Gauss-Legendre rule for a uniformly filled bin.
    radius = math.sqrt(9 / 5) * stddev
    nodes, masses = cast_like([[-1], [0], [1]], w), cast_like([[5 / 18], [8 / 18], [5 / 18]], w)
    center = origin + (cast_like(ops.arange(BINNING.num_bins), w) + 0.5 + mean) * width
    points = ops.reshape(center + nodes * (radius * width), (-1,))
    point_counts = ops.reshape(masses * counts, (-1,))
    omega, point_gradients, *gradients = _evaluate_directly(points, mixture, point_counts)
    left, middle, right = ops.split(point_gradients, 3)
    second_difference = right - 2 * middle + left

    # Narrow components with weights between them can need more bins than there are. The next term
    # of each bin's Taylor series estimates that error.
    error = second_difference * ops.minimum(1.0, rate * radius * width / 3)
    error = error * cast_like(stddev > 2e-3, w)  # A bin with one value is exact.
    squared_error, squared_norm = (ops.sum(counts * ops.square(t)) for t in (error, middle))
    is_accurate = squared_error <= BINNING.tolerance**2 * squared_norm
    b, c = (right - left) / (2 * radius), second_difference / (2 * radius**2)
    return _GradientTable(mean, middle, b, c, is_accurate), (omega, positions, *gradients)


def _assign_bins(w: Tensor, mixture: Mixture) -> tuple[Tensor, list[Tensor]]:
    """Partition the real line into bins, and locate the weights in them.

    Returns:
        Each weight's position, whose integer part is its bin index. Then three values for each
        bin: origin and width, where w = origin + position · width, and its `_bound_change_rates`.
    """
    means, stddevs, log_mixing = mixture
    num_cells, num_bins = BINNING.num_cells, BINNING.num_bins
    # Cells are uniform in u = t / (1 + |t|), so an outlier cannot stretch them.
    center = (ops.max(means) + ops.min(means)) / 2
    scale = ops.max(means) - center + 3 * ops.sum(ops.exp(log_mixing) * stddevs)
    u = cast_like(ops.arange(num_cells + 1), w) * (2 / num_cells) - 1
    u = ops.clip(u, 1 / num_cells - 1, 1 - 1 / num_cells)
    edges = center + scale * u / (1 - ops.abs(u))
    lengths, rates = edges[1:] - edges[:-1], _bound_change_rates(edges, mixture)
    demand = ops.clip(rates * lengths, 1e-4, BINNING.max_cell_demand)
    bin_counts = 1 + ops.floor((num_bins - num_cells - 1) * demand / ops.sum(demand))
    first_bin = ops.cumsum(bin_counts) - bin_counts

    # XLA recomputes a cheap operation for each weight that reads it, but stores a quotient.
    width = lengths / bin_counts
    origin = (edges[:-1] * bin_counts - first_bin * lengths) / bin_counts
    cell_positions = ((w - center) / (scale + ops.abs(w - center)) + 1) * (num_cells / 2)
    cells = _clip_index(cell_positions, num_cells)
    positions = (w - backend.take(origin, cells)) / backend.take(width, cells)

    is_first = ops.segment_sum(ops.ones_like(bin_counts), ops.cast(first_bin, "int32"), num_bins)
    bin_cells = ops.cast(ops.cumsum(is_first), "int32") - 1
    return positions, [ops.take(values, bin_cells) for values in (origin, width, rates)]


def _split_positions(positions: Tensor) -> tuple[Tensor, Tensor]:
    """Return each weight's bin index, and its offset from the bin's center in bin widths."""
    bins = _clip_index(positions, BINNING.num_bins)
    return bins, positions - cast_like(bins, positions) - 0.5


def _compute_bin_moments(bins: Tensor, offsets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the count of each bin, and the mean and standard deviation of its offsets."""
    size, num_bins, block_bits = bins.shape[0], BINNING.num_bins, BINNING.block_bits
    num_blocks = (size >> block_bits) + 1
    segments = bins + ops.right_shift(ops.arange(size, dtype="int32"), block_bits) * num_bins

    def sum_by_bin(*columns: Tensor) -> list[Tensor]:
        sums = backend.segment_sum(ops.stack(columns, axis=1), segments, num_blocks * num_bins)
        return ops.unstack(ops.sum(ops.reshape(sums, (num_blocks, num_bins, -1)), axis=0), axis=1)

    # XLA sums two columns almost as fast as one, but not three.
    counts, sums = sum_by_bin(ops.ones_like(offsets), offsets)
    mean = sums / ops.maximum(counts, 1)
    variance = sum_by_bin(ops.square(offsets))[0] / ops.maximum(counts, 1) - ops.square(mean)
    return counts, mean, ops.sqrt(ops.maximum(variance, 1e-6))


@backend.jit_kernel
def _evaluate_blocks(w: Tensor, mixture: Mixture) -> tuple[Tensor, ...]:
    """Apply `_evaluate_directly` to one block at a time, so that memory is O(len(w))."""
    size, block_size = w.shape[0], BINNING.max_direct_size
    padded = (ops.pad(t, [(0, -size % block_size)]) for t in (w, ops.ones_like(w)))
    blocks = ops.stack([ops.reshape(t, (-1, block_size)) for t in padded], axis=1)

    def evaluate_block(block: Tensor) -> Tensor:
        omega, *gradients = _evaluate_directly(block[0], mixture, block[1])
        return ops.concatenate([*gradients, omega[None]])

    results = ops.map(evaluate_block, blocks)
    sums = ops.sum(results[:, block_size:], axis=0)
    return sums[-1], ops.reshape(results[:, :block_size], (-1,))[:size], *ops.split(sums[:-1], 3)


def _bound_change_rates(edges: Tensor, mixture: Mixture) -> Tensor:
    """Return an upper bound on the responsibilities' rate of change in w, for each cell."""
    low, high = edges[:-1], edges[1:]
    means, stddevs = mixture.means[:, None], mixture.stddevs[:, None]
    log_joint = compute_log_joint(edges, mixture)
    is_relevant = log_joint > ops.max(log_joint, axis=0) - BINNING.log_density_margin
    is_relevant = is_relevant[:, :-1] | is_relevant[:, 1:] | ((low <= means) & (means <= high))
    nearest = ops.clip(means + ops.zeros_like(low), low, high)

    derivatives = (ops.stack([low, high])[:, None] - means) / ops.square(stddevs)
    inverse_scales = 1 / ops.maximum(stddevs, ops.abs(nearest - means))
    terms = ops.concatenate([derivatives, -derivatives, inverse_scales[None]])  # One reduction.
    maxima = ops.max(ops.where(is_relevant, terms, cast_like(-1e30, terms)), axis=1)
    derivative_range = ops.max(maxima[:2] + maxima[2:4], axis=0)  # The larger of the two edges'.
    return derivative_range + maxima[4]


def _clip_index(positions: Tensor, size: int) -> Tensor:
    return ops.clip(ops.cast(positions, "int32"), 0, size - 1)
