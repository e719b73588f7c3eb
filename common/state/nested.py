"""State that holds other things with state: a wrapper's scheduler, a list of them, a generator."""

import copy
import marshal
from collections.abc import Container, Mapping
from typing import Any, Protocol, TypeGuard

from common.errors import Refusal
from common.state.generators import bytes_of, is_generator, load_bytes

# The one key of the dictionary that stands for such a thing.
_STATE = "(state)"
_DEPTH = 8
_PLAIN = {type(None), bool, int, float, str}


class HasStateDict(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


def has_state_dict(value: object, is_class: bool = False) -> TypeGuard[HasStateDict]:
    """By its class: an object that answers to every name is not taken for one."""
    kind = value if is_class else type(value)
    return all(callable(getattr(kind, n, None)) for n in ("state_dict", "load_state_dict"))


def packed(value: Any) -> bytes | None:
    """Plain data as bytes, in one call, since it is compared in every step. None for the rest."""
    try:
        return marshal.dumps(value, 2)  # Later versions depend on how objects are shared.
    except ValueError:
        return None


def expanded(value: Any, tracked: Container[int] = (), depth: int = _DEPTH) -> Any:
    """`value` with the state of each such thing in its place. `tracked` ones are saved anyway."""
    if type(value) in _PLAIN or not depth:
        return value
    if isinstance(value, dict) or type(value) in (list, tuple):
        if packed(value):
            return value
        entries = value.items() if isinstance(value, dict) else enumerate(value)
        inner = ((key, item, expanded(item, tracked, depth - 1)) for key, item in entries)
        return _with(value, {key: new for key, old, new in inner if new is not old})
    if is_generator(value):
        return {_STATE: bytes_of(value)}
    if has_state_dict(value):
        is_saved = id(value) in tracked
        return {_STATE: None if is_saved else expanded(value.state_dict(), tracked, depth - 1)}
    return value


def absorbed(stored: Any, live: Any, path: str) -> Any:
    """The reverse: loads each such state into its counterpart in `live`, and puts that back."""
    if type(stored) is dict and stored.keys() == {_STATE}:
        if is_generator(live):
            load_bytes(live, stored[_STATE])
        elif not has_state_dict(live):
            raise Refusal(
                f"The checkpoint holds the state of {path}, which has not been built.",
                "Build it before run.track(), so that it can be restored.",
            )
        elif stored[_STATE] is not None:
            live.load_state_dict(absorbed(stored[_STATE], live.state_dict(), path))
        return live
    if not (isinstance(stored, dict) or type(stored) in (list, tuple)):
        return stored
    ours = dict(enumerate(live)) if isinstance(live, list | tuple) else live
    ours = ours if isinstance(ours, Mapping) else {}
    entries = stored.items() if isinstance(stored, dict) else enumerate(stored)
    inner = ((k, item, absorbed(item, ours.get(k), f"{path}/{k}")) for k, item in entries)
    return _with(stored, {key: new for key, old, new in inner if new is not old})


def _with(container: Any, changes: dict[Any, Any]) -> Any:
    if not changes:
        return container
    if not isinstance(container, dict):
        return type(container)(changes.get(n, item) for n, item in enumerate(container))
    changed = copy.copy(container)
    for key, value in changes.items():
        changed[key] = value
    return changed
