"""How a global batch falls on the ranks, and advice where it falls badly."""

from common.errors import Refusal
from common.settings.run import RunSettings, largest_divisor

_EFFECT = (
    "The batch, learning rate and schedules stay the same, but batch norm sees fewer samples and "
    "the noise is drawn differently, so the run goes on as a slightly different experiment."
)


def describe_layout(settings: RunSettings, ranks: int) -> str:
    fewest, extra = divmod(settings.micro_batches, ranks)
    each = f"{fewest} or {fewest + 1}" if extra else str(fewest)
    return f"{settings.batch} = {settings.micro_batches} x {settings.micro_batch}, {each} per rank"


def require_usable_layout(settings: RunSettings, ranks: int) -> None:
    if settings.sync_batch_norm and settings.micro_batches % ranks:
        raise Refusal(
            f"sync_batch_norm needs equal shares, but {settings.micro_batches} micro-batches "
            f"cannot be split evenly over {ranks} ranks.",
            "Change --batch, --micro-batch or the number of processes.",
        )


def idle_warning(settings: RunSettings, ranks: int, is_adapted: bool = False) -> str | None:
    idle = ranks - settings.micro_batches
    if idle <= 0:
        return None
    size = largest_divisor(settings.batch, at_most=settings.batch // ranks)
    remedy = f"--micro-batch {size}" if size else f"--batch {ranks * settings.micro_batch}"
    if is_adapted:
        remedy = "A smaller batch size in the script, with as much more accumulation,"
    return (
        f"{idle} of {ranks} ranks will be IDLE, because a batch has only "
        f"{settings.micro_batches} micro-batches. {remedy} would use them all."
    )


def sharding_advice(group_size: int) -> str:
    cause = "The weights, gradients and optimiser state take most of the memory."
    if group_size > 1:
        return f"{cause} Shard them over more than {group_size} ranks, or in smaller blocks."
    return f"{cause} Shard the model over several ranks, with run.shard() or Trainer.shard()."


def out_of_memory_advice(settings: RunSettings) -> str:
    size = largest_divisor(settings.batch, at_most=settings.micro_batch // 2)
    if not size:
        return "The micro-batch is already 1: try --set precision=bf16, or a smaller model."
    return f"Run again with --micro-batch {size} (now {settings.micro_batch}). {_EFFECT}"
