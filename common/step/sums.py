"""Summing the gradients of all micro-batches: by all-reduce, or along one fixed tree."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property, lru_cache, partial, reduce
from typing import Generic, TypeVar

import torch
from torch import Tensor

from common.distributed.cpus import return_freed_memory
from common.distributed.environment import Placement
from common.distributed.sender import Transfer
from common.distributed.world import World
from common.step.gradients import Gradients, added

T = TypeVar("T")
# A micro-batch's index, and gradients of it that may only be read.
Last = tuple[int, Gradients] | None

_MOST_PIECES = 16
# With smaller or fewer pieces, hooks and threads cost more than the overlap saves.
_SMALLEST_PIECE, _FEWEST_PIECES = 1 << 21, 3
# Returning memory costs page faults later, so it is done only after buckets of this size.
_HOARDED_FROM = 1 << 22


class FlatLayout:
    """Places named tensors in one buffer, each with the strides of the tensor it stands for."""

    def __init__(self, like: Mapping[str, Tensor], least: torch.dtype = torch.float32) -> None:
        self.like = like
        self.least = least

    @cached_property
    def size(self) -> int:
        return sum(map(Tensor.numel, self.like.values()))

    @cached_property
    def dtype(self) -> torch.dtype:
        return reduce(torch.promote_types, {t.dtype for t in self.like.values()}, self.least)

    @property
    def piece(self) -> int:
        """How many numbers travel at once."""
        piece = max(_SMALLEST_PIECE, self.size // _MOST_PIECES)
        return piece if self.size > _FEWEST_PIECES * piece else _FEWEST_PIECES * piece

    @cached_property
    def buckets(self) -> list["FlatLayout"]:
        """Runs of whole tensors. They follow from the layout alone, since rounding does too."""
        buckets: list[FlatLayout] = []
        members, size, piece = {}, 0, self.piece
        for count, (name, tensor) in enumerate(self.like.items(), 1):
            members[name], size = tensor, size + tensor.numel()
            if size >= piece or count == len(self.like):
                buckets.append(FlatLayout(members, self.dtype))
                members, size = {}, 0
        return buckets

    @property
    def names_by_bucket(self) -> list[tuple[str, ...]]:
        return [tuple(bucket.like) for bucket in self.buckets]

    def views(self, flat: Tensor) -> Gradients:
        views, offset = {}, int(flat.storage_offset())
        for name, tensor in self.like.items():
            views[name] = flat.as_strided(tensor.shape, tensor.stride(), offset)
            offset += tensor.numel()
        return views

    def empty(self) -> Tensor:
        device = next(iter(self.like.values())).device
        return torch.empty(self.size, dtype=self.dtype, device=device)

    def fill(self, flat: Tensor, gradients: Gradients, views: Gradients | None = None) -> Tensor:
        views = views or self.views(flat)
        if found := [name for name in views if name in gradients]:
            torch._foreach_copy_([views[name] for name in found], [gradients[n] for n in found])
        # Adding -0.0 changes no bits, whereas adding 0.0 would turn a -0.0 into 0.0.
        for name in views.keys() - gradients.keys():
            views[name].fill_(-0.0)
        return flat


class GradientSum(ABC):
    """After `open`, and the transfer of every bucket, `sums` is the sum over all ranks.

    Each bucket has a buffer of its own, so that what goes into it can be freed before the next.
    """

    # Whether each micro-batch must come once, and in its turn.
    is_ordered = False

    def __init__(self, world: World, count: int) -> None:
        self.world = world
        self.count = count
        # What this rank has so far, if more may be added to it in any way.
        self.own: Gradients = {}
        self.sums: Gradients = {}
        # The tensors that hold `sums`.
        self.buffers: list[Tensor] = []

    @abstractmethod
    def add(self, index: int, gradients: Gradients) -> None:
        """Take the gradients of this rank's next micro-batch, which it may overwrite."""

    @abstractmethod
    def keeps(self, index: int) -> bool:
        """Whether `add` would keep that one's gradients, and not add them into earlier ones."""

    def open(self, layout: FlatLayout) -> None:
        self._piece = -(-layout.piece // self.world.size) * self.world.size

    @abstractmethod
    def close(self, bucket: FlatLayout, last: Last = None) -> Transfer:
        """Add the bucket's part of one more micro-batch. All ranks then call what this returns."""

    def total(self, layout: FlatLayout) -> None:
        if self.world.size > 1:
            self.open(layout)
            for bucket in layout.buckets:
                self.close(bucket)()
            return
        self.sums = sums = self._take_all()
        for name, like in layout.like.items():
            if sums[name].stride() != like.stride():
                sums[name] = torch.empty_like(like, dtype=sums[name].dtype).copy_(sums[name])
        self.buffers = list(sums.values())

    def release(self) -> None:
        """From here on only `.grad` holds the sum."""
        self.sums, self.buffers = {}, []

    @abstractmethod
    def _take_all(self) -> Gradients: ...

    def _buffer_for(self, bucket: FlatLayout, gradients: Gradients | None) -> Tensor:
        self.buffers.append(flat := bucket.empty())
        self.sums |= (views := bucket.views(flat))
        return flat if gradients is None else bucket.fill(flat, gradients, views)


class AllReduceSum(GradientSum):
    """The fast sum. Its rounding depends on how micro-batches are shared between ranks."""

    def add(self, index: int, gradients: Gradients) -> None:
        self.own = added(self.own, gradients)

    def keeps(self, index: int) -> bool:
        return not self.own

    def close(self, bucket: FlatLayout, last: Last = None) -> Transfer:
        own = {name: self.own.pop(name) for name in bucket.like if name in self.own}
        return partial(
            self.world.sum_, self._buffer_for(bucket, added(own, last[1] if last else {}))
        )

    def _take_all(self) -> Gradients:
        own, self.own = self.own, {}
        return own


class TreeSum(GradientSum):
    """The same additions in the same order, however micro-batches are shared between ranks.

    Each rank folds its share into aligned subtrees. The ranks exchange slices of those, each
    finishes the tree on its own slice, and the slices are gathered. That goes piece by piece,
    so that what is in transit takes little memory.
    """

    is_ordered = True

    def __init__(self, world: World, count: int) -> None:
        super().__init__(world, count)
        self.tree: Tree[Gradients] = Tree(added)

    def add(self, index: int, gradients: Gradients) -> None:
        self.tree.push(range(index, index + 1), gradients)

    def keeps(self, index: int) -> bool:
        return index % 2 == 0 or not self.tree.nodes

    def close(self, bucket: FlatLayout, last: Last = None) -> Transfer:
        tree: Tree[Gradients] = Tree(added)
        for span, node in self.tree.nodes:
            tree.push(span, {name: node.pop(name) for name in bucket.like if name in node})
        if last:
            tree.push(range(last[0], last[0] + 1), last[1])
        nodes = [node for _, node in tree.nodes]
        total = self._buffer_for(bucket, nodes[0] if nodes else None)
        rows = [total] * bool(nodes) + [bucket.fill(bucket.empty(), node) for node in nodes[1:]]
        return partial(self._finish, total, rows)

    def _take_all(self) -> Gradients:
        return self.tree.take_root() if self.tree.nodes else {}

    def _finish(self, total: Tensor, rows: list[Tensor]) -> None:
        ranks = self.world.size
        spans, counts = _subtrees_of_ranks(self.count, ranks)
        pieces = max(1, len(total) * max(counts) // self._piece)
        for piece, *parts in zip(*(t.chunk(pieces) for t in (total, *rows)), strict=True):
            parts = [_sliced(part, ranks) for part in parts]
            outgoing = torch.stack(parts, 1) if parts else _sliced(piece, ranks)[:, None][:, :0]
            whole = self.world.gather(_root_of(spans, self.world.exchange(outgoing, counts)))
            piece.copy_(whole.flatten()[: len(piece)])
        # A card's stream may still read them, but a CPU is done.
        if total.is_cpu:
            rows.clear()
            if len(total) > _HOARDED_FROM:
                return_freed_memory()


def _sliced(numbers: Tensor, ranks: int) -> Tensor:
    """One row for each rank."""
    padding = -len(numbers) % ranks
    return (torch.nn.functional.pad(numbers, (0, padding)) if padding else numbers).view(ranks, -1)


class Tree(Generic[T]):
    """Folds values, given in index order, into the largest aligned subtrees of a binary tree."""

    def __init__(self, combine: Callable[[T, T], T]) -> None:
        self.combine = combine
        self.nodes: list[tuple[range, T]] = []

    def push(self, span: range, value: T) -> None:
        while self.nodes and _are_siblings(self.nodes[-1][0], span):
            left_span, left = self.nodes.pop()
            span, value = range(left_span.start, span.stop), self.combine(left, value)
        self.nodes.append((span, value))

    def take_root(self) -> T:
        values, self.nodes = [value for _, value in reversed(self.nodes)], []
        return reduce(lambda right, left: self.combine(left, right), values)


def subtrees(share: range) -> list[range]:
    """The spans that a `Tree` holds after it was given the indices of `share`."""
    tree: Tree[None] = Tree(lambda left, right: None)
    for index in share:
        tree.push(range(index, index + 1), None)
    return [span for span, _ in tree.nodes]


@lru_cache(maxsize=8)
def _subtrees_of_ranks(count: int, ranks: int) -> tuple[list[range], list[int]]:
    """All of them in order, and how many each rank has."""
    world = World(Placement(world_size=ranks))
    spans = [subtrees(world.share(count, rank)) for rank in range(ranks)]
    return [span for of_rank in spans for span in of_rank], [len(of_rank) for of_rank in spans]


def _root_of(spans: list[range], rows: Tensor) -> Tensor:
    """Adds up in place. Subtrees of one size take one operation a level, however many they are."""
    if len(set(map(len, spans))) == 1:
        while len(rows) > 1:
            rows[:-1:2].add_(rows[1::2])
            rows = rows[::2]
        return rows[0]
    whole: Tree[Tensor] = Tree(torch.Tensor.add_)
    for span, row in zip(spans, rows, strict=True):
        whole.push(span, row)
    return whole.take_root()


def _are_siblings(left: range, right: range) -> bool:
    return len(left) == len(right) and left.start % (2 * len(left)) == 0
