"""The likely cause of a difference that training's own checks have let through."""

import linecache
import re

from common.text import some_of

_ASKS_FOR_RANK = re.compile(
    r"\bRANK\b|LOCAL_RANK|WORLD_SIZE|PROCID|get_rank|get_world_size|world\.(rank|size|is_main)"
)


def likely_cause(source: str, *, repeats_itself: bool, after_restart: bool) -> str:
    """`source` is the file of the script or the trainer."""
    if not repeats_itself:
        return (
            "two runs on one process differ as well, so something is random without a seed: a "
            "generator made without one, the clock, the order of a set or of a folder's listing. "
            "Draw from the default generators, and sort what you list."
        )
    if after_restart:
        return (
            "some state is not saved, such as a number that sets the learning rate. Compute it "
            "from step.index; or keep it in a dict that run.track() is given, or in an attribute "
            "of the trainer. See that each state_dict() holds all that its object needs."
        )
    lines = enumerate(linecache.getlines(source), 1)
    if asking := [
        f"{source}:{n}" for n, line in lines if _ASKS_FOR_RANK.search(line.split("#")[0])
    ]:
        return (
            f"the code asks for its rank or the number of processes, at {some_of(asking)}. "
            "Seeds and shares of the data are already taken care of."
        )
    return (
        "something depends on the rank, or on what this process did before: a variable that a "
        "micro-batch changes, a Dataset that keeps state, or code that only one rank runs."
    )
