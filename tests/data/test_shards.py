"""Tar and Parquet shards, for scripts and for the trainers of pictures."""

import gzip
import json
import pickle
from collections import Counter

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from PIL import Image

import anyrank
from common.data.loader import Loader
from common.data.shards.listing import ShardFiles, list_shards
from common.data.shards.order import BlockOrder
from common.distributed.environment import Placement
from common.distributed.world import World
from common.errors import Failure, Refusal
from common.pictures.data.conversion import encode_png
from common.pictures.data.dataset import open_pictures
from common.pictures.data.settings import PictureSettings
from common.settings.run import RunSettings
from tests.support import commands, scripts
from tests.support.pictures import load
from tests.support.runs import assert_identical, flip_bit
from tests.support.shards import hugging_face, pixels_of, write_shards, write_tar
from tests.support.threads import on_ranks
from trainers.biggan.trainer import BigGAN

PNG = encode_png(pixels_of(0))
SETTINGS = RunSettings(batch=20, micro_batch=5, data={"workers": 0})


@pytest.fixture(scope="module", params=["tar", "parquet"])
def folder(request, tmp_path_factory):
    return write_shards(tmp_path_factory.mktemp("shards"), request.param)


def number_of(sample):
    return sample["json"]["n"] if "json" in sample else sample["n"]


def read(folder, steps, position=0, rank=0, ranks=1):
    world = World(Placement(rank=rank, world_size=ranks))
    loader = Loader(anyrank.Shards(folder, number_of), world, SETTINGS, 1, position)
    return [{k: v.tolist() for k, v in loader.next_step()[0].items()} for _ in range(steps)]


@pytest.mark.parametrize("seed", range(20))
def test_each_epoch_of_blocks_has_each_sample_once_however_it_is_asked_for(seed):
    rng = np.random.default_rng(seed)
    sizes, (mixed, lanes, micro) = rng.integers(1, 30, rng.integers(1, 40)), rng.integers(1, 7, 3)
    order, count = BlockOrder(sizes, int(mixed), int(lanes)), int(sizes.sum())
    whole = order.indices(seed, count, range(3 * count), micro)
    assert (np.sort(whole.reshape(3, count)) == np.arange(count)).all()
    part = range(*sorted(rng.integers(3 * count, size=2)))
    assert (order.indices(seed, count, part, micro) == whole[part.start : part.stop]).all()


