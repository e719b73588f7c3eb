"""Each kind of thing that a checkpoint holds: how its state is taken, and how it is put back."""

import itertools
from collections import deque
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from common.errors import Refusal
from common.state.generators import Generator, is_generator
from common.state.hyperparameters import Changes, merged, rescale_rates, with_first_rates
from common.state.names import StateNames
from common.state.nested import HasStateDict, absorbed, expanded, has_state_dict
from common.state.restore_in_place import Originals, restored_in_place
from common.state.values import Encoder, Record, Tree, decode, without_tensors

BARE_TENSOR = "value"
_NEW = "(constructed)"
_SMALL = 1 << 13
_CONTAINERS = (dict, list, deque)


Stateful = nn.Module | Optimizer | Tensor | HasStateDict | Generator | dict[Any, Any] | list[Any]


class Part:
    def __init__(self, name: str, held: Any, state_names: StateNames, device: torch.device) -> None:
        self.name = name
        self.held = held
        self.names = state_names
        self.device = device

    def capture(self) -> tuple[dict[str, Tensor], Record]:
        """The live tensors, not copies."""
        return {BARE_TENSOR: self.held.detach()}, {}

    def restore(self, tensors: Mapping[str, Tensor], record: Record, changes: Changes) -> None:
        self.held.copy_(tensors[BARE_TENSOR])

    def counterparts(self, keys: Iterable[str]) -> Mapping[str, Tensor | None]:
        """For stored tensors: the live ones that say how they are sharded."""
        return self.capture()[0]

    def settle(self) -> None:
        """Training begins, so nothing is restored any more."""


class ModulePart(Part):
    def __init__(self, name: str, held: Any, state_names: StateNames, device: torch.device) -> None:
        super().__init__(name, held, state_names, device)
        self._trained_at_first = self._trained()

    def capture(self) -> tuple[dict[str, Tensor], Record]:
        state, encoder = self.held.state_dict(), Encoder(self.name, self.device)
        encoder.tensors = {key: t for key, t in state.items() if isinstance(t, Tensor)}
        extra = {key: value for key, value in state.items() if key not in encoder.tensors}
        record = {
            "extra": extra and encoder.encode(extra, "extra"),
            "requires_grad": dict(sorted(self._trained().items() - self._trained_at_first.items())),
        }
        return encoder.tensors, {key: value for key, value in record.items() if value}

    def restore(self, tensors: Mapping[str, Tensor], record: Record, changes: Changes) -> None:
        self.held.load_state_dict(module_state(tensors, record, self.device))
        for name, flag in record.get("requires_grad", {}).items():
            self.held.get_parameter(name).requires_grad_(flag)

    def _trained(self) -> dict[str, bool]:
        return {name: parameter.requires_grad for name, parameter in self.held.named_parameters()}


class HelperPart(Part):
    """A scheduler, an average, a dictionary, a generator, or anything else with a state_dict."""

    # Whether it may have been built on an optimiser that had been restored already.
    is_built_late = False

    def __init__(self, name: str, held: Any, state_names: StateNames, device: torch.device) -> None:
        super().__init__(name, held, state_names, device)
        Encoder(name, device).encode(self._state())  # A refusal then gives the plain path.
        encoder = Encoder(name, device)
        self.constructed = encoder.encode(self._tunable(self._state()), _NEW)
        self.constructed_tensors = encoder.tensors
        self._originals = Originals(held) if isinstance(held, _CONTAINERS) else None
        # If it has schedulers: its tensors and its record in the checkpoint.
        self.stored: tuple[Mapping[str, Tensor], Record] | None = None

    def capture(self) -> tuple[dict[str, Tensor], Record]:
        encoder = Encoder(self.name, self.device)
        record = {"constructed": without_tensors(self.constructed)}
        if self._originals and (replaced := self._originals.replaced_in(self.held)):
            record["replaced"] = replaced
        return encoder.tensors, record | self._encoded(self._state(), encoder)

    def restore(self, tensors: Mapping[str, Tensor], record: Record, changes: Changes) -> None:
        if self.is_built_late:
            self.constructed = with_first_rates(self.constructed, record["constructed"])
        self.load(self._merged(record["state"], tensors, record, changes), record)
        self.stored = (tensors, record) if self.schedulers else None

    @property
    def schedulers(self) -> list[LRScheduler]:
        held = self.held
        members = held.values() if isinstance(held, dict) else held if self._originals else [held]
        return [member for member in members if isinstance(member, LRScheduler)]

    def load(self, state: Any, record: Record) -> None:
        state = absorbed(state, self._own_state(), self.name)
        if self._originals:
            restored_in_place(self.held, state, set(record.get("replaced", ())))
        elif has_state_dict(self.held):
            self.held.load_state_dict(state)

    def settle(self) -> None:
        # Large ones would hold on to what training has replaced.
        self.constructed_tensors = {
            key: t for key, t in self.constructed_tensors.items() if t.numel() <= _SMALL
        }

    def _state(self) -> Any:
        return expanded(self._own_state(), self.names.part_names)

    def _own_state(self) -> Any:
        return self.held.state_dict() if has_state_dict(self.held) else self.held

    def _tunable(self, state: Any) -> Any:
        return state

    def _encoded(self, state: Any, encoder: Encoder) -> Record:
        return {"state": encoder.encode(state)}

    def _merged(
        self, stored: Tree, tensors: Mapping[str, Tensor], record: Record, changes: Changes
    ) -> Any:
        tree = merged(stored, record["constructed"], self.constructed, self.name, changes)
        return decode(tree, {**self.constructed_tensors, **tensors}, self.device)


