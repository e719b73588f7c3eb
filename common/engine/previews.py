"""Side work such as sampling, which must not affect training."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from common.distributed.activity import watched_work
from common.engine.reporter import Reporter
from common.engine.salvage import ChangeGuard
from common.engine.strategy import Strategy
from common.errors import PeerLost
from common.state.state import State
from common.step.seeds import seeded
from common.step.stock_layers import StockLayers

_FAILED = "A preview failed"

log = logging.getLogger("anyrank")


@contextmanager
def aside(state: State, *position: int | str) -> Iterator[None]:
    """Leaves generators, buffers and modes as they were. `position` seeds what is drawn."""
    with (
        watched_work("making a preview or evaluating"),
        torch.no_grad(),
        seeded(state.device, *position),
        unchanged(state),
    ):
        yield


@contextmanager
def unchanged(state: State) -> Iterator[None]:
    attributes = state.attributes if state.is_training else None
    with (
        StockLayers(state.names.modules.values()).unchanged(),
        attributes.unchanged() if attributes else nullcontext(),
    ):
        yield


class Previews:
    def __init__(self, strategy: Strategy, reporter: Reporter, guard: ChangeGuard) -> None:
        self.session = reporter.session
        self.strategy = strategy
        self.reporter = reporter
        self.guard = guard

    def make_if_due(self, is_last: bool) -> None:
        session, preview = self.session, self.session.program.preview
        is_due = is_last or session.is_due(session.settings.preview_every)
        if is_due and preview and session.world.is_main:
            stem = self.reporter.folder.samples / f"step-{session.progress.step:08d}"
            with self.outliving_errors(), aside(session.state, session.settings.seed, "preview"):
                if path := preview(stem):
                    self.reporter.log_preview(path, is_last)

    @contextmanager
    def outliving_errors(self) -> Iterator[None]:
        """If the work fails and leaves the weights as they were, training goes on."""
        with self.reporter.timing.spent_on("other"), self.guard.comparing():
            try:
                with self.strategy.previewing():
                    yield
            except Exception as error:
                if isinstance(error, PeerLost) or not self.guard.has_same_weights():
                    raise
                self._warn_of(error)

    def _warn_of(self, error: Exception) -> None:
        session = self.session
        log.debug("The preview's error:", exc_info=error)
        if isinstance(error, OSError):
            log.warning("Could not write the preview of step %d: %s.", session.progress.step, error)
        elif not any(sentence.startswith(_FAILED) for sentence in session.omissions):
            summary = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            session.note_omissions(f"{_FAILED}, and training goes on (see logs/): {summary}")
