"""The check, before each save, that all ranks hold the same healthy state."""

import hashlib
import json
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.distributed.slices import local
from common.distributed.world import World
from common.errors import Failure
from common.state.digests import digest_of
from common.state.state import Captured, State
from common.state.values import special_numbers
from common.text import some_of

# The entries of a part's record that hold its values.
STATE_TREES = ("state", "rest", "extra")


def require_equal_replicas(
    state: State, world: World, captured: Captured | None = None, called: str = "Rank"
) -> None:
    if world.size == 1:
        return
    captured, own = (captured or state.capture()).without_attributes(), dict[str, str]()
    for part, record in captured.records.items():
        own |= {f"{part}.{key}": digest_of(t) for key, t in captured.tensors[part].items()}
        own |= {f"{part}.{key}": digest for key, digest in record.get("frozen", {}).items()}
        values = {key: tree for key, tree in record.items() if key not in ("frozen", "constructed")}
        own[part] = hashlib.sha256(json.dumps(values).encode()).hexdigest()
    main = world.on_main(lambda: own)

    def compare() -> None:
        names = [name for name in {**main, **own} if own.get(name) != main.get(name)]
        if names:
            raise Failure(
                f"{called} {world.rank} differs from {called.lower()} 0 in {some_of(names)}.",
                "This state was not saved. Build models after anyrank.Run(), which seeds them, and "
                "seed nothing by rank. Code that only one rank runs must change nothing, and all "
                "need one kind of hardware.",
            )

    world.together(compare)


def not_finite_in(captured: Captured, trees: tuple[str, ...] = STATE_TREES) -> set[tuple[str, str]]:
    """The name of each tensor or number that is not finite, with "NaN" or "infinite"."""
    found = set()
    for part, tensors in captured.without_attributes().tensors.items():
        for key, tensor in tensors.items():
            if tensor.is_floating_point() and tensor.element_size() > 1:
                found |= _kinds(f"{part}.{key}", _extremes(local(tensor)))
        for name, node in captured.records.get(part, {}).items():
            if name in trees:
                for path, values in special_numbers(node, tensors, part):
                    found |= _kinds(path, values)
    return found


def require_finite(captured: Captured, exempt: set[tuple[str, str]]) -> None:
    """Finite gradients can still give an update, a moment or a statistic that overflows."""
    if names := sorted({name for name, _ in not_finite_in(captured) - exempt}):
        raise Failure(
            f"{some_of(names)} {'is' if len(names) == 1 else 'are'} no longer finite, so this "
            "step was not saved.",
            "Check the data or lower the learning rate, then resume. Leave step.loss out of what "
            "you track where step.skipped is true.",
        )


def _extremes(tensor: Tensor) -> list[float]:
    return torch.stack(tensor.detach().aminmax()).tolist() if tensor.numel() else []


def _kinds(name: str, values: Any) -> set[tuple[str, str]]:
    tests = {"NaN": np.isnan, "infinite": np.isinf}
    return {(name, kind) for kind, test in tests.items() if test(values).any()}
