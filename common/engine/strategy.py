"""How the ranks hold the state between them."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from common.engine.checkpointer import Checkpointer
from common.engine.hooks import Hook
from common.engine.run_writer import RunWriter
from common.engine.session import Session
from common.step.phase import Phase


class Strategy(Hook):
    """By default the state is replicated: each rank holds all of it, and can save it alone."""

    new_phase: Callable[..., Phase] = Phase
    # Whether the gradient sum may begin while the last backward pass is running.
    allows_overlap = True
    # Whether some of what a model cannot do shows only in its first step.
    refuses_in_first_step = False

    def checkpointer(self, session: Session, writer: RunWriter) -> Checkpointer:
        return Checkpointer(session, writer)

    def previewing(self) -> AbstractContextManager[object]:
        """Goes round side work that only some ranks may do."""
        return nullcontext()

    def describe(self) -> dict[str, str]:
        """Further opening lines, by topic."""
        return {}
