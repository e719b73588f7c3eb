"""What an ordinary PyTorch model may hold that a step cannot sum, or a checkpoint cannot keep."""

from collections.abc import Iterator, Mapping
from typing import Protocol

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

from common.distributed.world import World
from common.errors import Refusal
from common.settings.run import RunSettings
from common.state.nested import has_state_dict
from common.state.parts import Stateful
from common.state.state import State


def require_usable_layers(
    modules: Mapping[str, nn.Module], settings: RunSettings, world: World
) -> None:
    for name, module in modules.items():
        for cause, remedy in _objections(module, settings, world):
            raise Refusal(f"{name} {cause}.", remedy)


def _objections(
    module: nn.Module, settings: RunSettings, world: World
) -> Iterator[tuple[str, str]]:
    parameters = list(module.parameters(recurse=False))
    is_embedding = isinstance(module, nn.Embedding | nn.EmbeddingBag)
    if any(map(is_lazy, parameters)):
        yield "is lazy, and has no weights yet", "Run one forward pass when you build it."
    if any(parameter.is_complex() and parameter.requires_grad for parameter in parameters):
        yield "has complex parameters", "Keep them as real pairs, and use torch.view_as_complex."
    if is_embedding and module.sparse and module.weight.requires_grad:
        yield "has sparse gradients", "Use sparse=False, with a dense optimiser."
    if world.size == 1:
        return
    if isinstance(module, nn.parallel.DistributedDataParallel):
        yield "is wrapped in DistributedDataParallel", "Use the module itself: the step sums."
    may_span = settings.sync_batch_norm and world.device.type == "cuda"
    if isinstance(module, nn.SyncBatchNorm) and not may_span:
        yield (
            "is a SyncBatchNorm, whose result depends on the number of processes",
            "Use plain BatchNorm; or, on GPUs, accept that with --set sync_batch_norm=true.",
        )


def require_on_device(parameters: Mapping[str, Tensor], device: torch.device) -> None:
    """Those that are trained. An average, or a frozen model, may well stay on the CPU."""
    for name, parameter in parameters.items():
        if parameter.requires_grad and parameter.device != device:
            raise Refusal(
                f"{name} is on {parameter.device}, but this rank trains on {device}.",
                f"Move {name.partition('.')[0]} there before you make its optimiser, "
                "with .to(run.device).",
            )


class HasState(Protocol):
    def state(self) -> Mapping[str, Stateful]: ...


def unsaved_state(trainer: HasState, state: State) -> Iterator[str]:
    """A sentence, with its remedy, for each attribute that a resume would lose."""
    for name, part in trainer.state().items():
        if state.parts.get(name) is not part:
            yield (
                f"self.{name} was made or replaced after __init__, so no checkpoint holds it. "
                "Make it there, and change it in place."
            )
    saved = {id(part) for part in (*state.parts.values(), *state.names.modules.values())}
    for name, value in vars(trainer).items():
        held = value.values() if isinstance(value, dict) else value
        items = list(held) if isinstance(value, dict | list | tuple) else []
        if any(has_state_dict(item) and id(item) not in saved for item in items):
            yield (
                f"self.{name} holds modules, optimisers or schedulers that no checkpoint does. "
                "Use nn.ModuleList or nn.ModuleDict, and give each of the others an attribute."
            )
