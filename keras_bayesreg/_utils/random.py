"""Seed generators that differ between replicas and resume after loading."""

import multiprocessing
import os
from typing import Any

import keras
import numpy as np

from keras_bayesreg._backend import backend
from keras_bayesreg._types import Tensor
from keras_bayesreg._utils.tensor_ops import cast_like


class ReplicaSeedGenerator(keras.random.SeedGenerator):
    """Generates different seeds in each replica and data worker, although they share its state.

    Attributes:
        owner_pid: The process that created the state, or None if it was loaded.
    """

    def __init__(self, seed: int | None) -> None:
        super().__init__(seed)
        self.owner_pid: int | None = os.getpid()

    def next(self, ordered: bool = True) -> Tensor:
        seed, stream_id = super().next(ordered), backend.get_stream_id()
        if stream_id is None and multiprocessing.parent_process() and os.getpid() != self.owner_pid:
            stream_id = os.getpid() % 2**17  # A worker process, with a copy of the state.
        if stream_id is None:
            return seed
        return seed + cast_like([7919, 0], seed) * cast_like(stream_id, seed)


class SeedStateMixin(keras.Layer):
    """Saves the state of `seed_generator` with the weights. Keras would restart the sequence."""

    def save_own_variables(self, store: Any) -> None:
        super().save_own_variables(store)
        store["seeds"] = self.seed_generator.state.numpy().astype("int64")

    def load_own_variables(self, store: Any) -> None:
        weights = {key: store[key] for key in store.keys()}  # noqa: SIM118
        if "seeds" in weights:
            self.seed_generator.state.assign(np.array(weights.pop("seeds")))
            self.seed_generator.owner_pid = None  # Unpickling in a worker takes this path too.
        super().load_own_variables(weights)
