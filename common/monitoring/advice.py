"""Errors of torch's whose remedy lies in our settings or API."""

import re
from collections.abc import Iterable

import psutil
import torch
from torch import Tensor
from torch.optim import Optimizer

from common.distributed import activity
from common.distributed.isolation import collective_in_a_micro_batch
from common.distributed.slices import local
from common.distributed.world import World
from common.errors import Failure
from common.settings.batch_advice import out_of_memory_advice, sharding_advice
from common.settings.run import RunSettings

# Work in which no micro-batch takes any memory.
_OF_THE_STATE = ("setting up", "building", "summing", "updating")
# With the gradient, and Adam's two moments.
_COPIES_OF_TRAINED = 4
_NO_MEMORY = re.compile(r"can't allocate memory|Cuda failure.*out of memory|Failed to CUDA c?alloc")


def with_advice(
    error: BaseException, who: str, world: World, settings: RunSettings, state_bytes: int = 0
) -> BaseException:
    """The error, or a Failure in its place."""
    now, text = activity.current, str(error) if isinstance(error, RuntimeError) else ""
    if "Default process group has not been initialized" in str(error) and "micro-b" in now.label:
        return collective_in_a_micro_batch("torch.distributed")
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
    if settings.deterministic and (found := re.match("(.*) does not have a deterministic", text)):
        return Failure(
            f"{found[1]} has no deterministic kernel here, at step {now.step}, {now.label}.",
            "Replace that operation or compute it on the CPU, or use --set deterministic=false. "
            "The traceback is in logs/.",
        )
    if settings.deterministic and type(error).__name__ == "FailOnRecompileLimitHit":
        return Failure(
            f"torch.compile has reached its limit of graphs for one function, at step {now.step}. "
            "With deterministic, each shape and each value of a Python number gets its own.",
            "Pad batches to a few shapes, and keep a number that changes in a tensor. Or raise "
            "torch._dynamo.config.recompile_limit. torch's warning above names the function.",
        )
    if not (_NO_MEMORY.search(text) or isinstance(error, torch.OutOfMemoryError | MemoryError)):
        return error
    advice = out_of_memory_advice(settings)
    if now.label.startswith(_OF_THE_STATE):
        advice = sharding_advice(world.group_size)
    elif 2 * state_bytes > _memory_of(world):
        advice = f"{sharding_advice(world.group_size)} Otherwise: {advice}"
    whose = " for NCCL's buffers" * ("NCCL" in text)
    return Failure(f"{who} ran out of memory{whose} at step {now.step}, {now.label}.", advice)


def bytes_to_train(parameters: Iterable[Tensor], optimizers: Iterable[Optimizer]) -> int:
    trained = {p for o in optimizers for group in o.param_groups for p in group["params"]}
    return sum(local(p).nbytes * (_COPIES_OF_TRAINED if p in trained else 1) for p in parameters)


def _memory_of(world: World) -> int:
    if world.device.type == "cuda":
        return torch.cuda.get_device_properties(world.device).total_memory
    return psutil.virtual_memory().total // world.placement.local_world_size
