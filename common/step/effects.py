"""How a layer changes state or shares work, although forward passes themselves change nothing.

Outside a phase (previews, sampling, evaluation) these functions leave all state as it is.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor

from common.distributed.world import World
from common.state.names import StateNames
from common.torch_internals import has_saved_tensor_hooks, in_backward, outside_graphs

TO_HOST = "<"  # Starts the keys of rows that are wanted on the host; no method's address does.
# A key, its rows, and whether they were reported in a backward pass.
Row = tuple[str, Tensor, bool]


def report(receiver: Callable[[Tensor], None], rows: Tensor, *, on_host: bool = False) -> None:
    """Have `receiver` called once, on every rank, when the phase commits.

    It gets the rows of all micro-batches, concatenated along the first axis in index order.
    `receiver` must be a method of the trainer or of one of its modules.
    With `on_host` they arrive as float32 on the CPU, without a further wait for the GPU.
    """
    if effects := _active():
        address = effects.names.of_method(receiver)
        effects.add_rows(TO_HOST + address if on_host else address, rows)


def once_per_phase(derive: Callable[[], Tensor]) -> Tensor:
    """The result of `derive`, computed once per phase and differentiated after the gradient sum.

    `derive` is a method of one of the trainer's modules. It may read parameters and buffers,
    but neither data nor random numbers.
    """
    effects = _active()
    if effects is None or effects.deriving:
        return derive()
    # Or a rank's first micro-batch, which derives it, would get other graphs than its later ones.
    is_apart = torch.compiler.is_compiling() and torch.are_deterministic_algorithms_enabled()
    return (_leaf_apart if is_apart else Effects.leaf)(effects, effects.names.of_method(derive))


def on_commit(update: Callable[[], object]) -> None:
    """From within a `once_per_phase` method: change state if and when the phase commits."""
    if effects := _active():
        if not effects.deriving:
            raise RuntimeError("on_commit() belongs in a once_per_phase method; use report()")
        effects.updates.setdefault(effects.deriving, []).append(update)


def batch_norm_world() -> World | None:
    """The ranks that batch norm spans, or None where it sees one micro-batch."""
    effects = _active()
    return effects.batch_norm_world if effects else None


class Effects:
    """What the forward passes of one phase have asked for on this rank."""

    def __init__(
        self,
        state_names: StateNames,
        device: torch.device,
        batch_norm_world: World | None,
        round_deriving: Callable[[], AbstractContextManager[object]] = nullcontext,
    ) -> None:
        self.names = state_names
        self.device = device
        self.batch_norm_world = batch_norm_world
        self.round_deriving = round_deriving
        self.derived: dict[str, Tensor] = {}
        self.leaves: dict[str, Tensor] = {}
        self.updates: dict[str, list[Callable[[], object]]] = {}
        self.deriving: str | None = None
        self.on_new_leaf: Callable[[str, Tensor], None] | None = None
        self._rows: dict[str, list[Tensor]] = {}
        self._unfiled: list[Row] = []

    @contextmanager
    def recording(self) -> Iterator[None]:
        global _latest
        outer, _current.effects, _latest = _current.effects, self, self
        try:
            yield
        finally:
            _current.effects = _latest = outer

    def leaf(self, address: str) -> Tensor:
        """A stand-in for a derived tensor, at which the micro-batches' backward passes end."""
        if address not in self.leaves:
            derive: Any = self.names.method(address)
            self.deriving = address
            with (
                torch.enable_grad(),
                torch.autocast(self.device.type, enabled=False),
                self.round_deriving(),
                _outside_any_checkpoint(),
            ):
                derived = self.derived[address] = derive()
            self.deriving = None
            # The clone makes slices and expanded tensors dense, as the flat gradient buffer needs.
            dense = derived.detach() if derived._base is None else derived.detach().clone()
            self.leaves[address] = dense.requires_grad_(derived.requires_grad)
            if self.on_new_leaf:
                self.on_new_leaf(address, dense)
        return self.leaves[address]

    def add_rows(self, key: str, rows: Tensor) -> None:
        moved = rows.detach() if rows.ndim else rows.detach()[None]
        if moved.device != self.device:
            moved = moved.to(self.device, non_blocking=self.device.type == "cuda")
        self._unfiled.append((key, moved, in_backward()))

    def file_rows(self) -> None:
        """Every micro-batch thus starts with an empty list, and one compiled graph fits all."""
        # Activation checkpointing repeats a forward pass, with its reports, in the backward pass.
        of_forward = {key for key, _, late in self._unfiled if not late}
        for key, rows, late in self._unfiled:
            if not (late and key in of_forward):
                self._rows.setdefault(key, []).append(rows)
        self._unfiled = []

    def take_unfiled(self) -> list[Row]:
        """Of a micro-batch that will be run again."""
        rows, self._unfiled = self._unfiled, []
        return rows

    @property
    def unfiled(self) -> list[Row]:
        return self._unfiled

    def put_unfiled(self, rows: list[Row]) -> None:
        self._unfiled += rows

    def take_rows(self) -> dict[str, Tensor]:
        """Everything reported since the last call."""
        self.file_rows()
        rows, self._rows = self._rows, {}
        return {key: torch.cat(parts) for key, parts in rows.items()}


class _Current(threading.local):
    """Not a ContextVar, which torch.compile cannot trace."""

    def __init__(self) -> None:
        self.effects: Effects | None = None


_current, _leaf_apart = _Current(), outside_graphs(Effects.leaf)
_latest: Effects | None = None


def _active() -> Effects | None:
    """On a GPU, a backward pass runs on a thread of autograd's."""
    return _current.effects or (_latest if in_backward() else None)


def _outside_any_checkpoint() -> AbstractContextManager[object]:
    """A shared tensor is derived once, so a checkpoint must not expect to recompute it."""
    if torch.compiler.is_compiling() or not has_saved_tensor_hooks():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda tensor: tensor)
