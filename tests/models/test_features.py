import keras
import numpy as np
from helpers import array, assert_close, mlp, normal, sequential
from keras import layers

from keras_bayesreg.losses.compile_config import CompiledLossConfig
from keras_bayesreg.models.features import FeatureExtractor

LOSS_CONFIG = CompiledLossConfig("sparse_categorical_crossentropy")
X = normal(10, 3)


def assert_same_inner_products(actual, expected, tolerance=1e-5):
    assert_close(actual @ actual.T, array(expected) @ array(expected).T, tolerance)


def test_feature_extractor_reads_the_input_of_each_final_layer():
    x = keras.Input((3,))
    hidden = layers.Dense(4, "tanh")(x)
    outputs = [layers.Dense(2, "softmax")(hidden), layers.Softmax()(layers.Dense(2)(x))]
    net = keras.Model(x, outputs)
    first, second = FeatureExtractor(net, LOSS_CONFIG, [0, 1], 4)([X[:7], X[7:]])
    assert_same_inner_products(first[0], keras.Model(x, hidden)(X))
    assert_same_inner_products(second[0], X)
    assert_close(second[1], array(net(X)[1]))


def test_feature_extractor_hashes_wide_features():
    x = 1 + normal(6, 5000)
    net = sequential((5000,), layers.Dropout(0.5), layers.Dense(2, "softmax"))
    ((features, _),) = FeatureExtractor(net, LOSS_CONFIG, [0], 6)([x])
    assert features.shape == (6, 1024)
    assert_same_inner_products(features, x, 0.1)


def test_feature_extractor_pools_the_input_of_a_convolutional_head():
    x, pooling = normal(4, 5, 3), layers.GlobalAveragePooling1D()
    net = sequential((5, 3), layers.Conv1D(2, 1), pooling, layers.Softmax())
    assert_same_inner_products(FeatureExtractor(net, LOSS_CONFIG, [0], 4)([x])[0][0], np.mean(x, 1))


def test_feature_extractor_detects_a_frozen_backbone():
    net = mlp(activation="softmax")
    extractor = FeatureExtractor(net, LOSS_CONFIG, [0], 10)
    assert not extractor.has_constant_features(X)
    net.layers[0].trainable = False
    assert extractor.has_constant_features(X)
