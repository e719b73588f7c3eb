"""A `Run` in a notebook or at a prompt, where the process outlives any stop or failure."""

import sys

from common.errors import ExitStatus, Refusal
from common.state.fingerprint import changed_parts
from common.training.tracking import Tracking


class RunEnded(Exception):
    """Ends a cell whose run has failed or was refused. The reason has been printed."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


def is_interactive() -> bool:
    ipython = sys.modules.get("IPython")
    return bool(hasattr(sys, "ps1") or sys.flags.interactive or (ipython and ipython.get_ipython()))


def ending_for(status: int) -> BaseException:
    if status == ExitStatus.STOPPED:
        return KeyboardInterrupt("Run the loop again to go on.")
    return RunEnded("The run has ended, for the reason above. Mend that, and run the cell again.")


class Carried:
    """What is tracked, from one attempt of a `Run` to its next."""

    def __init__(self, tracking: Tracking) -> None:
        self.tracking = tracking
        self._at_first = None if tracking.start.checkpoint else tracking.fingerprints()
        # The step whose whole state the objects have held since the attempt ended.
        self.step: int | None = None

    def into(self, new: Tracking) -> None:
        """The objects stay as they are where that is right, with whatever the user has changed."""
        state, checkpoint = self.tracking.state, new.start.checkpoint
        if not checkpoint and changed_parts(self._at_first or {}, self.tracking.fingerprints()):
            raise Refusal(
                "The loop has changed the model, and ended before any step was saved.",
                "Run the cells that build the model again.",
            )
        new.adopt(state, restores=bool(checkpoint and checkpoint.manifest.step != self.step))
