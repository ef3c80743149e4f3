"""Reaching queries and keys that a host shows only as the arguments of a module-level function.

The name is swapped for a shim while any patch needs it. The shim passes straight through, except on a thread that is
inside a patched layer, so other models and threads are untouched.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

Interceptor = Callable[..., Any]
"""Called as `interceptor(stock, *args, **kwargs)` in place of `stock(*args, **kwargs)`."""


class _Running(threading.local):
    def __init__(self) -> None:
        self.name: str | None = None
        self.interceptor: Interceptor | None = None


_running = _Running()
_lock = threading.Lock()
_swaps: dict[tuple[int, str], "_Swap"] = {}


class _Swap:
    def __init__(self, namespace: dict[str, Any], name: str) -> None:
        self.namespace, self.name, self.stock = namespace, name, namespace[name]
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()
        self.shim = namespace[name] = _shim(name, self.stock)


def _shim(name: str, stock: Callable[..., Any]) -> Callable[..., Any]:
    def shim(*args: Any, **kwargs: Any) -> Any:
        interceptor = _running.interceptor
        if interceptor is None or _running.name != name:
            return stock(*args, **kwargs)
        # Off meanwhile, since `stock` may itself lead to a shim.
        return intercepting(None, None, interceptor, stock, *args, **kwargs)

    return functools.update_wrapper(shim, stock, updated=())


def hold(user: object, namespace: dict[str, Any], name: str) -> None:
    """Keeps `namespace[name]` shimmed for `user`. Cheap to repeat, which mends a name that other code has rebound."""
    with _lock:
        swap = _swaps.get((id(namespace), name))
        if swap is None or namespace[name] is not swap.shim:
            users = swap.users if swap else ()
            swap = _swaps[id(namespace), name] = _Swap(namespace, name)
            swap.users.update(users)
        swap.users.add(user)


def release(user: object) -> None:
    """Restores every name that no other user holds."""
    with _lock:
        for key, swap in list(_swaps.items()):
            swap.users.discard(user)
            if not swap.users:
                del _swaps[key]
                if swap.namespace[swap.name] is swap.shim:
                    swap.namespace[swap.name] = swap.stock


def namespaces_of(function_owner: type, method: str, name: str) -> list[dict[str, Any]]:
    """The modules in which a class, or one of its bases, defines `method` and can see `name`."""
    methods = (vars(base).get(method) for base in function_owner.__mro__)
    found = (getattr(getattr(one, "__wrapped__", one), "__globals__", {}) for one in methods)
    return [namespace for namespace in found if name in namespace]


def intercepting(
    name: str | None, interceptor: Interceptor | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Calls `function`, with this thread's calls to the shimmed `name` going through `interceptor`."""
    outer = _running.name, _running.interceptor
    _running.name, _running.interceptor = name, interceptor
    try:
        return function(*args, **kwargs)
    finally:
        _running.name, _running.interceptor = outer
