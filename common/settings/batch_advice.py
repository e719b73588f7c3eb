"""How a global batch falls on the ranks, and advice where it falls badly."""

from common.errors import Refusal
from common.settings.run import RunSettings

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


def idle_warning(settings: RunSettings, ranks: int) -> str | None:
    idle = ranks - settings.micro_batches
    if idle <= 0:
        return None
    sizes = _divisors(settings.batch, at_most=settings.batch // ranks)
    remedy = f"--micro-batch {sizes[-1]}" if sizes else f"--batch {ranks * settings.micro_batch}"
    return (
        f"{idle} of {ranks} ranks will be IDLE, because a batch has only "
        f"{settings.micro_batches} micro-batches. {remedy} would use them all."
    )


def out_of_memory_advice(settings: RunSettings) -> str:
    sizes = _divisors(settings.batch, at_most=settings.micro_batch // 2)
    if not sizes:
        return "The micro-batch is already 1: try --set precision=bf16, or a smaller model."
    return f"Run again with --micro-batch {sizes[-1]} (now {settings.micro_batch}). {_EFFECT}"


def _divisors(number: int, at_most: int) -> list[int]:
    return [size for size in range(1, at_most + 1) if number % size == 0]
