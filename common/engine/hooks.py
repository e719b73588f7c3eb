"""How a feature takes part in the loop."""

from common.step.context import Share
from common.step.inspector import Inspector
from common.step.step import Step


class Hook:
    """Its methods are called in this order. Every rank has the same hooks, in the same order."""

    # If set on any rank, the run saves and stops after the current step.
    reason_to_stop: str | None = None
    # If False, this rank's state is not saved after a failure.
    can_salvage = True

    def before_step(self) -> None:
        """Called before the step's data is read."""

    def on_data(self, share: Share) -> None:
        """Gets this rank's micro-batches of the step's first batch."""

    def inspector(self, step: Step, phase: str, batch: int, share: Share) -> Inspector | None:
        """What is to look at each micro-batch of one try at a phase."""
        return None

    def after_step(self, step: Step) -> bool:
        """Called before the ranks vote on the step. Returns whether it should be saved."""
        return False

    def before_report(self, is_last: bool) -> None:
        """Called once all ranks have ended the step, before its metrics are written."""

    def before_save(self) -> None:
        """Called before a checkpoint of the step is taken."""

    def wants_a_glimpse(self) -> bool:
        """After a stop's save: whether to begin the next step, for an inspector that `halts`."""
        return False

    def undo_step(self) -> None:
        """Called after a failure, before the last whole step is saved."""

    def close(self, has_failed: bool) -> None:
        """Called when the loop ends, and perhaps again later."""
