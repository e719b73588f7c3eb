import json
from types import SimpleNamespace

import h5py
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from PIL import Image

from common.distributed.world import World
from common.settings.layers import validate
from tests.support.biggan import Case
from tests.support.commands import anyrank
from tests.support.pictures import load, pictures_in, write_classes
from tests.support.runs import assert_identical, tensors_of
from trainers.biggan.discriminator import Discriminator
from trainers.biggan.generator import Generator
from trainers.icgan import geometry
from trainers.icgan.trainer import ICGAN

CPU = torch.device("cpu")
# With the original's 2,048 features and 1,000 classes.
PUBLISHED_COUNTS = {
    "imagenet-64": (36_655_876, 21_646_018),
    "imagenet-128": (77_160_132, 89_593_634),
    "imagenet-256": (90_014_340, 100_837_154),
    "imagenet-256-half": (42_860_804, 45_520_066),
    "imagenet-classes-64": (37_868_292, 21_108_930),
    "imagenet-classes-128": (79_052_484, 88_788_002),
    "imagenet-classes-256": (92_299_908, 100_031_522),
    "imagenet-classes-256-half": (44_384_516, 44_982_978),
    "imagenet-lt-64": (37_868_292, 21_108_930),
    "imagenet-lt-128": (38_073_988, 39_985_346),
    "imagenet-lt-256": (44_384_516, 44_982_978),
    "coco-128": (22_271_076, 23_189_330),
    "coco-256": (25_861_956, 26_000_786),
}


def settings_of(preset="smoke", **layer):
    return validate(ICGAN.schema, ICGAN.presets().layer(preset) | layer)


@pytest.fixture
def photos(tmp_path):
    return write_classes(tmp_path / "photos", "abcd")


@pytest.fixture
def smoke(train, photos):
    flags = ["--preset=smoke", "--steps=2", "--batch=2", "--set=instances.keep=4", "--data", photos]
    return lambda *more, **options: train(*flags, *more, trainer=ICGAN, **options)


@pytest.mark.parametrize("preset", PUBLISHED_COUNTS)
def test_published_parameter_counts(preset):
    settings = settings_of(preset)
    shapes = ICGAN.shapes(settings, {"channels": 3, "class_count": 1000, "feature_size": 2048})
    with torch.device("meta"):
        networks = (
            Generator(settings.generator, shapes),
            Discriminator(settings.discriminator, shapes),
        )
    counts = tuple(sum(p.numel() for p in network.parameters()) for network in networks)
    # Without classes, the original's G still holds a class embedding that it never uses.
    unused = 0 if settings.conditional else 1000 * 128
    assert (counts[0] + unused, counts[1]) == PUBLISHED_COUNTS[preset]


def test_the_trainers_own_losses_match_the_vector():
    vector = Case("instance_class64_attn")
    trainer = ICGAN.__new__(ICGAN)
    trainer.settings, trainer.G, trainer.D = settings_of(augment=[]), vector.G, vector.D
    trainer.draw = lambda count: (vector["in.z"], *vector.fake)
    real = SimpleNamespace(images=vector["in.x"], labels=vector.real[0], features=vector.real[1])
    micro = SimpleNamespace(size=4, data=real)
    for name, value in trainer.d_loss(micro).items():
        vector.expect(f"out.dloss.loss_{name}", value)
    vector.expect("out.gloss.loss", trainer.g_loss(micro))


def test_neighbours_are_exact_across_blocks_and_never_the_picture_itself(monkeypatch):
    monkeypatch.setattr(geometry, "_KEY_BLOCK", 7)
    features = np.random.default_rng(0).normal(size=(100, 5)).astype(np.float32)
    features[:12] = features[0]
    unit = F.normalize(torch.from_numpy(features).double())
    distances = (unit[:, None] - unit).norm(dim=2).fill_diagonal_(9)
    found = torch.from_numpy(geometry.neighbours_of(range(3, 100), features, 10, CPU))
    torch.testing.assert_close(distances[3:].gather(1, found), distances[3:].sort().values[:, :10])
    assert all(len(set(row)) == 10 for row in found.tolist())


def test_kmeans_takes_the_middle_of_each_cluster_and_no_instance_twice():
    centres = np.eye(6, dtype=np.float32).repeat(40, axis=0)
    features = centres + np.random.default_rng(0).normal(0, 0.02, centres.shape).astype(np.float32)
    features[::40] = centres[::40]
    assert sorted(geometry.kmeans_instances(features, 6, CPU)) == list(range(0, 240, 40))
    assert len(set(geometry.kmeans_instances(centres, 20, CPU))) == 20


