"""Errors of torch whose remedy lies in anyrank's settings or API."""

import psutil
import torch

from common.distributed import activity
from common.distributed.slices import local
from common.distributed.world import World
from common.errors import Failure
from common.settings.batch_advice import out_of_memory_advice, sharding_advice
from common.settings.run import RunSettings
from common.step.state import State

# Work in which no micro-batch takes any memory.
_OF_THE_STATE = ("setting up", "building", "summing", "updating")
# With the gradient, and Adam's two moments.
_COPIES_OF_TRAINED = 4


def with_advice(
    error: BaseException, who: str, world: World, settings: RunSettings, state: State | None
) -> BaseException:
    now, text = activity.current, str(error) if isinstance(error, RuntimeError) else ""
    if world.group_size > 1 and "mixed torch.Tensor and DTensor" in text:
        return Failure(
            f"{who} used a sharded weight as if it were whole, at step {now.step}, {now.label}.",
            "It is whole only in the forward() of its block. Call the model or that block, and "
            "make averages from the model that shard() has returned. The traceback is in logs/.",
        )
    if world.group_size > 1 and "storage of size 0" in text:
        return Failure(
            f"{who} needed a block's weights when they were sharded, at step {now.step}.",
            "A block must return all that the loss uses of it, and nothing may change that in "
            "place. Or leave the module out of blocks. The traceback is in logs/.",
        )
    if not (
        "can't allocate memory" in text or isinstance(error, torch.OutOfMemoryError | MemoryError)
    ):
        return error
    advice = out_of_memory_advice(settings)
    if now.label.startswith(_OF_THE_STATE):
        advice = sharding_advice(world.group_size)
    elif state and 2 * _bytes_of(state) > _memory_of(world):
        advice = f"{sharding_advice(world.group_size)} Otherwise: {advice}"
    return Failure(f"{who} ran out of memory at step {now.step}, {now.label}.", advice)


def _bytes_of(state: State) -> int:
    parameters = state.addresses.parameters
    trained = {p for o in state.addresses.optimizers for g in o.param_groups for p in g["params"]}
    return sum(local(p).nbytes * (_COPIES_OF_TRAINED if p in trained else 1) for p in parameters)


def _memory_of(world: World) -> int:
    if world.device.type == "cuda":
        return torch.cuda.get_device_properties(world.device).total_memory
    return psutil.virtual_memory().total // world.placement.local_world_size
