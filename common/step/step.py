"""One training step as a script or trainer sees it: a sequence of phases over the global batch."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial
from typing import Any, NoReturn, Protocol

from torch import Tensor
from torch.optim import Optimizer
from torch.profiler import record_function

from common.distributed.rounds import Round
from common.errors import Failure
from common.step.batches import copy_of
from common.step.context import Share, StepContext
from common.step.inspector import Inspector
from common.step.micro_batch import LOGGED, Loss, MicroBatch
from common.step.phase import Phase, Work
from common.step.runner import Runner
from common.step.schedule import Schedule
from common.step.seeds import reseed
from common.torch_internals import is_profiling

Embed = Callable[[Any], Tensor | Sequence[Tensor]]
# Computes a phase from `embed` and a loss over the global batch, and returns a check of that.
ComputeWhole = Callable[..., Callable[[], None]]


class StepHost(Protocol):
    """What a step asks of the loop that it belongs to."""

    compute_whole: ComputeWhole | None

    def inspectors(self, step: "Step", phase: str, batch: int, share: Share) -> list[Inspector]:
        """What is to look at each micro-batch of a phase."""

    def halt(self) -> NoReturn:
        """Ends the attempt in a step that was only begun for an inspector."""

    def renewed_data(self) -> Sequence[Share] | None:
        """The step's batches again, if the program has changed its dataset since they were read."""

    def reread(self, used: dict[int, Share], wanted: Sequence[int]) -> Sequence[Share]:
        """This rank's shares of the `wanted` batches, for a phase that is done again."""


