"""Summing the gradients of all micro-batches: by all-reduce, or along one fixed tree."""

from collections.abc import Callable, Mapping
from functools import lru_cache, reduce
from typing import Generic, Protocol, TypeVar

import torch
from torch import Tensor

from common.distributed.environment import Placement
from common.distributed.world import World

Gradients = dict[str, Tensor]
T = TypeVar("T")

_MOST_PIECES = 16
_SMALLEST_PIECE = 1 << 20


class FlatLayout:
    """Places named tensors in one buffer, each with the strides of the tensor it stands for."""

    def __init__(self, like: Mapping[str, Tensor], least: torch.dtype = torch.float32) -> None:
        self.like = like
        self.least = least
        self.size = sum(tensor.numel() for tensor in like.values())

    def views(self, flat: Tensor) -> Gradients:
        views, offset = {}, int(flat.storage_offset())
        for name, tensor in self.like.items():
            views[name] = flat.as_strided(tensor.shape, tensor.stride(), offset)
            offset += tensor.numel()
        return views

    def empty(self, *shape: int) -> Tensor:
        tensors = list(self.like.values())
        dtype = reduce(torch.promote_types, {tensor.dtype for tensor in tensors}, self.least)
        return torch.empty(shape, dtype=dtype, device=tensors[0].device)

    def filled(self, gradients: Gradients, length: int | None = None) -> Tensor:
        flat = self.empty(length or self.size)
        views = self.views(flat)
        if gradients:
            torch._foreach_copy_([views[name] for name in gradients], list(gradients.values()))
        # Adding -0.0 changes no bits, whereas adding 0.0 would turn a -0.0 into 0.0.
        for name in views.keys() - gradients.keys():
            views[name].fill_(-0.0)
        if len(flat) > self.size:
            flat[self.size :] = 0
        return flat


class GradientSum(Protocol):
    def add(self, index: int, gradients: Gradients) -> None:
        """Take the gradients of this rank's next micro-batch, which it may overwrite."""

    def total(self, layout: FlatLayout) -> Tensor:
        """The flat sum over the micro-batches of all ranks."""


class AllReduceSum:
    """The fast sum. Its rounding depends on how micro-batches are shared between ranks."""

    def __init__(self, world: World, count: int) -> None:
        self.world = world
        self.gradients: Gradients = {}

    def add(self, index: int, gradients: Gradients) -> None:
        self.gradients = added(self.gradients, gradients)

    def total(self, layout: FlatLayout) -> Tensor:
        flat, self.gradients = layout.filled(self.gradients), {}
        return self.world.sum_(flat)


class TreeSum:
    """The same additions in the same order, however micro-batches are shared between ranks.

    Each rank folds its share into aligned subtrees. The ranks exchange slices of those, each
    finishes the tree on its own slice, and the slices are gathered. That goes piece by piece,
    so that what is in transit takes little memory.
    """

    def __init__(self, world: World, count: int) -> None:
        self.world = world
        self.count = count
        self.tree: Tree[Gradients] = Tree(added)

    def add(self, index: int, gradients: Gradients) -> None:
        self.tree.push(range(index, index + 1), gradients)

    def total(self, layout: FlatLayout) -> Tensor:
        ranks = self.world.size
        if ranks == 1:
            return layout.filled(self.tree.take_root())
        padded = -(-layout.size // ranks) * ranks
        # One at a time, so that a subtree's tensors go before the next is copied.
        nodes = self.tree.nodes
        rows = [layout.filled(nodes.pop(0)[1], padded) for _ in range(len(nodes))]
        total = rows[0] if rows else layout.empty(padded)
        spans, counts = _subtrees_of_ranks(self.count, ranks)
        length = -(-max(_SMALLEST_PIECE, padded // _MOST_PIECES) // ranks) * ranks
        for start in range(0, padded, length):
            piece = total[start : start + length].view(ranks, -1)
            parts = [row[start : start + length].view_as(piece) for row in rows]
            outgoing = torch.stack(parts, 1) if parts else piece[:, None][:, :0]
            piece.copy_(self.world.gather(_root_of(spans, self.world.exchange(outgoing, counts))))
        return total[: layout.size]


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


def added(left: Gradients, right: Gradients) -> Gradients:
    """In `left`'s memory."""
    if both := [name for name in left if name in right]:
        torch._foreach_add_([left[name] for name in both], [right[name] for name in both])
    return right | left
