"""Shards and streams of 100,000 and 1,000,000 small samples: resuming, memory and bytes read."""

import io
import json
import os
import subprocess
import sys
import tarfile
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import anyrank
from common.runs.manifest import FILE_NAME, Manifest

COUNTS = (100_000, 1_000_000)
SHARD, GROUP, SAMPLE_BYTES = 10_000, 100, 400
BATCH, MICRO_BATCH, STEPS = 1000, 125, 50


def write_shards(folder: Path, count: int) -> None:
    for start in range(0, count, SHARD):
        rng = np.random.default_rng(start)
        samples = [rng.bytes(SAMPLE_BYTES) for _ in range(SHARD)]
        table = pa.table({"bin": samples})
        pq.write_table(table, folder / f"{start:07}.parquet", row_group_size=GROUP)
        with tarfile.open(folder / f"{start:07}.tar", "w") as tar:
            for number, sample in enumerate(samples, start):
                entry = tarfile.TarInfo(f"{number:07}.bin")
                entry.size = len(sample)
                tar.addfile(entry, io.BytesIO(sample))


def first_bytes(sample: dict[str, Any]) -> np.ndarray:
    return np.frombuffer(sample["bin"], np.uint8)[:8].astype(np.float32)


def data_of(kind: str, folder: str) -> anyrank.Dataset:
    if kind != "stream":
        return anyrank.Shards(f"{folder}/*.{kind}", first_bytes)
    import datasets

    files: Any = sorted(map(str, Path(folder).glob("*.parquet")))
    return anyrank.Stream(datasets.IterableDataset.from_parquet(files), first_bytes)


def train(kind: str, folder: str, run_dir: str, steps: str) -> None:
    """In the rank's own process, so that its reads and its memory are all there is."""
    settings: dict[str, Any] = {"batch": BATCH, "micro_batch": MICRO_BATCH, "data": {"workers": 0}}
    run = anyrank.Run(run_dir=run_dir, steps=int(steps), **settings)
    model = torch.nn.Linear(8, 1)
    run.track(model=model, optimizer=(optimizer := torch.optim.SGD(model.parameters(), 1e-9)))
    data, process, times = data_of(kind, folder), psutil.Process(), [time.perf_counter()]
    before = process.io_counters().read_chars
    for step in run.steps(data):
        times.append(time.perf_counter())
        for x in step.micro_batches(optimizer):
            step.backward(model(x).square().mean())
        optimizer.step()
        read = process.io_counters().read_chars - before
    # getrusage would include the size of the process that started this one.
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    figures = times[1] - times[0], int(status["VmHWM"].split()[0]) / 1024
    total = sum(run.world.gather_objects(read))
    if run.is_main:
        Path(f"{run_dir}.json").write_text(json.dumps([*figures, total]))


def measured(kind: str, folder: Path, name: str, steps: int, ranks: int = 1) -> list[float]:
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc_per_node={ranks}"]
    words = ["-m", "benchmarks.shards", kind, str(folder), str(folder / name), str(steps)]
    done = subprocess.run([*launcher, *words], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stdout + done.stderr)
    return json.loads((folder / f"{name}.json").read_text())


def advance(kind: str, folder: Path, name: str, step: int) -> None:
    """A stream must really be read so far. For shards, the position is all that there is."""
    if kind == "stream":
        measured(kind, folder, name, step)
        return
    newest = max((folder / name / "checkpoints").glob("step-*"))
    manifest = Manifest.read(newest, verify_files=False)
    manifest.step = manifest.progress.step = step
    manifest.progress.samples = step * BATCH
    (newest / FILE_NAME).unlink()
    manifest.write(newest)
    newest.rename(newest.with_name(f"step-{step:08}"))


def compare(kind: str, folder: Path, count: int) -> None:
    prepared, _, _ = measured(kind, folder, kind, 1, ranks=2)
    early = measured(kind, folder, kind, 1 + STEPS)
    far = int(0.9 * count) // BATCH if kind == "stream" else 1_000_000
    advance(kind, folder, kind, far)
    late = measured(kind, folder, kind, far + STEPS)
    one, four = (measured(kind, folder, f"{kind}-{n}", STEPS, n)[2] for n in (1, 4))
    print(
        f"{count:9,} {kind:7}: first start {prepared:.1f} s; resuming at step 1 and {far:,}: "
        f"{early[0]:.2f} and {late[0]:.2f} s, {early[1]:.0f} and {late[1]:.0f} MiB; "
        f"four ranks read {four / one:.2f} times the {one / 1e6:.0f} MB of one",
        flush=True,
    )


def main() -> None:
    for count in COUNTS:
        with tempfile.TemporaryDirectory() as scratch:
            os.environ.update(ANYRANK_CACHE=f"{scratch}/cache", OMP_NUM_THREADS="1")
            os.environ.update(HF_HOME=f"{scratch}/hugging-face", HF_HUB_OFFLINE="1")
            write_shards(Path(scratch), count)
            for kind in ("tar", "parquet", "stream"):
                compare(kind, Path(scratch), count)


if __name__ == "__main__":
    train(*sys.argv[1:]) if sys.argv[1:] else main()
