"""`run.shard` and `Trainer.shard`. Nothing of FSDP2 is imported until a model is sharded."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import Tensor, nn

from common.distributed.slices import is_sharded
from common.distributed.world import World
from common.errors import Refusal
from common.settings.run import RunSettings
from common.sharding.disk import OnDisk
from common.sharding.optimizers import require_elementwise, require_no_gradient_hooks
from common.sharding.subworlds import group_size_for
from common.state.digests import digest_of
from common.state.names import StateNames
from common.torch_internals import outside_graphs

if TYPE_CHECKING:
    from common.sharding.models import ShardedModels

M = TypeVar("M", bound=nn.Module)
# Modules, or their classes.
Blocks = Iterable[nn.Module | type[nn.Module]]

_FOR_ANOTHER_RUN = (
    "For another Run, take anyrank.full_state_dict(model) before you make that, and load it into "
    "a new model."
)


class Sharding:
    """`models` is None until a model is sharded, which on one process it never is."""

    # The one of the Trainer that is being built.
    current: "Sharding | None" = None

    def __init__(self, world: World, settings: RunSettings) -> None:
        self.world = world
        self.settings = settings
        self.group_size = group_size_for(settings.shard_group, world.size)
        self.models: ShardedModels | None = None

    def shard(self, model: M | Callable[[], M], blocks: Blocks) -> M:
        def build() -> tuple[M, list[str]]:
            with nullcontext() if is_built or self.group_size == 1 else disk:
                built = cast(M, model if is_built else model())
            return built, _names_of(blocks, _uncompiled(built))

        is_built, disk = isinstance(model, nn.Module) or not callable(model), OnDisk()
        if self.group_size > 1:
            self._require_usable()
        given, names = self.world.together(build)
        _make_contiguous(built := _uncompiled(given))
        for name in (*names, ""):
            built.get_submodule(name).register_forward_pre_hook(_begin_block, prepend=True)
        if self.group_size == 1:
            return given.to(self.world.device)
        if not self.models:
            from common.sharding.models import ShardedModels

            self.models = ShardedModels(self.world, self.group_size, self.settings.deterministic)
        if not is_built:
            for buffer in built.buffers():
                buffer.data = buffer.data.clone()
        self.models.add(built, names, disk.release)
        return given

    def digest_of(self, tensor: Tensor) -> str:
        """Of the whole, so for a sharded one call this on every rank."""
        return (
            self.models.digest_of(tensor)
            if self.models and is_sharded(tensor)
            else digest_of(tensor)
        )

    def require_usable(self, state_names: StateNames) -> None:
        sharded = {name for p, name in state_names.parameters.items() if hasattr(p, "device_mesh")}
        if sharded and not self.models:
            raise Refusal(
                f"{min(sharded)} was sharded by FSDP2 or DTensor directly, or by an earlier Run.",
                f"Use run.shard(model, blocks=[...]), which builds on them. {_FOR_ANOTHER_RUN}",
            )
        if sharded:
            for optimizer in state_names.optimizers:
                if sharded.intersection(state_names.names_in(optimizer)):
                    require_elementwise(state_names.part_names[id(optimizer)], optimizer)

    @contextmanager
    def for_trainers(self) -> Iterator[None]:
        outer, Sharding.current = Sharding.current, self
        try:
            yield
        finally:
            Sharding.current = outer

    def _require_usable(self) -> None:
        if self.settings.sync_batch_norm:
            raise Refusal(
                "sync_batch_norm cannot be combined with sharding.",
                "Use --set sync_batch_norm=false.",
            )


def shard_for_trainer(model: M | Callable[[], M], blocks: Blocks, device: torch.device) -> M:
    alone = Sharding.current or Sharding(World(device=device), RunSettings())
    return alone.shard(model, blocks)


def blocks_among(modules: Iterable[nn.Module]) -> list[nn.Module]:
    """The models that were given to `shard` and their blocks, on one process too; also copies."""
    return [module for module in modules if _begin_block in module._forward_pre_hooks.values()]


def _begin_block(_module: nn.Module, _inputs: Any) -> None:
    """FSDP2 ends a compiled graph at each block. One process must too, so that it rounds alike."""
    if torch.compiler.is_dynamo_compiling() and not torch.compiler.is_exporting():
        _end_graph()


@outside_graphs
def _end_graph() -> None:
    pass


def _uncompiled(model: nn.Module) -> nn.Module:
    return getattr(model, "_orig_mod", model)


def _make_contiguous(model: nn.Module) -> None:
    """FSDP2 shards no other weights. One process does the same, so that it rounds alike."""
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.is_contiguous():
                continue
            for layout in (torch.channels_last, torch.channels_last_3d):
                # A convolution takes the faster kernels if its input alone has that layout.
                if name == "weight" and parameter.is_contiguous(memory_format=layout):
                    module.register_forward_pre_hook(partial(_in_layout, layout, parameter.ndim))
            parameter.data = parameter.data.contiguous()


def _in_layout(layout: torch.memory_format, ndim: int, _: nn.Module, inputs: Any) -> Any:
    if inputs and isinstance(inputs[0], Tensor) and inputs[0].ndim == ndim:
        return inputs[0].contiguous(memory_format=layout), *inputs[1:]
    return None


def _names_of(blocks: Blocks, model: nn.Module) -> list[str]:
    """Each before any that contains it. One process refuses what several would."""
    if not isinstance(model, nn.Module):
        raise Refusal(
            f"A {type(model).__name__} cannot be sharded.",
            "Give a module, or a function that builds one.",
        )
    if any(map(is_sharded, model.parameters())):
        raise Refusal(
            "This model, or a part of it, is sharded already.",
            f"Shard it once, whole. {_FOR_ANOTHER_RUN}",
        )
    require_no_gradient_hooks(model.named_parameters())
    if any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())):
        raise Refusal(
            "A model on the meta device has lost the initial values that its code gave it.",
            "Give a function that builds it, as in run.shard(lambda: Net(), blocks=[Block]). "
            "That needs no memory for it either.",
        )
    named, found = {module: name for name, module in model.named_modules()}, set[nn.Module]()
    for block in blocks if isinstance(blocks, Iterable) else [blocks]:
        members = [m for m in named if isinstance(m, block)] if isinstance(block, type) else [block]
        if not members or any(not isinstance(m, nn.Module) or m not in named for m in members):
            kind = block if isinstance(block, type) else type(block)
            raise Refusal(
                f"blocks names a {kind.__name__} that is no part of the model.",
                "List some of its modules, such as model.layers, or their classes.",
            )
        found.update(called for member in members for called in _callable_in(member))
    names = [name for module, name in named.items() if module in found and name]
    names.sort(key=lambda name: -name.count("."))
    _require_unshared(model, names)
    return names


def _callable_in(module: nn.Module) -> Iterator[nn.Module]:
    """A list of blocks stands for its members."""
    if (
        isinstance(module, nn.ModuleList | nn.ModuleDict)
        and type(module).forward is nn.Module.forward
    ):
        for child in module.children():
            yield from _callable_in(child)
    else:
        yield module


def _require_unshared(model: nn.Module, blocks: list[str]) -> None:
    homes: dict[Tensor, tuple[str, nn.Module]] = {}
    modules = dict(model.named_modules(remove_duplicate=False))
    chosen = {modules[name] for name in blocks}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        parts = name.split(".")
        outer = (modules[".".join(parts[:depth])] for depth in reversed(range(len(parts))))
        home = next((module for module in outer if module in chosen), model)
        if (first := homes.setdefault(parameter, (name, home)))[1] is not home:
            raise Refusal(
                f"{first[0]} and {name} are one parameter, but would be in different blocks.",
                "Leave their modules out of blocks, so that both belong to the model itself.",
            )
