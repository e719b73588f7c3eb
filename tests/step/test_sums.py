import random

import pytest
import torch

from common.distributed.environment import Placement
from common.distributed.world import World
from common.step import sums
from common.step.report_pool import ReportPool
from common.step.sums import AllReduceSum, FlatLayout, TreeSum
from tests.support.threads import on_ranks

LIKE = {
    "kernel": torch.empty(3, 2, 2, 2).to(memory_format=torch.channels_last),
    "bias": torch.empty(5),
}


def random_gradients(count, seed):
    """Of very different sizes, so that any change of order shows; some are absent or -0.0."""
    source, chance = torch.Generator().manual_seed(seed), random.Random(seed)
    gradients = [
        {
            name: torch.randn(like.shape, generator=source) * 10 ** chance.uniform(-3, 3)
            for name, like in LIKE.items()
            if index == 0 or chance.random() < 0.7
        }
        for index in range(count)
    ]
    for of_micro_batch in gradients:
        for gradient in of_micro_batch.values():
            gradient.view(-1)[0] = -0.0
    return gradients


def totals(kind, gradients, ranks):
    def total(world):
        adder = kind(world, len(gradients))
        for index in world.share(len(gradients)):
            adder.add(index, {name: g.clone() for name, g in gradients[index].items()})
        adder.total(FlatLayout(LIKE))
        return adder.sums

    return on_ranks(ranks, total)


@pytest.mark.parametrize("count", [1, 2, 3, 6, 7, 8, 13, 21])
def test_the_tree_sum_has_the_same_bits_on_any_number_of_ranks(count, monkeypatch):
    monkeypatch.setattr(sums, "_SMALLEST_PIECE", 1 + 4 * count)
    gradients = random_gradients(count, seed=count)
    (reference,) = totals(TreeSum, gradients, 1)
    for ranks in range(2, 10):
        for total in totals(TreeSum, gradients, ranks):
            for name in LIKE:
                assert torch.equal(total[name].view(torch.int32), reference[name].view(torch.int32))


@pytest.mark.parametrize("kind", [AllReduceSum, TreeSum])
@pytest.mark.parametrize("ranks", [1, 3, 9])
def test_sums_are_right_and_keep_the_strides_of_their_parameters(kind, ranks):
    gradients = random_gradients(7, seed=0)
    for name, view in totals(kind, gradients, ranks)[-1].items():
        expected = sum(g[name].double() for g in gradients if name in g)
        assert (view - expected).abs().max() < 1e-6 * expected.abs().max()
        assert view.stride() == LIKE[name].stride()


def test_shares_are_contiguous_and_differ_by_at_most_one():
    for ranks in range(1, 10):
        for count in range(20):
            shares = [World(Placement(rank=r, world_size=ranks)).share(count) for r in range(ranks)]
            assert [index for share in shares for index in share] == list(range(count))
            assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_reports_of_any_type_and_length_arrive_in_rank_order():
    def rows_of(rank):
        rows = {
            "flags": torch.ones(3, dtype=torch.bool),
            "keys": torch.full((rank // 2, 2), rank / 3),
        }
        return (
            {} if rank == 4 else rows | ({"ids": torch.tensor([2**40 + rank])} if rank == 3 else {})
        )

    def pool_twice(world):
        pool = ReportPool(world)
        pool.pool(rows_of(world.rank), {f"d{world.rank % 2}"}, {f"t{world.rank}"})
        return pool.pool(rows_of(world.rank), {f"d{world.rank % 2}"}, {f"t{world.rank}"})

    for pooled in on_ranks(5, pool_twice):
        assert pooled.derived == ["d0", "d1"]
        assert pooled.touched == [f"t{rank}" for rank in range(5)]
        assert list(pooled.rows) == ["flags", "ids", "keys"]
        for key, rows in pooled.rows.items():
            assert torch.equal(
                rows, torch.cat([r[key] for r in map(rows_of, range(5)) if key in r])
            )


@pytest.mark.parametrize("longest", [1, *range(2020, 2026), 5000])
def test_objects_of_any_length_are_gathered(longest):
    values = [b"", bytes([7]) * longest, None]
    assert (
        on_ranks(3, lambda world: World.gather_objects(world, values[world.rank])) == [values] * 3
    )
