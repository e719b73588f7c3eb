"""A schedule that a resume has changed goes on as if it had been that way from the start.

Many schedulers compute each rate from the last, and some hide their length in a function. So the
old schedule and the new are both run again from their first step.
"""

import copy
import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler, ReduceLROnPlateau

from common.state.hyperparameters import Changes, merged
from common.state.parts import HelperPart, OptimizerPart, Part
from common.state.values import Tree, alike, decode
from common.torch_internals import steps_taken_by


def follow_new_schedules(parts: Sequence[Part], has_new_length: bool, changes: Changes) -> None:
    """Call this once the optimisers and their schedulers have been restored."""
    for optimizer in (part for part in parts if isinstance(part, OptimizerPart)):
        helpers = (part for part in parts if isinstance(part, HelperPart) and part.stored)
        schedules = [
            _Schedule(part, scheduler)
            for part in helpers
            for scheduler in part.schedulers
            if scheduler.optimizer is optimizer.held
            and not isinstance(scheduler, ReduceLROnPlateau)
        ]
        if schedules and (has_new_length or any(schedule.is_changed for schedule in schedules)):
            groups = optimizer.held.param_groups
            restored = [
                {k: copy.deepcopy(v) for k, v in g.items() if k != "params"} for g in groups
            ]
            is_followed = False
            # A scheduler of the user's may need arguments, and one cycle may be over.
            with suppress(Exception), warnings.catch_warnings():
                warnings.simplefilter("ignore")
                is_followed = _follow(optimizer, schedules, changes)
            if not is_followed:
                for schedule in schedules:
                    schedule.part.load(schedule.restored, {})
                for group, values in zip(groups, restored, strict=True):
                    group.update(values)


class _Schedule:
    """One scheduler, and the part that is it or holds it."""

    def __init__(self, part: HelperPart, scheduler: LRScheduler) -> None:
        assert part.stored
        self.part, self.scheduler, (self.tensors, self.record) = part, scheduler, part.stored
        self.is_changed = not alike(self.record["constructed"], part.constructed)
        self.steps = steps_taken_by(scheduler)
        self.last_rates = list(map(float, scheduler.get_last_lr()))
        self.restored = decode(*self.now(), part.device)

    def now(self) -> tuple[Tree, dict[str, Tensor]]:
        tensors, record = self.part.capture()
        return record["state"], {key: tensor.clone() for key, tensor in tensors.items()}

    def begin(self, is_old: bool) -> None:
        part = self.part
        first = part.constructed
        first = _with_tensors(self.record["constructed"], first) if is_old else first
        part.load(decode(first, part.constructed_tensors, part.device), {})


def _follow(optimizer: OptimizerPart, schedules: list[_Schedule], changes: Changes) -> bool:
    """False if the rates stay as they are."""
    groups, last = optimizer.held.param_groups, schedules[-1]
    restored = [float(group["lr"]) for group in groups]
    # A rate that is a tensor is run again from its new base, to which it has been scaled.
    pairs = zip(optimizer.stored_rates, restored, strict=True)
    stored = [now if isinstance(then, Tensor) else then for then, now in pairs]
    old = _run_again(groups, schedules, is_old=True)
    old_states = [schedule.now()[0] for schedule in schedules]
    disturbed = _run_again(groups, schedules, is_disturbed=True)
    new, rates = _run_again(groups, schedules), []
    for number, rate in enumerate(new):
        # Something else may have had a say in the rate, and keeps it.
        is_computed_afresh = rate == disturbed[number] and not last.is_changed
        expected = last.last_rates[number] if is_computed_afresh else old[number]
        is_alone = math.isclose(stored[number], expected, abs_tol=1e-15) or abs(expected) < 1e-15
        rates.append(rate if is_alone else rate * stored[number] / expected)
    if not any(s.is_changed for s in schedules) and all(map(math.isclose, rates, restored)):
        return False
    new_states = [schedule.now() for schedule in schedules]
    for schedule, old_state, (new_state, tensors) in zip(
        schedules, old_states, new_states, strict=True
    ):
        state = merged(schedule.record["state"], old_state, new_state, "", {})
        schedule.part.load(decode(state, {**schedule.tensors, **tensors}, last.part.device), {})
        schedule.scheduler.get_last_lr()[:] = rates
    _set_rates(groups, rates)
    for number, (then, now) in enumerate(zip(restored, rates, strict=True)):
        changes.setdefault(f"{optimizer.name}.param_groups.{number}.lr", (then, now))
    return True


def _run_again(
    groups: list[dict[str, Any]],
    schedules: list[_Schedule],
    is_old: bool = False,
    is_disturbed: bool = False,
) -> list[float]:
    """Returns the last rates. If it `is_disturbed`, the last step is given others to start from."""
    for schedule in schedules:
        schedule.begin(is_old)
    _set_rates(groups, schedules[-1].scheduler.get_last_lr())
    counts = [(s.scheduler, s.steps - steps_taken_by(s.scheduler)) for s in schedules]
    most = max(count for _, count in counts)
    for turn in range(most):
        if is_disturbed and turn == most - 1:
            _set_rates(groups, [float(group["lr"]) + 1 for group in groups])
        for scheduler, count in counts:
            if (turn + 1) * count // most > turn * count // most:
                scheduler.step()
    return [float(group["lr"]) for group in groups]


def _set_rates(groups: list[dict[str, Any]], rates: Sequence[float | Tensor]) -> None:
    for group, rate in zip(groups, map(float, rates), strict=True):
        group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate


def _with_tensors(tree: Tree, donor: Tree) -> Tree:
    """A checkpoint keeps what was constructed without its tensors."""
    if isinstance(tree, list) and isinstance(donor, list):
        return [*map(_with_tensors, tree, donor), *tree[len(donor) :]]
    if not (isinstance(tree, dict) and isinstance(donor, dict)):
        return tree
    return donor if "key" in tree else {k: _with_tensors(v, donor.get(k)) for k, v in tree.items()}
