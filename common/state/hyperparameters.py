"""A resume keeps what training changed, and takes what the user has changed in the code."""

import copy
import json
from collections.abc import Iterator, Mapping
from typing import Any

from common.state.values import Tree, alike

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


def with_first_rates(now: Tree, then: Tree) -> Tree:
    """A scheduler that is built on a restored optimiser takes the last rate for its first."""
    if not alike(*(list(_found_under("base_lrs", tree)) for tree in (now, then))):
        return now
    now = copy.deepcopy(now)
    for ours, theirs in zip(*(_found_under("_last_lr", t) for t in (now, then)), strict=False):
        if all(isinstance(rate, int | float) for rate in theirs):
            ours[:] = theirs
    return now


def _found_under(key: str, tree: Tree) -> Iterator[Tree]:
    for name, inner in (_entries(tree) or {}).items():
        is_found = name == json.dumps(key) and isinstance(inner, list)
        yield from [inner] if is_found else _found_under(key, inner)
