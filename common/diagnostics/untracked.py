"""Finding what a script changes as it trains, but did not give to `run.track`."""

import gc
import json
import sys
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from common.distributed.slices import is_sharded, local
from common.state.digests import digest_of
from common.state.parts import has_state_dict
from common.state.state import State
from common.walking import reachable


class Untracked:
    """Each look compares what could hold state with how it was at the look before."""

    def __init__(self, state: State, keeps_a_stream: bool = False) -> None:
        self.state = state
        self.keeps_a_stream = keeps_a_stream
        self.found: dict[int, str] = {}
        # The script's variables for tracked tensors, and those that it has bound to others since.
        self._aliases: dict[str, Tensor] | None = None
        self.rebound: set[str] = set()
        self._before: dict[int, tuple[Callable[[], object], object]] = {}

    def look(self) -> None:
        tensors = (t for of_part in self.state.tensors().values() for t in of_part.values())
        saved = {local(tensor).data_ptr() for tensor in tensors}
        variables, before, self._before = _variables_of_the_script(), self._before, {}
        self._follow_aliases(variables)
        names = {id(held): path for path, held in reachable(variables, 2)}
        for held, reference, contents in (*self._stateful(), *self._copies_of_weights(variables)):
            # It is the user's object, in whatever condition, and only being looked at.
            with suppress(Exception):
                summary = _summary(contents(), saved)
                earlier = before.get(id(held))
                has_changed = earlier and earlier[0]() is held and earlier[1] != summary
                if has_changed or self._schedules_a_tracked_optimizer(held):
                    kind = type(held).__name__
                    self.found[id(held)] = (
                        f"{names[id(held)]} ({kind})" if id(held) in names else f"Some {kind}"
                    )
                self._before[id(held)] = (reference, summary)

    def _follow_aliases(self, variables: Mapping[str, object]) -> None:
        tensors = {name: held for name, held in variables.items() if isinstance(held, Tensor)}
        if self._aliases is None:
            parts = self.state.parts
            self._aliases = {n: t for n, t in tensors.items() if id(t) in map(id, parts.values())}
        self.rebound |= {n for n, then in self._aliases.items() if tensors.get(n, then) is not then}

    def _schedules_a_tracked_optimizer(self, held: object) -> bool:
        """It may step only once an epoch, long after `anyrank verify` has ended."""
        tracked = self.state.names.part_names
        return isinstance(held, LRScheduler) and id(held.optimizer) in tracked

    def _stateful(self) -> Iterator[tuple[object, Callable[[], object], Callable[[], object]]]:
        is_stateful: Callable[[type], bool] = cache(
            lambda kind: has_state_dict(kind, is_class=True) and hasattr(kind, "__weakref__")
        )
        everything = [held for held in gc.get_objects() if is_stateful(type(held))]
        modules = [held for held in everything if isinstance(held, nn.Module)]
        covered = {
            id(child) for module in modules for child in vars(module).get("_modules", {}).values()
        }
        helpers = [held for held in everything if not isinstance(held, nn.Module | Optimizer)]
        # What a helper holds, such as a chain's schedulers, is its to save. Its optimiser is not.
        for owner in (*self.state.parts.values(), *helpers):
            inner = (held for _, held in reachable({"": owner}, 2) if held is not owner)
            apart = (
                (nn.Module,)
                if hasattr(type(owner), "step") and hasattr(owner, "param_groups")
                else (nn.Module, Optimizer)
            )
            covered |= {id(held) for held in inner if not isinstance(held, apart)}
        # A stream, and the iterables that it is made of, are saved with the run's position.
        covered |= {id(h) for h in helpers if self.keeps_a_stream and isinstance(h, Iterable)}
        for held in everything:
            if id(held) not in covered and id(held) not in self.state.names.part_names:
                yield held, weakref.ref(held), held.state_dict

    def _copies_of_weights(
        self, variables: Mapping[str, object]
    ) -> Iterator[tuple[object, Callable[[], object], Callable[[], object]]]:
        """Averages that are written by hand: lists and dictionaries in the weights' shapes."""
        shapes = {tensor.shape for of in self.state.weights().values() for tensor in of.values()}
        plain = {name: held for name, held in variables.items() if not has_state_dict(held)}
        for _, held in reachable(plain, 1):
            if type(held) in (list, dict) and id(held) not in self.state.names.part_names:
                items: Any = held.values() if isinstance(held, dict) else held
                are_weights = all(
                    (type(t) is Tensor or is_sharded(t)) and t.shape in shapes for t in items
                )
                if are_weights and any(t.ndim > 1 for t in items):
                    same = partial(lambda held: held, held)
                    yield held, same, same


def _summary(contents: object, saved: set[int]) -> object:
    """Without the tensors that a checkpoint holds anyway."""
    if isinstance(contents, Tensor):
        return None if local(contents).data_ptr() in saved else digest_of(contents)
    if isinstance(contents, Mapping):
        return {repr(key): _summary(value, saved) for key, value in contents.items()}
    if isinstance(contents, list | tuple):
        return [_summary(item, saved) for item in contents]
    return json.dumps(contents, default=lambda _: None)


def _variables_of_the_script() -> dict[str, object]:
    variables: dict[str, object] = {}
    frame: Any = sys._getframe()
    while (
        frame.f_globals.get("__name__", "").startswith(("common.", "contextlib")) and frame.f_back
    ):
        frame = frame.f_back
    # A wrapper such as tqdm may stand between the loop and the script.
    for _ in range(3):
        if frame:
            scope = {**frame.f_globals, **frame.f_locals}
            variables = {k: v for k, v in scope.items() if not k.startswith("__")} | variables
            frame = frame.f_back
    return variables
