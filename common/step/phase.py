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
from common.step.micro_batch import (
    LOGGED,
    WEIGHT,
    WEIGHTED,
    Loss as Loss,
    MicroBatch as MicroBatch,
    means_of,
)
from common.step.report_pool import Pooled
from common.step.seeds import reseed
from common.step.sums import AllReduceSum, FlatLayout, Gradients, GradientSum, TreeSum, added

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
        self.parameters = parameters or {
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
        self.sum: GradientSum = make_sum(world, settings.micro_batches)
        # One type for all of the tree, or it would change where the ranks' shares meet.
        doubles = (p.dtype == torch.float64 for p in self.parameters.values())
        is_double = settings.deterministic and any(doubles)
        self.least_dtype = torch.float64 if is_double else torch.float32
        self.touched: set[str] = set()
        # The mean loss of the global batch, if `backward` was told of it.
        self.loss: float | None = None
        self._scaled_gradients: Gradients = {}
        self._pooled = Pooled({}, [], [])
        self._summaries: dict[str, float] = {}
        self._means: Gradients = {}

    def compute(self, work: Callable[[MicroBatch], Loss | None], weight: float = 1.0) -> None:
        compiler = self.context.compiler
        with closing(self.micro_batches()) as micro_batches:
            for micro in micro_batches:
                if compiler:
                    compiler.run(
                        self.name, self.effects, partial(self._compute_afresh, work, micro)
                    )
                else:
                    self._compute(work, micro)
        self.sum_up(weight)

    def update(self, before_update: Callable[[], object] | None = None) -> bool:
        if not self.hand_out():
            return False
        if before_update:
            with torch.no_grad():
                before_update()
        for optimizer in self.optimizers:
            _step(optimizer)
        self._take_gradients()
        self.commit()
        return True

    def micro_batches(self) -> Generator[MicroBatch, None, None]:
        """This rank's share. Between its yields, each one's `.grad` is taken into the sum."""
        context, stock_layers = self.context, self.context.stock_layers
        with self._others_frozen(), self.effects.recording(), stock_layers.recomputing_alike():
            self._take_gradients()
            for index, data in self.data.items():
                context.world.require_intact()
                doing(f"computing {self.label}, micro-batch {index}")
                micro = MicroBatch(index, context.settings.micro_batch, data, self.effects)
                with stock_layers.reporting(), context.autocast():
                    reseed(context.world.device, *self.position, index)
                    yield micro
                self._collect(micro)
            doing(f"summing {self.label}")
            rows, leaves = self.effects.take_rows(), set(self.effects.leaves)
            self._pooled = context.reports.pool(rows, leaves, self.touched, self.name)
            # A rank whose micro-batches did not need a shared tensor still needs its update.
            for address in self._pooled.derived:
                self.effects.leaf(address)

    def backward(self, micro: MicroBatch, loss: Loss | None, retain_graph: bool = False) -> None:
        self._require_only_scaled_gradients()
        with self._without_autocast():
            total = micro._total_of(loss, lambda term: f"{self.name}/{term}" if self.name else term)
            if total.requires_grad:
                # Not autograd.grad, which skips what lies inside a reentrant checkpoint.
                (total * self.scale).backward(retain_graph=retain_graph)
        if self.scaled:
            self._scaled_gradients = added(self._scaled_gradients, self._take_gradients())

    def sum_up(self, weight: float = 1.0) -> None:
        context, pooled = self.context, self._pooled
        leaves = {**self.parameters, **self.effects.leaves}
        layout = FlatLayout({name: leaves[name] for name in pooled.touched}, self.least_dtype)
        device, count = context.world.device, context.settings.micro_batches
        flat = self.sum.total(layout) if pooled.touched else torch.zeros(1, device=device)
        weights = pooled.rows.pop(WEIGHT, None)
        flat *= weight / (
            self.scale * (count if weights is None else count - len(weights) + weights.sum())
        )
        self._summaries, self._means = self._summarize(pooled, flat), layout.views(flat)
        self.loss = self._summaries.pop(LOGGED + _TOTAL, None)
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

    def _compute(self, work: Callable[[MicroBatch], Loss | None], micro: MicroBatch) -> None:
        with torch.set_grad_enabled(bool(self.optimizers)):
            loss = work(micro)
            if self.optimizers:
                self.backward(micro, loss)

    def _compute_afresh(self, work: Callable[[MicroBatch], Loss | None], micro: MicroBatch) -> None:
        """The compiler may give up in the middle of a micro-batch, and run it again eagerly."""
        self._take_gradients()
        self.context.stock_layers.rewind()
        micro._logged, micro._losses = [], {}
        reseed(self.context.world.device, *self.position, micro.index)
        self._compute(work, micro)

    def _collect(self, micro: MicroBatch) -> None:
        self._require_only_scaled_gradients()
        gradients = self._scaled_gradients if self.scaled else self._take_gradients()
        weight, self._scaled_gradients = micro._file(_TOTAL), {}
        self.effects.file_rows()
        if weight == 0:
            gradients = {}
        elif weight != 1 and gradients:
            torch._foreach_mul_(list(gradients.values()), weight)
        self.touched.update(gradients)
        self.sum.add(micro.index, gradients)

    def _take_gradients(self) -> Gradients:
        """Each in memory of its own, so that it can be changed in place."""
        gradients, storages = {}, set()
        for leaves in (self.parameters, self.effects.leaves):
            for name, leaf in leaves.items():
                if (gradient := leaf.grad) is None:
                    continue
                if gradient.element_size() < self.least_dtype.itemsize:
                    gradient = gradient.to(self.least_dtype)
                # Leaves whose views were added get views of one gradient.
                elif (storage := gradient.untyped_storage()) in storages:
                    gradient = gradient.clone()
                else:
                    storages.add(storage)
                gradients[name], leaf.grad = gradient, None
        return gradients

    def _require_only_scaled_gradients(self) -> None:
        if self.scaled and self._take_gradients():
            raise Refusal(
                "With precision=fp16, a plain loss.backward() would miss the loss scale.",
                "Call step.backward(loss) instead, or use bf16.",
            )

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
