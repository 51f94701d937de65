"""A process for native converters, so that a crash in one does not end the user's process.

The worker runs Keras on TensorFlow, whatever the user's backend is. It is reused, since importing
TensorFlow takes longer than converting a small model, and it exits once it has been idle.
"""

import concurrent.futures
import os
from collections.abc import Callable
from typing import Any

import loky

_IDLE_TIMEOUT_SECONDS = 60
_WORKER_VARIABLE = "KERAS_BAYESREG_EXPORT_WORKER"
_ENVIRONMENT = {
    _WORKER_VARIABLE: "1",
    "KERAS_BACKEND": "tensorflow",
    "CUDA_VISIBLE_DEVICES": "-1",
    "TF_CPP_MIN_LOG_LEVEL": "3",
}


def start_worker() -> None:
    """Start the worker without waiting for it, so that its imports overlap with the caller."""
    _get_executor().submit(int)


def run_in_worker[T](fn: Callable[..., T], *args: Any) -> T:
    """Return `fn(*args)` from the worker, or raise its exception. Paths must be absolute."""
    if os.environ.get(_WORKER_VARIABLE):
        return fn(*args)
    executor = _get_executor()
    future = executor.submit(fn, *args)
    try:
        return future.result()
    except concurrent.futures.BrokenExecutor as error:
        raise RuntimeError(
            "The converter or runtime crashed, or ran out of memory, in its worker process. "
            "Nothing was written. Try another `format`, or export without `int8_data`."
        ) from error
    finally:
        if not future.done():  # After an interrupt, it must not go on writing.
            executor.shutdown(kill_workers=True)


def _get_executor() -> loky.ProcessPoolExecutor:
    return loky.get_reusable_executor(
        1, timeout=_IDLE_TIMEOUT_SECONDS, initializer=_silence_output, env=_ENVIRONMENT
    )


def _silence_output() -> None:
    """Discard the native logs. What the user needs of them arrives in exceptions."""
    null_device = os.open(os.devnull, os.O_WRONLY)
    for descriptor in (1, 2):
        os.dup2(null_device, descriptor)