def test_a_micro_batch_mixes_many_blocks_and_each_epoch_others():
    order = BlockOrder(np.full(1000, 32), 64, 4)
    first, second = (order.indices(0, 32000, range(n, n + 16), 16) // 32 for n in (0, 32000))
    assert len(set(first)) > 12 and len(set(first) & set(second)) < 4


def test_ranks_read_their_own_blocks_and_a_resume_replays_nothing(folder, monkeypatch):
    reads, plain = Counter(), ShardFiles.read
    monkeypatch.setattr(ShardFiles, "read", lambda *a: reads.update([a[1:]]) or plain(*a))
    alone, once = read(folder, 30), reads.total()
    assert sorted(n for step in alone for part in step.values() for n in part) == list(range(600))
    assert once <= len(reads) + 3
    shares = [read(folder, 30, rank=rank, ranks=4) for rank in range(4)]
    assert [a | b | c | d for a, b, c, d in zip(*shares, strict=True)] == alone
    assert reads.total() - once <= 1.3 * once
    assert read(folder, 5, position=17 * 20) == alone[17:22]
    reads.clear()
    read(folder, 1, position=20 * 10**6)
    assert 0 < reads.total() <= 20


def test_a_script_gets_decoded_samples_from_a_path(folder, run_dir):
    with scripts.start(run_dir, 2, data={"workers": 2}) as run:
        model, optimizer = scripts.tracked(run)
        for step in run.steps(folder):
            for batch in step.micro_batches(optimizer):
                pictures, numbers = batch.get("png", batch.get("image")), number_of(batch).tolist()
                assert np.array_equal(pictures, list(map(pixels_of, numbers)))
                assert batch.get("cls", batch.get("label")).tolist() == [n % 3 for n in numbers]
                step.backward(model(scripts.X).sum())
            optimizer.step()
        means = run.evaluate(anyrank.Shards(folder, number_of), lambda n: {"n": n})
    assert means == {"n": 299.5}


def test_a_folder_a_pattern_and_an_address_are_the_same_data(folder):
    kind = next(folder.iterdir()).suffix
    fsspec.filesystem("memory").put(f"{folder}/", f"/{folder.name}/", recursive=True)
    names = [f"{folder}/train-{{000..002}}{kind}", f"{folder}/*{kind}", f"file://{folder}"]
    names += [f"memory://{folder.name}", f"memory://{folder.name}/train-00{{0,1,2}}{kind}"]
    for name in names:
        assert anyrank.Shards(name).facts == anyrank.Shards(folder).facts
        assert load(name, resolution=8).facts == load(folder, resolution=8).facts
    with pytest.raises(Refusal, match=r"train-003\.\w+: it does not exist"):
        list_shards(f"{folder}/train-{{000..003}}{kind}")


@pytest.mark.parametrize("pattern", ["{0..999999999999}.tar", "{0..999}{0..999}.tar", "{a.tar"])
def test_an_absurd_pattern_is_refused(pattern):
    with pytest.raises(Refusal, match=r"names|braces"):
        list_shards(pattern)


@pytest.mark.parametrize("cache", [True, False])
def test_pictures_come_with_their_classes_on_any_number_of_ranks(
    folder, cache, monkeypatch, tmp_path
):
    monkeypatch.setenv("ANYRANK_CACHE", str(tmp_path))
    settings = PictureSettings(path=str(folder), resolution=8, cache=cache)
    for data in on_ranks(3, lambda world: open_pictures(settings, world)):
        assert np.array_equal(data.take(np.array([599, 3])), [pixels_of(599), pixels_of(3)])
        assert data.labels.tolist() == [n % 3 for n in range(600)]
        assert data.details["Column"] in ("cls", "label")
    order = data.subset(590, 0).order_for(4, 4)
    assert sorted(order.indices(0, 590, range(590), 5)) == list(range(590))


def test_the_cache_changes_no_result_of_a_run_on_shards(folder, train, tmp_path):
    flags = ["--preset=smoke", f"--data={folder}", "--steps=2", "--deterministic"]
    train(*flags, trainer=BigGAN, run_dir=tmp_path / "a")
    train(*flags, "--set=data.cache=false", trainer=BigGAN, run_dir=tmp_path / "b")
    assert_identical(tmp_path / "a", tmp_path / "b", but=["config.data.cache"])


@pytest.mark.parametrize("kind", ["tar", "parquet"])
def test_a_shard_that_changes_is_noticed_as_it_is_read(kind, tmp_path):
    data = anyrank.Shards(write_shards(tmp_path, kind, 60), world=World())
    flip_bit(tmp_path / f"train-001.{kind}", 600)
    with pytest.raises(Failure, match=f"train-001.{kind} has changed"):
        data.read(np.arange(60), np.random.default_rng(0))


def test_hugging_faces_own_files_give_class_names_and_only_the_training_split(tmp_path):
    datasets = hugging_face(tmp_path / "cache")
    features = {"img": datasets.Image(), "label": datasets.ClassLabel(names=["dog", "cat"])}
    pictures = [Image.fromarray(pixels_of(n).transpose(1, 2, 0)) for n in range(3)]
    for split, labels in (("train", [1, 0, 1]), ("test", [-1] * 3)):
        table = {"img": pictures, "label": labels}
        made = datasets.Dataset.from_dict(table, datasets.Features(features))
        made.to_parquet(tmp_path / f"set/data/{split}-00000-of-00001.parquet")
    data = load(tmp_path / "set", resolution=8)
    assert (data.class_names, data.labels.tolist()) == (["dog", "cat"], [1, 0, 1])
    assert "other splits: data/test-" in data.inventory.warnings[0]
    assert load(tmp_path / "set/data/test*").class_names == []


def test_files_that_number_their_classes_differently_are_refused(tmp_path):
    datasets = hugging_face(tmp_path / "cache")
    for name in ("dog", "bird"):
        features = {"image": datasets.Image(), "label": datasets.ClassLabel(names=[name, "cat"])}
        made = datasets.Dataset.from_dict(
            {"image": [PNG], "label": [0]}, datasets.Features(features)
        )
        made.to_parquet(tmp_path / f"set/{name}.parquet")
    with pytest.raises(Refusal, match="number their classes differently"):
        load(tmp_path / "set")


def test_a_column_of_lists_has_the_batch_first(tmp_path):
    pq.write_table(pa.table({"ids": [[1, 2, 3], [4, 5, 6]]}), tmp_path / "a.parquet")
    batch = anyrank.Shards(tmp_path).read(np.arange(2), np.random.default_rng(0))
    assert batch["ids"].tolist() == [[1, 2, 3], [4, 5, 6]]


def test_shards_are_in_the_order_of_their_numbers_and_folders_can_be_classes(tmp_path):
    for name in ("label=a/s-10", "label=a/s-2", "label=b/s-1", "train_val/val-0", "eval-0"):
        write_tar(tmp_path / f"{name}.tar", [("0.png", PNG)])
    assert [path[-6:] for path in list_shards(tmp_path).paths] == ["-2.tar", "10.tar", "-1.tar"]
    assert load(tmp_path, labels="folders").labels.tolist() == [0, 0, 1]
    assert "give no classes" in load(tmp_path).inventory.warnings[-1]


def test_webdatasets_own_files_are_read_and_no_pickle_is_opened(tmp_path):
    import webdataset

    with webdataset.TarWriter(str(tmp_path / "a.tar")) as writer:
        for n in range(4):
            picture = Image.fromarray(pixels_of(n).transpose(1, 2, 0))
            sample = {"png": picture, "mask.png": picture.convert("L"), "pyd": {"n": n}}
            writer.write(sample | {"__key__": f"{'long' * 40}/{n}", "json": {"label": "ab"[n % 2]}})
    data = load(tmp_path, resolution=8)
    assert (data.class_names, data.pixels[3].tolist()) == (["a", "b"], pixels_of(3).tolist())
    assert load(tmp_path, image_column="mask.png").facts["channels"] == 1
    batch = anyrank.Shards(tmp_path).read(np.array([2]), np.random.default_rng(0))
    assert pickle.loads(batch["pyd"][0]) == {"n": 2} and batch["png"].dtype == torch.uint8


@pytest.mark.parametrize(
    ("files", "damage", "message"),
    [
        (["a.png", "b.png"], lambda raw: gzip.compress(raw)[:-9], "cannot be unpacked"),
        (["a.png", "b.png"], lambda raw: raw[:1024], "cut short"),
        (["a.png", "b.png"], lambda raw: raw[:1600], "no whole tar file"),
        (["a.png", "b.png"], lambda raw: raw[:1030] + b"?" + raw[1031:], "damaged at byte 1,024"),
        (["a.png"], lambda raw: raw * 2, "damaged at byte"),
        (["a.png", "b.png", "a.txt"], bytes, "'a' is in it twice, or in pieces"),
        (["a.png", "a.jpg"], bytes, "several pictures"),
        (["a.png", "a.cls", "b.png"], bytes, "no class for 1 sample.*: b"),
        (["a.png", "b.txt"], bytes, "b: no picture"),
        (["a.txt"], bytes, "has no pictures"),
        ([], bytes, "holds no samples"),
    ],
)
def test_a_doubtful_tar_is_refused(files, damage, message, tmp_path):
    path = write_tar(tmp_path / "a.tar", [(f, PNG if f[-1] == "g" else b"1") for f in files])
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(Refusal, match=message):
        load(path)


def test_data_check_and_convert_take_shards(folder, tmp_path):
    report = json.loads(commands.anyrank("data", "check", f"file://{folder}", "--json").stdout)
    assert report["class_counts"] == {"0": 200, "1": 200, "2": 200}
    commands.anyrank("data", "convert", folder, tmp_path / "a.zip", "--resolution", 8)
    assert np.array_equal(load(tmp_path / "a.zip").labels, load(folder).labels)
