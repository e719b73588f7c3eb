"""Names for modules, methods and parameters that mean the same on every rank."""

from collections.abc import Callable, Mapping, Sequence
from operator import is_not
from types import MethodType
from typing import Any

from torch import Tensor, nn
from torch.amp import GradScaler

from common.errors import Refusal

_MOST_ORDERS = 64


class StateNames:
    def __init__(self, trainer: object, parts: Mapping[str, object]) -> None:
        self._owners: dict[str, object] = {"": trainer}
        self.parameters: dict[Tensor, str] = {}
        self.part_names: dict[int, str] = {}
        self.optimizers: list[Any] = []
        self.scalers: list[GradScaler] = []
        self.extend(parts)

    def extend(self, parts: Mapping[str, object]) -> None:
        parameters = self.parameters
        for name, part in parts.items():
            self.part_names.setdefault(id(part), name)
            if hasattr(part, "param_groups"):
                self.optimizers.append(part)
            if isinstance(part, GradScaler):
                self.scalers.append(part)
            if isinstance(part, nn.Module):
                self._owners.update(part.named_modules(prefix=name))
                for path, parameter in part.named_parameters(prefix=name):
                    parameters.setdefault(parameter, path)
            elif isinstance(part, Tensor) and (
                isinstance(part, nn.Parameter) or part.requires_grad
            ):
                parameters.setdefault(part, name)
        self._paths = {id(owner): path for path, owner in reversed(self._owners.items())}
        self._optimized: dict[int, tuple[list[Tensor], dict[str, Tensor]]] = {}
        self._orders: dict[tuple[str, ...], list[str]] = {}

    @property
    def modules(self) -> dict[str, nn.Module]:
        """Each one once, also where several parts share it."""
        owners = {path: self._owners[path] for path in sorted(self._paths.values())}
        return {path: owner for path, owner in owners.items() if isinstance(owner, nn.Module)}

    def add(self, path: str, owner: object) -> None:
        """Let a helper of the loop receive reports."""
        self._owners[path], self._paths[id(owner)] = owner, path

    def of_method(self, method: Callable[..., object]) -> str:
        if not isinstance(method, MethodType) or id(method.__self__) not in self._paths:
            raise TypeError(f"{method!r} must be a method of the trainer or of one of its modules")
        # torch 2.9 compiles a bound method's own __name__ wrongly.
        return f"{self._paths[id(method.__self__)]}:{method.__func__.__name__}"

    def method(self, address: str) -> Callable[..., object]:
        path, _, name = address.rpartition(":")
        return getattr(self._owners[path], name)

    def last_first(self, names: Sequence[str]) -> list[str]:
        """Parameters and methods by their modules, about as a backward pass reaches them."""
        if (key := tuple(names)) not in self._orders:
            places = {path: -place for place, path in enumerate(self._owners)}
            owners = {name: name.rpartition(":" if ":" in name else ".")[0] for name in names}
            if len(self._orders) >= _MOST_ORDERS:
                self._orders.clear()
            self._orders[key] = sorted(names, key=lambda name: places.get(owners[name], 0))
        return self._orders[key]

    def names_in(self, optimizer: Any, called: str = "The optimiser") -> list[str]:
        """Of the optimiser's parameters, in its own order."""
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        if strays := [parameter for parameter in parameters if parameter not in self.parameters]:
            raise Refusal(
                f"{called} holds {len(strays)} parameter(s) that would be in no checkpoint, such "
                f"as one of shape {list(strays[0].shape)}.",
                "Their module must be an attribute of the trainer, or be given to run.track(). "
                "Make the optimiser after any run.shard().",
            )
        return [self.parameters[parameter] for parameter in parameters]

    def optimized_by(self, optimizer: Any) -> dict[str, Tensor]:
        """It is asked for in every phase, and must not be changed."""
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        then, named = self._optimized.get(id(optimizer), ([], {}))
        if len(then) != len(parameters) or any(map(is_not, then, parameters)):
            named = dict(zip(self.names_in(optimizer), parameters, strict=True))
            self._optimized[id(optimizer)] = parameters, named
        return named
