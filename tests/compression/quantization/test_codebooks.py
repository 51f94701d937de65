import numpy as np
import pytest
from helpers import array
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes

from keras_bayesreg.compression.quantization.codebooks import Clusters, SortedKernel
from keras_bayesreg.compression.quantization.weights import UniformQuantizedWeight
from keras_bayesreg.compression.serialization.coding import Encoder


@given(
    array_shapes(min_dims=2, max_dims=4, max_side=9),
    st.floats(0.05, 3),
    st.sampled_from(["float32", "float16"]),
    st.integers(0, 99),
)
def test_sorted_kernel_histogram_gives_coded_size(shape, threshold, dtype, seed):
    latent = np.random.default_rng(seed).normal(size=shape).astype("float32")
    codebook = Clusters.from_latent(latent, 8, threshold).make_codebook(threshold, scale=0.1)
    latent.flat[0] = codebook.edges[seed % len(codebook.edges)]
    kernel = SortedKernel(latent, dtype)
    expected = Encoder([kernel.quantize(codebook)]).count_bits()
    assert kernel.compute_histogram(codebook).count_bits() == pytest.approx(expected)


def test_uniform_quantized_weight_keeps_precision_of_large_value():
    latent = UniformQuantizedWeight(np.float32([2003.25]), None, relative_step=2.0)
    assert array(latent.compute_final_weight())[0] == 2003.25


def test_uniform_quantized_weight_scale_is_continuous_in_value():
    scales = [
        UniformQuantizedWeight(np.float32([v]), None, 1.0).scale for v in np.arange(3, 9, 0.1)
    ]
    assert np.abs(np.diff(scales)).max() < 0.11
