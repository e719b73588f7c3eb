"""A resume keeps what training changed, and takes what the user has changed in the code."""

import json
import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from common.state.values import Tree, alike
from common.torch_internals import closed_form_rates

# Each changed path, with its old and its new value.
Changes = dict[str, tuple[object, object]]


def merged(stored: Tree, then: Tree, now: Tree, path: str, changes: Changes) -> Tree:
    """`stored`, but `now` wherever that differs from what the last attempt constructed, `then`."""
    if alike(then, now):
        return stored
    of_stored, of_then, of_now = map(_entries, (stored, then, now))
    if of_stored is None or of_then is None or of_now is None or type(stored) is not type(now):
        changes[path] = (_shown(then), _shown(now))
        return now
    entries = {}
    for name, value in (of_now | of_stored).items():
        inner = f"{path}.{json.loads(name)}"
        if name in of_then and name in of_now and name in of_stored:
            entries[name] = merged(value, of_then[name], of_now[name], inner, changes)
        elif name in of_then and name not in of_now:
            changes[inner] = (_shown(of_then[name]), None)
        elif name not in of_then:
            entries[name] = value
            if name not in of_stored:
                changes[inner] = (None, _shown(value))
    if isinstance(stored, list):
        return list(entries.values())
    return stored | {"pairs": [[json.loads(name), value] for name, value in entries.items()]}


def _entries(tree: Tree) -> dict[str, Tree] | None:
    """Of a list or a dictionary. A tuple, such as Adam's betas, is one value."""
    if isinstance(tree, list):
        return {str(position): item for position, item in enumerate(tree)}
    if isinstance(tree, dict) and tree["type"] in ("dict", "OrderedDict", "defaultdict"):
        return {json.dumps(key): value for key, value in tree["pairs"]}
    return None


def _shown(tree: Tree) -> Any:
    if isinstance(tree, list):
        return list(map(_shown, tree))
    if not isinstance(tree, dict):
        return tree
    inner = (tree[name] for name in ("items", "pairs", "text", "rate") if tree.get(name))
    return _shown(next(inner, tree["type"]))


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
    formula, last = closed_form_rates(scheduler), scheduler.get_last_lr()
    # Otherwise something else has had a say in the rate.
    is_alone = formula and all(
        math.isclose(a, b, rel_tol=1e-6, abs_tol=1e-12) for a, b in zip(formula, last, strict=True)
    )
    scheduler.load_state_dict(new)
    if is_alone:
        for group, rate in zip(
            scheduler.optimizer.param_groups, closed_form_rates(scheduler), strict=False
        ):
            group["lr"] = group["lr"].fill_(rate) if isinstance(group["lr"], Tensor) else rate
