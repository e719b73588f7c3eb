"""Datasets as people download them give the samples that their own libraries give."""

import csv
import io
import json
import shutil
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import yaml
from PIL import Image

import anyrank
from common.data.shards.listing import list_shards
from common.distributed.world import World
from common.errors import Refusal
from common.settings.layers import with_absolute_paths
from common.settings.run import RunSettings
from tests.support.pictures import load
from tests.support.shards import hugging_face

CLASSES = ["café", "dog", "fox"]
KINDS = ["parquet", "tar", "folder"]


def picture(number):
    """Its colour is its number."""
    Image.new("RGB", (8, 8), (number, 0, 0)).save(stream := io.BytesIO(), "PNG")
    return stream.getvalue()


def put(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)


def put_table(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.suffix == ".parquet":
        pq.write_table(pa.Table.from_pylist(rows), path)
    elif path.suffix == ".jsonl":
        put(path, "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows))
    else:
        writer = csv.DictWriter(text := io.StringIO(), list(rows[0]))
        writer.writeheader()
        writer.writerows(rows)
        put(path, text.getvalue())


def put_part(stem, kind, numbers):
    """One shard, or one folder of pictures."""
    if kind == "parquet":
        rows = [{"png": {"bytes": picture(n), "path": None}} for n in numbers]
        put_table(stem.with_name(f"{stem.name}.parquet"), rows)
    elif kind == "tar":
        stem.parent.mkdir(parents=True, exist_ok=True)
        with tarfile.open(f"{stem}.tar", "w") as tar:
            for n in numbers:
                (member := tarfile.TarInfo(f"{n:03}.png")).size = len(picture(n))
                tar.addfile(member, io.BytesIO(picture(n)))
    else:
        for n in numbers:
            put(stem / f"{n:03}.png", picture(n))


def put_card(root, header=None, figures=("assets/a.png", "assets/b.png", "teaser.png")):
    top = f"---\n{yaml.safe_dump(header)}---\n" if header else ""
    put(root / "README.md", top + "# Pets\n" + "".join(f"![]({name})\n" for name in figures))
    for n, name in enumerate(figures):
        put(root / name, picture(250 + n))


def repository(root, kind, stems, configs=None, seed=0):
    rng = np.random.default_rng(seed)
    numbers = iter(rng.permutation(250).tolist())
    for stem in stems:
        put_part(root / stem, kind, [next(numbers) for _ in range(rng.integers(4, 9))])
    text = json.dumps(configs).replace("@", "/*" if kind == "folder" else f".{kind}")
    return configs and {"configs": json.loads(text)}


def number_of(value):
    if not isinstance(value, Image.Image):
        value = Image.open(io.BytesIO(value["bytes"] if isinstance(value, dict) else value))
    return value.getpixel((0, 0))[0]


def theirs(root):
    datasets = hugging_face(root.parent / "hugging-face")
    return list(datasets.load_dataset(str(root), split="train", streaming=True))


def as_pictures(path, **settings):
    return load(path, resolution=8, **settings).pixels[:, 0, 0, 0].tolist()


def as_shards(path):
    data = anyrank.Shards(path, lambda s: number_of(s["png"]), list, world=World())
    return data._items(np.arange(len(data)))


def classes_of(path, **settings):
    data = load(path, resolution=8, **settings)
    names = [data.class_names[n] for n in data.labels] if data.class_names else None
    return names and dict(zip(data.pixels[:, 0, 0, 0].tolist(), names, strict=True))


def config(name, default=None, **splits):
    files = [{"split": split, "path": path} for split, path in splits.items()]
    return {"config_name": name, "data_files": files} | ({"default": True} if default else {})


LAYOUTS = {
    "folders": (["train/a", "train/b", "test/a", "validation/a"], None),
    "other words": (["training/a", "dev/a", "eval/a"], None),
    "words in folders": (["x/my_train.v2/a", "x/val2017/a"], None),
    "names": (["pets-train-1", "pets-train-2", "pets_test-1"], None),
    "a third split": (["train/a", "test/a", "unlabelled/a"], None),
    "folder before name": (["train/train-0", "test/train-0"], None),
    "no split": (["latest-0", "constraint-1"], None),
    "listed": (["d/a", "d/b", "d/c"], [config("x", train=["d/a@", "d/c@"], test="d/b@")]),
    "listed against names": (["test-0", "train-0"], [config("x", train="test*@", test="train*@")]),
    "one pattern": (["a/p", "b/p"], [{"config_name": "x", "data_files": "./b/**"}]),
    "called default": (
        ["a/p", "b/p"],
        [config("x", train="a/**"), config("default", train="b/**")],
    ),
    "marked default": (["a/p", "b/p"], [config("x", train="a/**"), config("y", 1, train="b/p@")]),
    "data_dir": (
        ["a/train/p", "b/train/p", "b/test/p"],
        [{"config_name": "x", "data_dir": "a"}, {"config_name": "default", "data_dir": "b"}],
    ),
    "pushed": (
        [f"data/{s}-0000{n}-of-00002" for s in ("train", "test", "extra") for n in (0, 1)],
        None,
    ),
}
REFUSED = {
    "only test": (["test/a"], None, "no split called train, only test"),
    "only held out": (["test-1", "val-1"], None, "no split called train, only .*val"),
    "listed as test": (["a"], [config("x", test="a@")], "no split called train, only test"),
    "no default": (
        ["a/p", "b/p"],
        [config("x", train="a/*@"), config("y", train="b/*@")],
        "several configs and no single default: x, y",
    ),
    "not downloaded": (["b"], [config("x", train="a@", test="b@")], "lacks a"),
}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_repository_gives_its_training_split(layout, kind, tmp_path):
    root = tmp_path / "set"
    header = repository(root, kind, *LAYOUTS[layout], seed=list(LAYOUTS).index(layout))
    # Without split names, the library takes the figures for samples.
    put_card(root, header, figures=())
    expected = sorted(number_of(row.get("png") or row["image"]) for row in theirs(root))
    if (layout, kind) == ("folder before name", "folder"):
        # The library puts test/train-0/ into both splits.
        expected = sorted(as_pictures(root / "train"))
    put_card(root, header)
    assert sorted(as_pictures(root, labels="none")) == expected
    if kind != "folder":
        assert as_shards(root) == as_pictures(root)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("layout", REFUSED)
def test_a_repository_without_one_training_split_is_refused(layout, kind, tmp_path):
    root, (stems, configs, cause) = tmp_path / "set", REFUSED[layout]
    put_card(root, repository(root, kind, stems, configs))
    with pytest.raises((ValueError, FileNotFoundError)):
        theirs(root)
    for read in [as_pictures, as_shards][: 1 + (kind != "folder")]:
        with pytest.raises(Refusal, match=cause) as refusal:
            read(root)
        if "as in '" in refusal.value.remedy:
            assert read(refusal.value.remedy.split("'")[-2])


def test_the_only_config_that_was_downloaded_is_read(tmp_path):
    configs = [config("x", train="a/*"), config("y", train="b/*")]
    put_card(tmp_path / "set", repository(tmp_path / "set", "tar", ["b/p"], configs))
    assert as_shards(tmp_path / "set") == as_shards(tmp_path / "set/b/p.tar")


def test_a_broken_header_is_refused(tmp_path):
    put_part(tmp_path / "set/a", "tar", [1])
    put(tmp_path / "set/README.md", "---\nconfigs: [\n---\n")
    with pytest.raises(Refusal, match=r"README\.md cannot be understood"):
        as_shards(tmp_path / "set")


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("header", [None, {"configs": [config("x", train="**")]}], ids=str)
def test_figures_that_no_split_excludes(kind, header, tmp_path):
    """As the hub's cache keeps a repository: each file is a link."""
    put_part(tmp_path / "blobs/samples", kind, range(5))
    put_card(tmp_path / "blobs", header)
    shutil.copytree(
        tmp_path / "blobs", tmp_path / "set", copy_function=lambda a, b: Path(b).symlink_to(a)
    )
    assert as_pictures(tmp_path / "set") == list(range(5))


def test_a_teaser_among_the_pictures_is_a_figure_but_a_sample_is_not(tmp_path):
    for n in range(6):
        put(tmp_path / f"set/sample_{n}.png", picture(n))
    put_card(tmp_path / "set", figures=["teaser 1.png"])
    put(tmp_path / "set/README.md", "![](teaser%201.png) ![](sample_1.png)")
    assert as_pictures(tmp_path / "set") == list(range(6))


def test_figures_are_never_the_data(tmp_path):
    put_card(tmp_path / "set")
    put(tmp_path / "set/train.arrow", b"?")
    with pytest.raises(Refusal, match=r"holds no pictures.*figures"):
        as_pictures(tmp_path / "set")


@pytest.mark.parametrize("zipped", [False, True])
def test_a_readme_changes_nothing_in_a_folder_of_classes(zipped, tmp_path):
    root = tmp_path / "outer/set"
    repository(root, "folder", ["bus", "train", "test_tube", "figure_skating", "logo"])
    before = load(root).facts
    put_card(root, figures=["img/plot.png"])
    shown = next(root.glob("bus/*")).relative_to(root)
    put(root / "README.md", f"![]({shown}) <img src='./img/plot.png'>")
    path = shutil.make_archive(tmp_path / "all", "zip", root.parent) if zipped else root
    assert load(path).facts == before


def test_a_plain_folder_is_read_as_before_and_says_so(tmp_path):
    repository(tmp_path / "set", "folder", ["train", "val"])
    assert "All splits" in load(tmp_path / "set", labels="none").inventory.warnings[0]
    repository(tmp_path / "tars", "tar", ["s-10", "s-2", "train-0", "val-0"])
    names = [path.rpartition("/")[2] for path in list_shards(tmp_path / "tars").paths]
    assert names == ["s-2.tar", "s-10.tar", "train-0.tar"]


@pytest.mark.parametrize("ending", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize(
    "folders", [["train"], ["train", "test"], ["train/a", "train/b", "test/a"]], ids=str
)
def test_metadata_gives_the_classes(ending, folders, tmp_path):
    root, rng = tmp_path / "set", np.random.default_rng(0)
    for at, folder in enumerate(folders):
        rows = [{"file_name": f"{n}.png", "label": str(rng.choice(CLASSES))} for n in range(6)]
        put_table(root / folder / f"metadata.{ending}", rows)
        for n in range(6):
            put(root / folder / f"{n}.png", picture(10 * at + n))
    expected = {number_of(row["image"]): row["label"] for row in theirs(root)}
    assert classes_of(root) == expected
    put_card(root)
    assert classes_of(root) == expected
    file = root / folders[0] / f"metadata.{ending}"
    first = {n: label for n, label in expected.items() if n < 10}
    assert classes_of(root, labels=str(file)) == classes_of(file) == first


@pytest.mark.parametrize("ending", ["csv", "jsonl", "parquet"])
def test_one_metadata_file_for_all_splits(ending, tmp_path):
    root, names = tmp_path / "set", [f"{s}/{n}.png" for s in ("train", "test") for n in range(3)]
    for n, name in enumerate(names):
        put(root / name, picture(n))
    file = root / f"metadata.{ending}"
    put_table(file, [{"file_name": name, "label": n // 2} for n, name in enumerate(names)])
    assert classes_of(root) == classes_of(root, labels=str(file)) == {0: "0", 1: "0", 2: "1"}


@pytest.mark.parametrize(
    ("line", "outcome"),
    [
        ('{"file_name": "00#.png", "text": "pet number # asleep", "by": "me", "w": 8}', None),
        ('{"file_name": "00#.png", "objects": {"bbox": [[#]]}}', None),
        ("", None),
        ('{"file_name": "00#.png", "labels": [#, 9]}', "'labels' holds lists"),
        ('{"file_name": "00#.png", "label": #', "line 1 is not one JSON object"),
        ('{"file_name": "000.png", "label": 1}', "gives no class for 2"),
    ],
)
def test_metadata_without_a_class_for_each(line, outcome, tmp_path):
    put_part(tmp_path / "set", "folder", range(3))
    put(tmp_path / "set/metadata.jsonl", "\n".join(line.replace("#", str(n)) for n in range(3)))
    if outcome:
        with pytest.raises(Refusal, match=outcome):
            classes_of(tmp_path / "set")
    else:
        assert classes_of(tmp_path / "set") is None


@pytest.mark.parametrize("kind", KINDS)
def test_img2dataset_gives_the_pictures_without_classes(kind, tmp_path):
    root = tmp_path / "set"
    for part in range(3):
        stem, numbers = root / f"{part:05}", range(4 * part, 4 * part + 4)
        rows = [{"key": f"{part:05}{n:04}", "status": "success"} for n in numbers]
        failed = {"key": f"{part:05}9999", "status": "failed_to_download"}
        if kind == "parquet":
            rows = [row | {"jpg": picture(n)} for row, n in zip(rows, numbers, strict=True)]
            failed["jpg"] = None
        else:
            put_part(stem, kind, numbers)
        put_table(stem.with_suffix(".parquet"), [failed, *rows])
        put(root / f"{part:05}_stats.json", "{}")
    data = load(root, resolution=8)
    assert (data.pixels[:, 0, 0, 0].tolist(), data.class_names) == (list(range(12)), [])
    if kind == "tar":
        assert as_shards(root) == as_shards(root / "*") == list(range(12))
    if kind == "folder":
        assert len(load(root, labels="folders").class_names) == 3
        with pytest.raises(Refusal, match="holds no shards"):
            as_shards(root)


def test_numbered_folders_alone_stay_classes(tmp_path):
    repository(tmp_path / "set", "folder", ["00000", "00001"])
    assert load(tmp_path / "set").class_names == ["00000", "00001"]


@pytest.mark.parametrize(
    "urls",
    [
        "b/s-1.tar::a/s-0.tar",
        "a/s-{0..1}.tar::b/s-{1,0}.tar",
        "{a,b}/s-0.tar::@/b/s-1.tar::a/s-0.tar",
        "file://@/a/s-0.tar::b/s-0.tar::file://@/b/s-1.tar",
    ],
)
def test_a_list_of_shards_is_read_as_webdataset_reads_it(urls, tmp_path, monkeypatch):
    from webdataset.shardlists import expand_urls

    monkeypatch.chdir(tmp_path)
    repository(tmp_path, "tar", ["a/s-0", "a/s-1", "b/s-0", "b/s-1"])
    urls = urls.replace("@", str(tmp_path))
    expected = [n for url in expand_urls(urls) for n in as_shards(url)]
    assert as_shards(urls) == as_pictures(urls) == expected


def test_a_list_may_span_file_systems_and_chains(tmp_path):
    import fsspec

    repository(tmp_path, "tar", ["a", "b"])
    remote = f"memory://{tmp_path.name}/b.tar"
    fsspec.filesystem("memory").pipe(remote, (tmp_path / "b.tar").read_bytes())
    expected = as_shards(tmp_path / "{a,b}.tar")
    assert as_shards(f"{tmp_path}/a.tar::{remote}") == expected
    assert as_shards(f"{tmp_path}/a.tar::simplecache::{remote}") == expected


@pytest.mark.parametrize(("end", "cause"), [("c.tar", "does not exist"), ("", "nothing on one")])
def test_no_part_of_a_list_is_passed_over(end, cause, tmp_path):
    repository(tmp_path, "tar", ["a"])
    with pytest.raises(Refusal, match=cause):
        as_shards(f"{tmp_path}/a.tar::{end}")


def test_compressed_shards_are_listed(tmp_path):
    for name in ("a.tgz", "a.parquet", "b.tar.gz", "b.parquet"):
        put(tmp_path / name, b"")
    assert list_shards(tmp_path).paths == [f"{tmp_path}/a.tgz", f"{tmp_path}/b.tar.gz"]


def test_each_part_of_a_list_is_stored_as_an_absolute_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stored = with_absolute_paths(RunSettings, {"data.path": "x/a.tar::../b.tar::s3://c/d.tar"})
    assert stored["data.path"] == f"{tmp_path}/x/a.tar::{tmp_path.parent}/b.tar::s3://c/d.tar"
