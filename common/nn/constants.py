"""Tensors that follow from a function's arguments alone, and so are made once."""

from collections.abc import Callable
from functools import lru_cache, wraps
from typing import Any, TypeVar, cast

import torch

from common.torch_internals import makes_fake_tensors

F = TypeVar("F", bound=Callable[..., Any])

_MOST_KEPT = 512


def constant(make: F) -> F:
    """Like functools.cache. But what export or a compiler makes has no numbers, and is not kept."""

    @lru_cache(_MOST_KEPT)
    def kept(*arguments: Any, **keywords: Any) -> Any:
        # An inference tensor could never be used for training.
        with torch.inference_mode(False):
            return make(*arguments, **keywords)

    @wraps(make)
    def get(*arguments: Any, **keywords: Any) -> Any:
        return (make if makes_fake_tensors() else kept)(*arguments, **keywords)

    return cast(F, get)
