"""Finding what a script changes as it trains, but did not give to `run.track`."""

import gc
import json
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from typing import Any

from torch import Tensor, nn
from torch.amp import GradScaler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.data import DataLoader

from common.distributed.slices import is_sharded, local
from common.state.digests import digest_of
from common.state.nested import has_state_dict
from common.state.state import State
from common.torch_internals import buffers_written_by
from common.walking import callers_variables, reachable


class Untracked:
    """Each look compares what could hold state with how it was at the look before."""

    def __init__(self, state: State, keeps_a_stream: bool = False) -> None:
        self.state = state
        self.keeps_a_stream = keeps_a_stream
        self.found: dict[int, str] = {}
        # The script's names for those of which more has changed than batch norm's statistics.
        self.certain: set[str] = set()
        # The script's variables for tracked parts, and those that it has bound to others since.
        self._aliases: set[str] | None = None
        self.rebound: set[str] = set()
        self._before: dict[int, tuple[Callable[[], object], object]] = {}

    def look(self) -> None:
        tensors = (t for of_part in self.state.tensors().values() for t in of_part.values())
        saved = {local(tensor).data_ptr() for tensor in tensors}
        variables, before, self._before = callers_variables(), self._before, {}
        self.follow_aliases()
        names = {id(held): path for path, held in reachable(variables, 2)}
        for held, reference, contents in (*self._stateful(), *self._copies_of_weights(variables)):
            # It is the user's object, in whatever condition, and only being looked at.
            with suppress(Exception):
                summary = _summary(contents(), saved)
                earlier = before.get(id(held))
                then = earlier[1] if earlier and earlier[0]() is held else summary
                name, kind = names.get(id(held)), type(held).__name__
                if (will_change := self._will_change(held)) or then != summary:
                    self.found[id(held)] = f"{name} ({kind})" if name else f"Some {kind}"
                    if name and (will_change or _differ_beyond_stock(held, then, summary)):
                        self.certain.add(name)
                self._before[id(held)] = (reference, summary)

    def follow_aliases(self) -> None:
        tracked, kinds = set(map(id, self.state.parts.values())), (Tensor, Optimizer, LRScheduler)
        named = {name: id(v) for name, v in callers_variables().items() if isinstance(v, kinds)}
        if self._aliases is None:
            self._aliases = {name for name in named if named[name] in tracked}
        self.rebound |= {
            name for name in self._aliases & named.keys() if named[name] not in tracked
        }

    def _will_change(self, held: object) -> bool:
        """A scheduler may step only once an epoch, long after `anyrank verify` has ended."""
        if isinstance(held, GradScaler):
            # One that has scaled something before may be that of an earlier run.
            return held.is_enabled() and getattr(held, "_scale", None) is None
        tracked = self.state.names.part_names
        return isinstance(held, LRScheduler) and id(held.optimizer) in tracked

    def _stateful(self) -> Iterator[tuple[object, Callable[[], object], Callable[[], object]]]:
        is_stateful: Callable[[type], bool] = cache(
            lambda kind: (
                issubclass(kind, DataLoader)
                or (has_state_dict(kind, is_class=True) and hasattr(kind, "__weakref__"))
            )
        )
        everything = [held for held in gc.get_objects() if is_stateful(type(held))]
        modules = [held for held in everything if isinstance(held, nn.Module)]
        covered = {
            id(child) for module in modules for child in vars(module).get("_modules", {}).values()
        }
        helpers = [h for h in everything if not isinstance(h, nn.Module | Optimizer | DataLoader)]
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
        # The run's position stands in for the state of a DataLoader and its samplers.
        for loader in (held for held in everything if isinstance(held, DataLoader)):
            covered |= {id(loader), *(id(h) for _, h in reachable({"": loader.batch_sampler}, 2))}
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


def _differ_beyond_stock(held: object, then: Any, now: Any) -> bool:
    if not isinstance(held, nn.Module):
        return True
    modules = held.named_modules()
    stock = {repr(f"{path}.{b}".lstrip(".")) for path, m in modules for b in buffers_written_by(m)}
    return any(then.get(key) != now[key] for key in now.keys() - stock)


def _summary(contents: object, saved: set[int]) -> object:
    """Without the tensors that a checkpoint holds anyway."""
    if isinstance(contents, Tensor):
        return None if local(contents).data_ptr() in saved else digest_of(contents)
    if isinstance(contents, Mapping):
        return {repr(key): _summary(value, saved) for key, value in contents.items()}
    if isinstance(contents, list | tuple):
        return [_summary(item, saved) for item in contents]
    return json.dumps(contents, default=lambda _: None)
