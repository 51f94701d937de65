"""LeNet-5's error on MNIST, alone and with invariance."""

import argparse

import common
import keras

import keras_bayesreg as kbr


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--invariant", action="store_true", help="add tangents and distortions")
    parser.add_argument("--activation", default="relu")
    parser.add_argument("--epochs", type=int, default=15)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument(
        "--validation", action="store_true", help="measure on held-out training data"
    )
    args = parser.parse_args()

    (x, y), test = common.load_splits("mnist", args.validation)
    errors = []
    for seed in range(args.seeds):
        keras.utils.set_random_seed(seed)
        model = kbr.models.lenet5(activation=args.activation)
        if args.invariant:
            transform = kbr.layers.Compose(
                [kbr.layers.handwriting(0.7), kbr.layers.Elastic(0.025, rank=2)]
            )
            model = kbr.TangentPropModel(model, transform, augment=True)
        steps = round(args.epochs * len(x) / 128, -1)
        common.train_classifier(model, x, y, int(steps), rate=5e-3, batch_size=128, seed=seed)
        errors.append(common.compute_error_percent(model, *test))
    print(f"{vars(args)}: {common.format_summary(errors)}")


if __name__ == "__main__":
    main()
