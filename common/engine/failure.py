"""What an attempt does and says when ranks fail."""

import faulthandler
import logging
from contextlib import suppress
from typing import TextIO

from common.distributed.rounds import Incident
from common.distributed.signals import stop_request
from common.engine.features import Features
from common.engine.loop import Loop
from common.engine.run_writer import RunWriter
from common.errors import ExplainedError, Failure
from common.identity import ProcessId
from common.monitoring.console import Console
from common.runs.outcome import Outcome

log = logging.getLogger("anyrank")


class FailureHandler:
    """Acts on what a Takeover decides. `loop` is None until training begins."""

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
        if not ((loop := self.loop) and all(hook.can_salvage for hook in loop.hooks)):
            return None
        progress = loop.session.progress
        if progress.step == loop.checkpointer.last_step or progress.skips_in_a_row:
            return None
        # Looking at the state takes memory, of which there may be none.
        with suppress(RuntimeError):
            return progress.step if loop.guard.holds_a_whole_step() else None
        return None

    def lead(self, maybe_alive: list[ProcessId]) -> None:
        if not self.writer.succeed(maybe_alive):
            raise Failure("These ranks are cut off from others, which hold the run folder.", "")

    def end(self, incident: Incident, maybe_alive: list[ProcessId], is_whole: bool) -> None:
        loop = self.loop
        if loop and self.writer.succeed(maybe_alive):
            try:
                if is_whole:
                    loop.guard.undo_logging()
                    for hook in loop.hooks:
                        hook.undo_step()
                    if loop.is_unreported:
                        loop.report()
                loop.checkpointer.salvage(is_whole)
                self.writer.flush()
            except (ExplainedError, RuntimeError) as error:
                log.warning("The last whole step could not be saved: %s", error)
        self.announce(incident)

    def announce(
        self, incident: Incident, taken_over: bool = False, finished: bool = False
    ) -> None:
        writer, loop = self.writer, self.loop
        saved = max(writer.folder.checkpoints.steps(), default=None)
        step, first_step = (loop.session.progress.step, loop.session.first_step) if loop else (0, 0)
        features, has_culprit = loop.features if loop else Features(), writer.has_found_a_culprit
        is_refused = (
            incident.is_refusal and features.strategy.refuses_in_first_step and step == first_step
        )
        lines = [f"{'Refused' if is_refused else 'Failed'}: {incident.headline}", incident.details]
        if taken_over:
            lines.append(f"The other ranks finished step {saved} and saved it.")
        elif not features.strategy.can_salvage and step != (saved or 0):
            lines.append(
                "No whole group of ranks could save the sharded model, "
                "so the run falls back on its last save."
            )
        if not (features.is_rehearsal or has_culprit):
            resumes = f"{writer.same_command} resumes from step {saved}."
            lines.append(resumes if saved else "Nothing was saved.")
        self.console.shout("\n".join(line.rstrip() for line in lines if line.strip()))
        if loop and not writer.holds_lease:
            return  # The rank that holds it says how the run stands.
        if loop:
            is_finished = finished and not has_culprit
            ended = {} if is_finished else {"state": "failed", "reason": incident.headline}
            with suppress(Failure):  # A mirror has gone to another writer.
                writer.update_status(
                    step=step, saved_step=saved, last_error=incident.headline, **ended
                )
        # Without progress, a fault that looks transient could restart a job for ever.
        advanced = bool(loop and saved and saved > first_step)
        # Only torchrun signals the survivors of a death. From Slurm it means that time is up.
        warned = stop_request.is_signalled and self.writer.world.placement.launcher == "srun"
        outcome = Outcome(
            state="refused"
            if is_refused
            else "stopped"
            if warned and incident.transient
            else "failed",
            reason=incident.headline,
            step=step if loop else None,
            run_dir=writer.folder.name,
            retry=incident.transient and (advanced or warned or has_culprit),
        )
        outcome.publish()
        if is_refused:
            outcome.forbid_restart_if_final()

    def leave(self) -> None:
        if self.loop:
            self.loop.close(has_failed=True)
            self.loop.checkpointer.abandon()
        self.writer.release()
