"""A phase: every micro-batch reads the same state, and their results commit as a whole."""

import inspect
import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from common.distributed.activity import doing
from common.distributed.slices import local
from common.errors import Refusal
from common.settings.run import is_among
from common.state.norms import clip_, largest_in, norms_of, scale_, total_of
from common.step.batches import Short
from common.step.context import StepContext
from common.step.effects import TO_HOST, Effects
from common.step.gradients import Gradients, LeafGradients, get_grad, set_grad
from common.step.health import Health
from common.step.inspector import Extras, Inspector
from common.step.lending import Lender
from common.step.micro_batch import LOGGED, MARK, REPEAT, WEIGHTED, Loss, MicroBatch, total_weight
from common.step.overlap import CHANGED, Overlap
from common.step.report_pool import Pooled
from common.step.seeds import reseed
from common.step.summary import GRADIENT, NORM, TOTAL, summarize
from common.step.sums import AllReduceSum, FlatLayout, TreeSum
from common.step.untraced import is_tracing, untraced

Work = Callable[[MicroBatch], Loss | None]
# Work that a phase does before its micro-batches.
Prepare = Callable[[], object]


class Phase:
    """`micro_batches` and `sum_up` change no state, and so can be done again by other ranks.

    Then comes `hand_out`, and `commit` if that allows it. `compute` and `update` wrap the halves.

    Without `parameters`, those of the optimisers get gradients. A phase without a name logs its
    terms under their own.

    A subclass that places parameters otherwise overrides `share`, `begin_micro_batch`,
    `take_gradients`, `pool_reports`, `assign_means`, `largest` and `learn`.
    """

    takes_short_cuts = True

    def __init__(
        self,
        context: StepContext,
        name: str,
        repeat: int,
        data: Mapping[int, Any],
        optimizers: Sequence[Optimizer],
        parameters: Mapping[str, Tensor] | None = None,
        inspectors: Sequence[Inspector] = (),
    ) -> None:
        self.context = context
        self.name = name
        self.label = f"phase {name}" if name else "the step"
        self.data = data
        self.optimizers = optimizers
        self.inspectors = inspectors
        self.halts = any(inspector.halts for inspector in inspectors)
        self.device = context.world.device
        self.health = Health(context, name, self.label)
        world, settings, state_names = context.world, context.settings, context.names
        self.parameters = dict(parameters or {})
        for optimizer in () if parameters else optimizers:
            self.parameters |= state_names.optimized_by(optimizer)
        self.position = (settings.seed, context.progress.step, name, repeat)
        self.scaled = settings.precision == "fp16" and bool(self.parameters)
        self.scale = context.progress.loss_scale.value if self.scaled else 1.0
        batch_norm_world = world if settings.sync_batch_norm and world.size > 1 else None
        self.effects = Effects(
            state_names, world.device, batch_norm_world, context.stock_layers.deferring
        )
        make_sum = TreeSum if settings.deterministic else AllReduceSum
        self.sum = make_sum(world, settings.micro_batches)
        # One type for all of the tree, or it would change where the ranks' shares meet.
        doubles = (p.dtype == torch.float64 for p in self.parameters.values())
        is_double = settings.deterministic and any(doubles)
        least_dtype = torch.float64 if is_double else torch.float32
        self.gradients = LeafGradients(
            self.parameters, self.effects.leaves, least_dtype, self.scaled
        )
        self.own_scaler = context.own_scaler
        may_overlap = all(inspector.allows_overlap for inspector in inspectors)
        forecast = context.forecast_for(name, repeat) if may_overlap else None
        self.lender = Lender(self.gradients, self.sum)
        self.overlap = Overlap(forecast, world, self.effects, self.lender)
        is_bold = self.takes_short_cuts and name not in context.cautious
        self._lends = is_bold and bool(forecast or (len(data) > 1 and not settings.deterministic))
        self._defers_weights = is_bold and self.device.type == "cuda"
        self.may_repeat = self._lends or self._defers_weights or self.overlap.may_act
        # Whether gradients were summed too early, so that all ranks must compute the phase again.
        self.must_repeat = False
        self.touched: set[str] = set()
        # The means of the rows whose keys begin with MARK.
        self.marks: dict[str, float] = {}
        # The mean loss of the global batch, if `backward` was told of it.
        self.loss: float | None = None
        self._pooled = Pooled({}, [], [])
        self._summaries: dict[str, float] = {}
        self._norm = 0.0
        self._layout = FlatLayout({})
        # Waits until the GPU has computed this rank's share.
        self._own_work: Callable[[], object] | None = None

    def compute(
        self, run: Callable[[MicroBatch], None], weight: float = 1.0, prepare: Prepare = bool
    ) -> None:
        with closing(self.micro_batches(False, prepare)) as micro_batches:
            for micro in micro_batches:
                if micro.size:
                    run(micro)
        self.sum_up(weight)

    def update(self, before_update: Callable[[], object] | None = None) -> bool:
        if not self.hand_out():
            return False
        if before_update:
            with torch.no_grad():
                before_update()
        for optimizer in self.optimizers:
            _step(optimizer)
        self.clear()
        self.commit()
        return True

    def micro_batches(
        self, may_be_edited: bool = True, prepare: Prepare = bool
    ) -> Generator[MicroBatch, None, None]:
        """This rank's share. Between its yields, each one's `.grad` is taken into the sum."""
        context = self.context
        with (
            self._others_frozen(),
            self.effects.recording(),
            context.stock_layers.recomputing_alike(),
        ):
            self.clear()
            for inspector in self.inspectors:
                inspector.open(self.position)
            prepare()
            for inspector in self.inspectors:
                yield from self._besides_the_sum(inspector.before_share())
            if self.halts:
                return
            try:
                yield from self.share(may_be_edited)
            finally:
                self.lender.end()
                self.lender.allowed = False
            for inspector in self.inspectors:
                yield from self._besides_the_sum(inspector.after_share())
            self._pooled = self.pool_reports()
            # A rank whose micro-batches did not need a shared tensor still needs its update.
            for address in self._pooled.derived:
                self.effects.leaf(address)

    def backward(self, micro: MicroBatch, loss: Loss | None, retain_graph: bool = False) -> None:
        self.gradients.require_none_unscaled()
        with self._without_autocast():
            total = micro._total_of(loss, self.name_of)
            if total.requires_grad:
                if self.context.settings.precision != "fp32" and not is_tracing():
                    # torch 2.9 would give a reentrant checkpoint cached casts without gradients.
                    torch.clear_autocast_cache()
                if self.lender.allowed and not is_tracing():
                    self.lender.before_backward(micro.factor)
                # Not autograd.grad, which skips what lies inside a reentrant checkpoint.
                self._with_loss_scale(total).backward(retain_graph=retain_graph)
        self.gradients.after_backward()

    def name_of(self, term: str) -> str:
        return f"{self.name}/{term}" if self.name else term

    def differentiate(self, work: Work, micro: MicroBatch) -> None:
        with torch.set_grad_enabled(bool(self.optimizers)):
            loss = work(micro)
            if self.optimizers:
                self.backward(micro, loss)

    def rewind(self, micro: MicroBatch) -> None:
        """Undo what computing the current micro-batch has done so far."""
        self.lender.end()
        self.gradients.clear()
        self.effects.take_unfiled()
        self.context.stock_layers.rewind()
        for inspector in self.inspectors:
            inspector.rewind(micro)
        micro._logged, micro._losses = [], {}
        reseed(self.context.world.device, *self.position, micro.index)

    def clear(self) -> None:
        self.gradients.clear()

    def sum_up(self, weight: float = 1.0) -> None:
        """Leaves the global batch's gradient in `.grad`."""
        if self.halts:
            return
        context, pooled = self.context, self._pooled
        total = total_weight(pooled.rows, context.settings.micro_batches)
        self.assign_means(weight / (self.scale * total))
        # For what follows the phase. Before the wait, after which a GPU is idle.
        reseed(self.device, *self.position, "commit")
        self._summaries = summarize(pooled.rows, self.gradient_norm(), self.largest, self._own_work)
        self.loss = self._summaries.pop(LOGGED + TOTAL, None)
        self._norm = self._summaries.pop(NORM)
        self.sum.release()
        marks = {key: pooled.rows.pop(key) for key in list(pooled.rows) if key.startswith(MARK)}
        self.marks = {key: self._summaries.get(key, 0.0) for key in marks}
        has_failed = bool(self.marks.get(REPEAT))
        if has_failed or self.lender.is_seen:
            context.cautious.add(self.name)
        self.must_repeat = not self.learn(has_failed or bool(self.marks.get(CHANGED))) or has_failed
        for inspector in self.inspectors:
            inspector.review(marks, self.marks, self._norm)
        context.world.require_intact()

    def hand_out(self) -> bool:
        """False, and no `.grad` is left, if something is not finite or the step is left out."""
        progress = self.context.progress
        if is_among(progress.step + 1, self.context.settings.skip_steps):
            self.loss, progress.skipped_updates = math.nan, progress.skipped_updates + 1
            self._show_the_scaler_an_overflow()
            return False
        if culprits := [key for key, value in self._summaries.items() if not math.isfinite(value)]:
            self.clear()
            losses = [key.removeprefix(LOGGED) for key in culprits if key.startswith(LOGGED)]
            self.health.note_skip(", ".join(losses or culprits[:3]), self.scaled)
            self._show_the_scaler_an_overflow()
            return False
        doing(f"updating after {self.label}")
        if progress.without_gradient:
            found = {path for path, p in self.parameters.items() if p.grad is not None}
            progress.without_gradient = [p for p in progress.without_gradient if p not in found]
        return True

    def gradient_norm(self) -> Tensor:
        """Of what is in `.grad` now."""
        found = [g for g in map(get_grad, self.parameters.values()) if g is not None]
        return total_of(norms_of(found, self.context.settings.deterministic), self.device)

    @torch.no_grad()
    def clip(self, max_norm: float) -> Tensor:
        norm = self.gradient_norm()
        clip_(
            [local(p.grad) for p in self.parameters.values() if p.grad is not None], norm, max_norm
        )
        return norm

    @torch.no_grad()
    def commit(self) -> None:
        """Apply what the micro-batches reported."""
        progress = self.context.progress
        for inspector in self.inspectors:
            inspector.commit()
        for address in sorted(self.effects.updates):
            for update in self.effects.updates[address]:
                update()
        for key, rows in self._pooled.rows.items():
            if not key.startswith((LOGGED, WEIGHTED)):
                self.context.names.method(key.removeprefix(TO_HOST))(rows)
        for key, value in self._summaries.items():
            if key.startswith(LOGGED):
                progress.log(key.removeprefix(LOGGED), value)
        progress.skips_in_a_row.pop(self.name, None)
        if self.scaled:
            progress.loss_scale.grow()
        if self.parameters:
            self.health.note_update(self.loss, self._norm, self._summaries[GRADIENT])

    def share(self, may_be_edited: bool) -> Iterator[MicroBatch]:
        """Yields this rank's micro-batches, and adds the gradients of each to the sum."""
        with self.overlap:
            for count, (index, data) in enumerate(self.data.items(), 1):
                micro, is_last = self.begin_micro_batch(index, data), count == len(self.data)
                self.lender.allowed = self._lends and not any(
                    inspector.looks_at(index) for inspector in self.inspectors
                )
                with (
                    self.overlap.watching(micro, may_be_edited) if is_last else nullcontext(),
                    self.computing(micro),
                ):
                    yield micro
                # In no variable, which would keep them during the next micro-batch.
                if is_last and self.overlap.is_acting:
                    self._weighted(micro, is_summed=True)
                else:
                    self.sum.add(micro.index, self._weighted(micro))
            self._end_of_share()

    def _besides_the_sum(self, extras: Extras) -> Iterator[MicroBatch]:
        for index, data in extras:
            with self.computing(micro := self.begin_micro_batch(index, data)):
                yield micro
            self.take_gradients(micro)
            self.effects.take_unfiled()

    def begin_micro_batch(self, index: int, data: Any) -> MicroBatch:
        self.context.world.require_intact()
        doing(f"computing {self.label}, micro-batch {index}")
        full = self.context.settings.micro_batch
        data, size = (data.data, data.size) if isinstance(data, Short) else (data, full)
        weight = 1 if size == full else size / full
        return MicroBatch(index, size, data, self.effects, weight, False, self._defers_weights)

    @contextmanager
    def computing(self, micro: MicroBatch) -> Iterator[None]:
        with ExitStack() as around:
            for inspector in self.inspectors:
                around.enter_context(inspector.computing(micro))
            with self.context.stock_layers.reporting(), self.context.autocast():
                reseed(self.device, *self.position, micro.index)
                for inspector in () if micro._is_draft else self.inspectors:
                    inspector.begin(micro)
                yield

    def take_gradients(self, micro: MicroBatch) -> Gradients:
        """Removes from `.grad` those of a micro-batch that has been computed."""
        gradients = self.gradients.take()
        for inspector in self.inspectors:
            inspector.see(gradients)
            inspector.end(micro, self.effects.unfiled)
        return gradients

    def _weighted(self, micro: MicroBatch, is_summed: bool = False) -> Gradients:
        """Files its rows, and gives its gradients, weighted unless the sum has them already."""
        released = self.lender.released
        self.lender.end(micro.factor)
        gradients = self.take_gradients(micro)
        micro._counts |= bool(gradients or released or not self.parameters)
        weight = micro._file(TOTAL, micro.size / self.context.settings.micro_batch)
        if self.lender.is_spoilt:
            self.effects.add_rows(REPEAT, torch.ones((), device=self.device))
        self.effects.file_rows()
        if isinstance(weight, float) and not weight:
            return {}
        self.touched.update(gradients, released)
        scale_([] if is_summed else list(gradients.values()), weight)
        return gradients

    def _end_of_share(self) -> None:
        doing(f"summing {self.label}")
        if self.device.type == "cuda" and self.context.world.size > 1:
            self._own_work = torch.cuda.current_stream(self.device).record_event().synchronize

    def pool_reports(self) -> Pooled:
        """Gives every rank what all micro-batches have reported."""
        rows, leaves = self.effects.take_rows(), set(self.effects.leaves)
        return self.context.reports.pool(rows, leaves, self.touched, self.name)

    def assign_means(self, factor: float | Tensor) -> None:
        """Puts the sum times `factor` in `.grad`."""
        names, leaves = (
            self.context.names.last_first(self._pooled.touched),
            self.gradients.by_name(),
        )
        self._layout = FlatLayout(
            {name: leaves[name] for name in names}, self.gradients.least_dtype
        )
        if not self.overlap.is_acting:
            self.sum.total(self._layout)
        scale_(self.sum.buffers, factor)
        if self.overlap.fits(self._layout):
            self._assign(self.sum.sums)

    def largest(self) -> Tensor:
        """The largest element of the sum, or NaN."""
        return largest_in(self.sum.buffers, self.device)

    def learn(self, has_changed: bool) -> bool:
        """Learns from how the sum went. Returns False if the phase must be computed again."""
        return self.overlap.learn(self._layout, has_changed)

    def _show_the_scaler_an_overflow(self) -> None:
        """A program's own GradScaler expects gradients, and skips the update if one is infinite."""
        for optimizer in self.optimizers if self.own_scaler else ():
            held = (p for group in optimizer.param_groups for p in group["params"])
            if (parameter := next((p for p in held if p.requires_grad), None)) is not None:
                parameter.grad = torch.full_like(parameter, math.inf)

    def _with_loss_scale(self, loss: Tensor) -> Tensor:
        if not self.scaled:
            return loss
        return loss * (untraced(_loss_scale, self.context) if is_tracing() else self.scale)

    def _without_autocast(self) -> AbstractContextManager[object]:
        kind = self.context.world.device.type
        return (
            torch.autocast(kind, enabled=False)
            if torch.is_autocast_enabled(kind)
            else nullcontext()
        )

    def _assign(self, gradients: Gradients) -> None:
        for path, parameter in self.parameters.items():
            if (gradient := gradients.get(path)) is not None:
                is_wider = gradient.dtype != parameter.dtype
                set_grad(parameter, gradient.to(parameter.dtype) if is_wider else gradient)
        # One at a time and by name: a parameter's contributions then add up in a fixed order.
        for address, derived in sorted(self.effects.derived.items()):
            if address in gradients:
                derived.backward(gradients[address].to(derived.dtype))

    @contextmanager
    def _others_frozen(self) -> Iterator[None]:
        """Spare autograd the networks that this phase only passes through."""
        known = self.context.names.parameters
        others = known.items() if len(known) != len(self.parameters) else ()
        frozen = [p for p, path in others if path not in self.parameters and p.requires_grad]
        for parameter in frozen:
            parameter.requires_grad_(False)
        try:
            yield
        finally:
            for parameter in frozen:
                parameter.requires_grad_(True)


def _loss_scale(context: StepContext) -> Tensor:
    return torch.full((), context.progress.loss_scale.value, device=context.world.device)


def _step(optimizer: Optimizer) -> None:
    try:
        optimizer.step()
    except TypeError:
        closure = inspect.signature(optimizer.step).parameters.get("closure")
        if closure is None or closure.default is not closure.empty:
            raise
        raise Refusal(
            f"{type(optimizer).__name__} needs a closure, which step.optimize() does not give it.",
            "Call its step() yourself, with a closure that loops over step.micro_batches().",
        ) from None
