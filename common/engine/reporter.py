"""What a run shows of itself while it trains: metrics, status, progress and previews."""

import logging
import time
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from common.credentials import without_credentials
from common.diagnostics.real_pictures import RealPictures
from common.distributed.activity import watched_work
from common.distributed.world import World
from common.engine.run_writer import RunWriter
from common.engine.session import Session
from common.monitoring.console import Console
from common.monitoring.trackers import TrackedRun, Trackers, tracker_classes
from common.pacing import TIME_PARTS, duration
from common.runs.outcome import Outcome
from common.step.seeds import seeded

_STATUS_SECONDS = 1.0
_LINE_SECONDS = 15.0

log = logging.getLogger("anyrank")


class Reporter:
    """Every rank keeps the same means and lines, but only rank 0 writes anything."""

    def __init__(self, session: Session, world: World, writer: RunWriter, console: Console) -> None:
        self.session = session
        self.progress = session.progress
        self.world = world
        self.writer = writer
        self.folder = writer.folder
        self.console = console
        self.trackers = self._start_trackers() if world.is_main and not writer.is_idle else None
        self._step_ends = deque([time.monotonic()], maxlen=200)
        self._steps_taken = 0
        self._last_status = self._last_line = float("-inf")
        self._latest: dict[str, float] = {}
        self.real = RealPictures(self.folder.real_pictures if world.is_main else None)

    def after_step(self, finished: bool, saved_step: int | None, scores_follow: bool) -> None:
        """Where scores follow, the step's line waits for them: no step has two lines."""
        self._time_step()
        due = self.session.schedule.is_due(self.session.settings.log_every, self.progress)
        if (finished or due) and not scores_follow:
            self._latest = self.progress.take_means()
            self._write_metrics({})
        if self.world.is_main:
            self._show_progress(finished, saved_step)
            self.real.save_if_complete()

    def log_scores(self, scores: dict[str, float]) -> None:
        self._latest = self.progress.take_means()
        if not (self._steps_taken == 0 and self.world.is_main and self._has_line()):
            self._write_metrics(scores)

    def log_timing(self, line: dict[str, Any] | None) -> None:
        if line:
            self.writer.add_line(self.folder.timing, {"step": self.progress.step, **line})
            slow = {"slow_rank": line["slow"] and line["slow"]["text"]} if "slow" in line else {}
            self.writer.update_status(
                step_seconds={part: line[part] for part in TIME_PARTS}, **slow
            )

    @contextmanager
    def off_the_clock(self) -> Iterator[None]:
        """What happens meanwhile does not count against the speed of training."""
        began = time.monotonic()
        yield
        pause = time.monotonic() - began
        self._step_ends = deque((end + pause for end in self._step_ends), self._step_ends.maxlen)

    def preview(self, finished: bool) -> None:
        step = self.progress.step
        with (
            watched_work("making a preview"),
            torch.no_grad(),
            seeded(self.world.device, self.session.settings.seed, "preview"),
        ):
            path = self.session.trainer.preview(self.folder.samples / f"step-{step:08d}")
        if path and self.trackers:
            self.trackers.tell("add_preview", step, path)
        if path:
            log.log(logging.INFO if finished else logging.DEBUG, "Preview: %s", path)

    def close(self, outcome: Outcome, omissions: Sequence[str] = ()) -> None:
        self.console.hide_progress()
        self.real.save()
        self.folder.metrics.flush()
        self.folder.scores.flush()
        step = self.progress.step
        self.writer.update_status(
            state=outcome.state,
            reason=outcome.reason,
            step=step,
            saved_step=step,
            omissions=list(omissions),
        )
        if self.trackers:
            self.trackers.tell("close")

    @property
    def _seconds_per_step(self) -> float:
        return (self._step_ends[-1] - self._step_ends[0]) / (len(self._step_ends) - 1)

    @property
    def _rate(self) -> float:
        return round(self.session.schedule.samples_per_step / self._seconds_per_step, 2)

    def _start_trackers(self) -> Trackers:
        settings, folder = self.session.settings, self.folder
        values = without_credentials(settings.model_dump(mode="json"))
        run = TrackedRun(
            folder.identity(), self.session.trainer.name, folder.path, values, self.progress.step
        )
        return Trackers(tracker_classes(self.session.engine), run)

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
        total = self.session.schedule.total_steps(self.progress)
        left = (total - step) * self._seconds_per_step
        pace = f"{self._rate:,.1f} {self.session.trainer.data.unit}/s, {duration(left)} left"
        if self.session.trainer.shows_kimg:
            pace = f"{self.progress.samples / 1000:,.1f} kimg, {pace}"
        self.console.show_progress(step, total, pace)
        if now - self._last_status >= _STATUS_SECONDS:
            self._last_status = now
            self.writer.update_status(
                step=step,
                saved_step=saved_step,
                samples_per_second=self._rate,
                seconds_left=round(left, 1),
            )
        if finished or now - self._last_line >= _LINE_SECONDS:
            self._last_line = now
            losses = "".join(f", {name} {value:.3g}" for name, value in self._latest.items())
            level = logging.DEBUG if self.console.is_terminal else logging.INFO
            log.log(level, "step %d/%d: %s%s", step, total, pace, losses)
