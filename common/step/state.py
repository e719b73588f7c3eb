"""A trainer's state as named tensors: finding it, capturing it and putting it back."""

from collections.abc import Callable, Mapping
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from common.errors import Refusal

Stateful = nn.Module | Optimizer | Tensor
# One dictionary for each part of the state, and so for each file of a checkpoint.
Tensors = dict[str, dict[str, Tensor]]

_BARE_TENSOR = "value"


class Addresses:
    """Names for modules, methods and parameters that mean the same on every rank."""

    def __init__(self, trainer: object, parts: Mapping[str, Stateful]) -> None:
        self._owners: dict[str, object] = {"": trainer}
        parameters: dict[Tensor, str] = {}
        for name, part in parts.items():
            if isinstance(part, nn.Module):
                self._owners.update(part.named_modules(prefix=name))
                for path, parameter in part.named_parameters(prefix=name):
                    parameters.setdefault(parameter, path)
            elif isinstance(part, nn.Parameter):
                parameters.setdefault(part, name)
        self.parameters = parameters
        self._paths = {id(owner): path for path, owner in reversed(self._owners.items())}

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

    def optimized_by(self, optimizer: Optimizer) -> dict[str, Tensor]:
        """The optimiser's parameters by name, in its own order."""
        parameters = [p for group in optimizer.param_groups for p in group["params"]]
        if any(parameter not in self.parameters for parameter in parameters):
            raise TypeError("Every optimised parameter must belong to an attribute of the trainer")
        return {self.parameters[parameter]: parameter for parameter in parameters}


class State:
    """Optimiser settings are left out: they come from the run's settings, and may change."""

    def __init__(self, trainer: object, parts: Mapping[str, Stateful]) -> None:
        self.parts = dict(parts)
        self.addresses = Addresses(trainer, parts)

    def follow(self, parts: Mapping[str, Stateful]) -> None:
        """After `self.x = self.x * 2`, the new tensor is the state."""
        for name, new in parts.items():
            old = self.parts.get(name)
            if type(old) is Tensor is type(new) and (old.shape, old.dtype) == (
                new.shape,
                new.dtype,
            ):
                self.parts[name] = new

    def tensors(self) -> Tensors:
        """The live tensors, not copies."""
        return {name: self._tensors_of(part) for name, part in self.parts.items()}

    @torch.no_grad()
    def restore(self, stored: Tensors) -> None:
        self._require_fit(stored)
        for name, part in self.parts.items():
            if isinstance(part, Optimizer):
                self._restore_optimizer(part, stored[name])
            elif isinstance(part, nn.Module):
                part.load_state_dict(stored[name])
            else:
                part.copy_(stored[name][_BARE_TENSOR])

    def weights(self) -> Tensors:
        """The live tensors of everything but the optimisers."""
        parts = self.parts.items()
        return {name: self._tensors_of(p) for name, p in parts if not isinstance(p, Optimizer)}

    def _tensors_of(self, part: Stateful) -> dict[str, Tensor]:
        if isinstance(part, nn.Module):
            return dict(part.state_dict())
        if isinstance(part, Tensor):
            return {_BARE_TENSOR: part.detach()}
        return {
            f"{name}/{key}": torch.as_tensor(value)
            for name, parameter in self.addresses.optimized_by(part).items()
            for key, value in sorted(part.state.get(parameter, {}).items())
            if value is not None
        }

    def _restore_optimizer(self, optimizer: Optimizer, stored: dict[str, Tensor]) -> None:
        parameters = self.addresses.optimized_by(optimizer)
        positions = {name: position for position, name in enumerate(parameters)}
        state: dict[int, dict[str, Any]] = {}
        for path, value in stored.items():
            name, _, key = path.rpartition("/")
            parameter = parameters[name]
            # Fused optimisers silently go wrong unless moments have their parameter's strides.
            is_moment = key != "step" and value.shape == parameter.shape
            restored = torch.empty_like(parameter).copy_(value) if is_moment else value.clone()
            state.setdefault(positions[name], {})[key] = restored
        optimizer.load_state_dict({**optimizer.state_dict(), "state": state})

    def _require_fit(self, stored: Tensors) -> None:
        misfits = [f"{name} is on one side only" for name in stored.keys() ^ self.parts.keys()]
        for name, live in self.weights().items():
            kept = stored.get(name, live)
            for key in live.keys() | kept.keys():
                ours, theirs = _shape(live.get(key)), _shape(kept.get(key))
                if ours != theirs:
                    misfits.append(f"{name}.{key} is {theirs} there and {ours} here")
        if misfits:
            raise Refusal(
                f"The checkpoint does not fit the trainer: {'; '.join(sorted(misfits)[:5])}.",
                "Resume with the code that wrote it, or start a new run with --init-from.",
            )


def _shape(tensor: Tensor | None) -> str:
    return "absent" if tensor is None else str(list(tensor.shape))
