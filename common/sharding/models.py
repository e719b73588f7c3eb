"""An attempt's sharded models, from the first of them on."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from common.distributed.slices import fitted, is_sharded, local, rows_of
from common.distributed.world import World
from common.errors import PeerLost, Refusal
from common.sharding.alignment import Aligned, needs_alignment
from common.sharding.blocks import Block, tensors_in
from common.sharding.collectives import GroupCollectives
from common.sharding.guards import Guards
from common.sharding.subworlds import divide
from common.state.digests import digest_of_summary, summary_of_slice


class ShardedModels:
    def __init__(self, world: World, group_size: int, deterministic: bool) -> None:
        self.world = world
        self.mesh = DeviceMesh.from_group(divide(world, group_size), world.device.type)
        self.collectives = GroupCollectives(world)
        self.guards = Guards(self.collectives)
        world.before_collective = self.collectives.serve_until_idle
        self._aligns = deterministic and world.device.type == "cpu"
        self._updating = ExitStack()
        self._classes: dict[type, type[nn.Module]] = {}
        # Attributes of modules that are not the user's.
        self._added = {"__deepcopy__", *vars(nn.Module())} - {"training"}
        self._hooks = (
            register_optimizer_step_pre_hook(self._before_update),
            register_optimizer_step_post_hook(lambda *_: self._updating.close()),
        )

    def add(self, model: nn.Module, names: Sequence[str], after_each: Callable[[], None]) -> None:
        """`names` are those of its blocks, each before any that contains it."""
        blueprint: Any = None
        with suppress(Exception):  # Such a model could not be copied unsharded either.
            blueprint = _copy_with(model, lambda _, tensor: torch.empty_like(tensor, device="meta"))
        attributes = {key for module in model.modules() for key in vars(module)}
        # FSDP2 cannot shard these.
        scalars = {p for p in model.parameters() if not (p.ndim and p.numel())}
        for parameter in scalars:
            parameter.data = parameter.data.to(self.world.device)
        for name in (*names, ""):
            block, called = model.get_submodule(name), name or type(model).__name__
            kind = type(block)
            try:
                fully_shard(
                    block, mesh=self.mesh, reshard_after_forward=True, ignored_params=scalars
                )
            except (ValueError, NotImplementedError) as error:
                raise Refusal(f"{called} cannot be sharded: {error}", "Change that.") from None
            # FSDP2 makes a class for each block, and torch.compile would compile each anew.
            block.__class__ = self._classes.setdefault(kind, type(block))
            if Block.has_parameters(block):
                _require_one_type(Block(block, called, self.collectives))
            after_each()
        if hasattr(type(model), "generate"):  # That of peft goes round its forward().
            register_fsdp_forward_method(model, "generate")
        # With this mark, transformers' generate() would wait for every rank to call it.
        for module in model.modules():
            vars(module).pop("_is_fsdp_managed_module", None)
            module.register_load_state_dict_pre_hook(_take_own_rows)
        if blueprint is not None:
            self._added |= {key for module in model.modules() for key in vars(module)} - attributes
            vars(model)["__deepcopy__"] = lambda _memo: self._copy(model, blueprint, names)

    def digest_of(self, tensor: Tensor) -> str:
        """That of the whole. Call this on every rank."""
        self.collectives.serve_until_idle()
        start = rows_of(tensor).start * tensor.shape[1:].numel() * tensor.element_size()
        parts = summary_of_slice(local(tensor), start, tensor.numel() * tensor.element_size())
        columns, tail = (self.collectives.peers.within.gather(part).sum(0) for part in parts)
        digest = digest_of_summary(torch.cat([columns.view(torch.uint8), tail[:-1].byte()]))
        self.world.require_intact()  # An aborted NCCL leaves garbage, and raises nothing.
        return digest

    @contextmanager
    def previewing(self) -> Iterator[None]:
        """If ranks are lost in it, it is cut short, and the next collective takes that up."""
        try:
            with suppress(PeerLost) if self.world.rounds.recover else nullcontext():
                yield
        finally:
            for block in self.collectives.blocks:
                block.reset()

    def close(self) -> None:
        """Another rank may still be running a model, after a script's loop."""
        for hook in self._hooks:
            hook.remove()
        with suppress(PeerLost):
            self.collectives.serve_until_idle()
        self.guards.close()

    def _before_update(self, optimizer: Any, *_: Any) -> None:
        if self.collectives.awaits_update:
            self.collectives.awaits_update = False
            with suppress(PeerLost):  # The next collective takes that up.
                self.collectives.serve_until_idle()
        if self._aligns and needs_alignment(optimizer):
            self._updating.enter_context(Aligned())  # type: ignore[no-untyped-call]

    @torch.no_grad()
    def _copy(self, model: nn.Module, blueprint: nn.Module, names: Sequence[str]) -> nn.Module:
        """FSDP2 has no deepcopy, which averages need. Memory takes no room until written."""
        live = dict(_tensors_of(model))

        def make(name: str, _: Tensor) -> Tensor:
            tensor = live[name]
            made = (
                torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
                if is_sharded(tensor)
                else tensor.clone()
            )
            return made.requires_grad_(tensor.requires_grad)

        twin = _copy_with(blueprint, make)
        pairs = list(zip(twin.modules(), model.modules(), strict=True))
        memo: dict[int, Any] = {id(theirs): ours for ours, theirs in pairs}
        for ours, theirs in pairs:  # They may have changed since the blueprint was made.
            for key, value in vars(theirs).items():
                if key not in self._added and not tensors_in(value):
                    vars(ours)[key] = copy.deepcopy(value, memo)
        self.add(twin, names, lambda: None)
        for name, tensor in _tensors_of(twin):
            local(tensor).copy_(local(live[name]))
        return twin


def _take_own_rows(module: nn.Module, state: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
        if isinstance(whole := state.get(prefix + name), Tensor):
            state[prefix + name] = fitted(whole, parameter)


def _tensors_of(model: nn.Module) -> list[tuple[str, Tensor]]:
    return [*model.named_parameters(), *model.named_buffers()]


def _copy_with(model: nn.Module, make: Callable[[str, Tensor], Tensor]) -> nn.Module:
    memo: dict[int, Any] = {}
    for name, tensor in _tensors_of(model):
        made = make(name, tensor)
        is_parameter = isinstance(tensor, nn.Parameter)
        memo[id(tensor)] = nn.Parameter(made, made.requires_grad) if is_parameter else made
    return copy.deepcopy(model, memo)


def _require_one_type(block: Block) -> None:
    if len(types := {str(p.dtype) for p in block.parameters if p.requires_grad}) > 1:
        raise Refusal(
            f"{block.name} trains parameters of several types: {', '.join(sorted(types))}.",
            "Give them one, or name the modules of another type among the blocks.",
        )
