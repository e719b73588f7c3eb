import errno

import numpy as np
import pytest
import torch

from common.data.cache import staging
from common.data.cache.shared_rows import shared_rows
from common.data.loader import Loader
from common.data.order import sample_indices
from common.distributed.environment import Placement
from common.distributed.world import World
from common.errors import Refusal
from common.settings.run import RunSettings
from tests.support.pictures import load, write_classes
from tests.support.threads import on_ranks


@pytest.mark.parametrize("count", [1, 2, 3, 17, 64, 1000])
def test_every_epoch_holds_each_sample_once(count):
    epochs = sample_indices(0, count, range(3 * count)).reshape(3, count)
    assert (np.sort(epochs) == np.arange(count)).all()
    assert (
        sample_indices(0, count, range(count // 2, 2 * count))
        == epochs.ravel()[count // 2 : 2 * count]
    ).all()


def test_epochs_and_seeds_are_shuffled_independently():
    orders = [np.arange(5000), *sample_indices(0, 5000, range(10000)).reshape(2, -1)]
    orders += [sample_indices(1, 5000, range(5000)), np.roll(orders[1], 1)]
    assert np.abs(np.corrcoef(orders) - np.eye(5)).max() < 0.05


@pytest.mark.parametrize(("ranks", "workers"), [(1, 3), (3, 1), (6, 2)])
def test_micro_batches_do_not_depend_on_ranks_workers_or_restarts(ranks, workers):
    data = load(None, mirror=True)

    def second_step(rank, ranks, workers, resumed):
        settings = RunSettings(batch=8, micro_batch=2, data={"workers": workers})
        loader = Loader(
            data, World(Placement(rank=rank, world_size=ranks)), settings, 2, 16 * resumed
        )
        batches = [loader.next_step() for _ in range(2 - resumed)][-1]
        loader.close()
        return {
            (b, i): micro.pixels for b, batch in enumerate(batches) for i, micro in batch.items()
        }

    shares = [second_step(rank, ranks, workers, True) for rank in range(ranks)]
    together = {key: pixels for share in shares for key, pixels in share.items()}
    torch.testing.assert_close(together, second_step(0, 1, 1, False), rtol=0, atol=0)


def test_order_at_the_size_of_imagenet():
    count = 1_281_167
    epoch = sample_indices(0, count, range(90 * count, 91 * count))
    assert (np.sort(epoch) == np.arange(count)).all()
    assert (sample_indices(0, count, range(91 * count - 9, 91 * count)) == epoch[-9:]).all()
    # Files are sorted by class, and a batch of 2,048 should meet 871 of the 1,000.
    batches = (epoch * 1000 // count)[: 600 * 2048].reshape(600, -1)
    assert np.mean([len(set(batch)) for batch in batches]) == pytest.approx(871, abs=3)


def test_staging_copies_once_and_never_leaves_half_a_copy(tmp_path, monkeypatch):
    folder, scratch = write_classes(tmp_path / "data", ["a"]), tmp_path / "scratch"
    monkeypatch.setenv("NODE_SCRATCH", str(scratch))

    def run_out_of_space(source, target):
        target.write_bytes(b"half")
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr(staging, "_copy", run_out_of_space)
        in_place = load(folder, stage_to="$NODE_SCRATCH")
    assert not [path for path in scratch.rglob("*") if path.is_file()]
    staged = load(folder, stage_to="$NODE_SCRATCH")
    assert staged.pixels.filename.is_relative_to(scratch)
    assert (staged.pixels == in_place.pixels).all()
    monkeypatch.setattr(staging, "_copy", None)
    assert load(folder, stage_to="$NODE_SCRATCH").pixels.filename == staged.pixels.filename
    with pytest.raises(Refusal, match="not set on this node"):
        load(folder, stage_to="$NO_SUCH_SCRATCH")


def test_a_node_takes_rank_0s_rows_over_its_own(tmp_path):
    def rows_of(folder, value, world):
        return np.array(shared_rows(world, folder, lambda: [np.full((3, 2), value)] * 2))

    def as_a_node(world):
        world.placement = Placement(rank=world.rank, world_size=3)
        return rows_of(tmp_path / f"node-{world.rank}/entry", 1, world)

    rows_of(tmp_path / "node-1/entry", 2, World())
    assert np.array_equal(on_ranks(3, as_a_node), np.ones((3, 6, 2)))
