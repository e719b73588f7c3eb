"""Summing buckets of gradients while the rank's last backward pass is still making others.

Nobody knows in advance which gradients a phase will make, or when one is final. So the phase's
earlier runs serve as a forecast, which is first only checked and then acted on. The sum is in
place, so a forecast that fails then makes all ranks compute the phase again.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from common.distributed.sender import Sender
from common.distributed.world import World
from common.state.norms import scale_
from common.step.effects import Effects
from common.step.gradients import Gradients
from common.step.lending import Lender, Weight
from common.step.micro_batch import MARK, MicroBatch
from common.step.sums import FlatLayout

# The key of the rows in which ranks say whether a gradient changed after it was taken as final.
CHANGED = MARK + "changed"

_BACK_OFF = 8


@dataclass
class Forecast:
    """All ranks share it, but for `arrivals`. `order` is that in which rank 0 fills the buckets."""

    buckets: list[tuple[str, ...]] = field(default_factory=list)
    shared: list[str] = field(default_factory=list)
    order: list[int] = field(default_factory=list)
    # The most times that autograd has added to each gradient in one micro-batch.
    arrivals: Counter[str] = field(default_factory=Counter)
    hits: int = 0
    hits_needed: int = 1


class Overlap:
    """A context round one rank's micro-batches of a phase. Without a forecast it does nothing."""

    def __init__(
        self,
        forecast: Forecast | None,
        world: World,
        effects: Effects,
        lender: Lender,
    ) -> None:
        self.forecast = forecast
        self.world = world
        self.effects = effects
        self.lender, self.gradients, self.sum = lender, lender.gradients, lender.sum
        self._layout: FlatLayout | None = None
        self._sender: Sender | None = None
        self._ready: list[int] = []

    @property
    def is_acting(self) -> bool:
        return self._layout is not None

    @property
    def may_act(self) -> bool:
        return bool(self.forecast and self.forecast.hits >= self.forecast.hits_needed)

    def __enter__(self) -> None:
        forecast, leaves = self.forecast, self.gradients.leaves
        if not (forecast and self.may_act):
            return
        names = [name for bucket in forecast.buckets for name in bucket]
        if all(name in leaves or name in forecast.shared for name in names):
            for address in forecast.shared:
                self.effects.leaf(address)
            layout = FlatLayout({name: leaves[name] for name in names}, self.gradients.least_dtype)
            self._layout = layout if layout.names_by_bucket == forecast.buckets else None

    def __exit__(self, kind: object, *_: object) -> None:
        if kind is None and self._layout and not self._sender:
            self._begin()
            for bucket in range(len(self._layout.buckets)):
                self._send(bucket, None)
        if self._sender:
            (self._sender.finish if kind is None else self._sender.give_up)()

    @contextmanager
    def watching(self, micro: MicroBatch, may_be_edited: bool) -> Iterator[None]:
        """Round the rank's last micro-batch. A script may edit `.grad` after its backward pass."""
        forecast = self.forecast
        if not forecast or len(forecast.buckets) < 2:
            yield
            return
        self._begin()
        bucket_of = {name: n for n, names in enumerate(forecast.buckets) for name in names}
        awaited = [set(names) for names in forecast.buckets]
        arrivals: Counter[str] = Counter()
        changes: list[Callable[[], Tensor | bool]] = []

        def arrive(name: str, _leaf: Tensor) -> None:
            arrivals[name] += 1
            bucket = bucket_of[name]
            if not awaited[bucket]:
                changes.append(lambda: True)
            elif arrivals[name] >= forecast.arrivals[name]:
                awaited[bucket].discard(name)
                if not awaited[bucket]:
                    weight = micro.factor
                    changes.append(lambda: micro.factor is not weight and micro.factor != weight)
                    if may_be_edited and not (self.gradients.scaled or self.lender.is_unseen):
                        names = forecast.buckets[bucket]
                        changes.append(_watch_for_edits(partial(self.gradients.in_place, names)))
                    self._send(bucket, micro)

        with self._calling_on_arrival(arrive, bucket_of):
            yield
        forecast.arrivals |= arrivals
        for bucket in (bucket for bucket, names in enumerate(awaited) if names):
            self._send(bucket, micro)
        found = [change() for change in changes]
        rows = [torch.tensor(any(change is True for change in found), device="cpu")]
        for changed in (*rows, *(change for change in found if isinstance(change, Tensor))):
            self.effects.add_rows(CHANGED, changed)

    def fits(self, layout: FlatLayout) -> bool:
        """Whether the sum, if it was begun early, is of these gradients."""
        return not self._layout or self._layout.names_by_bucket == layout.names_by_bucket

    def learn(self, layout: FlatLayout, has_changed: bool) -> bool:
        """On every rank, from what the phase really made. False if it must be computed again."""
        forecast = self.forecast
        if not forecast:
            return True
        if has_changed or layout.names_by_bucket != forecast.buckets:
            forecast.buckets, forecast.hits = layout.names_by_bucket, 0
            forecast.shared = [name for name in layout.like if name in self.effects.leaves]
            forecast.hits_needed *= _BACK_OFF if self.is_acting else 1
            return not self.is_acting
        if len(forecast.buckets) > 1:
            forecast.hits += 1
            if forecast.hits == forecast.hits_needed:
                order = torch.tensor(self._ready or range(len(forecast.buckets)), device="cpu")
                forecast.order = self.world.broadcast_(order).tolist()
        return True

    def _begin(self) -> None:
        if self._layout and self.forecast:
            self.sum.open(self._layout)
            self._sender = Sender(self.forecast.order, self.world.device)

    @torch.no_grad()
    def _send(self, bucket: int, micro: MicroBatch | None) -> None:
        self._ready.append(bucket)
        if not (self._layout and self._sender):
            return
        part = self._layout.buckets[bucket]
        last = None
        if micro:
            last = micro.index, _times(self.gradients.peek(part.like), micro.factor)
        self._sender.offer(bucket, self.sum.close(part, last))
        self.lender.release(part.like)

    @contextmanager
    def _calling_on_arrival(
        self, arrive: Callable[[str, Tensor], None], names: dict[str, int]
    ) -> Iterator[None]:
        def hook(name: str, leaf: Tensor) -> None:
            if name in names and leaf.requires_grad:
                added = leaf.register_post_accumulate_grad_hook(partial(arrive, name))
                hooks.callback(added.remove)

        with ExitStack() as hooks:
            for name, leaf in self.gradients.leaves.items():
                hook(name, leaf)
            self.effects.on_new_leaf = hook
            hooks.callback(setattr, self.effects, "on_new_leaf", None)
            yield


def _times(gradients: Gradients, weight: Weight) -> Gradients:
    if isinstance(weight, float) and weight in (0, 1):
        return gradients if weight else {}
    products = {name: gradient.clone() for name, gradient in gradients.items()}
    scale_(list(products.values()), weight)
    return products


def _watch_for_edits(read: Callable[[], Gradients]) -> Callable[[], Tensor | bool]:
    """Says later whether they were edited. An edit through `.data` shows only in the values."""

    def marks(gradients: Gradients) -> list[tuple[int, int]]:
        return [(id(gradient), gradient._version) for gradient in gradients.values()]

    @torch.no_grad()
    def digest() -> Tensor:
        filled = [gradient for gradient in before.values() if gradient.numel()]
        numbers = [*torch._foreach_norm(filled), *torch._foreach_max(filled)]
        return torch.stack(numbers).view(torch.uint8)

    before = read()
    old_marks, old_digest = marks(before), digest()
    return lambda: marks(read()) != old_marks or (digest() != old_digest).any()
