"""Decoding pictures once, into the cache."""

import errno

import numpy as np
import psutil
import pytest
from PIL import Image

from common.data.cache import entry_builder
from common.data.cache.rows import _mapped_for, take_rows
from common.data.cache.shared_rows import shared_rows
from common.errors import Refusal
from common.pictures.data import inventory, survey
from common.pictures.data.dataset import open_pictures
from common.pictures.data.settings import PictureSettings
from common.pictures.data.sources.opening import open_source
from common.pictures.data.sources.shared import SharedSource
from tests.support.pictures import load, write_classes
from tests.support.threads import on_ranks


def fill_up(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_the_bundled_set_is_balanced():
    data = load(None)
    assert data.pixels.shape == (5000, 1, 32, 32)
    assert np.bincount(data.labels).tolist() == [500] * 10
    assert load(None, resolution=64, channels=3).pixels.shape == (5000, 3, 64, 64)


def test_pictures_are_decoded_once_until_one_changes(tmp_path, monkeypatch):
    folder = write_classes(tmp_path / "data", ["a", "b"], seed=5)
    before = load(folder)
    with monkeypatch.context() as patch:
        patch.setattr(SharedSource, "rounds", None)
        assert load(folder).facts == before.facts
    Image.new("RGB", (32, 32), "red").save(folder / "a/0.png")
    assert load(folder).facts["fingerprint"] != before.facts["fingerprint"]
    assert load(folder).pixels[0, :, 0, 0].tolist() == [255, 0, 0]


def test_the_cache_is_keyed_by_content(tmp_path, monkeypatch):
    first = load(write_classes(tmp_path / "here", "ab", seed=6))
    monkeypatch.setattr(inventory, "decoded", None)
    second = load(write_classes(tmp_path / "there", "xy", seed=6))
    assert second.pixels.filename == first.pixels.filename
    assert second.class_names == ["x", "y"]


def test_a_full_disk_leaves_no_half_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYRANK_CACHE", str(tmp_path / "cache"))
    folder = write_classes(tmp_path / "data", "ab")
    survey.identify(open_source(folder, PictureSettings()))
    with monkeypatch.context() as patch, pytest.raises(Refusal, match="ANYRANK_CACHE"):
        patch.setattr(entry_builder, "checksums_of", fill_up)
        load(folder)
    assert not list((tmp_path / "cache/pictures").iterdir())
    assert len(load(folder).pixels) == 6


def test_without_the_cache_pictures_are_the_same_and_none_is_stored(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYRANK_CACHE", str(tmp_path / "cache"))
    folder, order = write_classes(tmp_path / "data", "ab"), np.array([4, 0, 2])
    (folder / "a/1.png").write_text("damaged")
    direct = load(folder, cache=False, skip_unreadable=True)
    assert [np.load(file).size for file in (tmp_path / "cache").rglob("pixels.npy")] == [0]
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


@pytest.mark.parametrize("jointly", [True, False])
def test_a_full_cache_stops_all_ranks_together(tmp_path, monkeypatch, jointly):
    def attempt(world):
        with pytest.raises(Refusal, match="No space left"):
            shared_rows(world, tmp_path / "entry", lambda: [np.ones((3, 2))] * 2, jointly)
        return world.gather_objects(world.rank)

    monkeypatch.setattr(entry_builder, "checksums_of", fill_up)
    assert on_ranks(2, attempt) == [[0, 1]] * 2
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("rows", [np.array([3000, 7, -1, 8]), slice(1000, 1100), slice(5, 5)])
def test_reading_rows_releases_their_pages_and_walks_few_others(rows, tmp_path):
    whole = np.arange(4096, dtype=np.int32).repeat(4096).reshape(4096, -1)
    np.save(tmp_path / "rows.npy", whole)
    mapped = np.load(tmp_path / "rows.npy", mmap_mode="r")
    assert np.array_equal(take_rows(mapped, rows), whole[rows])
    (region,) = (m for m in psutil.Process().memory_maps() if m.path == str(tmp_path / "rows.npy"))
    assert region.rss == 0
    assert sum(stop - start for start, stop in _mapped_for(mapped, rows)) < whole.nbytes / 4
