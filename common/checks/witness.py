"""A resume proves itself: it must compute the micro-batch after its checkpoint as the run did.

Every doubt is settled in favour of going on, since a false alarm would stop an unattended job.
"""

import logging
import math
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch
from pydantic import BaseModel, TypeAdapter, ValidationError
from torch import Tensor

from common.checks.measure import Measure
from common.checks.variables import differing, digests_of, own_variables, short_digest
from common.data.agreement import digest_of_batch, mass_of
from common.data.probe import processor
from common.engine.hooks import Hook
from common.engine.resume_checks import how_to_accept
from common.engine.run_writer import RunWriter
from common.engine.session import Session
from common.errors import Failure
from common.files import write_atomically
from common.state.digests import digest_of
from common.step.context import Share
from common.step.effects import Row
from common.step.gradients import Gradients
from common.step.inspector import Extras, Inspector
from common.step.micro_batch import MicroBatch
from common.step.step import Step
from common.text import some_of
from common.torch_internals import has_compiled

# Launchers kill 30 s after their signal.
_MOST_SECONDS = 5.0
# By what share the loss may differ: with the same kernels and one thread, with several, otherwise.
_SAME, _THREADED, _OTHER, _OTHER_IN_HALF = 1e-5, 1e-3, 0.02, 0.1
# The run's file is rewritten after each save, so older steps' witnesses move to their checkpoints.
_STEPS_AT_HAND = 8

log = logging.getLogger("anyrank")


class Witness(BaseModel):
    """Of the first micro-batch of a phase."""

    step: int
    data: str
    # The sum of the data's magnitudes, which rounding hardly changes.
    mass: float | None
    # Its loss or, where anyrank was not told of that, its gradient's norm.
    loss: float | None
    is_norm: bool
    # A digest of the default generators after it, or None if it drew nothing.
    noise: str | None
    # What decides how it rounds.
    device: str
    kernels: str
    threads: int
    is_compiled: bool
    # Digests of the program's own variables, by which to name what differs.
    variables: dict[str, str]


_BY_CHECKPOINT = TypeAdapter(dict[str, Witness])


