"""A phase: every micro-batch reads the same state, and their results commit as a whole."""

import logging
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.optim import Optimizer

from common.distributed.activity import doing, waiting_for_peers
from common.distributed.world import World
from common.errors import Failure
from common.step.compiling import Compiler
from common.step.effects import TO_HOST, Effects
from common.step.progress import Progress
from common.step.report_pool import Pooled, ReportPool
from common.step.seeds import reseed
from common.step.state import Addresses
from common.step.stock_layers import StockLayers
from common.step.sums import AllReduceSum, FlatLayout, GradientSum, TreeSum

Loss = Tensor | Mapping[str, Tensor]

log = logging.getLogger("anyrank")

_LOGGED = "="  # Starts the keys of logged values; no method's address does.
_AUTOCAST_TYPES = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}


class StepSettings(Protocol):
    """All that a step reads of a run's settings."""

    @property
    def seed(self) -> int: ...
    @property
    def micro_batch(self) -> int: ...
    @property
    def micro_batches(self) -> int: ...
    @property
    def precision(self) -> str: ...
    @property
    def deterministic(self) -> bool: ...
    @property
    def sync_batch_norm(self) -> bool: ...
    @property
    def max_skips(self) -> int: ...


@dataclass
class StepContext:
    """What the phases of every step share."""

    world: World
    settings: StepSettings
    addresses: Addresses
    progress: Progress
    autocasts: bool = True
    compiler: Compiler | None = None
    reports: ReportPool = field(init=False)
    stock_layers: StockLayers = field(init=False)

    def __post_init__(self) -> None:
        self.reports = ReportPool(self.world)
        self.stock_layers = StockLayers(self.addresses.modules.values())
        self.addresses.add("(stock layers)", self.stock_layers)


@dataclass
class MicroBatch:
    index: int
    size: int
    data: Any
    _effects: Effects

    def log(self, name: str, value: Tensor | float) -> None:
        """Add the mean of `value` over all micro-batches to the metrics."""
        self._effects.add_rows(_LOGGED + name, torch.as_tensor(value).detach().float().mean())


