"""The loop under `anyrank replay`, in a scratch folder: it trains, looks, and keeps nothing."""

import os
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from common.diagnostics.real_pictures import pictures_in, save_sheet
from common.distributed.world import World
from common.engine.loop import Loop
from common.engine.run_writer import RunWriter
from common.engine.session import Session
from common.files import write_atomically
from common.monitoring.console import Console
from common.pacing import Pace
from common.runs.outcome import Outcome
from common.runs.replay import REPLAY_VARIABLE, MicroResult, PhaseResult, ReplayPlan, worst_first
from common.step.effects import Row
from common.step.gradients import Gradients, norms_of, total_of
from common.step.inspector import Extras, Inspector
from common.step.micro_batch import MicroBatch

# The debugger stops in the first code that is none of these.
_NOT_THE_USERS = ("common.*", "contextlib", "torch", "torch.*", "abc", "collections*", "<*")


class ReplayLoop(Loop):
    def __init__(self, session: Session, world: World, writer: RunWriter, console: Console) -> None:
        super().__init__(session, world, writer, console)
        with open(os.environ[REPLAY_VARIABLE], "rb") as file:
            self.plan = ReplayPlan.model_validate_json(file.read())
        self._pace = Pace("Replaying steps", self.plan.until - self.first_step)
        self.findings = self.plan.read_findings()
        self.context.inspector_for = self._inspector_for
        # A checkpoint that was saved for an evaluation holds the sums of the line that followed.
        if self.progress.step in self.plan.logged:
            self.progress.take_means()

    def write_findings(self) -> None:
        if self.world.is_main:
            write_atomically(self.plan.findings, self.findings.model_dump_json())

    def _inspector_for(self, name: str, batch: int, _share: Mapping[int, Any]) -> Inspector | None:
        if self.progress.step + 1 != self.plan.step:
            return None
        assert self.step
        return _CloseLook(self, name, batch, self.step.phases_begun - 1)

    def _after_step(self, clocks: list[bool], wants_interim: bool) -> None:
        step, findings, events = self.progress.step, self.findings, self.context.events
        self._unreported, self._scores, self._ranking = False, {}, None
        if step in self.plan.logged:
            findings.lines[step] = self.progress.take_means()
        findings.spikes[step] = {event["name"]: event["value"] for event in events}
        events.clear()
        self._pace.reached(step - self.first_step)
        self._stopping |= step >= self.plan.until

    def _conclude(self) -> Outcome:
        """As after a stop, a script's code that follows its loop does not run."""
        self.write_findings()
        if self.plan.saves:
            self.saving.save()
            self.saving.finish_together()
            self.world.on_main(self.saving.finish)
        return Outcome(state="stopped", reason="replayed", step=self.progress.step)


class _CloseLook(Inspector):
    def __init__(self, loop: ReplayLoop, name: str, batch: int, number: int) -> None:
        self.loop = loop
        self.batch = batch
        self.number = number
        self.phase = PhaseResult(name=name, samples=[])
        self._norms: list[tuple[str, Tensor]] = []
        self._results: list[MicroResult] = []

    def before_share(self) -> Extras:
        loop = self.loop
        if loop.world.is_main:
            indices = range(loop.settings.micro_batches)
            self.phase.samples = [loop.loader.names(self.batch, index) for index in indices]
            loop.findings.phases[self.number :] = [self.phase]
            loop.write_findings()
        return ()

    def begin(self, micro: MicroBatch) -> None:
        self._norms = []
        self.loop.plan.mark_of(micro.index).touch()
        if self.loop.plan.debug_at == (self.number, micro.index):
            import pdb

            pdb.Pdb(skip=_NOT_THE_USERS).set_trace()

    def see(self, gradients: Gradients) -> None:
        self._norms += zip(gradients, norms_of(list(gradients.values())), strict=True)

    def end(self, micro: MicroBatch, reported: list[Row]) -> None:
        loop = self.loop
        loop.plan.mark_of(micro.index).unlink()
        norms = [norm for _, norm in sorted(self._norms, key=lambda named: named[0])]
        scale = loop.progress.loss_scale.value if loop.settings.precision == "fp16" else 1
        if norms or micro._losses:
            # A mean over no tokens is NaN, and counts for nothing.
            counts = float(micro.weight) > 0
            loss = sum(map(float, micro._losses.values())) if micro._losses else None
            norm = float(total_of(norms, loop.world.device)) / scale if counts else 0
            self._results.append(
                MicroResult(index=micro.index, loss=loss if counts else None, norm=norm)
            )

    def after_share(self) -> Extras:
        loop = self.loop
        results = [result for of_rank in loop.world.collect(self._results) for result in of_rank]
        if results:
            self.phase.worst_first = worst_first(results)
            loop.write_findings()
            (data,) = loop.loader.read_now(self.batch, [self.phase.worst_first[0].index]).values()
            if (pictures := pictures_in(data)) is not None:
                save_sheet([pictures], loop.plan.pictures_of(self.number))
        return ()
