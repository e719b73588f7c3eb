"""Preparing data on all ranks, across interruptions, and checking what was prepared."""

import dataclasses
import json
import os
import shutil
import threading
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from common.data.cache import cache, entry_builder, rows
from common.data.cache.shared_rows import rows_in_chunks
from common.distributed.signals import stop_request
from common.distributed.world import World
from common.errors import Failure, Interrupted, Refusal, TransientFailure
from common.pictures.data import survey
from common.pictures.data.dataset import open_pictures
from common.pictures.data.settings import PictureSettings
from common.pictures.data.sources.base import PictureSource
from tests.support.commands import anyrank
from tests.support.pictures import load, write_classes
from tests.support.runs import flip_bit
from tests.support.threads import on_ranks


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("ANYRANK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(PictureSource, "block", 2)
    return tmp_path / "cache"


@pytest.fixture
def folder(tmp_path):
    return write_classes(tmp_path / "data", "abcd")


@pytest.fixture
def decoded(monkeypatch):
    """Who decoded each chunk, and where it began."""
    calls, plain = [], survey._decode

    def counting(source, chunk, *rest, **options):
        calls.append((threading.get_ident(), chunk.start))
        return plain(source, chunk, *rest, **options)

    monkeypatch.setattr(survey, "_decode", counting)
    return calls


def entry_of(data):
    return Path(data.pixels.filename).parent


def zero(file):
    np.load(file, mmap_mode="r+")[:] = 0


def test_settings_that_a_checkpoint_has_held_find_the_same_entry(folder, decoded):
    first = PictureSettings(path=str(folder))
    again = PictureSettings.model_validate_json(first.model_dump_json())
    assert entry_of(open_pictures(first, World())) == entry_of(open_pictures(again, World()))
    assert len(decoded) == 6
    assert cache.entry("a", {"x": (1.0, 0.5)}) == cache.entry("a", {"x": [1, 0.5]})


@pytest.mark.parametrize("form", ["folder", "zip"])
def test_all_ranks_decode(form, folder, decoded, root):
    path = folder if form == "folder" else shutil.make_archive(folder, "zip", folder)
    found = on_ranks(3, lambda world: open_pictures(PictureSettings(path=str(path)), world))
    assert len(decoded) == 6 and len({thread for thread, _ in decoded}) == 3
    shutil.rmtree(root)
    assert all(np.array_equal(data.pixels, load(path).pixels) for data in found)
    assert found[2].facts == load(path).facts


@pytest.mark.parametrize("other", ["absent", "copy", "different"])
def test_a_node_with_its_own_cache_and_files_gets_rank_0s_pictures(
    other, folder, tmp_path, monkeypatch
):
    local, copy = threading.local(), tmp_path / "copy"
    monkeypatch.setattr(cache, "cache_root", lambda: tmp_path / f"cache-{local.rank}")
    if other != "absent":
        shutil.copytree(folder, copy)
    if other == "different":
        Image.new("RGB", (32, 32)).save(copy / "a/2.png")

    def on_node(world):
        local.rank = world.rank
        world.placement = dataclasses.replace(world.placement, local_rank=0)
        return open_pictures(PictureSettings(path=str([folder, copy][world.rank])), world).pixels

    if other == "different":
        with pytest.raises(Refusal, match="differs between the nodes"):
            on_ranks(2, on_node)
    else:
        first, second = on_ranks(2, on_node)
        assert np.array_equal(first, second) and "cache-1" in str(second.filename)


def test_jobs_that_are_too_short_for_the_decoding_finish_it_between_them(
    folder, decoded, root, monkeypatch
):
    (folder / "b/1.png").write_text("damaged")
    monkeypatch.setattr(type(stop_request), "reason", "the time limit")
    for _ in range(10):
        with pytest.raises(Interrupted):
            load(folder, skip_unreadable=True)
    data = load(folder, skip_unreadable=True)
    assert [start for _, start in decoded] == list(range(0, 12, 2))
    assert len(list(root.glob("*/*"))) == 2
    monkeypatch.setattr(type(stop_request), "reason", None)
    shutil.rmtree(root)
    fresh = load(folder, skip_unreadable=True)
    assert np.array_equal(data.pixels, fresh.pixels) and data.details == fresh.details
    assert data.facts == fresh.facts


def test_work_survives_a_kill_and_another_size_of_chunk(root, monkeypatch):
    def work(chunk):
        if chunk.start == 6 and not done:
            os._exit(9)
        return np.array(chunk)[:, None] * 1.5

    monkeypatch.setattr(entry_builder, "_SECONDS_BETWEEN_SYNCS", -1)
    done, entry = [], cache.entry("features", 1)
    if not (child := os.fork()):
        rows_in_chunks(World(), entry, "testing", 11, 3, work)
    os.waitpid(child, 0)
    (left,) = entry.parent.iterdir()
    with (left / "journal.jsonl").open("a") as journal:
        journal.write('{"reached": 9, "dty')
    found = rows_in_chunks(World(), entry, "testing", 11, 4, lambda c: done.append(c) or work(c))
    assert done == [range(6, 10), range(10, 11)]
    assert found.ravel().tolist() == [1.5 * n for n in range(11)]


def test_a_living_jobs_work_is_left_alone(root):
    entry = cache.entry("features", 2)
    with entry_builder.EntryBuilder(entry) as first:
        first.append(entry_builder.Piece(1, np.ones((1, 2))))
        assert "0 entries" in anyrank("cache", "prune", "--older-than", 0).output
        found = rows_in_chunks(World(), entry, "testing", 1, 1, lambda _: np.zeros((1, 2)))
        first.publish({})
    assert not found.any() and list(entry.parent.iterdir()) == [entry]


@pytest.mark.parametrize(
    "damage",
    [
        lambda entry: zero(entry / rows.PIXELS),
        lambda entry: flip_bit(entry / rows.PIXELS, 9000),
        lambda entry: os.truncate(entry / rows.PIXELS, 5000),
        lambda entry: os.truncate(entry / rows.CHECKSUMS, 4),
        lambda entry: (entry / "survey.json").write_text("{"),
    ],
)
def test_a_damaged_entry_is_made_again(damage, folder, caplog):
    data = load(folder)
    pixels = np.array(data.pixels)
    damage(entry_of(data))
    assert np.array_equal(load(folder).pixels, pixels)


@pytest.mark.parametrize("staged", [False, True])
def test_damage_during_a_run_stops_it_and_the_next_attempt_mends_it(
    staged, folder, tmp_path, monkeypatch
):
    monkeypatch.setattr(rows, "_SPOT_ROWS", 2)
    settings = {"stage_to": str(tmp_path / "scratch") if staged else None}
    data = load(folder, **settings)
    right = data.take(np.array([5]))
    np.load(data.pixels.filename, mmap_mode="r+")[5, 0, 0, 0] ^= 1
    data.take(np.array([4, 6]))
    with pytest.raises(TransientFailure, match=r"Row 5 of .* does not match its checksum"):
        data.take(np.array([0, 5]))
    with pytest.raises(TransientFailure, match="Row 5 of"):
        rows.take_rows(data.pixels[3:], slice(1, 4))
    assert np.array_equal(load(folder, **settings).take(np.array([5])), right)


def test_without_the_cache_a_file_that_is_overwritten_stops_the_run(folder):
    data = load(folder, cache=False)
    shutil.copy(folder / "a/0.png", folder / "b/0.png")
    with pytest.raises(Failure, match=r"b/0\.png in .* has changed"):
        data.take(np.arange(12))


def test_the_cache_is_listed_and_pruned_by_age_or_size(folder, root):
    old, new = (entry_of(load(folder, resolution=side)) for side in (16, 64))
    spared = [root / "runs" / ("a" * 12), root / "pictures" / "holiday", root / "other"]
    for path in spared:
        path.mkdir(parents=True)
    for path in [old, *old.iterdir(), *spared]:
        os.utime(path, (0, 0))
    first = json.loads(anyrank("cache", "list", "--json").stdout)[0]
    assert (first["path"], first["made_from"]) == (str(new), str(folder))
    assert new.name in anyrank("cache").output
    assert old.name in anyrank("cache", "prune", "--dry-run").output and old.exists()
    anyrank("cache", "prune")
    assert new.exists() and not old.exists()
    anyrank("cache", "prune", "--max-gb", 0)
    assert not new.exists() and all(path.exists() for path in spared)
