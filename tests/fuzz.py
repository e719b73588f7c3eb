"""Feeds our parsers damaged input: each must answer, or refuse in its own way, and do so quickly.

python -m tests.fuzz SECONDS runs each for that long, under a cap on memory.
"""

import io
import pickle
import random
import resource
import sys
import tarfile
import tempfile
import time
import warnings
from contextlib import suppress
from functools import cache
from pathlib import Path

import numpy as np
import torch

from common.data.shards import tars
from common.distributed.hostlist import expand_counts, expand_hosts
from common.errors import Refusal
from common.foreign.pickled_modules import read_modules, read_torch_archive
from common.foreign.weights import read_weights
from common.pictures.data.sources.labels import parse_dataset_json
from common.pictures.data.sources.matching import Matcher
from common.pictures.data.sources.tables import parse_table
from common.settings import layers
from common.settings.documents import read_document
from tests.support.takes import SKELETON
from trainers.audio2motion.data.skeletons import parse_bvh
from trainers.audio2motion.data.tables import parse_motion
from trainers.biggan.settings import BigGANSettings

PIECES = [
    *(bytes([sign]) for sign in b",;\t \n\r\"'[]{}:-&*!#.0\x00\xff"),
    *(b"9" * 12, b"1e999", b"nan", b"inf", b"-1", b"\xff\xff\xff\x7f", b"*a", b"&a ", b"<<: "),
    *(b"!!int ", b"!!set ", b"!!binary ", b"!!timestamp ", "\u00b2\u0663".encode()),
]


def _saved(**options):
    torch.save({"a": torch.ones(2, 3), "b": torch.arange(4)}, file := io.BytesIO(), **options)
    return file.getvalue()


def _tar():
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        for name in ("a.png", "a.cls", "b" * 120 + ".png"):
            tar.addfile(tarfile.TarInfo(name))
    return file.getvalue()[:4096]


def _settings(path):
    layers.parse(BigGANSettings, read_document(path), "a file")


def _assignment(path):
    layers.validate(BigGANSettings, layers.from_assignments(BigGANSettings, [_text(path)]))


def _labels(path):
    if table := parse_table(path.read_bytes(), Matcher(["1.png", "2.png", "a/3.png"]), "a", None):
        assert len(table.classes or table.files) == len(table.files)


def _motion(path):
    motion = parse_motion(path.read_bytes())
    assert motion.names is None or len(motion.names) == motion.values.shape[1]
    assert motion.fps is None or np.isfinite(motion.fps)


def _text(path):
    return path.read_bytes().decode("latin1")


@cache
def parsers():
    """Each with the error by which it refuses, and some sound input."""
    weights = [_saved(), _saved(_use_new_zipfile_serialization=False)]
    return {
        "hosts": (lambda p: expand_hosts(_text(p)), ValueError, [b"gpu[08-10,12]x[1-2],cpu7"]),
        "counts": (lambda p: expand_counts(_text(p)), ValueError, [b"3(x2),2"]),
        "settings": (
            _settings,
            Refusal,
            [b"batch: 64\nmicro_batch: 16\nsteps: 2 epochs\ndata: &a {mirror: true}\nseed: 1\n"],
        ),
        "assignments": (_assignment, Refusal, [b"steps=1.5 kimg", b"profile={steps: [1, 2]}"]),
        "labels": (
            _labels,
            Refusal,
            [b'title\n,file,label\n0,1.png,"a"\n1,2,b\n2,a/3.png,3.0\n', b"3\nx y\n1.png 1 -1\n"],
        ),
        "dataset.json": (
            lambda p: parse_dataset_json(p.read_bytes(), "a"),
            Refusal,
            [b'{"labels": [["a.png", 0], ["b.png", 1]], "class_names": ["x", "y"]}'],
        ),
        "motion": (
            _motion,
            ValueError,
            [
                b"time;index;a\n0;1;0,5\n0,1;2;1.000,5\n0,3;4;\n0,4;5;1\n",
                b"Timecode,success,a\n0:0:1:00,1,5\n0:0:1:01,0,6\n0:0:1:03,1,7\n",
            ],
        ),
        "bvh": (
            lambda p: parse_bvh(p.read_bytes()),
            ValueError,
            [f"{SKELETON}MOTION\nFrames: 1\nFrame Time: 0.04\n{'1 ' * 9}".encode()],
        ),
        "tar": (lambda p: list(tars.blocks_of(io.BytesIO(p.read_bytes()))), ValueError, [_tar()]),
        "weights": (read_weights, Refusal, weights),
        "archives": (read_torch_archive, Refusal, weights[:1]),
        "pickles": (read_modules, Refusal, [pickle.dumps({"a": torch.ones(2)}, n) for n in (2, 4)]),
    }


def damaged(raw, rng):
    for _ in range(rng.choice([1, 1, 2, 3, 6])):
        at, width = rng.randrange(len(raw) + 1), rng.choice([0, 0, 1, 1, 4, 20])
        new = rng.choice(
            [rng.choice(PIECES), rng.randbytes(1), raw[rng.randrange(at + 1) : at], b""]
        )
        raw = raw[:at] + new + raw[at + rng.choice([width, len(new)]) :]
    return raw


def try_once(name, seed, path):
    """Whether the input was accepted."""
    (parse, refusal, sound), rng = parsers()[name], random.Random(seed)
    path.write_bytes(damaged(rng.choice(sound), rng))
    with suppress(refusal), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        parse(path)
        return True
    return False


def main(seconds, *names):
    used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + 2**30,) * 2)
    faults = 0
    with tempfile.TemporaryDirectory() as folder:
        for name in names or parsers():
            end, seed, slowest, path = time.monotonic() + float(seconds), 0, 0, Path(folder, "in")
            while (began := time.monotonic()) < end and faults < 5:
                try:
                    try_once(name, seed := seed + 1, path)
                except Exception as error:
                    faults += 1
                    print(f"{name}, seed {seed}: {error!r:.200} for {path.read_bytes()!r:.300}")
                slowest = max(slowest, time.monotonic() - began)
            print(f"{name}: {seed:,} inputs, the slowest in {slowest:.2f} s", flush=True)
    sys.exit(bool(faults))


if __name__ == "__main__":
    main(*sys.argv[1:])
