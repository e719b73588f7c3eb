"""Libraries that only some users need."""

import importlib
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
