"""What is inside shards, compared with what webdataset, datasets and pyarrow read there."""

import bz2
import datetime as dt
import gzip
import io
import json
import lzma
import shutil
import time
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
import webdataset
from PIL import Image

import anyrank
from common.data.cache.cache import cache_root
from common.data.shards import packed
from common.distributed.world import World
from common.errors import Failure, Refusal
from common.pictures.data.dataset import open_pictures
from common.pictures.data.settings import PictureSettings
from tests.support import scripts
from tests.support.pictures import load
from tests.support.runs import flip_bit
from tests.support.shards import hugging_face, pixels_of, write_tar
from tests.support.threads import on_ranks

PACKERS = {
    "tar": bytes,
    "tgz": gzip.compress,
    "tar.gz": lambda raw: gzip.compress(raw, 1),
    "tar.bz2": lambda raw: bz2.compress(raw, 1),
    "tar.xz": lzma.compress,
    "packed.tar": gzip.compress,
    "plain.tgz": bytes,
}
# The files of sample n, given the ending of its picture.
LAYOUTS = {
    "plain": lambda n, end: [f"{n:04}.{end}", f"{n:04}.cls"],
    "capitals": lambda n, end: [f"K{n}.{end.upper()}", f"K{n}.CLS"],
    "dotted folders": lambda n, end: [f"v1.2/{n}.{end}", f"v1.2/{n}.json"],
    "some masks": lambda n, end: [f"{n}.{end}", *[f"{n}.mask.png"] * (n % 7 == 0)],
    "pairs": lambda n, end: [f"{n}.left.{end}", f"{n}.right.{end}"],
    "frames": lambda n, end: [f"{n}.{frame:03}.{end}" for frame in range(2 + n % 3)],
    "notes": lambda n, end: [f"__meta__/{n}.json", f"README{n}", f"{n}.{end}"],
}
NAMES = {
    "screenshots": lambda n: f"Shot 2024-03-{n // 2 + 1:02} at 10.{n:02}.15",
    "one hour": lambda n: f"Shot at 10.{n:02}.15",
    "hashes": lambda n: f"img{n // 3}_jpg.rf.a{n * 7919:x}",
    "hosts": lambda n: f"www.site{n}.org",
    "a few": lambda n: f"Mr. {n}" if n % 9 == 0 else f"p{n}",
    "versions": lambda n: "v1" + ".2" * (n + 1),
}


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path_factory):
    monkeypatch.setenv("ANYRANK_CACHE", str(tmp_path_factory.mktemp("cache")))


def content_of(name, n):
    kind = Image.registered_extensions().get("." + name.rpartition(".")[2].lower())
    if not kind:
        return b"%d" % (n % 3)
    Image.fromarray(pixels_of(n).transpose(1, 2, 0)).save(file := io.BytesIO(), kind)
    return file.getvalue()


def pixels_in(raw):
    return np.array(Image.open(io.BytesIO(raw))).transpose(2, 0, 1)


def write_samples(path, samples, pack=bytes):
    files = [(name, content_of(name, n)) for n, names in enumerate(samples) for name in names]
    path.write_bytes(pack(write_tar(path, files).read_bytes()))
    return path


def batch_of(data, indices):
    return data.read_micro_batch(np.array(indices), np.random.default_rng(0))


