"""What an object of the user's holds, as far as it can be found."""

import functools
import itertools
import sys
from collections import deque
from collections.abc import Iterator, Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

MOST_ITEMS = 200
MOST_OBJECTS = 20_000
_PLAIN = (str, bytes, int, float, bool, type(None), ModuleType, type)


def reachable(
    roots: Mapping[str, object], depth: int, through_code: bool = False
) -> Iterator[tuple[str, object]]:
    """Each object once, nearest first, with its path.

    `through_code` adds class attributes, and the globals and closures that functions use.
    """
    waiting = deque((path, root, depth) for path, root in roots.items())
    seen: dict[int, object] = {}
    while waiting and len(seen) < MOST_OBJECTS:
        path, value, left = waiting.popleft()
        if id(value) not in seen and not issubclass(type(value), _PLAIN):
            seen[id(value)] = value
            yield path, value
            inner = held_by(value, through_code) if left else {}
            waiting.extend((f"{path}.{name}", held, left - 1) for name, held in inner.items())


def held_by(value: object, through_code: bool) -> Mapping[Any, object]:
    # By type, since a proxy may answer anything about itself.
    if issubclass(type(value), dict):
        return dict(itertools.islice(dict.items(value), MOST_ITEMS))  # type: ignore[arg-type]
    if issubclass(type(value), list | tuple | deque):
        return dict(enumerate(itertools.islice(value, MOST_ITEMS)))  # type: ignore[call-overload]
    if type(value) is functools.partial:
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if type(value) is MethodType:
        return {"self": value.__self__, "func": value.__func__}
    if type(value) is FunctionType:
        return _used_by(value) if through_code else {}
    classes = filter(_is_not_pythons, type(value).__mro__[::-1] if through_code else ())
    held = {name: item for kind in classes for name, item in vars(kind).items()}
    return held | (vars(value) if type(value).__dictoffset__ else {})


def _used_by(function: FunctionType) -> Mapping[Any, object]:
    if not _is_not_pythons(function):
        return {}
    code, scope = function.__code__, function.__globals__
    cells = zip(code.co_freevars, function.__closure__ or (), strict=True)
    used = {name: cell.cell_contents for name, cell in cells if not repr(cell).endswith(": empty>")}
    return {**used, **{name: scope[name] for name in code.co_names if name in scope}}


def _is_not_pythons(code: type | FunctionType) -> bool:
    package = str(code.__module__).partition(".")[0]
    return package not in (*sys.stdlib_module_names, "torch", "numpy", "common")


def callers_variables() -> dict[str, object]:
    """Those of the user's code that has called anyrank."""
    variables: dict[str, object] = {}
    frame: Any = sys._getframe()
    ours = ("common.", "anyrank.adapters.", "contextlib")
    while frame.f_globals.get("__name__", "").startswith(ours) and frame.f_back:
        frame = frame.f_back
    # A wrapper such as tqdm may stand between the loop and the script.
    for _ in range(3):
        package = frame.f_globals.get("__name__", "").partition(".")[0]
        if package not in ("runpy", "anyrank", "common"):
            for name, value in (*frame.f_locals.items(), *frame.f_globals.items()):
                if not name.startswith("__"):
                    variables.setdefault(name, value)
        frame = frame.f_back or frame
    return variables
