"""Importing libraries that are optional, or large."""

import atexit
import gc
import importlib
import sys
from typing import Any

from common.errors import Refusal


def import_extra(module: str, extra: str, purpose: str) -> Any:
    try:
        return importlib.import_module(module)
    # A torchvision that was built for another torch raises RuntimeError.
    except (ImportError, RuntimeError) as error:
        raise Refusal(
            f"{purpose} needs {module}, which cannot be imported: {error}.",
            f"Run `pip install '.[{extra}]'` in anyrank's checkout.",
        ) from None


def import_quickly(*modules: str) -> None:
    """Without the garbage collector, which would take a quarter of a large import's time."""
    if all(module in sys.modules for module in modules):
        return
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        for module in modules:
            importlib.import_module(module)
    finally:
        # What imports make lives for good, so no later collection need look at it either.
        gc.freeze()
        # Extension modules, such as Triton's, report what is never collected as leaked.
        atexit.register(gc.unfreeze)
        if was_enabled:
            gc.enable()