class Phase:
    def __init__(
        self,
        context: StepContext,
        name: str,
        repeat: int,
        data: Mapping[int, Any],
        optimizers: Sequence[Optimizer],
    ) -> None:
        self.context = context
        self.name = name
        self.data = data
        self.optimizers = optimizers
        world, settings = context.world, context.settings
        self.position = (settings.seed, context.progress.step, name, repeat)
        self.scaled = settings.precision == "fp16" and bool(optimizers)
        self.scale = context.progress.loss_scale.value if self.scaled else 1.0
        batch_norm_world = world if settings.sync_batch_norm and world.size > 1 else None
        self.effects = Effects(
            context.addresses, world.device, batch_norm_world, context.stock_layers.deferring
        )
        make_sum = TreeSum if settings.deterministic else AllReduceSum
        self.sum: GradientSum = make_sum(world, settings.micro_batches)
        self.touched: set[str] = set()
        self.parameters = {
            path: parameter
            for optimizer in optimizers
            for path, parameter in context.addresses.optimized_by(optimizer).items()
        }

    def run(
        self,
        work: Callable[[MicroBatch], Loss | None],
        weight: float = 1.0,
        before_update: Callable[[], object] | None = None,
    ) -> bool:
        context = self.context
        with self._others_frozen(), self.effects.recording():
            for index, data in self.data.items():
                micro_batch = partial(self._run_micro_batch, work, index, data)
                if context.compiler:
                    context.compiler.run(self.name, self.effects, micro_batch)
                else:
                    micro_batch()
                self.effects.file_rows()
            doing(f"summing phase {self.name}")
            rows = self.effects.take_rows()
            pooled = context.reports.pool(rows, set(self.effects.leaves), self.touched, self.name)
            # A rank whose micro-batches did not need a shared tensor still needs its update.
            for address in pooled.derived:
                self.effects.leaf(address)
        leaves = {**self.parameters, **self.effects.leaves}
        layout = FlatLayout({name: leaves[name] for name in pooled.touched})
        flat = (
            self.sum.total(layout)
            if pooled.touched
            else torch.zeros(1, device=context.world.device)
        )
        flat *= weight / (self.scale * context.settings.micro_batches)

        reseed(context.world.device, *self.position, "commit")
        summaries = self._summarize(pooled, flat)
        if not all(map(math.isfinite, summaries.values())):
            self._skip([key for key, value in summaries.items() if not math.isfinite(value)])
            return False
        doing(f"updating after phase {self.name}")
        self._update(layout.views(flat), before_update)
        self._apply_reports(pooled, summaries)
        return True

    def _run_micro_batch(
        self, work: Callable[[MicroBatch], Loss | None], index: int, data: Any
    ) -> None:
        with self.context.stock_layers.reporting():
            self._forward_and_backward(work, index, data)

    def _forward_and_backward(
        self, work: Callable[[MicroBatch], Loss | None], index: int, data: Any
    ) -> None:
        doing(f"computing phase {self.name}, micro-batch {index}")
        device, settings = self.context.world.device, self.context.settings
        reseed(device, *self.position, index)
        micro = MicroBatch(index, settings.micro_batch, data, self.effects)
        dtype = _AUTOCAST_TYPES[settings.precision] if self.context.autocasts else None
        with (
            torch.set_grad_enabled(bool(self.optimizers)),
            torch.autocast(device.type, dtype, enabled=dtype is not None),
        ):
            result = work(micro)
        if not self.optimizers:
            return
        loss = self._logged_total(result, micro)
        candidates = {**self.parameters, **self.effects.leaves}
        leaves = {name: leaf for name, leaf in candidates.items() if leaf.requires_grad}
        gradients = {}
        if loss.requires_grad and leaves:
            found = torch.autograd.grad(loss * self.scale, list(leaves.values()), allow_unused=True)
            gradients = {name: g for name, g in zip(leaves, found, strict=True) if g is not None}
        self.touched.update(gradients)
        self.sum.add(index, gradients)

    def _logged_total(self, result: Loss | None, micro: MicroBatch) -> Tensor:
        if isinstance(result, Tensor):
            terms = {f"{self.name}/loss": result}
        else:
            terms = {f"{self.name}/{name}": term for name, term in (result or {}).items()}
        if not terms or any(term.numel() != 1 for term in terms.values()):
            raise TypeError(f"Phase {self.name} must return one number, or a dictionary of them")
        for name, term in terms.items():
            micro.log(name, term)
        return torch.stack([term.reshape(()) for term in terms.values()]).sum()

    def _summarize(self, pooled: Pooled, flat: Tensor) -> dict[str, float]:
        """One number for everything that must be finite. This is the phase's one wait for the GPU,
        so rows that are wanted on the host come along.
        """
        values = {key: rows.float().mean() for key, rows in pooled.rows.items() if rows.numel()}
        # The extremes are finite only if every element is, and cannot overflow as a sum could.
        low, high = flat.aminmax()
        values["the gradient"] = torch.maximum(-low, high).float().to(self.context.world.device)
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
        return dict(zip(values, numbers.tolist(), strict=True))

    def _update(
        self, gradients: dict[str, Tensor], before_update: Callable[[], object] | None
    ) -> None:
        for path, parameter in self.parameters.items():
            gradient = gradients.get(path)
            parameter.grad = None if gradient is None else gradient.to(parameter.dtype)
        # One at a time and by name: a parameter's contributions then add up in a fixed order.
        for address, derived in sorted(self.effects.derived.items()):
            if address in gradients:
                derived.backward(gradients[address].to(derived.dtype))
        if before_update:
            with torch.no_grad():
                before_update()
        for optimizer in self.optimizers:
            optimizer.step()
        for parameter in self.parameters.values():
            parameter.grad = None

    @torch.no_grad()
    def _apply_reports(self, pooled: Pooled, summaries: dict[str, float]) -> None:
        progress = self.context.progress
        for address in sorted(self.effects.updates):
            for update in self.effects.updates[address]:
                update()
        for key, rows in pooled.rows.items():
            if key.startswith(_LOGGED):
                progress.log(key.removeprefix(_LOGGED), summaries[key])
            else:
                self.context.addresses.method(key.removeprefix(TO_HOST))(rows)
        progress.skips_in_a_row.pop(self.name, None)
        if self.scaled:
            progress.loss_scale.grow()

    def _skip(self, culprits: list[str]) -> None:
        progress = self.context.progress
        progress.skipped_updates += 1
        losses = [key.removeprefix(_LOGGED) for key in culprits if key.startswith(_LOGGED)]
        what = f"{', '.join(losses or culprits[:3])} of phase {self.name}"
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
