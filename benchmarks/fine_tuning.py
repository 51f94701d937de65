"""Fine-tune ResNet-18 on 300 EuroSAT images: plainly, and under a centered prior that is tuned.

The directory holds eurosat.npz: JPEG files end to end in `jpeg_train` and `jpeg_test`, with their
`ends_*` and `y_*` (Helber et al., 2019). It needs keras-hub, and downloads timm/resnet18.a1_in1k
(Wightman et al., 2021) from Hugging Face.
"""

import argparse
import time
from pathlib import Path

import keras
import keras_hub
import numpy as np
import tensorflow as tf

import keras_bayesreg as kbr

NUM_TRAIN, NUM_TEST, NUM_EPOCHS, BATCH_SIZE = 300, 500, 10, 30


def load_images(data, split, rows):
    files = np.split(data[f"jpeg_{split}"], data[f"ends_{split}"][:-1])
    images = np.stack([tf.io.decode_jpeg(files[row].tobytes()).numpy() for row in rows])
    return (images / 57.6 - 1.99).astype("float32"), data[f"y_{split}"][rows]


def make_network(seed):
    keras.utils.set_random_seed(seed)
    backbone = keras_hub.models.Backbone.from_preset("hf://timm/resnet18.a1_in1k")
    for layer in backbone.layers:  # A hundred steps must be enough to renew their statistics.
        if isinstance(layer, keras.layers.BatchNormalization):
            layer.momentum = 0.9
    inputs = keras.Input((64, 64, 3))
    features = keras.layers.GlobalAveragePooling2D()(backbone(inputs))
    return keras.Model(inputs, keras.layers.Dense(10, "softmax", name="head")(features))


def add_centered_priors(net):
    body, head = (kbr.regularizers.GaussianPrior(num_examples=NUM_TRAIN) for _ in range(2))
    return kbr.with_prior(net, lambda layer: head if layer.name == "head" else body, centered=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    data = dict(np.load(args.directory / "eurosat.npz"))
    x_test, y_test = load_images(data, "test", np.arange(NUM_TEST))
    for seed in range(args.seeds):
        x, y = load_images(data, "train", np.random.default_rng(seed).permutation(7000)[:NUM_TRAIN])
        for method in ("plain", "centered prior"):
            net, callbacks = make_network(seed), []
            if method == "centered prior":
                net, callbacks = add_centered_priors(net), [kbr.callbacks.EvidenceTuning(x, y)]
            rate = keras.optimizers.schedules.CosineDecay(
                1e-3, NUM_EPOCHS * NUM_TRAIN // BATCH_SIZE
            )
            net.compile(keras.optimizers.Adam(rate), "sparse_categorical_crossentropy")
            start = time.process_time()
            net.fit(x, y, BATCH_SIZE, NUM_EPOCHS, 0, callbacks)
            seconds, p = time.process_time() - start, net.predict(x_test, 100, verbose=0)
            averaged = kbr.Posterior(net, x, y, verbose=0).predict(x_test, verbose=0).mean
            nll, averaged_nll = (
                -np.log(q[np.arange(NUM_TEST), y_test]).mean() for q in (p, averaged)
            )
            print(
                f"seed {seed}, {method}: error {np.mean(p.argmax(1) != y_test):.1%}, NLL {nll:.3f}, "
                f"with Posterior {averaged_nll:.3f}, {seconds:.0f} CPU-seconds of training",
                flush=True,
            )


if __name__ == "__main__":
    main()
