"""Between a trainer's class and the name of the module that runs it."""

import importlib.util
import inspect
import os
import pkgutil
import sys
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from common.errors import Refusal

if TYPE_CHECKING:
    from common.training.trainer import AnyTrainer

is_looking = False
# Noted on a module, so that a second look finds the same trainer.
_PASSED_TO_MAIN = "_anyrank_main"


class Found(BaseException):
    """What `main` raises, instead of training, in a module that is only being looked into."""


def module_of(trainer: type) -> str:
    name, program = trainer.__module__, sys.modules["__main__"]
    if name == "__main__":
        file = getattr(program, "__file__", name)
        name = program.__spec__.name if program.__spec__ else Path(file).stem
    return name.removesuffix(".trainer").removesuffix(".__main__")


def trainer_in(name: str, called: str | None = None) -> "type[AnyTrainer]":
    """Among several trainers, it is the one that is `called` so, or else the most derived."""
    classes, module_name = trainers_in(name), name.partition(":")[0]
    classes = [one for one in classes if getattr(one, "name", "") == called] or classes
    last = [one for one in classes if not any(one in other.__mro__[1:] for other in classes)]
    if len(last) != 1:
        raise Refusal(
            f"{name} has {'several trainers' if last else 'no trainer'}.",
            f"Name one subclass of Trainer, with open_data and step, as {module_name}:Class.",
        )
    return last[0]


def trainers_in(name: str) -> "list[type[AnyTrainer]]":
    """`name` is module:Class, or what `python -m` takes. As there, the current folder counts."""
    from common.training.trainer import Trainer

    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
    module_name, _, class_name = name.partition(":")
    module, passed_to_main = _load(module_name, as_program=not class_name)
    if passed_to_main and not class_name:
        is_path = isinstance(passed_to_main, str)
        return [pkgutil.resolve_name(passed_to_main) if is_path else passed_to_main]  # type: ignore[arg-type, list-item]
    return [
        found
        for key, found in vars(module).items()
        if inspect.isclass(found) and issubclass(found, Trainer) and not inspect.isabstract(found)
        if class_name in ("", key)
    ]


def _load(name: str, as_program: bool) -> tuple[ModuleType, object]:
    global is_looking
    try:
        spec = importlib.util.find_spec(name)
        if spec and as_program and spec.submodule_search_locations is not None:
            spec = importlib.util.find_spec(f"{name}.__main__") or spec
    except (ModuleNotFoundError, ValueError):
        spec = None
    if not (spec and spec.loader and spec.origin):
        raise Refusal(
            f"There is no module '{name}'.", "Work from its folder, and leave out the .py."
        )
    if spec.name in sys.modules and not spec.name.endswith(".__main__"):
        return sys.modules[spec.name], getattr(sys.modules[spec.name], _PASSED_TO_MAIN, None)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    is_looking = True
    try:
        spec.loader.exec_module(module)
    except Found as found:
        setattr(module, _PASSED_TO_MAIN, found.args[0])
        return module, found.args[0]
    finally:
        is_looking = False
    return module, None
