"""Fitting the order of the samples to the place at which an attempt begins."""

from collections.abc import Mapping
from typing import Any

from common.data.dataset import Dataset
from common.data.listed import Listed
from common.errors import Refusal
from common.settings.run import RunSettings
from common.state.progress import EarlierBatch, Progress


def resume_order(
    data: Dataset, progress: Progress, saved: Mapping[str, Any], now: RunSettings, per_step: int
) -> None:
    """Lets the epoch that has begun end as it would have. `saved` are the checkpoint's settings."""
    if data.unlisted_order and progress.samples and not progress.listed:
        data.sample_order = data.unlisted_order
    order, position = data.sample_order, progress.samples
    if isinstance(order, Listed):
        if per_step != now.batch or now.sync_batch_norm:
            raise Refusal(
                f"The sampler {order.name} may leave micro-batches empty at an epoch's end.",
                "Use one of torch's own with sync_batch_norm, or with several batches a step.",
            )
        order.resume(progress.listed, position)
        return
    if progress.listed:
        raise Refusal(
            "The run had a sampler of its own so far, and has none now.",
            "Give it the sampler that it had, or start a new run with --init-from.",
        )
    if progress.earlier_batch and position >= progress.earlier_batch.end:
        progress.earlier_batch = None
    left = -position % (order.epoch_size(len(data)) or 1)
    then = {key: saved.get(key) or getattr(now, key) for key in ("batch", "micro_batch")}
    if left and not progress.earlier_batch and [*then.values()] != [now.batch, now.micro_batch]:
        progress.earlier_batch = EarlierBatch(**then, end=position + left)