def samples_in(path, **options):
    data = anyrank.Shards(path, collate=list, **options)
    return batch_of(data, range(len(data)))


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("packing", PACKERS)
def test_tar_files_give_webdatasets_samples(packing, layout, tmp_path):
    rng = np.random.default_rng([list(PACKERS).index(packing), list(LAYOUTS).index(layout)])
    endings = rng.choice(["jpg", "png", "webp"], rng.integers(1, 4), replace=False)
    paths = []
    for shard, count in enumerate(rng.integers(2, 45, 2)):
        samples = [LAYOUTS[layout](n, rng.choice(endings)) for n in range(count)]
        paths.append(write_samples(tmp_path / f"set/{shard}.{packing}", samples, PACKERS[packing]))
        write_samples(tmp_path / f"plain/{shard}.tar", samples)
    theirs = []
    for path in paths:
        with path.open("rb") as file:
            files = webdataset.tariterators.tar_file_expander([{"url": "", "stream": file}])
            for sample in webdataset.tariterators.group_by_keys(files):
                theirs.append({name: raw for name, raw in sample.items() if name != "__url__"})
    assert samples_in(tmp_path / "set", decode=False) == theirs
    data = anyrank.Shards(tmp_path / "set")
    assert data.facts == anyrank.Shards(tmp_path / "plain").facts
    for indices in np.array_split(rng.permutation(len(data)), len(data) // 3):
        batch = batch_of(data, indices)
        assert batch.keys() == {name for sample in theirs for name in sample}
        for row, index in enumerate(indices):
            for name, raw in theirs[index].items():
                if name.endswith(("jpg", "png", "webp")):
                    assert np.array_equal(batch[name][row], pixels_in(raw))


@pytest.mark.parametrize("beside", [[], ["cls"], ["cls", "mask.png"]])
@pytest.mark.parametrize("names", NAMES)
def test_dots_in_names_lose_no_picture(names, beside, tmp_path):
    keys = [NAMES[names](n) for n in range(40)]
    path = write_samples(tmp_path / "a.tar", [[f"{k}.{e}" for e in ["png", *beside]] for k in keys])
    batch, pictures = batch_of(anyrank.Shards(path), range(40)), load(path, resolution=8)
    assert batch["__key__"] == keys and batch.keys() == {"__key__", "png", *beside}
    assert np.array_equal(batch["png"], list(map(pixels_of, range(40))))
    assert np.array_equal(pictures.pixels, batch["png"])
    assert pictures.labels.tolist() == [n % 3 * bool(beside) for n in range(40)]
    assert "hold dots" in pictures.inventory.warnings[0]


def test_numbered_pictures_are_each_a_picture_unless_one_is_named(tmp_path):
    files = [[f"{kind}.{n}.png"] for kind in ("cat", "dog") for n in range(5)]
    path = write_samples(tmp_path / "a.tar", files)
    assert len(load(path)) == 10
    assert len(load(path, image_column="3.png")) == len(anyrank.Shards(path)) == 2
    many = [(f"{kind}.{n}.txt", b"") for kind in ("cat", "dog") for n in range(1001)]
    assert len(anyrank.Shards(write_tar(tmp_path / "b.tar", many))) == 2002


def test_a_picture_answers_to_the_ending_of_any_format_in_the_set(tmp_path):
    for shard, ending in enumerate(["jpg", "png", "webp"]):
        write_samples(tmp_path / f"{shard}.tar", [[f"{n}.{ending}"] for n in range(2)])
    whole = batch_of(anyrank.Shards(tmp_path), range(6))["jpg"]
    assert np.array_equal(whole, load(tmp_path, resolution=8).pixels)
    assert torch.equal(batch_of(anyrank.Shards(tmp_path, lambda s: s["png"]), range(6)), whole)
    assert torch.equal(batch_of(anyrank.Shards(tmp_path, lambda s: s), [2, 5])["jpg"], whole[2::3])


def test_json_and_endings_that_only_some_samples_have_do_no_harm(tmp_path):
    notes = [{"n": n, "error": None, "tags": ["a"] * (n // 2), "id": 2**70} for n in range(6)]
    notes[5] |= {"exif": {"iso": 1}}
    files = [(f"{n}.json", json.dumps(note).encode()) for n, note in enumerate(notes)]
    path = write_tar(tmp_path / "a.tar", [*files, ("5.cls", b"1")])
    batch = batch_of(anyrank.Shards(path), [4, 5])
    assert batch["json"].pop("n").tolist() == [4, 5] and batch["cls"] == [None, 1]
    assert batch["json"] == {name: [notes[4].get(name), notes[5][name]] for name in batch["json"]}
    assert batch_of(anyrank.Shards(path, lambda s: s), [4, 5])["json"]["tags"] == [["a", "a"]] * 2


def test_json_with_endless_keys_or_depth_stays_whole(tmp_path):
    deep = json.loads("[" * 100 + "]" * 100)
    notes = [{"by": {str(n): 1}, "deep": deep if n == 9 else 0} for n in range(1200)]
    files = [(f"{n}.json", json.dumps(note).encode()) for n, note in enumerate(notes)]
    batch = batch_of(anyrank.Shards(write_tar(tmp_path / "a.tar", files)), [0, 9])
    assert batch["json"] == {"by": [{"0": 1}, {"9": 1}], "deep": [0, deep]}


@pytest.mark.parametrize(
    ("pack", "message"),
    [
        (lambda raw: gzip.compress(raw)[:-30], "cannot be unpacked"),
        (lambda raw: gzip.compress(raw)[:-8] + bytes(8), "cannot be unpacked.*CRC"),
        (lambda raw: bz2.compress(raw)[:40] + bytes(900), "cannot be unpacked"),
        (lambda raw: lzma.compress(raw)[:40] + bytes(900), "cannot be unpacked"),
        (lambda raw: gzip.compress(raw[:1024]), "cut short"),
        (lambda raw: pa.compress(raw, "zstd", asbytes=True), "compressed with zstd"),
    ],
)
def test_a_doubtful_compressed_shard_is_refused(pack, message, tmp_path):
    with pytest.raises(Refusal, match=message):
        len(anyrank.Shards(write_samples(tmp_path / "a.tgz", [["a.png"], ["b.png"]], pack)))


def test_a_shard_that_unpacks_to_too_much_is_refused_quickly(tmp_path, monkeypatch):
    monkeypatch.setattr(packed, "_HARMLESS_BYTES", 4 << 20)
    (tmp_path / "a.tgz").write_bytes(gzip.compress(bytes(16 << 20)) * 1000)
    began = time.monotonic()
    with pytest.raises(Refusal, match="over 100 times its size"):
        len(anyrank.Shards(tmp_path))
    assert time.monotonic() - began < 10 and not list(cache_root().rglob("*.tar"))


def test_an_unpacked_copy_is_made_again_but_a_changed_shard_is_noticed(tmp_path):
    path = write_samples(tmp_path / "a.tgz", [["a.png"], ["b.png"]], gzip.compress)
    index = anyrank.Shards(path, world=World()).reader.index
    before, (copy,) = index.samples_of(0), cache_root().rglob("*.tar")
    flip_bit(copy, 600)
    assert index.samples_of(0) == before
    shutil.rmtree(copy.parent)
    assert index.samples_of(0) == before
    shutil.rmtree(copy.parent)
    write_samples(path, [["c.png"], ["d.png"]], gzip.compress)
    with pytest.raises(Failure, match="has changed"):
        index.samples_of(0)


def test_gzip_in_several_parts_is_read_whole(tmp_path):
    def pack(raw):
        return gzip.compress(raw[:700]) + gzip.compress(raw[700:])

    assert len(load(write_samples(tmp_path / "a.tgz", [["a.png"], ["b.png"]], pack))) == 2


def test_ranks_share_the_unpacking(tmp_path):
    for shard in range(4):
        write_samples(tmp_path / f"{shard}.tgz", [[f"{n}.png"] for n in range(5)], gzip.compress)
    settings = PictureSettings(path=str(tmp_path), resolution=8, cache=False)
    for data in on_ranks(3, lambda world: open_pictures(settings, world)):
        assert np.array_equal(data.take(np.array([19, 1])), [pixels_of(4), pixels_of(1)])


def some(rng, make):
    return [make() for _ in range(rng.integers(4))]


def moment(rng):
    return dt.datetime(2024, 1, 1) + dt.timedelta(microseconds=int(rng.integers(10**14)))


# Each has its type, and makes one value.
COLUMNS = {
    "flag": (pa.bool_(), lambda r: bool(r.integers(2))),
    "small": (pa.int8(), lambda r: int(r.integers(-128, 128))),
    "large": (pa.int64(), lambda r: int(r.integers(2**62))),
    "unsigned": (pa.uint64(), lambda r: int(r.integers(2**64, dtype=np.uint64))),
    "single": (pa.float32(), lambda r: r.random()),
    "double": (pa.float64(), lambda r: r.random()),
    "text": (pa.large_string(), lambda r: str(r.integers(9))),
    "category": (pa.dictionary(pa.int32(), pa.string()), lambda r: str(r.integers(3))),
    "raw": (pa.binary(), lambda r: r.bytes(3)),
    "nothing": (pa.null(), lambda r: None),
    "day": (pa.date32(), lambda r: moment(r).date()),
    "time": (pa.time64("us"), lambda r: moment(r).time()),
    "moment": (pa.timestamp("us", "Asia/Tokyo"), moment),
    "nanoseconds": (pa.timestamp("ns"), lambda r: int(r.integers(10**18))),
    "span": (pa.duration("us"), lambda r: moment(r) - moment(r)),
    "price": (pa.decimal128(38, 20), lambda r: Decimal(int(r.integers(2**62))).scaleb(-20)),
    "vector": (pa.list_(pa.float64(), 3), lambda r: r.random(3).tolist()),
    "tokens": (pa.list_(pa.int32()), lambda r: some(r, lambda: int(r.integers(99)))),
    "hashes": (pa.large_list(pa.uint64()), lambda r: some(r, lambda: 2**64 - 1)),
    "holes": (pa.list_(pa.float64()), lambda r: [r.random() if r.integers(4) else None, 0.1]),
    "words": (pa.list_(pa.string()), lambda r: some(r, lambda: str(r.integers(9)))),
    "days": (pa.list_(pa.date32()), lambda r: [moment(r).date()] * 2),
    "outlines": (pa.list_(pa.list_(pa.float64())), lambda r: some(r, lambda: some(r, r.random))),
    "boxes": (pa.list_(pa.list_(pa.int16())), lambda r: some(r, lambda: [1, 2, 3, 4])),
    "turns": (
        pa.list_(pa.struct({"n": pa.int64(), "said": pa.string()})),
        lambda r: some(r, lambda: {"n": int(r.integers(9)), "said": "a"}),
    ),
    "place": (
        pa.struct({"x": pa.float64(), "at": pa.timestamp("us"), "ids": pa.list_(pa.int8())}),
        lambda r: {"x": r.random(), "at": moment(r), "ids": some(r, lambda: 1)},
    ),
    "scores": (pa.map_(pa.int64(), pa.float64()), lambda r: [(1, r.random()), (2, 0.1)]),
}


def write_table(path, rng, count, nulls, names=COLUMNS):
    columns = {}
    for name in names:
        kind, make = COLUMNS[name]
        # Older releases of pyarrow cannot read a null among lists of a fixed size.
        values = [None if rng.random() < nulls * (name != "vector") else make(rng) for _ in count]
        columns[name] = pa.array(values, kind)
    path.parent.mkdir(exist_ok=True)
    pq.write_table(pa.table(columns), path, row_group_size=7, write_statistics=rng.random() < 0.5)
    return str(path)


def plain(value):
    if isinstance(value, dict):
        return {name: plain(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return list(map(plain, value))
    return value.tolist() if isinstance(value, torch.Tensor) else value


def row_of(column, row):
    if isinstance(column, dict):
        return {name: row_of(inner, row) for name, inner in column.items()}
    return plain(column[row])


def form_of(column):
    if isinstance(column, dict):
        return {name: form_of(inner) for name, inner in column.items()}
    return getattr(column, "dtype", type(column))


@pytest.mark.parametrize("nulls", [0, 0.05, 0.5])
@pytest.mark.parametrize("seed", range(3))
def test_every_value_of_parquet_arrives_and_all_batches_look_alike(seed, nulls, tmp_path):
    rng = np.random.default_rng(seed)
    # Only the last file has nulls.
    files = [write_table(tmp_path / f"{n}.parquet", rng, range(20), nulls * n) for n in range(2)]
    theirs = [row for file in files for row in pq.read_table(file).to_pylist()]
    assert samples_in(tmp_path) == theirs
    data, forms = anyrank.Shards(tmp_path), []
    for indices in rng.permutation(40).reshape(-1, 2):
        forms.append(form_of(batch := batch_of(data, indices)))
        assert [row_of(batch, row) for row in range(2)] == [theirs[n] for n in indices]
    assert all(form == forms[0] for form in forms)
    assert all(row_of(batch_of(data, [n]), 0)["tokens"] == theirs[n]["tokens"] for n in range(40))
    passed_on = batch_of(anyrank.Shards(tmp_path, lambda row: row), range(40))
    for name in ("large", "unsigned", "price", "tokens", "words", "turns", "moment"):
        assert plain(passed_on[name]) == [row[name] for row in theirs]


def test_parquet_gives_the_rows_of_datasets(tmp_path):
    rng, names = np.random.default_rng(0), sorted(COLUMNS.keys() - {"scores"})
    file = write_table(tmp_path / "set/a.parquet", rng, range(30), 0.2, names)
    theirs = hugging_face(tmp_path / "cache").Dataset.from_parquet(file)
    batch = batch_of(anyrank.Shards(file), range(30))
    assert [row_of(batch, row) for row in range(30)] == list(theirs)


def test_values_that_python_cannot_hold_are_numpys(tmp_path):
    never = pa.array([2**31 - 1, 0], pa.date32())
    columns = {
        "time": pa.array([1001, None], pa.time64("ns")),
        "until": pa.StructArray.from_arrays([never], ["day"]),
        "ends": pa.array([[("a", 2**62)], []], pa.map_(pa.string(), pa.timestamp("us"))),
        "text": pa.array([b"\xff", b"a"]).view(pa.string()),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    assert batch_of(anyrank.Shards(tmp_path), [0, 1]) == {
        "time": [np.timedelta64(1001, "ns"), None],
        "until": {"day": [np.datetime64(2**31 - 1, "D"), dt.date(1970, 1, 1)]},
        "ends": [[("a", np.datetime64(2**62, "us"))], []],
        "text": [b"\xff", "a"],
    }


def test_columns_that_torch_could_always_stack_keep_its_forms(tmp_path):
    columns = {
        "single": pa.array([0.1, 2], pa.float32()),
        "unsigned": pa.array([1, 2], pa.uint64()),
        "halves": [[0.5, 1.0], [2.0, 3.0]],
        "captions": [["a", "b"], ["c", "d"]],
        "tokens": [[1], [2, 3]],
        "sound": [{"bytes": b"a", "path": None}] * 2,
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    batch = batch_of(data := anyrank.Shards(tmp_path), [0, 1])
    dtypes = [batch[name].dtype for name in ("single", "unsigned", "halves")]
    assert dtypes == [torch.float64, torch.int64, torch.float32]
    assert batch["captions"] == [("a", "c"), ("b", "d")] and batch["sound"]["path"] == ["", ""]
    assert batch_of(data, [1])["tokens"].shape == (1, 2)
    with pytest.raises(RuntimeError, match="equal size"):
        batch_of(anyrank.Shards(tmp_path, lambda row: {"x": torch.tensor(row["tokens"])}), [0, 1])


def test_empty_lists_are_not_taken_for_dropped_items(tmp_path):
    pq.write_table(pa.table({"ids": [[], [], [], [1]]}), tmp_path / "a.parquet")
    assert plain(batch_of(anyrank.Shards(tmp_path), [0, 1, 2])) == {"ids": [[], [], []]}


def test_a_loop_with_workers_is_not_harmed_by_any_column(tmp_path, run_dir):
    file = write_table(tmp_path / "set/a.parquet", np.random.default_rng(0), range(40), 0)
    known = set(pq.read_table(file)["unsigned"].to_pylist())
    with scripts.start(run_dir, 2, data={"workers": 2}) as run:
        model, optimizer = scripts.tracked(run)
        for step in run.steps(file):
            for batch in step.micro_batches(optimizer):
                assert set(batch["unsigned"]) <= known
                step.backward(model(scripts.X).sum())
            optimizer.step()


def write_downloads(folder, arrived, ending="jpg"):
    for shard, numbers in enumerate(np.array_split(range(len(arrived)), 3)):
        rows = [
            {"caption": f"a photo of {n}", "url": f"http://localhost/{n}", "key": f"{n:09}"}
            | {"status": "success" if arrived[n] else "failed_to_download"}
            | {"width": 8 if arrived[n] else None}
            | {ending: content_of(f"a.{ending}", n) if arrived[n] else None}
            for n in numbers.tolist()
        ]
        pq.write_table(pa.Table.from_pylist(rows), folder / f"{shard:05}.parquet", row_group_size=5)
    return folder


@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize("ending", ["jpg", "webp"])
def test_img2datasets_parquet_gives_the_pictures_that_arrived(ending, cache, tmp_path):
    arrived = (np.random.default_rng(0).random(45) < 0.7) & (np.arange(45) > 16)
    data = load(write_downloads(tmp_path, arrived, ending), resolution=8, cache=cache)
    wanted = [pixels_in(content_of(f"a.{ending}", n)) for n in np.flatnonzero(arrived)]
    assert np.array_equal(data.take(np.arange(len(data))), wanted) and not data.class_names
    assert f"Left out {(~arrived).sum()} failed" in data.inventory.warnings[0]
    assert sorted(data.order_for(1, 1).indices(0, len(data), range(len(data)), 2)) == [
        *range(len(data))
    ]
    rows = batch_of(anyrank.Shards(tmp_path), range(45))
    assert [raw is not None for raw in rows[ending]] == arrived.tolist()


def test_downloads_that_have_all_failed_are_refused(tmp_path):
    with pytest.raises(Refusal, match="all 6 downloads have failed"):
        load(write_downloads(tmp_path, [False] * 6))
