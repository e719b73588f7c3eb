"""A phase's one wait for the GPU, which brings one number for everything that must be finite."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from common.distributed.activity import waiting_for_peers
from common.step.effects import TO_HOST
from common.step.micro_batch import LOGGED, means_of

TOTAL, GRADIENT, NORM = "(total)", "the gradient", "its norm"
# Optimisers square it, and float32 ends at 3.4e38.
_LARGEST_GRADIENT = 1e19


def summarize(
    rows: dict[str, Tensor],
    norm: Tensor,
    largest: Callable[[], Tensor],
    own_work: Callable[[], object] | None,
) -> dict[str, float]:
    """Those `rows` that are wanted on the host come along, and are replaced by their copies."""
    values = means_of(rows) | {NORM: norm.float()}
    # Without a loss, this tells if the run diverges. With one, the norm bounds it well enough.
    if LOGGED + TOTAL not in values:
        values[GRADIENT] = largest().float()
    wanted = {key: of_key for key, of_key in rows.items() if key.startswith(TO_HOST)}
    numbers = torch.stack(list(values.values()))
    if wanted:
        numbers = torch.cat([numbers, *(of_key.float().flatten() for of_key in wanted.values())])
    # On a GPU the collectives were only queued: this is where a missing rank is waited for.
    with waiting_for_peers(after=own_work):
        numbers = numbers.cpu()
    start = len(values)
    summaries = dict(zip(values, numbers[:start].tolist(), strict=True))
    for key, of_key in wanted.items():
        rows[key] = numbers[start : (start := start + of_key.numel())].view(of_key.shape)
    if not summaries.setdefault(GRADIENT, summaries[NORM]) <= _LARGEST_GRADIENT:
        summaries[GRADIENT] = float((exact := largest()).float())
        if summaries[GRADIENT] > _LARGEST_GRADIENT and exact.dtype == torch.float32:
            summaries["the gradient's square"] = math.inf
    return summaries
