"""Nearest neighbours and k-means among unit-length features, a block at a time."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from common.data.cache.rows import take_rows
from common.data.order import sample_indices
from common.distributed.signals import stop_request
from common.pacing import Pace

QUERY_BLOCK = 2048
_KEY_BLOCK = 8192
_KMEANS_ITERATIONS = 100
_POINTS_PER_CENTRE = 256


def unit_rows(
    features: np.ndarray, rows: np.ndarray | slice, device: torch.device | None = None
) -> Tensor:
    return F.normalize(torch.from_numpy(take_rows(features, rows)).to(device), dim=1)


def nearest(queries: Tensor, features: np.ndarray, count: int) -> Tensor:
    """For each query, the indices of its `count` nearest features, nearest first. Exact."""
    scores = queries.new_empty(len(queries), 0)
    indices = scores.long()
    for start in range(0, len(features), _KEY_BLOCK):
        keys = unit_rows(features, slice(start, start + _KEY_BLOCK), queries.device)
        # Among unit vectors, the nearest is the one with the largest dot product.
        found = (queries @ keys.T).topk(min(count, len(keys)))
        scores, indices = (
            torch.cat([scores, found.values], 1),
            torch.cat([indices, found.indices + start], 1),
        )
        scores, order = scores.topk(min(count, scores.shape[1]))
        indices = indices.gather(1, order)
    return indices


def neighbours_of(
    rows: range, features: np.ndarray, count: int, device: torch.device
) -> np.ndarray:
    """No picture is its own neighbour, even where it has exact copies."""
    found = nearest(unit_rows(features, slice(rows.start, rows.stop), device), features, count + 1)
    candidates = found.cpu().numpy()
    itself_last = np.argsort(candidates == np.array(rows)[:, None], axis=1, kind="stable")
    return np.take_along_axis(candidates, itself_last[:, :count], axis=1)


def kmeans_instances(features: np.ndarray, count: int, device: torch.device) -> np.ndarray:
    """`count` different instances, each the nearest to its centre that is not yet taken."""
    sample = sample_indices(0, len(features), range(min(len(features), _POINTS_PER_CENTRE * count)))
    centres = _kmeans(unit_rows(features, sample, device), count)
    chosen: dict[int, None] = {}
    for block in centres.split(QUERY_BLOCK):
        for centre, index in zip(block, nearest(block, features, 1)[:, 0].tolist(), strict=True):
            if index in chosen:
                ranking = nearest(centre[None], features, len(chosen) + 1)[0].tolist()
                index = next(other for other in ranking if other not in chosen)
            chosen[index] = None
    return np.array(list(chosen))


def _kmeans(points: Tensor, count: int) -> Tensor:
    centres, pace = _spread_out(points, count), Pace("k-means, iteration", _KMEANS_ITERATIONS)
    for iteration in range(_KMEANS_ITERATIONS):
        stop_request.raise_if_requested()
        pace.reached(iteration)
        sums, sizes = torch.zeros_like(centres), centres.new_zeros(count, 1)
        for block in points.split(QUERY_BLOCK):
            closest = (2 * block @ centres.T - centres.square().sum(1)).argmax(1)
            # A product, since index_add sums in no fixed order on a GPU.
            members = (closest == torch.arange(count, device=points.device)[:, None]).float()
            sums, sizes = sums + members @ block, sizes + members.sum(1, keepdim=True)
        centres, earlier = torch.where(sizes > 0, sums / sizes, centres), centres
        if torch.equal(centres, earlier):
            break
    return centres


def _spread_out(points: Tensor, count: int) -> Tensor:
    """The start of k-means++: each centre is drawn by its squared distance from the others."""
    rng, chosen = np.random.default_rng(0), [0]
    gaps = points.new_full((len(points),), 4.0)
    while len(chosen) < count:
        stop_request.raise_if_requested()
        gaps = gaps.minimum(2 - 2 * (points @ points[chosen[-1]]))
        weights = gaps.double().clamp(min=1e-12).cpu().numpy()
        chosen.append(int(rng.choice(len(points), p=weights / weights.sum())))
    return points[chosen]