class Witnesses(Hook):
    def __init__(self, session: Session, writer: RunWriter) -> None:
        self.session, self.writer, self.world = session, writer, session.world
        # Batch norm's collectives need all ranks, and a stream may be meant to vary.
        self.is_on = getattr(session.program.data, "check", True) is not False and (
            not session.settings.sync_batch_norm
        )
        self._key = self._key_now()
        # By the phase's number in the step, and its name.
        self._expected: dict[str, Witness] = {}
        self._wanted_at = 0
        # The longest time from a step's beginning to its first phase, and a micro-batch's.
        self._began = self._lead = self._micro_seconds = 0.0
        # How long the last step took, and the fewest phases that one has had.
        self._step_seconds, self._fewest_phases = 0.0, 0
        # The number of the phase in which a glimpse ends.
        self._halts_in = 0
        if session.first_step:
            found, session.edits = self.world.on_main(lambda: (self._stored(), session.edits))
            self._expected = {k: w for k, w in found.items() if k.split()[0] == self._key}
            self._wanted_at = session.first_step if self._expected else 0

    def before_step(self) -> None:
        self._began = time.monotonic()
        step = self.session.progress.step
        if step and step == self.session.first_step and not self._expected:
            log.info("This resume is unchecked, since step %d has no witness.", step)

    def inspector(self, step: Step, phase: str, batch: int, share: Share) -> Inspector | None:
        if (number := step.phases_begun) == 1:
            self._lead = max(self._lead, time.monotonic() - self._began)
        if not (self.is_on and step.index and step.index == self._wanted_at):
            return None
        key = self._key if number == 1 else f"{self._key} {number} {phase}"
        return _Look(self, key, phase, batch, share, halts=number == self._halts_in)

    def after_step(self, step: Step) -> bool:
        shares = max(1, len(self.session.loader.share)) * max(1, step.phases_begun)
        self._step_seconds, self._expected = time.monotonic() - self._began, {}
        self._micro_seconds = self._step_seconds / shares
        self._fewest_phases = min(self._fewest_phases or step.phases_begun, step.phases_begun)
        return False

    def before_save(self) -> None:
        self._key, self._wanted_at = self._key_now(), self.session.progress.step

    def wants_a_glimpse(self) -> bool:
        session, world = self.session, self.world
        if self.is_on and session.program.halt and self._wanted_at == session.progress.step:
            phases = int(self._lead + self._micro_seconds < _MOST_SECONDS)
            if phases and self._step_seconds < _MOST_SECONDS and not world.takeovers:
                phases = self._fewest_phases
            self._halts_in = world.retry_on_peer_loss(lambda: world.on_main(lambda: phases))
        return bool(self._halts_in)

    def compare(self, key: str, now: Witness, phase: str, batch: int) -> None:
        """On the rank that has computed the first micro-batch."""
        if not (then := self._expected.pop(key, None)):
            return
        session, step, is_first = self.session, now.step, key == self._key
        level = session.progress.levels.get(f"{phase}/loss" if phase else "loss")
        tolerance = self._tolerance(then, now, is_first)
        what = _difference(then, now, tolerance, level.deviation if level else 0)
        if what:
            self._expected = {}
        if what == "data" and digest_of_batch(session.loader.read_now(batch, [0])[0]) != now.data:
            log.info("This resume is unchecked, since an item differs each time that it is read.")
            return
        if not what:
            if not self._expected:
                log.info("The resume is checked: step %d begins as it did before.", step + 1)
            return
        subject = f"Step {step + 1}" if is_first else f"A later phase of step {step + 1}"
        cause = f"{subject} does not begin as it did before this resume: {_SAID[what]}"
        if what == "model":
            measure = "gradient's norm" if now.is_norm else "loss"
            cause += (
                f" The first micro-batch's {measure} is {now.loss:.8g}, and was {then.loss:.8g}."
            )
        if session.edits:
            log.warning("%s Training goes on, since you changed %s.", cause, some_of(session.edits))
        elif session.settings.accept_difference == step:
            log.warning("%s Training goes on, as accept_difference says.", cause)
        else:
            names = differing(then.variables, now.variables)
            suspects = f"These variables differ too: {some_of(names, 8)}. " if names else ""
            raise Failure(cause, f"{suspects}{_LIKELY[what]}\n{how_to_accept(step)}")

    def _tolerance(self, then: Witness, now: Witness, is_first: bool) -> float:
        """A later phase follows an update, which may have been summed in another order."""
        settings = self.session.settings
        if (then.kernels, then.threads) == (now.kernels, now.threads):
            if settings.deterministic and then.is_compiled == now.is_compiled:
                return 0
            if is_first and now.device == "cpu" and not (then.is_compiled or now.is_compiled):
                return _SAME if now.threads == 1 else _THREADED
        return _OTHER if settings.precision == "fp32" else _OTHER_IN_HALF

    def _key_now(self) -> str:
        """It tells this checkpoint from one of the same step that the run has gone back on."""
        history = self.session.progress.model_dump_json(include={"samples", "levels"})
        return f"{self.session.progress.step}-{short_digest(history)}"

    def _stored(self) -> dict[str, Witness]:
        return _read(self._file_of(self.session.first_step)) | _read(self.writer.folder.witnesses)

    def _file_of(self, step: int) -> Path:
        return self.writer.folder.checkpoints.path(step) / self.writer.folder.witnesses.name

    def write(self, key: str, witness: Witness) -> None:
        file, step = self.writer.folder.witnesses, witness.step
        with suppress(OSError):  # It is optional.
            if step > self.session.first_step and self.writer.holds_lease:
                by_step: dict[int, dict[str, Witness]] = {}
                for name, old in _read(file).items():
                    by_step.setdefault(old.step, {})[name] = old
                own = by_step.pop(step, {})
                saved = [other for other in sorted(by_step) if self._file_of(other).parent.exists()]
                for other in saved[:-_STEPS_AT_HAND]:
                    with suppress(FileNotFoundError):  # The saver may be pruning it.
                        text = _BY_CHECKPOINT.dump_json(by_step[other])
                        write_atomically(self._file_of(other), text)
                kept = {
                    n: w for other in saved[-_STEPS_AT_HAND:] for n, w in by_step[other].items()
                }
                kept |= ({} if key == self._key else own) | {key: witness}
                write_atomically(file, _BY_CHECKPOINT.dump_json(kept))


def _read(file: Path) -> dict[str, Witness]:
    with suppress(OSError, ValidationError):
        return _BY_CHECKPOINT.validate_json(file.read_bytes())
    return {}


