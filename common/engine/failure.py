"""What an attempt does and says when ranks fail."""

import faulthandler
import logging
import os
from contextlib import suppress
from typing import TextIO

import psutil
import torch

from common.distributed import activity
from common.distributed.rounds import Incident
from common.distributed.signals import stop_request
from common.distributed.slices import local
from common.distributed.world import World
from common.engine.loop import Loop
from common.engine.run_writer import RunWriter
from common.errors import ExplainedError, Failure
from common.identity import ProcessId
from common.monitoring.console import Console
from common.runs.outcome import Outcome
from common.runs.replay import REPLAY_VARIABLE
from common.settings.batch_advice import out_of_memory_advice, sharding_advice
from common.settings.run import RunSettings
from common.state.state import State

# Work in which no micro-batch takes any memory.
_OF_THE_STATE = ("setting up", "building", "summing", "updating")
# With the gradient, and Adam's two moments.
_COPIES_OF_TRAINED = 4


log = logging.getLogger("anyrank")


class FailureHandler:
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


def with_advice(
    error: BaseException, who: str, world: World, settings: RunSettings, state: State | None
) -> BaseException:
    now, text = activity.current, str(error) if isinstance(error, RuntimeError) else ""
    if world.group_size > 1 and "mixed torch.Tensor and DTensor" in text:
        return Failure(
            f"{who} used a sharded weight as if it were whole, at step {now.step}, {now.label}.",
            "It is whole only in the forward() of its block. Call the model or that block, and "
            "make averages from the model that shard() has returned. The traceback is in logs/.",
        )
    if world.group_size > 1 and "storage of size 0" in text:
        return Failure(
            f"{who} needed a block's weights when they were sharded, at step {now.step}.",
            "A block must return all that the loss uses of it, and nothing may change that in "
            "place. Or leave the module out of blocks. The traceback is in logs/.",
        )
    if not (
        "can't allocate memory" in text or isinstance(error, torch.OutOfMemoryError | MemoryError)
    ):
        return error
    advice = out_of_memory_advice(settings)
    if now.label.startswith(_OF_THE_STATE):
        advice = sharding_advice(world.group_size)
    elif state and 2 * _bytes_of(state) > _memory_of(world):
        advice = f"{sharding_advice(world.group_size)} Otherwise: {advice}"
    return Failure(f"{who} ran out of memory at step {now.step}, {now.label}.", advice)


def _bytes_of(state: State) -> int:
    parameters = state.names.parameters
    trained = {p for o in state.names.optimizers for g in o.param_groups for p in g["params"]}
    return sum(local(p).nbytes * (_COPIES_OF_TRAINED if p in trained else 1) for p in parameters)


def _memory_of(world: World) -> int:
    if world.device.type == "cuda":
        return torch.cuda.get_device_properties(world.device).total_memory
    return psutil.virtual_memory().total // world.placement.local_world_size
