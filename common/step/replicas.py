"""The check, before each save, that all ranks hold the same healthy state."""

import hashlib
import json

from common.distributed.world import World
from common.errors import Failure
from common.step.digests import digest_of
from common.step.state import Captured, State
from common.text import some_of


def require_equal_replicas(state: State, world: World, captured: Captured | None = None) -> None:
    if world.size == 1:
        return
    captured, own = captured or state.capture(), dict[str, str]()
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
                f"Rank {world.rank} differs from rank 0 in {some_of(names)}.",
                "This state was not saved. Build models after anyrank.Run(), which seeds them, and "
                "seed nothing by rank. A forward pass must report() what it wants changed, code "
                "that only one rank runs must change nothing, and all need one kind of hardware.",
            )

    world.together(compare)


def require_finite_parameters(state: State) -> None:
    """Finite gradients can still give an update that overflows, which must never be saved."""
    for parameter, name in state.addresses.parameters.items():
        if parameter.numel() and not all(end.isfinite() for end in parameter.detach().aminmax()):
            raise Failure(f"{name} is no longer finite.", "Lower the learning rate, then resume.")
