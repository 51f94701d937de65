"""A crash in the worker is an exception in the caller."""

import os
import signal

import pytest

from keras_bayesreg._export import worker


@pytest.mark.backends("tensorflow")
def test_worker_is_restarted_after_a_segmentation_fault():
    first_pid = worker.run_in_worker(os.getpid)
    with pytest.raises(RuntimeError, match="crashed"):
        worker.run_in_worker(signal.raise_signal, signal.SIGSEGV)
    assert worker.run_in_worker(os.getpid) not in (first_pid, os.getpid())
