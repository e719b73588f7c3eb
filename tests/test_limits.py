"""Damaged and absurd input gets a refusal, within a cap on memory."""

import io
import os
import random
import resource
import signal
import struct
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch

from common.distributed.hostlist import expand_counts, expand_hosts
from common.errors import Refusal
from common.foreign.pickled_modules import read_modules, read_torch_archive
from common.foreign.weights import read_weights
from common.pictures.data.sources.labels import parse_dataset_json
from common.settings import layers
from common.settings.documents import parse_value, read_document
from common.settings.run import RunSettings
from tests import fuzz
from trainers.audio2motion.data.layouts import load_numbers
from trainers.audio2motion.data.tables import parse_motion


def refusal_of(work):
    """From a child that may take 256 MiB more, and is ended if it spins."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            used = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
            resource.setrlimit(resource.RLIMIT_AS, (used + 2**28,) * 2)
            signal.alarm(60)
            work()
        except (Refusal, ValueError) as error:
            os.write(writing, str(error).encode()[:4000])
        finally:
            os._exit(0)
    os.close(writing)
    os.waitpid(child, 0)
    with open(reading) as pipe:
        return pipe.read()


def saved(value, **options):
    torch.save(value, file := io.BytesIO(), **options)
    return file.getvalue()


def zipped_zeros():
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a/data.pkl", bytes(2**23))
    return file.getvalue()


def npy_heading(shape):
    heading = {"descr": "<f8", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(file := io.BytesIO(), heading)
    return file.getvalue()


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9))
MERGES = "a0: &a0 {x: 1}\n" + "".join(
    f"a{n + 1}: &a{n + 1} {{<<: [{f'*a{n},' * 9}]}}\n" for n in range(12)
)
CHAIN = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}]\n" for n in range(300))
VAST = {"a": torch.zeros(1).expand(10**6, 10**6)}


@pytest.mark.parametrize(
    ("read", "raw", "message"),
    [
        *((read_document, text.encode(), "exceeds 32 levels") for text in (ALIASES, MERGES, CHAIN)),
        (read_document, b"a: " + b"[" * 3000 + b"]" * 3000, "exceeds 32 levels"),
        (read_document, b"a: &a [*a]", "exceeds 32 levels"),
        (read_document, b"a: " + b"9" * 5000, "is no int"),
        (read_document, b"#" * 2**21, "larger than 1 MiB"),
        (read_weights, saved(VAST), "but not its numbers"),
        (read_weights, saved(VAST, _use_new_zipfile_serialization=False), "but not its numbers"),
        (read_torch_archive, saved(VAST), "but not its numbers"),
        (read_weights, zipped_zeros(), "compressed"),
        (read_weights, b"\x80\x04\x8e" + struct.pack("<Q", 2**62), "damaged"),
        (read_modules, b"\x80\x02Nr\xff\xff\xff\x7f.", "more objects than it has"),
        (load_numbers, npy_heading((10**6, 10**6)), "no whole array"),
        (lambda p: parse_dataset_json(p.read_bytes(), "a"), b"[" * 10**5, "cannot be understood"),
        (lambda p: parse_motion(p.read_bytes()), b"frame,a\n1,0\n2,0\n3,0\n1e12,0", "evenly"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_absurd_file_is_refused(read, raw, message, tmp_path):
    (tmp_path / "file").write_bytes(raw)
    assert message in refusal_of(lambda: read(tmp_path / "file"))


@pytest.mark.parametrize(
    ("work", "message"),
    [
        (lambda: parse_value("[" * 3000), "exceeds 32 levels"),
        (lambda: expand_hosts("a[0-99999999999]"), "over 100,000 hosts"),
        (lambda: expand_hosts("a[0-999]b[0-999]c[0-999]"), "over 100,000 hosts"),
        (lambda: expand_counts("1(x99999999999)"), "over 100,000 hosts"),
        (
            lambda: layers.validate(RunSettings, {"batch": 10**10, "micro_batch": 10**10 - 1}),
            "batch",
        ),
        (
            lambda: layers.validate(RunSettings, {"batch": 10**9, "micro_batch": 10**9 - 1}),
            "500000000",
        ),
        (lambda: layers.validate(RunSettings, {"batch": 10**9, "micro_batch": 1}), "micro-batches"),
    ],
)
def test_an_absurd_value_is_refused(work, message):
    assert message in refusal_of(work)


@pytest.mark.parametrize("name", fuzz.parsers())
def test_a_parser_answers_or_refuses_whatever_it_is_given(name, tmp_path):
    assert {fuzz.try_once(name, seed, tmp_path / "in") for seed in range(300)} == {True, False}


@pytest.mark.parametrize("seed", range(30))
def test_a_host_list_gives_the_hosts_that_it_was_made_from(seed):
    rng, hosts, parts = random.Random(seed), [], []
    for prefix in rng.sample(["a", "gpu-", "r1n"], rng.randint(1, 3)):
        width, starts = rng.randint(1, 4), rng.sample(range(0, 200, 10), rng.randint(1, 3))
        spans = [(start, start + rng.randrange(9)) for start in starts]
        parts.append(f"{prefix}[{','.join(f'{a:0{width}}-{b:0{width}}' for a, b in spans)}]")
        hosts += [f"{prefix}{n:0{width}}" for a, b in spans for n in range(a, b + 1)]
    assert expand_hosts(",".join(parts)) == hosts