class Step:
    """Random numbers drawn between phases depend on the step alone, so every rank gets the same.

    `index` counts from 0, and `samples_seen` is the number of samples used before this step.
    """

    def __init__(
        self,
        context: StepContext,
        batches: Sequence[Share],
        host: StepHost | None = None,
        new_phase: Callable[..., Phase] = Phase,
        runner: Runner | None = None,
    ) -> None:
        self.index = context.progress.step
        self.samples_seen = context.progress.samples
        # Whether the last phase was not finite or left out, and so changed nothing.
        self.skipped = False
        self._context, self._host = context, host
        self._new_phase, self._runner = new_phase, runner or Runner()
        self._open: Phase | None = None
        self._last: Phase | None = None
        self._micro: MicroBatch | None = None
        self._loss: float | None = None
        self._batches = list(batches)
        # The loader's shares are those of the ranks with which the attempt began.
        self._takeovers = 0
        # Until a phase has been summed, no micro-batch has had any effect.
        self.batches_summed: set[int] = set()
        # The intervals that were asked about, with the answers. None stands for the run's length.
        self.asked: dict[int | str | None, bool] = {}
        self._phases: Counter[str] = Counter()
        reseed(context.world.device, context.settings.seed, self.index)

    @property
    def epoch(self) -> int:
        """The one in which this step begins, counted from 0."""
        return self._schedule.epoch_of(self.samples_seen)

    @property
    def loss(self) -> float:
        """The last phase's mean over the global batch, equal on every rank."""
        if self._loss is None:
            raise Failure(
                "step.loss is known only after a whole phase that has used step.backward(loss).",
                "Read it after the loop over step.micro_batches(), and call that for the loss.",
            )
        return self._loss

    @property
    def means(self) -> dict[str, float]:
        """Of all that the last phase's micro-batches have logged, equal on every rank."""
        found = self._last._summaries.items() if self._last else ()
        return {key.removeprefix(LOGGED): mean for key, mean in found if key.startswith(LOGGED)}

    @property
    def micro(self) -> MicroBatch:
        """The micro-batch that the loop over `micro_batches` is at."""
        if self._micro is None:
            raise Failure(
                "No micro-batch is being computed.",
                "step.backward() and step.micro belong inside the loop over step.micro_batches().",
            )
        return self._micro

    @property
    def is_last(self) -> bool:
        """Whether the run's length is reached with this step."""
        return self._is_due(None)

    def every(self, interval: int | str) -> bool:
        """Whether this step completes a multiple of that many steps, "N epochs" or "N kimg"."""
        return self._is_due(interval)

    def micro_batches(
        self, *optimizers: Optimizer, name: str | None = None, batch: int = 0
    ) -> Iterator[Any]:
        """One phase, for those optimisers' parameters; with none, for all that are optimised.

        It yields this rank's share of the data. Afterwards `.grad` is the global batch's mean.
        """
        with self._phase_for(optimizers, name, batch) as tries:
            for phase, joint_work in tries:
                with joint_work, closing(phase.micro_batches()) as share:
                    for self._micro in share:
                        for _ in self._runner.tries(phase, self._micro) if self._micro.size else ():
                            yield self._micro.data
                    self._micro = None
                    phase.sum_up()
            self._hand_out(phase)

    def backward_whole(
        self,
        embed: Embed,
        loss: Callable[..., Loss],
        *optimizers: Optimizer,
        name: str | None = None,
        batch: int = 0,
    ) -> None:
        """One phase, in place of a loop over `micro_batches`, for a loss that couples samples.

        `embed` gives a tensor, or a tuple of them, with a row for each sample of a micro-batch.
        `loss` gets the global batch's rows, as one argument for each of those tensors.
        """
        compute = self._host.compute_whole if self._host else None
        assert compute, "this step belongs to no run"
        with self._phase_for(optimizers, name, batch) as tries:
            for phase, joint_work in tries:
                with joint_work:
                    check = compute(phase, embed, loss, partial(setattr, self, "_micro"))
            self._micro = None
            check()
            self._hand_out(phase)

    def backward(
        self, loss: Loss, weight: float | Tensor | None = None, retain_graph: bool = False
    ) -> None:
        """Log and differentiate this micro-batch's mean loss, or a dictionary of terms.

        With a `weight`, such as a count of tokens, the global batch's mean is weighted.
        """
        micro = self.micro
        micro._weigh(weight, micro.size / self._context.settings.micro_batch)
        assert self._open
        self._open.backward(micro, loss, retain_graph)

    def clip_grad_norm(self, max_norm: float) -> Tensor:
        """Scale the last phase's gradient down to that norm, and return the norm that it had.

        Unlike torch's function, it gives the same bits whether the model is sharded or not.
        """
        if self.in_phase or not (phase := self._open or self._last):
            raise Failure(
                "step.clip_grad_norm() needs the whole gradient of a phase.",
                "Call it after the loop over step.micro_batches(), or in before_update.",
            )
        if not max_norm >= 0:
            raise Failure(f"max_norm is {max_norm}.", "Give 0 or more; inf only measures.")
        return phase.clip(max_norm)

    def optimize(
        self,
        name: str,
        loss: Callable[[MicroBatch], Loss],
        *optimizers: Optimizer,
        batch: int = 0,
        weight: float = 1.0,
        before_update: Callable[[], object] | None = None,
    ) -> bool:
        """Average the gradient of `loss` over all micro-batches, then step the optimisers.

        `loss` returns the mean loss of one micro-batch, or named terms that are added up.
        `batch` says which of the step's global batches it sees. `weight` multiplies the gradient
        but not the logged value. `before_update` may adjust the averaged gradients.

        Returns False if something was not finite, in which case no state has changed.
        """
        if not optimizers:
            raise TypeError("optimize() needs an optimiser; gather() runs a phase without one")
        return self._run(name, batch, optimizers, loss, weight, before_update)

    def gather(self, name: str, work: Callable[[MicroBatch], None], *, batch: int = 0) -> bool:
        """Run `work` on all micro-batches without gradients, and apply what it reports."""
        return self._run(name, batch, (), work)

    def log(self, name: str, value: float | Tensor) -> None:
        """Add a value to the metrics. Inside the loop over micro-batches, its mean over them."""
        if self._micro:
            self._micro.log(name, value)
        else:
            self._context.progress.log(
                name, float(value.detach() if isinstance(value, Tensor) else value)
            )

    def rewind(self) -> None:
        """Begin the current micro-batch afresh: its noise, its gradient and what it has logged."""
        micro = self.micro
        assert self._open
        self._open.rewind(micro)

    def abandon(self) -> None:
        """Forgets a phase whose loop was closed before anything was summed."""
        if not self.batches_summed:
            self._open, self._micro, self._phases = None, None, Counter()

    def renew_data(self) -> None:
        if self._host and not self._phases:
            self._batches = list(self._host.renewed_data() or self._batches)

    @property
    def phases_begun(self) -> int:
        return self._phases.total()

    @property
    def in_phase(self) -> bool:
        """Whether micro-batches are being computed, or their loop was left early."""
        return self._micro is not None

    def require_whole(self) -> None:
        if self._open:
            raise Failure(
                f"At step {self.index + 1}, the loop over step.micro_batches() was left early or "
                "begun twice, so the gradient is not whole.",
                "Let it run to its end: no break, return or caught exception may leave it.",
            )

    @property
    def _schedule(self) -> Schedule:
        assert self._context.schedule, "this step belongs to no run"
        return self._context.schedule

    def _is_due(self, interval: int | str | None) -> bool:
        self.asked[interval] = self._schedule.is_due_next(interval, self.index, self.samples_seen)
        return self.asked[interval]

    def _phase_for(
        self, optimizers: Sequence[Optimizer], name: str | None, batch: int
    ) -> AbstractContextManager[Iterator[tuple[Phase, Round]]]:
        state_names = self._context.names
        if name is None:
            name = "+".join(state_names.part_names.get(id(o), type(o).__name__) for o in optimizers)
        chosen = optimizers or state_names.optimizers
        # Without any optimiser, the loop updates the parameters by hand.
        everything = None if chosen else {path: p for p, path in state_names.parameters.items()}
        return self._phase(name, batch, chosen, everything)

    def _hand_out(self, phase: Phase) -> None:
        self.skipped = not phase.hand_out()
        if not self.skipped:
            phase.commit()

    def _run(
        self,
        name: str,
        batch: int,
        optimizers: Sequence[Optimizer],
        work: Work,
        weight: float = 1.0,
        before_update: Callable[[], object] | None = None,
    ) -> bool:
        with self._phase(name, batch, optimizers) as tries:
            for phase, joint_work in tries:
                with joint_work:
                    phase.compute(partial(self._runner.run, phase, work), weight)
            self.skipped = not phase.update(before_update)
        return not self.skipped

    @contextmanager
    def _phase(
        self,
        name: str,
        batch: int,
        optimizers: Sequence[Optimizer],
        parameters: Mapping[str, Tensor] | None = None,
    ) -> Iterator[Iterator[tuple[Phase, Round]]]:
        """Gives the tries at one phase. There are several if ranks are lost in it, if
        its sum was begun too early, or if an inspector wants another.
        """
        if not 0 <= batch < len(self._batches):
            raise IndexError(f"batch={batch}, but batches_per_step is {len(self._batches)}")
        self.require_whole()
        self.renew_data()
        self._phases[name] += 1
        self._last = None
        context, host, repeat = self._context, self._host, self._phases[name]

        def tries() -> Iterator[tuple[Phase, Round]]:
            spare = None
            while True:
                self._refresh(batch, self._open is not None, spare)
                data, self._micro = self._batches[batch], None
                inspectors = host.inspectors(self, name, batch, data) if host else []
                self._open = self._new_phase(
                    context, name, repeat, data, optimizers, parameters, inspectors
                )
                # Reading it again would undo what earlier phases have done to it.
                may_repeat = self._open.may_repeat or any(i.may_repeat for i in inspectors)
                is_at_risk = batch in self.batches_summed and may_repeat
                spare = copy_of(data) if is_at_risk else None
                yield self._open, (joint_work := context.world.rounds.round())
                if joint_work.votes is None:
                    continue
                repeats = self._open.must_repeat or any(i.wants_repeat() for i in inspectors)
                if host and self._open.halts:
                    host.halt()
                if not repeats:
                    self.batches_summed.add(batch)
                    return

        label = f"phase {name}" if name else "the step"
        with record_function(label) if is_profiling() else nullcontext():
            yield tries()
        assert self._open
        self._loss, self._last, self._open = self._open.loss, self._open, None

    def _refresh(self, batch: int, is_retry: bool, spare: Share | None) -> None:
        """Gets the data ready for a try. The one before may have changed it in place."""
        world, host = self._context.world, self._host
        if spare is not None:
            self._batches[batch] = spare
        if self._takeovers != world.takeovers and host:
            used = {number: self._batches[number] for number in self.batches_summed}
            shares = host.reread(used, range(len(self._batches)))
            self._batches, self._takeovers = list(shares), world.takeovers
        elif is_retry and spare is None and host:
            (self._batches[batch],) = host.reread({}, [batch])
