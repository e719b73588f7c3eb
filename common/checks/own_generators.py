"""The random generators of a program's own that the inner loop must seed."""

from collections.abc import Mapping
from typing import Any

from common.data.generators import generators_in
from common.engine.session import Session

_VARIABLES_DEPTH = 4


def generators_of(
    session: Session, variables: Mapping[str, object]
) -> tuple[dict[str, Any], dict[str, Any]]:
    """Those that each micro-batch seeds by its position, as it does the default ones, and those
    that each step seeds, since no checkpoint holds them.
    """
    state = session.state
    assert state.attributes
    held = {str(slot.address): slot.value for slot in state.attributes.slots if slot.has_generator}
    tracked = {name: part for name, part in state.parts.items() if not hasattr(part, "parameters")}
    saved = generators_in(tracked, _VARIABLES_DEPTH)
    every = generators_in({**variables, **held, **saved}, _VARIABLES_DEPTH)
    of_data = generators_in({"data": session.program.data})
    of_parts = generators_in({**state.parts, **held}, _VARIABLES_DEPTH)

    def without(generators: dict[str, Any], *others: dict[str, Any]) -> dict[str, Any]:
        known = {id(other) for of in others for other in of.values()}
        return {path: one for path, one in generators.items() if id(one) not in known}

    # With one micro-batch a step, no rank can draw otherwise than another would have.
    inner = every if session.settings.micro_batches > 1 else saved
    return without(inner, of_data), without(every, of_data, of_parts)
