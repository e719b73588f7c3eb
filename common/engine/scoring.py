"""Scoring during training. Rank 0 keeps the history, and all ranks act on what it says."""

import logging

from common.distributed.activity import watched_work
from common.distributed.world import World
from common.engine.run_writer import RunWriter
from common.engine.session import Session
from common.errors import Failure
from common.runs.scores import Evaluation, Goal
from common.settings.run import ScoreSettings
from common.step.seeds import seeded

_NOT_FINITE = "A score is not finite. It counts neither for the best checkpoint nor for stopping."

log = logging.getLogger("anyrank")


class Scoring:
    def __init__(self, session: Session, world: World, writer: RunWriter) -> None:
        self.session = session
        self.world = world
        self.writer = writer
        self.history = writer.folder.scores
        self.reason_to_stop: str | None = None
        rules = {f"scores.{name}" for name in ScoreSettings.model_fields}
        self._method_changed = any(
            key.startswith("scores.") for key in session.changes.keys() - rules
        )
        self._warned: set[str] = set()
        self._ranking: Goal | None = None
        self.best_step: int | None = None

    def is_due(self) -> bool:
        progress, every = self.session.progress, self.session.settings.scores.every
        return progress.step > 0 and self.session.schedule.is_due(every, progress)

    def evaluate(self) -> Evaluation:
        """A step that an earlier attempt has scored is scored again only by another method."""
        step = self.session.progress.step
        recorded = (
            None if self._method_changed else self.world.on_main(lambda: self.history.at(step))
        )
        evaluation = recorded or self._measure()
        self.apply_rules()
        return evaluation

    def _measure(self) -> Evaluation:
        assert self.session.score
        with watched_work("evaluating"), seeded(self.world.device, "evaluation"):
            return self.record(self.session.score())

    def apply_rules(self) -> None:
        def judge() -> tuple[str | None, int | None]:
            best = next((evaluation.step for evaluation in self.history.ranked()), None)
            return self.history.reason_to_stop(rules.patience, rules.stop_on_divergence), best

        rules = self.session.settings.scores
        self.reason_to_stop, self.best_step = self.world.retry_on_peer_loss(
            lambda: self.world.on_main(judge)
        )

    def require_one_ranking(self, ranking: Goal) -> None:
        earlier = self._ranking = self._ranking or ranking
        if ranking != earlier:
            raise Failure(
                f"The best checkpoint is chosen by {earlier}, and now also by {ranking}.",
                "A run has one best checkpoint. Rank by one score; the others are still logged.",
            )

    def record(self, evaluation: Evaluation) -> Evaluation:
        self.require_one_ranking(evaluation.ranking)
        step = self.session.progress.step
        evaluation = evaluation.model_copy(update={"step": step})
        self.writer.add_line(self.history, evaluation.model_dump(mode="json"))
        log.info("Scores at step %d: %s", step, evaluation.describe())
        for warning in (*evaluation.warnings, *[_NOT_FINITE] * (not evaluation.steers)):
            if warning not in self._warned:
                log.warning("%s", warning)
                self._warned.add(warning)
        return evaluation
