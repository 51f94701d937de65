"""Thread-local overrides of a layer's methods and attributes.

The layer itself gains only a dispatcher that reads a `ContextVar`, so another thread that runs the
same model meanwhile gets the original behavior.
"""

import collections
import contextlib
import contextvars
import functools
import threading
from collections.abc import Callable, Iterable, Iterator
from typing import Any

_overrides = contextvars.ContextVar[dict[int, dict[str, Any]]]("overrides")
_lock = threading.Lock()
_reference_counts: collections.Counter[tuple[int, str]] = collections.Counter()


def resolve_attribute(owner: Any, name: str) -> Any:
    """Return an attribute of `owner`, with this thread's overrides applied."""
    if name in (overrides := _get_overrides(owner)):
        return overrides[name]
    if not _is_method(owner, name):
        return getattr(owner, name)
    method = vars(owner).get(name) or functools.partial(_call_on_clone, owner, name)
    return method.original if isinstance(method, _Dispatcher) else method


@contextlib.contextmanager
def override_attributes(overrides: Iterable[tuple[Any, str, Any]]) -> Iterator[None]:
    """Apply each `(owner, name, value)` in this thread, until the block ends.

    A method is replaced for every caller. Any other attribute is replaced inside `owner.call`.
    """
    table, methods = dict(_overrides.get({})), []
    for owner, name, value in overrides:
        table[id(owner)] = {**table.get(id(owner), {}), name: value}
        methods.append((owner, name if _is_method(owner, name) else "call"))
    with _lock:
        for owner, name in methods:
            if not _reference_counts[id(owner), name]:
                vars(owner)[name] = _Dispatcher(owner, name)  # Bypasses Keras's tracking.
            _reference_counts[id(owner), name] += 1
    token = _overrides.set(table)
    try:
        yield
    finally:
        _overrides.reset(token)
        with _lock:
            for owner, name in methods:
                _reference_counts[id(owner), name] -= 1
                if not _reference_counts[id(owner), name]:
                    del _reference_counts[id(owner), name]
                    vars(owner)[name].uninstall()


def intercept_calls(layers: Iterable[Any], hook: Callable) -> contextlib.AbstractContextManager:
    """Route each layer's calls through `hook(layer, call, *args, **kwargs)`."""
    hooks = [(x, functools.partial(hook, x, resolve_attribute(x, "call"))) for x in layers]
    return override_attributes((layer, "call", layer_hook) for layer, layer_hook in hooks)


class _Dispatcher:
    """An instance attribute that calls this thread's override of a method, or the original."""

    def __init__(self, owner: Any, name: str) -> None:
        self._owner, self._name, self._shadowed = owner, name, vars(owner).get(name)
        self.original = self._shadowed or functools.partial(_call_on_clone, owner, name)
        self.__wrapped__, self.__name__ = getattr(owner, name), name

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _get_overrides(self._owner).get(self._name, self.original)(*args, **kwargs)

    def uninstall(self) -> None:
        if self._shadowed is None:
            del vars(self._owner)[self._name]
        else:
            vars(self._owner)[self._name] = self._shadowed


def _get_overrides(owner: Any) -> dict[str, Any]:
    return _overrides.get({}).get(id(owner), {})


def _is_method(owner: Any, name: str) -> bool:
    return callable(getattr(type(owner), name, None))


def _call_on_clone(owner: Any, method: str, /, *args: Any, **kwargs: Any) -> Any:
    """Call a method on a shallow copy with the overridden attributes, if there are any."""
    if attributes := {k: v for k, v in _get_overrides(owner).items() if not _is_method(owner, k)}:
        clone = object.__new__(type(owner))
        vars(clone).update(vars(owner), **attributes)
        owner = clone
    return getattr(type(owner), method)(owner, *args, **kwargs)
