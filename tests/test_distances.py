"""The scores against closed forms. tests/inception compares them with torch-fidelity's."""

import numpy as np
import pytest
import torch

from common import distances
from common.distances import Moments


def gaussian(count, size=6, seed=0):
    return torch.randn(count, size, generator=torch.Generator().manual_seed(seed))


def test_moments_do_not_depend_on_blocks_or_suffer_from_an_offset():
    rows = gaussian(100).double() + 1e6
    moments = Moments.of(rows.split(7))
    torch.testing.assert_close(moments.mean, rows.mean(0), rtol=1e-14, atol=0)
    assert np.allclose(moments.covariance, np.cov(rows.numpy().T), rtol=0, atol=1e-9)


def test_frechet_distance_of_covariances_that_do_not_commute():
    a, b = (Moments.of([gaussian(9, 2, seed)]) for seed in (1, 2))
    # In two dimensions, the trace of a root follows from trace and determinant.
    product = a.covariance @ b.covariance
    root = (product.trace() + 2 * product.det().sqrt()).sqrt()
    expected = (a.mean - b.mean).square().sum() + (a.covariance + b.covariance).trace() - 2 * root
    assert distances.frechet_distance(a, b) == pytest.approx(float(expected))


def test_two_samples_give_finite_scores():
    fake, real = gaussian(2, 50), gaussian(2, 50, seed=1)
    same = distances.frechet_distance(Moments.of([fake]), Moments.of([fake]))
    assert same == pytest.approx(0, abs=1e-4)
    scores = [*distances.kernel_distance(fake, real), *distances.inception_score(fake)]
    assert np.isfinite([*scores, *distances.precision_and_recall(fake, real)]).all()


def test_kernel_distance_is_unbiased_and_sees_a_shift():
    assert abs(distances.kernel_distance(gaussian(900), gaussian(900, seed=1))[0]) < 0.02
    # Between two points it is k(x, x) + k(y, y) - 2 k(x, y).
    assert distances.kernel_distance(torch.ones(5, 6), torch.zeros(9, 6))[0] == 8 + 1 - 2


def test_inception_score_counts_confident_classes():
    assert distances.inception_score(torch.zeros(100, 4)) == (1, 0)
    confident = 1000 * torch.eye(4).repeat(2000, 1)
    assert distances.inception_score(confident)[0] == pytest.approx(4, abs=0.02)


def test_a_dropped_mode_costs_recall_but_not_precision():
    real = torch.cat([gaussian(600, 2), gaussian(600, 2, seed=1) + 100])
    precision, recall = distances.precision_and_recall(gaussian(1200, 2, seed=2), real)
    assert (precision, recall) == (pytest.approx(1, abs=0.04), pytest.approx(0.5, abs=0.03))
