"""The ranks' part of `anyrank replay`. In a scratch folder they train, look, and keep nothing."""

from torch import Tensor

from common.diagnostics.real_pictures import pictures_in, save_sheet
from common.engine.hooks import Hook
from common.engine.session import Session
from common.files import write_atomically
from common.pacing import Pace
from common.runs.replay import MicroResult, PhaseResult, ReplayPlan, worst_first
from common.state.norms import norms_of, total_of
from common.step.context import Share
from common.step.effects import Row
from common.step.gradients import Gradients
from common.step.inspector import Extras, Inspector
from common.step.micro_batch import MicroBatch
from common.step.step import Step

# The debugger stops in the first code that is none of these.
_NOT_THE_USERS = ("common.*", "contextlib", "torch", "torch.*", "abc", "collections*", "<*")


class Replay(Hook):
    def __init__(self, session: Session, plan: ReplayPlan) -> None:
        self.session = session
        self.plan = plan
        self.findings = plan.read_findings()
        self._pace = Pace("Replaying steps", plan.until - session.first_step)
        # A checkpoint that was saved for an evaluation holds the sums of the line that followed.
        if session.progress.step in plan.logged:
            session.progress.take_means()

    def inspector(self, step: Step, phase: str, batch: int, share: Share) -> Inspector | None:
        is_chosen = step.index + 1 == self.plan.step
        return _CloseLook(self, phase, batch, step.phases_begun - 1) if is_chosen else None

    def after_step(self, step: Step) -> bool:
        progress, events = self.session.progress, self.session.events
        if progress.step in self.plan.logged:
            self.findings.lines[progress.step] = progress.take_means()
        self.findings.spikes[progress.step] = {event["name"]: event["value"] for event in events}
        events.clear()
        self._pace.reached(progress.step - self.session.first_step)
        if progress.step >= self.plan.until:
            self.reason_to_stop = "the replay is over"
        return bool(self.reason_to_stop and self.plan.saves)

    def close(self, has_failed: bool) -> None:
        if not has_failed:
            self.write_findings()

    def write_findings(self) -> None:
        if self.session.world.is_main:
            write_atomically(self.plan.findings, self.findings.model_dump_json())


class _CloseLook(Inspector):
    allows_overlap = False

    def __init__(self, replay: Replay, name: str, batch: int, number: int) -> None:
        self.replay, self.session, self.plan = replay, replay.session, replay.plan
        self.batch = batch
        self.number = number
        self.phase = PhaseResult(name=name, samples=[])
        self._norms: list[tuple[str, Tensor]] = []
        self._results: list[MicroResult] = []

    def before_share(self) -> Extras:
        session = self.session
        if session.world.is_main:
            indices = range(session.settings.micro_batches)
            self.phase.samples = [session.loader.names(self.batch, index) for index in indices]
            self.replay.findings.phases[self.number :] = [self.phase]
            self.replay.write_findings()
        return ()

    def begin(self, micro: MicroBatch) -> None:
        self._norms = []
        self.plan.mark_of(micro.index).touch()
        if self.plan.debug_at == (self.number, micro.index):
            import pdb

            pdb.Pdb(skip=_NOT_THE_USERS).set_trace()

    def see(self, gradients: Gradients) -> None:
        self._norms += zip(gradients, norms_of(list(gradients.values())), strict=True)

    def end(self, micro: MicroBatch, reported: list[Row]) -> None:
        session = self.session
        self.plan.mark_of(micro.index).unlink()
        norms = [norm for _, norm in sorted(self._norms, key=lambda named: named[0])]
        scale = session.progress.loss_scale.value if session.settings.precision == "fp16" else 1
        if norms or micro._losses:
            # A mean over no tokens is NaN, and counts for nothing.
            counts = float(micro.weight) > 0
            loss = sum(map(float, micro._losses.values())) if micro._losses else None
            norm = float(total_of(norms, session.world.device)) / scale if counts else 0
            self._results.append(
                MicroResult(index=micro.index, loss=loss if counts else None, norm=norm)
            )

    def after_share(self) -> Extras:
        session = self.session
        results = [result for of_rank in session.world.collect(self._results) for result in of_rank]
        if results:
            self.phase.worst_first = worst_first(results)
            self.replay.write_findings()
            (data,) = session.loader.read_now(
                self.batch, [self.phase.worst_first[0].index]
            ).values()
            if (pictures := pictures_in(data)) is not None:
                save_sheet([pictures], self.plan.pictures_of(self.number))
        return ()
