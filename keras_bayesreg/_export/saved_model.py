"""Writing and verifying a SavedModel."""

import os

import keras
import tensorflow as tf

from keras_bayesreg._export.comparison import Arrays
from keras_bayesreg._export.job import ExportJob, ExportResult
from keras_bayesreg._export.serving import ServingModel, flatten_outputs


def write_file(serving: ServingModel, job: ExportJob) -> ExportResult:
    serving.export(os.fspath(job.path), job.format, False, job.signature, **job.options)
    loaded = tf.saved_model.load(job.path)

    def run_saved_model(arrays: Arrays) -> Arrays:
        arguments = keras.tree.pack_sequence_as(job.signature, list(map(tf.constant, arrays)))
        return flatten_outputs(loaded.serve(*arguments))

    return job.verify_file(run_saved_model)
