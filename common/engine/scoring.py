"""Scoring during training. Rank 0 keeps the history, and all ranks act on what it says."""

import logging
from collections.abc import Callable
from contextlib import suppress

from common.distributed.activity import watched_work
from common.engine.checkpointer import Checkpointer
from common.engine.previews import unchanged
from common.engine.reporter import Reporter
from common.engine.salvage import ChangeGuard
from common.errors import Failure, Interrupted
from common.runs.scores import Evaluation, Goal
from common.state.fingerprint import Fingerprints, changed_parts
from common.step.seeds import seeded
from common.step.step import Step

_NOT_FINITE = "A score is not finite. It counts neither for the best checkpoint nor for stopping."
_SWAPPED = (
    "The weights changed after run.evaluate(best=...), and checkpoints hold those of the step's "
    "end. After run.restore(), repeat any swap such as optimizer.eval()."
)

log = logging.getLogger("anyrank")


class Scoring:
    """`score` is called between steps. A program without one may `note` scores within a step."""

    def __init__(
        self,
        score: Callable[[], Evaluation] | None,
        checkpointer: Checkpointer,
        reporter: Reporter,
        guard: ChangeGuard,
    ) -> None:
        self.score = score
        self.checkpointer = checkpointer
        self.reporter = reporter
        self.guard = guard
        self.session, self.world = reporter.session, reporter.session.world
        self.history = reporter.folder.scores
        self.reason_to_stop: str | None = None
        self._goal: Goal | None = None
        self._best: Evaluation | None = None
        self._recorded_step = 0
        self._warned: set[str] = set()
        # Of the current step: its scores, and its phases, updates and weights when it was ranked.
        self._noted: dict[str, float] = {}
        self._ranked_after: tuple[int, int] | None = None
        self._ranked_weights: Fingerprints = {}
        if not score:
            self._apply_rules()

    @property
    def has_ranked(self) -> bool:
        return self._ranked_after is not None

    def is_due(self) -> bool:
        session = self.session
        return session.progress.step > 0 and session.is_due(session.settings.scores.every)

    def evaluate(self) -> bool:
        """False if a request to stop, or a failure, came in between."""
        with self.reporter.off_the_clock():
            if not (evaluation := self.world.retry_on_peer_loss(self._evaluation)):
                return False
        self.secure_if_best()
        self.reporter.log_scores(evaluation.scores)
        if self.world.is_main:
            self.checkpointer.writer.copy_scores(self.session.progress.step)
        return True

    def note(self, step: Step, scores: dict[str, float], goal: Goal | None) -> None:
        """Takes the scores of an evaluation within a step. With a `goal`, they rank that step."""
        if goal:
            if self.has_ranked:
                raise Failure("Two evaluations of one step were given best=.", "Give it to one.")
            if not self._goal and (earlier := self._best) and earlier.ranking != goal:
                log.warning(
                    "The best checkpoint was that with %s, and is now %s.", earlier.ranking, goal
                )
            self._require_one_goal(goal)
            self._ranked_after = step.phases_begun, self.guard.updates_in_step
            self._ranked_weights = {} if _SWAPPED in self._warned else self.guard.weights()
        self._noted |= scores

    def require_ranked_last(self, step: Step) -> None:
        if self._ranked_after not in (None, (step.phases_begun, self.guard.updates_in_step)):
            raise Failure(
                "run.evaluate(best=...) was followed by an update in the same step, so its score "
                "is not that of the step's checkpoint.",
                "Call it at the end of the step.",
            )
        scored, self._ranked_weights = self._ranked_weights, {}
        if scored and changed_parts(scored, self.guard.weights()):
            self._warn_once(_SWAPPED)

    def end_step(self) -> dict[str, float]:
        """Records the scores that were noted in it, and returns them."""
        scores, has_ranked = self._noted, self.has_ranked
        self._noted, self._ranked_after = {}, None
        # An evaluation just before a break is one of the step before, which may have had its own.
        if has_ranked and self.session.progress.step > self._recorded_step and self._goal:
            self._record(Evaluation(scores=scores, ranking=self._goal, health=self._goal))
            self._apply_rules()
        return scores

    def secure_if_best(self) -> None:
        if self._best and self._best.step == self.session.progress.step:
            self.checkpointer.secure_best()

    def _evaluation(self) -> Evaluation | None:
        """A step that an earlier attempt has scored is scored again only by another method."""
        session, world, evaluation = self.session, self.world, None
        if world.takeovers:
            return None
        with suppress(Interrupted), unchanged(session.state):
            if not session.has_other_scoring_method:
                evaluation = world.on_main(lambda: self.history.at(session.progress.step))
            evaluation = evaluation or self._measure()
            self._apply_rules()
        return evaluation

    def _measure(self) -> Evaluation:
        assert self.score
        with watched_work("evaluating"), seeded(self.world.device, "evaluation"):
            return self._record(self.score())

    def _apply_rules(self) -> None:
        def judge() -> tuple[str | None, Evaluation | None]:
            best = self.history.best()
            return self.history.reason_to_stop(rules.patience, rules.stop_on_divergence), best

        rules, world = self.session.settings.scores, self.world
        self.reason_to_stop, self._best = world.retry_on_peer_loss(lambda: world.on_main(judge))

    def _require_one_goal(self, goal: Goal) -> None:
        earlier = self._goal = self._goal or goal
        if goal != earlier:
            raise Failure(
                f"The best checkpoint is chosen by {earlier}, and now also by {goal}.",
                "A run has one best checkpoint. Rank by one score; the others are still logged.",
            )

    def _record(self, evaluation: Evaluation) -> Evaluation:
        self._require_one_goal(evaluation.ranking)
        evaluation = evaluation.model_copy(update={"step": self.session.progress.step})
        self._recorded_step = self.session.progress.step
        self.reporter.writer.add_line(self.history, evaluation.model_dump(mode="json"))
        log.info("Scores at step %d: %s", evaluation.step, evaluation.describe())
        for warning in evaluation.warnings:
            self._warn_once(warning)
        if not evaluation.steers:
            self._warn_once(_NOT_FINITE)
        return evaluation

    def _warn_once(self, warning: str) -> None:
        if warning not in self._warned:
            log.warning("%s", warning)
            self._warned.add(warning)
