import errno
import shutil
import zipfile

import numpy as np
import pytest
import torch
from PIL import Image

from common.data import picture_cache, staging
from common.data.loader import Loader
from common.data.order import sample_indices
from common.data.picture_settings import PictureSettings
from common.data.pictures import open_pictures
from common.distributed.environment import Placement
from common.distributed.world import World
from common.errors import Refusal
from common.settings.run import RunSettings
from tests.support.pictures import write_classes


def load(path, **settings):
    return open_pictures(PictureSettings(path=path and str(path), **settings), World())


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


def test_f26_f27_a_zip_with_litter_equals_its_clean_folder(tmp_path):
    folder = write_classes(tmp_path / "pets", ["dog", "cat"])
    with zipfile.ZipFile(tmp_path / "pets.zip", "w") as archive:
        for file in folder.rglob("*.png"):
            name = f"pets/{file.parent.name}/{file.stem}.PNG"
            archive.write(file, name)
            archive.writestr(f"__MACOSX/{name}", "litter")
        for litter in ("pets/cat/._0.png", "pets/.ipynb_checkpoints/0.png", "pets/dog/Thumbs.db"):
            archive.writestr(litter, "litter")
    clean, zipped = load(folder), load(tmp_path / "pets.zip")
    assert zipped.facts == clean.facts
    assert clean.facts["classes"] == ["cat", "dog"]
    assert clean.labels.tolist() == [0, 0, 0, 1, 1, 1]
    assert (clean.pixels[3] == np.array(Image.open(folder / "dog/0.png")).transpose(2, 0, 1)).all()


def test_f24_pictures_come_out_as_a_viewer_shows_them(tmp_path):
    rotated = Image.new("RGB", (40, 40), "black")
    rotated.paste("white", (0, 0, 20, 40))
    orientation = Image.Exif()
    orientation[0x0112] = 6
    Image.new("CMYK", (64, 48), (0, 255, 255, 0)).save(tmp_path / "a.tiff")
    Image.new("RGBA", (20, 20), (9, 9, 9, 0)).save(tmp_path / "b.png")
    Image.fromarray(np.full((40, 40), 100 * 257, np.uint16)).save(tmp_path / "c.png")
    rotated.save(tmp_path / "d.png", exif=orientation)
    data = load(tmp_path)
    assert data.facts["classes"] == []
    assert data.pixels[:, :, 2, 29].tolist() == [[255, 0, 0], [255] * 3, [100] * 3, [255] * 3]


def test_grey_pictures_stay_grey(tmp_path):
    Image.new("L", (32, 32), 7).save(tmp_path / "a.png")
    assert load(tmp_path).pixels.shape == (1, 1, 32, 32)
    assert load(tmp_path, channels=3).pixels.shape == (1, 3, 32, 32)


def test_f28_every_unreadable_file_is_named(tmp_path):
    folder = write_classes(tmp_path / "data", ["a", "b"])
    (folder / "a/0.png").write_text("not a picture")
    (folder / "b/1.png").write_bytes((folder / "b/1.png").read_bytes()[:200])
    with pytest.raises(Refusal, match=r"(?s)2 file.*a/0\.png: not a picture.*b/1\.png"):
        load(folder)
    assert not list(picture_cache.cache_root().rglob(".partial*"))


def test_unusable_folders_are_refused(tmp_path):
    with pytest.raises(Refusal, match="holds no pictures"):
        load(tmp_path)
    shutil.copy(write_classes(tmp_path, ["a", "b"]) / "a/0.png", tmp_path / "loose.png")
    with pytest.raises(Refusal, match=r"loose\.png is in none"):
        load(tmp_path)
    with pytest.raises(Refusal, match="neither a folder nor a whole zip"):
        load(tmp_path / "loose.png")


def test_pictures_are_decoded_once_until_one_changes(tmp_path, monkeypatch):
    folder = write_classes(tmp_path / "data", ["a", "b"], seed=5)
    before = load(folder)
    with monkeypatch.context() as patch:
        patch.setattr(picture_cache, "_map_files", None)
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