@pytest.mark.parametrize("strategy", ["instance", "neighbour"])
def test_a_picture_comes_with_a_neighbours_features_mirrored_half_the_time(photos, strategy):
    layer = {"data.path": str(photos), "data.mirror": False, "instances.strategy": strategy}
    data = ICGAN.open_data(settings_of(**layer), World())
    batch = data.batch(np.full(400, 7), np.random.default_rng(0))
    pixels = torch.tensor(load(photos).pixels)
    both = torch.cat([pixels, pixels.flip(3)]) / 127.5 - 1
    likeness, row = (batch.features @ F.normalize(F.avg_pool2d(both, 8).flatten(1)).T).max(1)
    shown = (batch.pixels[:, None] == pixels).flatten(2).all(2).int().argmax(1)
    assert likeness.min() > 0.9999
    assert 160 < (row >= 12).sum() < 240
    assert batch.labels.tolist() == (shown // 3).tolist()
    drawn, near = (row % 12, shown) if strategy == "instance" else (shown, row % 12)
    assert (set(drawn.tolist()), set(near.tolist())) == ({7}, set(data.neighbours[7]))


def test_training_can_keep_to_the_kept_instances(photos):
    layer = {"instances.keep": 3, "instances.train_on_kept": True, "instances.selection": "random"}
    data = ICGAN.open_data(settings_of(**layer, **{"data.path": str(photos)}), World())
    assert set(data.drawing.draw(200, np.random.default_rng(0))) == set(data.kept)
    assert len(data.kept) == 3


def test_a_resume_trains_on_the_instances_that_the_run_has_kept(smoke, run_dir, tmp_path):
    for name, indices in {"first": [0, 3, 6, 9], "other": [1, 4, 7, 10]}.items():
        np.save(tmp_path / f"{name}.npy", indices)
    flags = [f"--set=instances={{train_on_kept: true, selection_path: {tmp_path}/first.npy}}"]
    smoke(*flags, run_dir=tmp_path / "straight")
    smoke(*flags, "--steps=1")
    smoke(f"--set=instances.selection_path={tmp_path}/other.npy")
    assert_identical(run_dir, tmp_path / "straight", but=["config.instances.selection_path"])


def test_the_originals_files_give_the_same_run(smoke, photos, run_dir, tmp_path):
    smoke()
    data = ICGAN.open_data(settings_of(**{"data.path": str(photos), "instances.keep": 4}), World())
    with h5py.File(tmp_path / "feats.hdf5", "w") as file:
        file["feats"], file["feats_hflip"] = (view.astype(np.float64) for view in data.views)
    with h5py.File(tmp_path / "nn.hdf5", "w") as file:
        file["sample_nns"], file["sample_nns_radius"] = np.array(data.neighbours), np.zeros(12)
    np.save(tmp_path / "kmeans.npy", {"center_examples": data.kept[:, None]})
    np.save(tmp_path / "short.npy", data.features[:5])
    files = [
        f"--set=features={{extractor: file, path: {tmp_path}/feats.hdf5}}",
        f"--set=instances.neighbours_path={tmp_path}/nn.hdf5",
        f"--set=instances.selection_path={tmp_path}/kmeans.npy",
    ]
    smoke(*files, run_dir=tmp_path / "filed")
    assert_identical(
        tmp_path / "filed", run_dir, but=["config.features", "config.instances", "data"]
    )
    for flag, message in {
        f"features.path={tmp_path}/short.npy": "5 rows, but the data has 12",
        "instances.neighbours=6": "has 5 neighbours",
        "instances.neighbours=12": "cannot each have 12",
        "instances.keep=5": "names 4 instances",
    }.items():
        assert message in smoke(*files, f"--set={flag}", run_dir=tmp_path / "bad", status=2)
    like = ["sample", tmp_path / "filed", "--out", tmp_path / "out", "--count", 5, "--like"]
    assert "cannot compute" in anyrank(*like, photos / "a/0.png", status=2).output
    anyrank(*like, tmp_path / "short.npy")
    assert len(list((tmp_path / "out").glob("like-*-short/*.png"))) == 5


@pytest.mark.parametrize("conditional", ["true", "false"])
def test_samples_follow_the_photos_without_the_training_data(
    smoke, photos, run_dir, tmp_path, conditional
):
    smoke(f"--set=conditional={conditional}")
    photos = photos.rename(tmp_path / "moved")
    command = ["sample", run_dir, "--count", 4, "--truncation", 0, "--grid", tmp_path / "grid.png"]
    anyrank(*command, "--out", tmp_path / "plain")
    folders = {path.name for path in (tmp_path / "plain").glob("*/") if path.is_dir()}
    assert folders == ({"0-a", "1-b", "2-c", "3-d"} if conditional == "true" else set())
    classes = ["--class", "b"] * (conditional == "true")
    anyrank(
        *command,
        *classes,
        "--out",
        tmp_path / "out",
        "--like",
        photos / "a/0.png",
        photos / "d/1.png",
    )
    first, again, other, _ = pictures_in(tmp_path / "out").values()
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)
    assert (
        np.array(Image.open(tmp_path / "grid.png"))[:32, 32:] == Image.open(photos / "d/1.png")
    ).all()
    anyrank(*command, "--out", tmp_path / "folder", "--like", photos / "a")
    assert len(list((tmp_path / "folder").glob("like-*"))) == 3
    assert "Use 12 or more" in anyrank(*command, "--like", photos, status=2).output
    assert "Cannot read" in anyrank(*command, "--like", run_dir / "config.yaml", status=2).output


def test_fine_tuning_keeps_the_new_datas_instances(smoke, run_dir, tmp_path):
    other = write_classes(tmp_path / "other", "abcd", seed=1)
    smoke("--data", other, run_dir=tmp_path / "source")
    smoke("--init-from", tmp_path / "source")
    smoke(run_dir=tmp_path / "fresh")
    ours, fresh = (tensors_of(run)["instances.features"] for run in (run_dir, tmp_path / "fresh"))
    assert torch.equal(ours, fresh)


def test_a_dry_run_extracts_nothing(train, tmp_path, monkeypatch):
    monkeypatch.setenv("ANYRANK_CACHE", str(tmp_path / "cache"))
    plan = json.loads(train("--preset=imagenet-64", "--dry-run", trainer=ICGAN))
    assert plan["config"]["features"]["extractor"] == "dinov2"
    assert not (tmp_path / "cache").exists()
