"""Calls that may never return, and so are waited for from outside."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")


def in_a_thread(name: str, work: Callable[[], T]) -> Future[T]:
    """Not an executor's, which the interpreter would wait for at its exit."""
    result: Future[T] = Future()

    def run() -> None:
        try:
            result.set_result(work())
        except BaseException as error:
            result.set_exception(error)

    threading.Thread(target=run, name=name, daemon=True).start()
    return result
