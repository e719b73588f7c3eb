"""What a trainer's code can do about being traced. Outside a trace it costs nothing."""

import threading
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class _Current(threading.local):
    # Set while a trace is recorded. It takes the function and the arguments of `untraced`.
    record_call: Callable[..., Any] | None = None


current = _Current()


def untraced(function: Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T:
    """`function(*args)`. A traced phase calls it anew for each micro-batch, with these arguments.

    It is for work on the host, such as drawing with NumPy or reading a number that changes. Its
    tensors must keep their shapes, and whatever else it returns must stay the same.
    """
    if current.record_call is None:
        return function(*args, **kwargs)
    return current.record_call(function, args, kwargs)


def is_tracing() -> bool:
    """Whether a phase is being traced, so that no shape may depend on a random value."""
    return current.record_call is not None
