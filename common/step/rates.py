"""The learning rate at which a run goes on after the user has changed it, or its schedule."""

import math
from bisect import bisect_right
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler, SequentialLR

from common.step.merging import Changes


def rescale_rates(
    new: Mapping[str, Any], stored: Mapping[str, Any], part: str, changes: Changes
) -> None:
    """Under a scheduler, a new base rate goes on from the same point of the schedule."""
    groups = zip(new["param_groups"], stored["param_groups"], strict=False)
    for number, (ours, theirs) in enumerate(groups):
        then: Any
        now: Any
        if then := theirs.get("initial_lr"):
            now = ours.get("initial_lr", then)
        else:
            # ReduceLROnPlateau keeps no initial_lr.
            then, now = changes.get(f"{part}.param_groups.{number}.lr", (None, None))
            if (
                not all(isinstance(rate, int | float) for rate in (then, now))
                or then == theirs["lr"]
            ):
                continue
        if then and now != then:
            ours["lr"] = theirs["lr"] * (now / then)


def change_schedule(scheduler: LRScheduler, old: dict[str, Any], new: dict[str, Any]) -> None:
    """Many compute each rate from the last, so one that had come to 0 would stay there."""
    scheduler.load_state_dict(old)
    formula, last = _closed_form(scheduler), scheduler.get_last_lr()
    # Otherwise something else has had a say in the rate.
    is_alone = formula and all(
        math.isclose(a, b, rel_tol=1e-6, abs_tol=1e-12) for a, b in zip(formula, last, strict=True)
    )
    scheduler.load_state_dict(new)
    if is_alone:
        for group, rate in zip(
            scheduler.optimizer.param_groups, _closed_form(scheduler), strict=False
        ):
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate


def _closed_form(scheduler: Any) -> list[Any]:
    """Empty for those that have none, most of which compute each rate afresh."""
    if isinstance(scheduler, SequentialLR):
        chain: Any = scheduler
        return _closed_form(chain._schedulers[bisect_right(chain._milestones, chain.last_epoch)])
    return getattr(scheduler, "_get_closed_form_lr", list)()
