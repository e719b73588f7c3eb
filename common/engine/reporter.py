"""What a run shows of itself while it trains: metrics, status, progress and its last words."""

import logging
import shlex
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from common.credentials import without_credentials
from common.distributed import activity
from common.engine.run_writer import RunWriter
from common.engine.session import Session
from common.monitoring.console import Console
from common.monitoring.timing import Timing
from common.monitoring.trackers import TrackedRun, Trackers, tracker_classes
from common.pacing import TIME_PARTS, duration
from common.runs.outcome import Outcome
from common.settings.run import OPEN_LENGTH, is_among

_STATUS_SECONDS = 1.0
_LINE_SECONDS = 15.0

log = logging.getLogger("anyrank")


class Reporter:
    """Every rank keeps the same means and lines, but only rank 0 writes anything."""

    def __init__(self, session: Session, writer: RunWriter, console: Console) -> None:
        self.session, self.world, self.progress = session, session.world, session.progress
        self.writer, self.folder = writer, writer.folder
        self.console = console
        self.timing = Timing(self.world, len(session.loader.share))
        is_tracked = self.world.is_main and not writer.is_idle
        self.trackers = self._start_trackers() if is_tracked else None
        self._step_ends = deque([time.monotonic()], maxlen=200)
        self._steps_taken = 0
        self._last_status = self._last_line = float("-inf")
        self._latest: dict[str, float] = {}
        self._is_closed = False

    def before_step(self) -> None:
        step = activity.current.step = self.progress.step + 1
        activity.current.warming_up = self.progress.step == self.session.first_step
        if is_among(step, self.session.settings.skip_steps):
            log.info("Leaving out the data of step %d.", step)

    def after_step(
        self,
        is_taken: bool,
        is_last: bool,
        saved_step: int | None,
        scores: dict[str, float],
        scores_follow: bool,
    ) -> None:
        """Where scores follow, the step's line waits for them: no step has two lines."""
        session = self.session
        while session.events:
            self.writer.add_line(self.folder.spikes, session.events.pop(0))
        if not is_taken:
            if self.progress.logged:
                self.log_scores(scores)
            return
        self._time_step()
        if scores:
            self.log_scores(scores)
        elif (is_last or session.is_due(session.settings.log_every)) and not scores_follow:
            self.log_scores({})
        if self.world.is_main:
            self._show_progress(is_last, saved_step)

    def log_scores(self, scores: dict[str, float]) -> None:
        self._latest = self.progress.take_means()
        if not (self._steps_taken == 0 and self.world.is_main and self._has_line()):
            self._write_metrics(scores)

    def log_timing_if_due(self, is_ending: bool) -> None:
        has_metrics = self.session.is_due(self.session.settings.log_every)
        if (is_ending or self.timing.is_due(has_metrics)) and (line := self.timing.take_line()):
            self.writer.add_line(self.folder.timing, {"step": self.progress.step, **line})
            slow = {"slow_rank": line["slow"] and line["slow"]["text"]} if "slow" in line else {}
            self.writer.update_status(
                step_seconds={part: line[part] for part in TIME_PARTS}, **slow
            )

    def log_preview(self, path: Path, is_last: bool) -> None:
        if self.trackers:
            self.trackers.tell("add_preview", self.progress.step, path)
        log.log(logging.INFO if is_last else logging.DEBUG, "Preview: %s", path)

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """What happens meanwhile does not count against the speed of training."""
        began = time.monotonic()
        with self.timing.spent_on("other"):
            yield
        pause = time.monotonic() - began
        self._step_ends = deque((end + pause for end in self._step_ends), self._step_ends.maxlen)

    def close(self, outcome: Outcome, is_ended_by_a_rule: bool) -> None:
        """On rank 0, once the last step is saved."""
        self.writer.flush()
        # After a takeover, the attempt says what happened.
        if self._is_closed or (self.world.takeovers and outcome.state != "finished"):
            return
        self._is_closed, step = True, self.progress.step
        self.console.hide_progress()
        self.folder.metrics.flush()
        self.folder.scores.flush()
        ending = outcome.model_dump(include={"state", "reason", "step"})
        notes = {"omissions": [*self.session.omissions], "advice": [*self.session.advice]}
        self.writer.update_status(**ending, **notes, saved_step=step)
        if self.trackers:
            self.trackers.tell("close")
        if healthy := [t.diverged_after for t in self.progress.trends.values() if t.is_diverged]:
            log.warning(
                "The loss has diverged. Go back with --checkpoint to one from step %d or before, "
                "and lower the learning rate.",
                min(filter(None, healthy)),
            )
        if outcome.state == "stopped":
            advice = f"{self.writer.same_command} continues."
            log.info("Stopped and saved at step %d (%s). %s", step, outcome.reason, advice)
            return
        verb = "Already finished" if step == self.session.first_step else "Finished"
        why = f" ({outcome.reason})" if outcome.reason else ""
        onward = "relax that rule in `scores`" if is_ended_by_a_rule else "raise --steps"
        onward = "make the script's run longer" if self.session.program.adapted else onward
        advice = f"Next: `anyrank {self._next_command()}`, or {onward} to go on."
        log.info("%s at step %d%s. %s", verb, step, why, advice)

    def _next_command(self) -> str:
        folder, flags = shlex.quote(self.folder.name), self.session.program.flags_to_sample
        best = " --checkpoint best" if self.folder.checkpoints.best_steps() else ""
        return f"report {folder}" if flags is None else f"sample {folder}{best}{flags}"

    @property
    def _seconds_per_step(self) -> float:
        return (self._step_ends[-1] - self._step_ends[0]) / (len(self._step_ends) - 1)

    @property
    def _rate(self) -> float:
        return round(self.session.schedule.samples_per_step / self._seconds_per_step, 2)

    def _start_trackers(self) -> Trackers:
        settings, folder = self.session.program.settings, self.folder
        values = without_credentials(settings.model_dump(mode="json"))
        run = TrackedRun(
            folder.identity(), self.session.program.name, folder.path, values, self.progress.step
        )
        return Trackers(tracker_classes(self.session.settings), run)

    def _time_step(self) -> None:
        self._step_ends.append(time.monotonic())
        self._steps_taken += 1
        if self._steps_taken == 2:
            self._step_ends.popleft()  # The first step includes warming up.

    def _has_line(self) -> bool:
        return any(line.get("step") == self.progress.step for line in self.folder.metrics.last(3))

    def _write_metrics(self, scores: dict[str, float]) -> None:
        progress = self.progress
        values = {
            "kimg": progress.samples / 1000,
            **self._latest,
            **scores,
            "skipped_updates": progress.skipped_updates,
        }
        if self._steps_taken:
            values["samples_per_second"] = self._rate
        if self.session.settings.precision == "fp16":
            values["loss_scale"] = progress.loss_scale.value
        if "step" in values:
            values["logged step"] = values.pop("step")
        self.writer.add_line(self.folder.metrics, {"step": progress.step, **values})
        if self.trackers:
            self.trackers.tell("add_metrics", progress.step, values)

    def _show_progress(self, finished: bool, saved_step: int | None) -> None:
        now, step = time.monotonic(), self.progress.step
        if now - self._last_status < _STATUS_SECONDS and not finished:
            return
        total = self.session.schedule.total_steps(self.progress) % OPEN_LENGTH or None
        left = total and round((total - step) * self._seconds_per_step, 1)
        pace = f"{self._rate:,.1f} {self.session.program.data.unit}/s"
        pace += "" if left is None else f", {duration(left)} left"
        if self.session.program.shows_kimg:
            pace = f"{self.progress.samples / 1000:,.1f} kimg, {pace}"
        self.console.show_progress(step, total, pace)
        self._last_status, status = now, {"samples_per_second": self._rate, "seconds_left": left}
        self.writer.update_status(step=step, saved_step=saved_step, **status)
        if finished or now - self._last_line >= _LINE_SECONDS:
            self._last_line = now
            losses = "".join(f", {name} {value:.3g}" for name, value in self._latest.items())
            level = logging.DEBUG if self.console.is_terminal else logging.INFO
            log.log(level, "step %d/%s: %s%s", step, total or "?", pace, losses)
