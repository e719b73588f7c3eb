"""A resume keeps what training changed, and takes what the user has changed in the code."""

import json
from typing import Any

from common.step.values import Tree, alike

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
