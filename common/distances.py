"""The scores, as functions of features. Subsets and splits are drawn as in torch-fidelity."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

_SEED = 2020
_KERNEL_SUBSETS = 100
_KERNEL_SUBSET_SIZE = 1000
_SPLITS = 10
_NEIGHBOURS = 3
_BLOCK = 1024


@dataclass(frozen=True)
class Moments:
    """In float64, on the CPU."""

    mean: Tensor
    covariance: Tensor

    @classmethod
    def of(cls, blocks: Iterable[Tensor]) -> "Moments":
        remaining = iter(blocks)
        first = next(remaining).double()
        # Sums around a point near the mean lose no digits.
        origin = first.mean(0)
        count, total, products = len(first), 0 * origin, (first - origin).T @ (first - origin)
        for block in remaining:
            offsets = block.double() - origin
            count, total = count + len(block), total + offsets.sum(0)
            products.addmm_(offsets.T, offsets)
        covariance = (products - total.outer(total) / count) / (count - 1)
        return cls((origin + total / count).cpu(), covariance.cpu())


def frechet_distance(a: Moments, b: Moments) -> float:
    """By symmetric eigenproblems, which stay real and finite when a covariance is singular."""
    values, vectors = torch.linalg.eigh(a.covariance)
    root = vectors * values.clamp(min=0).sqrt()
    overlap = torch.linalg.eigvalsh(root.T @ b.covariance @ root).clamp(min=0).sqrt().sum()
    spread = a.covariance.trace() + b.covariance.trace() - 2 * overlap
    return max(0.0, float((a.mean - b.mean).square().sum() + spread))


def kernel_distance(fake: Tensor, real: Tensor) -> tuple[float, float]:
    """Mean and deviation, over subsets, of the unbiased squared MMD with a cubic kernel."""
    size, rng = min(_KERNEL_SUBSET_SIZE, len(fake), len(real)), np.random.RandomState(_SEED)

    def kernel(x: Tensor, y: Tensor) -> Tensor:
        return ((x @ y.T).double() / x.shape[1] + 1) ** 3

    estimates = []
    for _ in range(1 if len(fake) == len(real) == size else _KERNEL_SUBSETS):
        x, y = (rows[rng.choice(len(rows), size, replace=False)] for rows in (fake, real))
        within = (kernel(x, x) + kernel(y, y)).fill_diagonal_(0).sum() / (size * (size - 1))
        estimates.append(float(within - 2 * kernel(x, y).mean()))
    return float(np.mean(estimates)), float(np.std(estimates))


def inception_score(logits: Tensor) -> tuple[float, float]:
    """Mean and deviation over ten splits, or fewer where a split would hold a single picture."""
    count = len(logits)
    shuffled, splits = (
        logits[np.random.RandomState(_SEED).permutation(count)],
        min(_SPLITS, count // 2),
    )
    scores = []
    for split in range(splits):
        p = shuffled[split * count // splits : (split + 1) * count // splits].double().softmax(1)
        scores.append(float((torch.xlogy(p, p) - torch.xlogy(p, p.mean(0))).sum(1).mean().exp()))
    return float(np.mean(scores)), float(np.std(scores))


def precision_and_recall(fake: Tensor, real: Tensor) -> tuple[float, float]:
    """The share of each set that is no farther from some of the other than its third neighbour."""
    return _share_within(fake, real), _share_within(real, fake)


def _share_within(points: Tensor, manifold: Tensor) -> float:
    rank = min(_NEIGHBOURS + 1, len(manifold))
    radii = torch.cat(
        [d.topk(rank, largest=False).values[:, -1] for d in _distances(manifold, manifold)]
    )
    return sum(int((d <= radii).any(1).sum()) for d in _distances(points, manifold)) / len(points)


def _distances(rows: Tensor, columns: Tensor) -> Iterator[Tensor]:
    return (torch.cdist(block, columns) for block in rows.split(_BLOCK))
