"""Large imports without the garbage collector, which would spend a quarter of their time."""

import gc
import importlib
import sys


def import_quickly(*modules: str) -> None:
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
        if was_enabled:
            gc.enable()
