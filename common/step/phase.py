"""A phase: every micro-batch reads the same state, and their results commit as a whole."""

import inspect
import logging
import math
from collections.abc import Callable, Generator, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from common.distributed.activity import doing, waiting_for_peers
from common.errors import Failure, Refusal
from common.step.context import StepContext as StepContext
from common.step.divergence import Trend
from common.step.effects import TO_HOST, Effects
from common.step.gradients import Gradients, LeafGradients
from common.step.micro_batch import (
    LOGGED,
    WEIGHT,
    WEIGHTED,
    Loss as Loss,
    MicroBatch as MicroBatch,
    means_of,
)
from common.step.overlap import CHANGED, Overlap
from common.step.report_pool import Pooled
from common.step.seeds import reseed
from common.step.sums import AllReduceSum, FlatLayout, TreeSum
from common.step.tracing import is_tracing, untraced

log = logging.getLogger("anyrank")

_TOTAL = "(total)"
_GRADIENT = "the gradient"
# Optimisers square it, and float32 ends at 3.4e38.
_LARGEST_GRADIENT = 1e19


class Phase:
    """`micro_batches` and `sum_up` change no state, and so can be done again by other ranks.

    Then comes `hand_out`, and `commit` if that allows it. `compute` and `update` wrap the halves.

    Without `parameters`, those of the optimisers get gradients. A phase without a name logs its
    terms under their own.
    """

    def __init__(
        self,
        context: StepContext,
        name: str,
        repeat: int,
        data: Mapping[int, Any],
        optimizers: Sequence[Optimizer],
        parameters: Mapping[str, Tensor] | None = None,
    ) -> None:
        self.context = context
        self.name = name
        self.label = f"phase {name}" if name else "the step"
        self.data = data
        self.optimizers = optimizers
        world, settings, addresses = context.world, context.settings, context.addresses
        self.parameters = dict(parameters or {}) or {
            path: p
            for optimizer in optimizers
            for path, p in addresses.optimized_by(optimizer).items()
        }
        self.position = (settings.seed, context.progress.step, name, repeat)
        self.scaled = settings.precision == "fp16" and bool(self.parameters)
        self.scale = context.progress.loss_scale.value if self.scaled else 1.0
        batch_norm_world = world if settings.sync_batch_norm and world.size > 1 else None
        self.effects = Effects(
            addresses, world.device, batch_norm_world, context.stock_layers.deferring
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
        forecast = context.forecast_for(name, repeat)
        self.overlap = Overlap(forecast, world, self.effects, self.gradients, self.sum)
        # Whether gradients were summed too early, so that all ranks must compute the phase again.
        self.must_repeat = False
        self.touched: set[str] = set()
        # The mean loss of the global batch, if `backward` was told of it.
        self.loss: float | None = None
        self._pooled = Pooled({}, [], [])
        self._summaries: dict[str, float] = {}
        self._means: Gradients = {}

    def compute(self, work: Callable[[MicroBatch], Loss | None], weight: float = 1.0) -> None:
        compiler, tracer = self.context.compiler, self.context.tracer
        with closing(self.micro_batches(may_be_edited=False)) as micro_batches:
            for micro in micro_batches:
                if tracer and self.optimizers:
                    tracer.run(self, work, micro)
                elif compiler:
                    compiler.run(
                        self.name, self.effects, partial(self._compute_afresh, work, micro)
                    )
                else:
                    self.differentiate(work, micro)
        self.sum_up(weight)

    def update(self, before_update: Callable[[], object] | None = None) -> bool:
        if not self.hand_out():
            return False
        if before_update:
            with torch.no_grad():
                before_update()
        for optimizer in self.optimizers:
            _step(optimizer)
        self.gradients.clear()
        self.commit()
        return True

    def micro_batches(self, may_be_edited: bool = True) -> Generator[MicroBatch, None, None]:
        """This rank's share. Between its yields, each one's `.grad` is taken into the sum."""
        context, stock_layers = self.context, self.context.stock_layers
        with self._others_frozen(), self.effects.recording(), stock_layers.recomputing_alike():
            self.gradients.clear()
            with self.overlap:
                for count, (index, data) in enumerate(self.data.items(), 1):
                    context.world.require_intact()
                    doing(f"computing {self.label}, micro-batch {index}")
                    micro = MicroBatch(index, context.settings.micro_batch, data, self.effects)
                    is_last = count == len(self.data)
                    with (
                        self.overlap.watching(micro, may_be_edited) if is_last else nullcontext(),
                        stock_layers.reporting(),
                        context.autocast(),
                    ):
                        reseed(context.world.device, *self.position, index)
                        yield micro
                    self._collect(micro, is_summed=is_last and self.overlap.is_acting)
                doing(f"summing {self.label}")
            rows, leaves = self.effects.take_rows(), set(self.effects.leaves)
            self._pooled = context.reports.pool(rows, leaves, self.touched, self.name)
            # A rank whose micro-batches did not need a shared tensor still needs its update.
            for address in self._pooled.derived:
                self.effects.leaf(address)

    def backward(self, micro: MicroBatch, loss: Loss | None, retain_graph: bool = False) -> None:
        self.gradients.require_none_unscaled()
        with self._without_autocast():
            total = micro._total_of(loss, lambda term: f"{self.name}/{term}" if self.name else term)
            if total.requires_grad:
                # Not autograd.grad, which skips what lies inside a reentrant checkpoint.
                self._with_loss_scale(total).backward(retain_graph=retain_graph)
        self.gradients.after_backward()

    def differentiate(self, work: Callable[[MicroBatch], Loss | None], micro: MicroBatch) -> None:
        with torch.set_grad_enabled(bool(self.optimizers)):
            loss = work(micro)
            if self.optimizers:
                self.backward(micro, loss)

    def rewind(self, micro: MicroBatch) -> None:
        """Undo what computing the current micro-batch has done so far."""
        self.gradients.clear()
        self.effects.take_unfiled()
        self.context.stock_layers.rewind()
        micro._logged, micro._losses = [], {}
        reseed(self.context.world.device, *self.position, micro.index)

    def sum_up(self, weight: float = 1.0) -> None:
        context, pooled, leaves = self.context, self._pooled, self.gradients.leaves
        names = context.addresses.last_first(pooled.touched)
        layout = FlatLayout({name: leaves[name] for name in names}, self.gradients.least_dtype)
        device, count = context.world.device, context.settings.micro_batches
        if self.overlap.is_acting:
            flat = self.sum.flat
        else:
            flat = self.sum.total(layout) if names else torch.zeros(1, device=device)
        weights = pooled.rows.pop(WEIGHT, None)
        flat *= weight / (
            self.scale * (count if weights is None else count - len(weights) + weights.sum())
        )
        self._summaries = self._summarize(pooled, flat)
        self.loss = self._summaries.pop(LOGGED + _TOTAL, None)
        pooled.rows.pop(CHANGED, None)
        self.must_repeat = not self.overlap.learn(layout, bool(self._summaries.pop(CHANGED, 0)))
        self._means = {} if self.must_repeat else layout.views(flat)
        # From here on only `.grad` holds the buffer.
        self.sum.flat = flat.new_empty(0)
        context.world.require_intact()

    def hand_out(self) -> bool:
        """Leave the global batch's gradient in `.grad`; or nothing, if something is not finite."""
        reseed(self.context.world.device, *self.position, "commit")
        means, self._means = self._means, {}
        if culprits := [key for key, value in self._summaries.items() if not math.isfinite(value)]:
            self._skip(culprits)
            return False
        doing(f"updating after {self.label}")
        self._assign(means)
        return True

    @torch.no_grad()
    def commit(self) -> None:
        """Apply what the micro-batches reported."""
        progress = self.context.progress
        for address in sorted(self.effects.updates):
            for update in self.effects.updates[address]:
                update()
        for key, rows in self._pooled.rows.items():
            if not key.startswith((LOGGED, WEIGHTED)):
                self.context.addresses.method(key.removeprefix(TO_HOST))(rows)
        for key, value in self._summaries.items():
            if key.startswith(LOGGED):
                progress.log(key.removeprefix(LOGGED), value)
        progress.skips_in_a_row.pop(self.name, None)
        if self.scaled:
            progress.loss_scale.grow()
        if self.parameters:
            self._watch_for_divergence()

    def _watch_for_divergence(self) -> None:
        what, size = (
            ("gradient", self._summaries[_GRADIENT]) if self.loss is None else ("loss", self.loss)
        )
        trends, step = self.context.progress.trends, self.context.progress.step + 1
        if not (trend := trends.get(self.name)):
            trends[self.name] = Trend(first=abs(size), level=abs(size), calm_step=step)
        elif trend.observe(abs(size), step):
            log.warning(
                "Diverging: the %s of %s is %.3g at step %d, and was about %.3g up to step %d. "
                "The last checkpoint from before is kept.",
                *(what, self.label, size, step, trend.level, trend.calm_step),
            )

    def _compute_afresh(self, work: Callable[[MicroBatch], Loss | None], micro: MicroBatch) -> None:
        """The compiler may give up in the middle of a micro-batch, and run it again eagerly."""
        self.rewind(micro)
        self.differentiate(work, micro)

    def _collect(self, micro: MicroBatch, is_summed: bool) -> None:
        gradients, weight = self.gradients.take(), micro._file(_TOTAL)
        self.effects.file_rows()
        gradients = gradients if weight else {}
        self.touched.update(gradients)
        if not is_summed:
            if weight != 1 and gradients:
                torch._foreach_mul_(list(gradients.values()), weight)
            self.sum.add(micro.index, gradients)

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

    def _summarize(self, pooled: Pooled, flat: Tensor) -> dict[str, float]:
        """One number for everything that must be finite. This is the phase's one wait for the GPU,
        so rows that are wanted on the host come along.
        """
        values = means_of(pooled.rows)
        # The extremes are finite only if every element is, and cannot overflow as a sum could.
        low, high = flat.aminmax()
        values[_GRADIENT] = torch.maximum(-low, high).float().to(self.context.world.device)
        wanted = {key: rows for key, rows in pooled.rows.items() if key.startswith(TO_HOST)}
        parts = [
            torch.stack(list(values.values())),
            *(r.float().flatten() for r in wanted.values()),
        ]
        # On a GPU the collectives were only queued: this is where a missing rank is waited for.
        with waiting_for_peers():
            numbers, *fetched = torch.cat(parts).cpu().split([len(part) for part in parts])
        for (key, rows), on_host in zip(wanted.items(), fetched, strict=True):
            pooled.rows[key] = on_host.view(rows.shape)
        summaries = dict(zip(values, numbers.tolist(), strict=True))
        if summaries[_GRADIENT] > _LARGEST_GRADIENT and flat.dtype == torch.float32:
            summaries["the gradient's square"] = math.inf
        return summaries

    def _assign(self, gradients: Gradients) -> None:
        for path, parameter in self.parameters.items():
            gradient = gradients.get(path)
            parameter.grad = None if gradient is None else gradient.to(parameter.dtype)
        # One at a time and by name: a parameter's contributions then add up in a fixed order.
        for address, derived in sorted(self.effects.derived.items()):
            if address in gradients:
                derived.backward(gradients[address].to(derived.dtype))
        progress = self.context.progress
        if progress.without_gradient:
            found = {path for path, p in self.parameters.items() if p.grad is not None}
            progress.without_gradient = [p for p in progress.without_gradient if p not in found]

    def _skip(self, culprits: list[str]) -> None:
        progress = self.context.progress
        progress.skipped_updates += 1
        losses = [key.removeprefix(LOGGED) for key in culprits if key.startswith(LOGGED)]
        what = f"{', '.join(losses or culprits[:3])} of {self.label}"
        if self.scaled and progress.loss_scale.back_off():
            log.debug("Overflow in %s: the loss scale is now %g.", what, progress.loss_scale.value)
            return
        streak = progress.skips_in_a_row[self.name] = progress.skips_in_a_row.get(self.name, 0) + 1
        if streak >= self.context.settings.max_skips:
            raise Failure(
                f"Not finite {streak} times in a row, up to step {progress.step + 1}: {what}.",
                "Check the data, lower the learning rate or use --set precision=fp32; then resume.",
            )
        if streak == 1:
            log.warning("Not finite at step %d: %s. Update skipped.", progress.step + 1, what)

    @contextmanager
    def _others_frozen(self) -> Iterator[None]:
        """Spare autograd the networks that this phase only passes through."""
        frozen = [
            parameter
            for parameter, path in self.context.addresses.parameters.items()
            if parameter.requires_grad and path not in self.parameters
        ]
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