class OptimizerPart(HelperPart):
    """Parameters go by name, so that groups may be added or rearranged during the run."""

    stored_rates: Sequence[Any] = ()

    def restore(self, tensors: Mapping[str, Tensor], record: Record, changes: Changes) -> None:
        if record:
            self._require_same_kind(record)
            state = decode(record["state"], tensors, self.device)
            rest = self._merged(record["rest"], tensors, record, changes)
            stored = decode(record["rest"], tensors, self.device)
            rescale_rates(rest, stored, self.name, changes)
            self.stored_rates = [group.get("lr") for group in stored["param_groups"]]
        else:
            state, rest = _flat_state(tensors), self._tunable(self._state())
        self._load(state, rest, exactly=bool(record))

    def counterparts(self, keys: Iterable[str]) -> Mapping[str, Tensor | None]:
        by_name = {name: parameter for parameter, name in self.names.parameters.items()}
        return {key: by_name.get(key.partition("/")[0]) for key in keys}

    def _state(self) -> Any:
        state, names = self.held.state_dict(), self.names.names_in(self.held)
        groups = [
            g | {"params": tuple(names[n] for n in g["params"])} for g in state["param_groups"]
        ]
        # In the parameters' order, not in that of their first gradients.
        named = {names[n]: state["state"][n] for n in range(len(names)) if state["state"].get(n)}
        shared = {key: value for key, value in state["state"].items() if not isinstance(key, int)}
        return state | {"state": named | shared, "param_groups": groups}

    def _tunable(self, state: Any) -> Any:
        return {key: value for key, value in state.items() if key != "state"}

    def _encoded(self, state: Any, encoder: Encoder) -> Record:
        trees = {
            "state": encoder.encode(state["state"]),
            "rest": encoder.encode(self._tunable(state)),
        }
        return trees | {"kind": self._kind()}

    def _kind(self) -> list[str]:
        """Its classes and its hyperparameters' names. Two that share either can share state."""
        classes = itertools.takewhile(lambda kind: kind is not Optimizer, type(self.held).__mro__)
        names = sorted(self.held.defaults.keys() - {"differentiable"})  # Loading adds that one.
        return [*(kind.__name__ for kind in classes), " ".join(names)]

    def _require_same_kind(self, record: Record) -> None:
        if set(record.get("kind", ())).isdisjoint(self._kind()):
            raise Refusal(
                f"{self.name} is {self._kind()[0]}, but the checkpoint's is of another kind.",
                "Resume with the optimiser that wrote it, or start a new run with --init-from.",
            )

    def _load(self, state: dict[Any, Any], rest: dict[str, Any], exactly: bool) -> None:
        optimizer, by_name = self.held, {n: p for p, n in self.names.parameters.items()}
        groups, numbers = rest["param_groups"], itertools.count()
        if unknown := [name for group in groups for name in group["params"] if name not in by_name]:
            raise Refusal(
                f"In the checkpoint, {self.name} optimises {unknown[0]}, which is not tracked.",
                "Track that module first, or start a new run with --init-from.",
            )
        optimizer.param_groups = [g | {"params": [by_name[n] for n in g["params"]]} for g in groups]
        owned = [(name, group) for group in groups for name in group["params"]]
        loaded = {key: value for key, value in state.items() if key not in by_name}
        # torch's own loading would cast every tensor to its parameter's type.
        directly = exactly and type(optimizer).load_state_dict is Optimizer.load_state_dict
        for position, (name, group) in enumerate(owned):
            if name in state:
                key = by_name[name] if directly else position
                loaded[key] = _placed(state[name], by_name[name], group)
        numbered = [g | {"params": [next(numbers) for _ in g["params"]]} for g in groups]
        optimizer.load_state_dict(
            rest | {"param_groups": numbered, "state": {} if directly else loaded}
        )
        if directly:
            optimizer.state.update(loaded)


def part_for(name: str, held: Stateful, state_names: StateNames, device: torch.device) -> Part:
    if isinstance(held, nn.Module | Tensor):
        kind: type[Part] = ModulePart if isinstance(held, nn.Module) else Part
    elif isinstance(held, Optimizer) and {"state", "param_groups"} <= held.state_dict().keys():
        kind = OptimizerPart
    elif has_state_dict(held) or isinstance(held, _CONTAINERS) or is_generator(held):
        kind = HelperPart
    else:
        raise Refusal(
            f"{name} is a {type(held).__name__}, which has no state_dict and load_state_dict.",
            "Track a module, an optimiser, a tensor, a generator or such an object; "
            "put numbers in a dict.",
        )
    return kind(name, held, state_names, device)


def module_state(tensors: Mapping[str, Tensor], record: Record, device: torch.device) -> Any:
    if "extra" not in record:
        return tensors
    plain = {key: tensor for key, tensor in tensors.items() if not key.startswith("extra/")}
    return plain | decode(record["extra"], tensors, device)


def _placed(state: Any, parameter: Tensor, group: Mapping[str, Any]) -> Any:
    def place(key: object, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if key == "step":
            on_device = group.get("fused") or group.get("capturable")
            return value.to(parameter.device if on_device else "cpu")
        if value.shape == parameter.shape and value.stride() != parameter.stride():
            # Fused optimisers silently go wrong unless moments have their parameter's strides.
            return torch.empty_like(parameter, dtype=value.dtype).copy_(value)
        return value

    return {k: place(k, v) for k, v in state.items()} if type(state) is dict else state


def _flat_state(tensors: Mapping[str, Tensor]) -> dict[str, dict[str, Tensor]]:
    """Format 1, and imported runs, have nothing but tensors called PARAMETER/KEY."""
    state: dict[str, dict[str, Tensor]] = {}
    for path, tensor in tensors.items():
        name, _, key = path.rpartition("/")
        state.setdefault(name, {})[key] = tensor.clone()
    return state
