import errno

import numpy as np
import pytest
import torch
from PIL import Image

from common.data import cache, staging
from common.data.loader import Loader
from common.data.order import sample_indices
from common.data.shared_rows import shared_rows
from common.distributed.environment import Placement
from common.distributed.world import World
from common.errors import Refusal
from common.pictures.data import inventory, survey
from common.pictures.data.dataset import open_pictures
from common.pictures.data.settings import PictureSettings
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


def test_the_bundled_set_is_balanced():
    data = load(None)
    assert data.pixels.shape == (5000, 1, 32, 32)
    assert np.bincount(data.labels).tolist() == [500] * 10
    assert load(None, resolution=64, channels=3).pixels.shape == (5000, 3, 64, 64)


def test_order_at_the_size_of_imagenet():
    count = 1_281_167
    epoch = sample_indices(0, count, range(90 * count, 91 * count))
    assert (np.sort(epoch) == np.arange(count)).all()
    assert (sample_indices(0, count, range(91 * count - 9, 91 * count)) == epoch[-9:]).all()
    # Files are sorted by class, and a batch of 2,048 should meet 871 of the 1,000.
    batches = (epoch * 1000 // count)[: 600 * 2048].reshape(600, -1)
    assert np.mean([len(set(batch)) for batch in batches]) == pytest.approx(871, abs=3)


def test_pictures_are_decoded_once_until_one_changes(tmp_path, monkeypatch):
    folder = write_classes(tmp_path / "data", ["a", "b"], seed=5)
    before = load(folder)
    with monkeypatch.context() as patch:
        patch.setattr(survey, "_each", None)
        assert load(folder).facts == before.facts
    Image.new("RGB", (32, 32), "red").save(folder / "a/0.png")
    assert load(folder).facts["fingerprint"] != before.facts["fingerprint"]
    assert load(folder).pixels[0, :, 0, 0].tolist() == [255, 0, 0]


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


def test_the_cache_is_keyed_by_content(tmp_path, monkeypatch):
    first = load(write_classes(tmp_path / "here", "ab", seed=6))
    monkeypatch.setattr(inventory, "decode_all", None)
    second = load(write_classes(tmp_path / "there", "xy", seed=6))
    assert second.pixels.filename == first.pixels.filename
    assert second.class_names == ["x", "y"]


def test_a_full_disk_leaves_no_half_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYRANK_CACHE", str(tmp_path / "cache"))
    folder, append = write_classes(tmp_path / "data", "ab"), cache.RowWriter.append

    def fill_up(self, rows):
        append(self, rows)
        raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(Refusal, match="ANYRANK_CACHE"):
        patch.setattr(cache.RowWriter, "append", fill_up)
        load(folder)
    assert not list((tmp_path / "cache/pictures").iterdir())
    assert len(load(folder).pixels) == 6


def test_without_the_cache_pictures_are_the_same_and_none_is_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYRANK_CACHE", str(tmp_path / "cache"))
    folder, order = write_classes(tmp_path / "data", "ab"), np.array([4, 0, 2])
    (folder / "a/1.png").write_text("damaged")
    direct = load(folder, cache=False, skip_unreadable=True)
    assert not list((tmp_path / "cache").rglob("*.npy"))
    cached = load(folder, skip_unreadable=True)
    assert direct.facts == cached.facts
    assert (direct.take(order) == cached.take(order)).all()


def test_ranks_decode_once(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYRANK_CACHE", str(tmp_path / "cache"))
    settings, calls = PictureSettings(path=str(write_classes(tmp_path / "data", "ab"))), []
    decode = survey.decode
    monkeypatch.setattr(survey, "decode", lambda *given: calls.append(1) or decode(*given))
    assert on_ranks(4, lambda world: len(open_pictures(settings, world).pixels)) == [6] * 4
    assert len(calls) == 6


def test_a_node_takes_rank_0s_rows_over_its_own(tmp_path):
    def rows_of(folder, value, world):
        return np.array(shared_rows(world, folder, lambda: [np.full((3, 2), value)] * 2))

    def as_a_node(world):
        world.placement = Placement(rank=world.rank, world_size=3)
        return rows_of(tmp_path / f"node-{world.rank}/entry", 1, world)

    rows_of(tmp_path / "node-1/entry", 2, World())
    assert np.array_equal(on_ranks(3, as_a_node), np.ones((3, 6, 2)))


@pytest.mark.parametrize("jointly", [True, False])
def test_a_full_cache_stops_all_ranks_together(tmp_path, monkeypatch, jointly):
    def fill_up(self, rows):
        raise OSError(errno.ENOSPC, "No space left on device")

    def attempt(world):
        with pytest.raises(Refusal, match="No space left"):
            shared_rows(world, tmp_path / "entry", lambda: [np.ones((3, 2))] * 2, jointly)
        return world.gather_objects(world.rank)

    monkeypatch.setattr(cache.RowWriter, "append", fill_up)
    assert on_ranks(2, attempt) == [[0, 1]] * 2
    assert not list(tmp_path.iterdir())
