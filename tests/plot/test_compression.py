from helpers import assert_close

import keras_bayesreg as kbr
from keras_bayesreg.compression import LayerReport, Report


def test_size_against_error():
    def report(size, accuracy):
        return Report(
            (LayerReport("a", 1000, size, 0, 0),),
            size,
            {"accuracy": 0.99},
            {"accuracy": accuracy},
            "validation",
            agreement=1.0,
            multiply_adds=None,
        )

    line = kbr.plot.size_against_error([report(40, 0.9), report(400, 0.98)]).lines[0]
    assert_close(line.get_xydata(), [[10, 2], [100, 10]])
