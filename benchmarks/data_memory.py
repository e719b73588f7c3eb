"""Peak memory for decoding a set and reading one epoch of it, at 10,000 and 100,000 pictures."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from common.pictures.data.conversion import encode_png

COUNTS = (10_000, 100_000)
SIDE = 64
BATCH = 250


def write_set(folder: Path, count: int) -> dict[str, Path]:
    rng = np.random.default_rng(0)
    array = np.lib.format.open_memmap(folder / "set.npy", "w+", np.uint8, (count, 3, SIDE, SIDE))
    for index in range(count):
        array[index] = rng.integers(256, size=(3, 4, 4)).repeat(SIDE // 4, 1).repeat(SIDE // 4, 2)
        path = folder / "set" / f"class-{index % 100}" / f"picture-{index:06d}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(encode_png(array[index]))
    archive = Path(shutil.make_archive(str(folder / "set"), "zip", folder / "set"))
    return {"folder": folder / "set", "zip": archive, "npy": folder / "set.npy"}


def read_one_epoch(path: str) -> None:
    from common.data.loader import Loader
    from common.distributed.world import World
    from common.pictures.data.dataset import open_pictures
    from common.pictures.data.settings import PictureSettings
    from common.settings.run import RunSettings

    began = time.perf_counter()
    data = open_pictures(PictureSettings(path=path, resolution=SIDE), World())
    seconds = time.perf_counter() - began
    loader = Loader(data, World(), RunSettings(batch=BATCH, micro_batch=BATCH), 1, 0)
    for _ in range(len(data) // BATCH):
        loader.next_step()
    # getrusage would include the size of the process that started this one.
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    print(int(status["VmHWM"].split()[0]) / 1024, seconds)


def main() -> None:
    peaks: dict[str, float] = {}
    for count in COUNTS:
        with tempfile.TemporaryDirectory() as scratch:
            for kind, path in write_set(Path(scratch), count).items():
                os.environ["ANYRANK_CACHE"] = f"{scratch}/cache-{kind}"
                command = [sys.executable, "-m", "benchmarks.data_memory", str(path)]
                peak, seconds = map(float, subprocess.check_output(command).split())
                print(
                    f"{count:7,} pictures, {kind:6}: peak {peak:.0f} MiB, ratio "
                    f"{peak / peaks.setdefault(kind, peak):.2f}; prepared in {seconds:.0f} s",
                    flush=True,
                )


if __name__ == "__main__":
    read_one_epoch(sys.argv[1]) if sys.argv[1:] else main()
