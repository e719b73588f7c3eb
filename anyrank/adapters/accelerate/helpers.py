"""Keeps schedulers and averages still in a pass of the loop that has no update."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import nn
from torch.optim import Optimizer

from anyrank.adapters.patching import around

_UPDATES = ("step", "update", "update_parameters")

_gated: set[tuple[type, str]] = set()
_current: "Helpers | None" = None


class Helpers:
    """`is_muted` gets the call that is about to be made, and says whether to leave it out."""

    def __init__(self, parts: Mapping[str, Any], is_muted: Callable[[str], bool]) -> None:
        global _current
        _current, self.is_muted = self, is_muted
        self.names = {id(part): name for name, part in parts.items()}
        for part in (part for part in parts.values() if not isinstance(part, Optimizer)):
            # On the class, since a scheduler's state is all of its attributes.
            for method in _UPDATES[isinstance(part, nn.Module) :]:
                if hasattr(kind := type(part), method) and (kind, method) not in _gated:
                    _gated.add((kind, method))
                    around(kind, method, _gate)


def _gate(stock: Callable[..., Any], part: Any, *args: Any, **kwargs: Any) -> Any:
    name = _current and _current.names.get(id(part))
    if _current and name and _current.is_muted(f"{name}.{stock.__name__}()"):
        return None
    return stock(part, *args, **kwargs)
