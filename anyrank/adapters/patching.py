"""Replacing a library's methods, after a check that it is still built as the adapter expects."""

import functools
import importlib
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from anyrank.adapters.joining import OWN_LOOP, refuse

TESTED = {
    "accelerate": "1.16",
    "transformers": "5.27",
    "trl": "1.21",
    "lightning": "2.6",
    "pytorch_lightning": "2.6",
    "torchmetrics": "1.9",
}
_ABSENT = object()


def around(owner: Any, name: str, new: Callable[..., Any]) -> None:
    """`new` gets the stock function first, and then that function's arguments."""
    setattr(owner, name, _calling(new, getattr(owner, name)))


@contextmanager
def wrapped(owner: Any, **news: Callable[..., Any]) -> Iterator[None]:
    """Like `around`, for one object and for a while."""
    calls = {name: _calling(new, getattr(owner, name)) for name, new in news.items()}
    with replaced(owner, **calls):
        yield


@contextmanager
def replaced(owner: Any, **values: Any) -> Iterator[None]:
    before = {name: vars(owner).get(name, _ABSENT) for name in values}
    vars(owner).update(values)
    try:
        yield
    finally:
        for name, old in before.items():
            if old is _ABSENT:
                vars(owner).pop(name, None)
            else:
                vars(owner)[name] = old


def require_names(package: str, wanted: Mapping[str, str]) -> None:
    """Keys are `module:Class` below the package. Values list `name` or `name(its,parameters)`."""
    for place, names in wanted.items():
        module, _, kind = place.partition(":")
        try:
            owner: Any = importlib.import_module(f"{package}.{module}")
            owner = getattr(owner, kind) if kind else owner
        except (ImportError, AttributeError):
            refuse_release(package, place)
        require_on(package, owner, names)


def require_on(package: str, owner: Any, names: str) -> None:
    for entry in names.split():
        name, _, parameters = entry.rstrip(")").partition("(")
        found: Any = inspect.getattr_static(owner, name, _ABSENT)
        if found is _ABSENT or (
            parameters and not {*parameters.split(",")} <= {*inspect.signature(found).parameters}
        ):
            refuse_release(package, f"{getattr(owner, '__name__', type(owner).__name__)}.{entry}")


def refuse_release(package: str, missing: str) -> None:
    package = package.partition(".")[0]
    refuse(
        f"{release_of(package)} has no {missing}, on which anyrank's adapter rests.",
        f"Install a tested release, with `pip install '{package}=={TESTED[package]}.*'`; "
        f"or {OWN_LOOP}.",
    )


def release_of(package: str) -> str:
    return f"{package} {importlib.import_module(package).__version__}"


def _calling(new: Callable[..., Any], stock: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(stock)
    def call(*args: Any, **kwargs: Any) -> Any:
        return new(stock, *args, **kwargs)

    return call