class _Look(Inspector):
    def __init__(
        self, owner: Witnesses, key: str, phase: str, batch: int, share: Share, halts: bool
    ) -> None:
        self.owner, self.key, self.phase, self.batch, self.share = owner, key, phase, batch, share
        self.halts = halts
        self._variables = digests_of(own_variables()) if 0 in share else {}
        self._measure: Measure | None = None
        self._witness: Witness | None = None

    def before_share(self) -> Extras:
        return [(0, self.share[0])] if self.halts and 0 in self.share else []

    def begin(self, micro: MicroBatch) -> None:
        if micro.index == 0 and 0 in self.share:
            self._measure = Measure(micro)
            self._data = digest_of_batch(self.share[0]), mass_of(micro.data)
            self._noise = _noise_on(self.owner.world.device)

    def looks_at(self, index: int) -> bool:
        return index == 0

    def see(self, gradients: Gradients) -> None:
        if self._measure:
            self._measure.see(gradients)

    def end(self, micro: MicroBatch, reported: list[Row]) -> None:
        measure, self._measure = self._measure, None
        if not measure or self._witness:
            return
        session, world = self.owner.session, self.owner.world
        settings, noise = session.settings, _noise_on(world.device)
        kernels = [
            *(torch.__version__, world.members[world.rank].hardware),
            processor(),
            *((settings.cuda.tf32, settings.cuda.autotune) if world.device.type == "cuda" else ()),
            settings.deterministic or world.group_size > 1,
        ]
        self._witness = Witness(
            step=session.progress.step,
            data=self._data[0],
            mass=self._data[1],
            loss=measure.value(),
            is_norm=measure.is_norm,
            noise=None if noise == self._noise else noise,
            device=world.device.type,
            kernels=" ".join(map(str, kernels)),
            threads=torch.get_num_threads(),
            is_compiled=settings.compile or has_compiled(),
            variables=self._variables,
        )

    def review(self, marks: Mapping[str, Tensor], means: Mapping[str, float], norm: float) -> None:
        # Not before, since a sharded model computes nonsense in a try that has lost a rank.
        if self._witness:
            self.owner.compare(self.key, self._witness, self.phase, self.batch)

    def wants_repeat(self) -> bool:
        if self._witness:
            self.owner.write(self.key, self._witness)
        return False


_SAID = {
    "data": "its data is other.",
    "noise": "it draws other random numbers.",
    "model": "its data and noise are the same, but its result is not.",
}
_LIKELY = {
    "data": "Sort what you list, seed any split that is made before anyrank.Run(), and let the "
    "dataset keep no state.",
    "noise": "Probably something that decides what is drawn, such as a counter or a flag, is not "
    "tracked. Keep it in a dictionary that run.track() is given.",
    "model": "Probably the loss uses something that training changes but is not tracked, such as "
    "a number, a list or an iterator; or something random without a seed. Give it to run.track(), "
    "with numbers in a dictionary, or compute it from step.index.",
}


def _difference(then: Witness, now: Witness, tolerance: float, deviation: float) -> str | None:
    """Which of data, noise and model differs. `deviation` is the loss's from step to step."""
    has_other_data = then.data != now.data
    if has_other_data and tolerance > _THREADED:
        # The data's transforms may round otherwise too.
        masses = then.mass or 0, now.mass or 0
        has_other_data = not math.isclose(*masses, rel_tol=_THREADED)
    # Compiled code draws other numbers than eager code, and which of them runs may change.
    is_random = bool(tolerance and (then.noise or now.noise))
    if then.device != now.device or (is_random and (then.is_compiled or now.is_compiled)):
        return "data" if has_other_data else None
    if then.loss is None or now.loss is None or then.is_norm != now.is_norm:
        return "data" if has_other_data else None
    gap, size = abs(now.loss - then.loss), max(abs(now.loss), abs(then.loss))
    if now.is_norm:
        tolerance = max(10 * tolerance, _SAME)
    if gap <= min(tolerance, _SAME) * size:
        return None  # Whatever else differs has had no effect.
    if has_other_data or then.noise != now.noise:
        return "data" if has_other_data else "noise"
    # A loss may be the small difference of large terms.
    size += 5 * deviation + 0.05 * (tolerance > _THREADED)
    return "model" if gap > tolerance * size else None


def _noise_on(device: torch.device) -> str:
    """Python's generator is left out, since other threads draw from it too."""
    states = [torch.get_rng_state()]
    if device.type == "cuda":
        states.append(torch.cuda.get_rng_state(device))
    _, key, *rest = np.random.get_state()
    return short_digest((list(map(digest_of, states)), np.asarray(key).tobytes(), rest))
