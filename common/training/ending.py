"""What an attempt does and says when ranks fail."""

import faulthandler
import logging
import os
from contextlib import suppress
from typing import TextIO

from common.distributed.notes import Incident
from common.distributed.signals import stop_request
from common.errors import ExplainedError, Failure
from common.identity import ProcessId
from common.monitoring.console import Console
from common.runs.outcome import Outcome
from common.runs.replay import REPLAY_VARIABLE
from common.training.loop import Loop
from common.training.run_writer import RunWriter

log = logging.getLogger("anyrank")


class Ending:
    """The Responder of a Takeover."""

    def __init__(self, writer: RunWriter, console: Console) -> None:
        self.writer = writer
        self.console = console
        self.loop: Loop | None = None
        self.log_file: TextIO | None = None

    def on_alarm(self) -> None:
        self.console.hide_progress()
        if self.log_file:
            with suppress(OSError, ValueError):
                print("Stacks at the failure:", file=self.log_file, flush=True)
                faulthandler.dump_traceback(self.log_file)

    def whole_step(self) -> int | None:
        # After a failed kernel, even looking at the state raises.
        with suppress(RuntimeError):
            return self.loop.unsaved_whole_step() if self.loop else None
        return None

    def lead(self, maybe_alive: list[ProcessId]) -> None:
        if not self.writer.succeed(maybe_alive):
            raise Failure("These ranks are cut off from others, which hold the run folder.", "")

    def end(self, incident: Incident, maybe_alive: list[ProcessId]) -> None:
        loop = self.loop
        if loop and self.writer.succeed(maybe_alive):
            try:
                loop.salvage(saves=self.whole_step() is not None)
                self.writer.publish()
            except (ExplainedError, RuntimeError) as error:
                log.warning("The last whole step could not be saved: %s", error)
        self.announce(incident)

    def announce(
        self, incident: Incident, taken_over: bool = False, finished: bool = False
    ) -> None:
        folder, loop = self.writer.folder, self.loop
        saved = max(folder.checkpoints.steps(), default=None)
        # What a sharded model cannot do shows only in its first passes.
        is_refused = (
            incident.is_refusal
            and loop
            and loop.session.sharded
            and loop.progress.step == loop.first_step
        )
        lines = [
            f"{'Refused' if is_refused else 'Failed'}: {incident.headline}",
            incident.details.rstrip(),
        ]
        lines += [f"The other ranks finished step {saved} and saved it."] * taken_over
        if loop and loop.session.sharded and not taken_over and loop.progress.step != (saved or 0):
            lines.append(
                "No whole group of ranks could save the sharded model, "
                "so the run falls back on its last save."
            )
        resumes = f"{self.writer.same_command} resumes from step {saved}."
        has_culprit = bool(loop and loop.spot_checks.has_found_a_culprit)
        if REPLAY_VARIABLE not in os.environ and not has_culprit:
            lines.append(resumes if saved else "Nothing was saved.")
        self.console.shout("\n".join(filter(None, lines)))
        step = loop.progress.step if loop else None
        if loop and not self.writer.holds_lease:
            return  # Whoever does says how the run stands.
        if loop:
            is_finished = finished and not has_culprit
            ended = {} if is_finished else {"state": "failed", "reason": incident.headline}
            with suppress(Failure):  # The bucket has gone to another writer.
                loop.spot_checks.write_status()
                self.writer.update_status(
                    step=step, saved_step=saved, last_error=incident.headline, **ended
                )
        # Without progress, a fault that looks transient could restart a job for ever.
        advanced = bool(loop and saved and saved > loop.first_step)
        # Only torchrun signals the survivors of a death. From Slurm it means that time is up.
        warned = stop_request.is_signalled and self.writer.world.placement.launcher == "srun"
        outcome = Outcome(
            state="refused"
            if is_refused
            else "stopped"
            if warned and incident.transient
            else "failed",
            reason=incident.headline,
            step=step,
            run_dir=folder.name,
            retry=incident.transient and (advanced or warned or has_culprit),
        )
        outcome.publish()
        if is_refused:
            outcome.forbid_restart_if_final()

    def leave(self) -> None:
        if self.loop:
            self.loop.abandon()
        self.writer.release()
