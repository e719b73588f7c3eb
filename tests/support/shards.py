"""Numbered samples, as tar shards, Parquet files and a Hugging Face stream."""

import io
import tarfile

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from common.pictures.data.conversion import encode_png


def pixels_of(number):
    return np.random.default_rng(number).integers(256, size=(3, 8, 8), dtype=np.uint8)


def write_tar(path, files):
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, "w", format=tarfile.USTAR_FORMAT) as tar:
        for name, content in files:
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            tar.addfile(entry, io.BytesIO(content))
    return path


def write_shards(folder, kind, count=600, shards=3):
    folder.mkdir(parents=True, exist_ok=True)
    for shard, numbers in enumerate(np.array_split(np.arange(count), shards)):
        rows = [(n, encode_png(pixels_of(n)), n % 3) for n in numbers.tolist()]
        path = folder / f"train-{shard:03}.{kind}"
        if kind == "tar":
            parts = ({"png": p, "cls": b"%d" % c, "json": b'{"n": %d}' % n} for n, p, c in rows)
            named = zip(numbers, parts, strict=True)
            write_tar(path, [(f"{n:06}.{e}", raw) for n, part in named for e, raw in part.items()])
        else:
            table = [{"image": {"bytes": p, "path": None}, "label": c, "n": n} for n, p, c in rows]
            pq.write_table(pa.Table.from_pylist(table), path, row_group_size=25)
    return folder


def hugging_face(cache):
    """The library, kept from the network and from the user's own cache."""
    import datasets

    datasets.config.HF_HUB_OFFLINE, datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = True, False
    datasets.config.HF_DATASETS_CACHE = cache
    return datasets


def streamed(folder):
    datasets = hugging_face(folder.parent / "hugging-face")
    files = sorted(map(str, folder.glob("*.parquet")))
    return datasets.IterableDataset.from_parquet(files).cast_column("image", datasets.Image())
