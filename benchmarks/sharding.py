"""A large transformer on several ranks: unsharded, sharded, and under FSDP2 as it comes.

    python -m benchmarks.sharding [--ranks 4] [--device cuda] [--deterministic] [--precision bf16]

Memory is a rank's peak, from building to the end of a save, beyond what it had after its imports.
Each way has new processes for that. The two sharded steps are timed in turns, in one process.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import anyrank
from common.step.context import autocast_for

TOKENS = 32


class Block(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.qkv, self.merge = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.norms[0](x)).unflatten(-1, (3, -1, 64)).permute(2, 0, 3, 1, 4)
        x = x + self.merge(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.norms[1](x))))


def transformer(options: argparse.Namespace) -> nn.Sequential:
    return nn.Sequential(*(Block(options.width) for _ in range(options.depth)))


def stock_step(options: argparse.Namespace, run: anyrank.Run) -> Callable[[], None]:
    model, mesh = transformer(options), init_device_mesh(run.device.type, (options.ranks,))
    for module in (*model, model):
        fully_shard(module, mesh=mesh)
    optimizer, x = (
        torch.optim.AdamW(model.parameters(), 1e-4),
        torch.randn(1, TOKENS, options.width),
    )

    def step() -> None:
        with autocast_for(options.precision, run.device):
            loss = model(x.to(run.device)).square().mean()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def on_a_rank(options: argparse.Namespace) -> None:
    # Imports are no part of the model.
    import common.sharding.models
    import common.sharding.strategy  # noqa: F401

    is_timed = options.way == "timed"
    run = anyrank.Run(
        run_dir=options.folder / options.way,
        batch=int(os.environ["WORLD_SIZE"]),
        micro_batch=1,
        steps=1 + (options.steps if is_timed else 1),
        deterministic=options.deterministic,
        precision=options.precision,
        device=options.device,
        save_share=0,
        data={"workers": 0},
    )
    before = psutil.Process().memory_info().rss
    if options.way == "unsharded":
        model = transformer(options).to(run.device)
    else:
        model = run.shard(lambda: transformer(options), blocks=[Block])
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
    run.track(model=model, optimizer=optimizer)
    stock = stock_step(options, run) if is_timed else None

    def now() -> float:
        if run.device.type == "cuda":
            torch.cuda.synchronize()
        run.world.barrier()
        return time.perf_counter()

    ours, theirs, began = [], [], now()
    for step in run.steps(torch.randn(16, TOKENS, options.width)):
        for x in step.micro_batches():
            step.backward(model(x).square().mean())
        step.clip_grad_norm(1.0)
        optimizer.step()
        if stock:
            ours.append((middle := now()) - began)
            stock()
            theirs.append((began := now()) - middle)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    found = {
        "parameters": sum(parameter.numel() for parameter in model.parameters()),
        "peak": torch.cuda.max_memory_allocated() if run.device.type == "cuda" else peak,
        "ours": ours[1:],
        "theirs": theirs[1:],
    }
    (options.folder / f"{options.way}-{run.world.rank}.json").write_text(json.dumps(found))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name, usual in {"ranks": 4, "width": 1024, "depth": 20, "steps": 3}.items():
        parser.add_argument(f"--{name}", type=int, default=usual)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--precision", default="fp32")
    parser.add_argument("--deterministic", action="store_true")
    parser.add_argument("--only", choices=["memory", "time"])
    parser.add_argument("--way", help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.way:
        on_a_rank(options)
        return

    def measure(way: str) -> list[dict[str, float]]:
        torchrun = ["torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
        # An unsharded rank needs the same on any number, and four might not fit in one machine.
        ranks = 2 if way == "unsharded" else options.ranks
        launcher = [sys.executable, "-m", *torchrun, f"--nproc-per-node={ranks}"]
        with tempfile.TemporaryDirectory(prefix="anyrank-bench-") as folder:
            own = ["benchmarks.sharding", "--", *sys.argv[1:], f"--way={way}", f"--folder={folder}"]
            env = {"OMP_NUM_THREADS": "1", **os.environ}
            job = subprocess.run([*launcher, "-m", *own], env=env, capture_output=True, text=True)
            if job.returncode:
                sys.exit(job.stderr)
            return [json.loads(file.read_text()) for file in sorted(Path(folder).glob("*.json"))]

    if options.only != "time":
        peaks = {}
        for way in ("sharded", "unsharded"):
            ranks = measure(way)
            peaks[way] = [rank["peak"] for rank in ranks]
            print(
                f"{way:10} {ranks[0]['parameters']:,} parameters; peaks in GB:",
                *(f"{peak / 1e9:.2f}" for peak in peaks[way]),
                flush=True,
            )
        most, least = max(peaks["sharded"]), min(peaks["unsharded"])
        print(f"The largest sharded rank takes {most / least:.1%} of the smallest unsharded one,")
        print(f"and {most / max(peaks['unsharded']):.1%} of the largest, which also saves.")
    if options.only != "memory":
        times = measure("timed")[0]
        ours, theirs = (statistics.median(times[whose]) for whose in ("ours", "theirs"))  # type: ignore[arg-type]
        print(
            f"A step takes {ours:.3g} s, or {ours / theirs:.2f} times stock FSDP2's {theirs:.3g} s."
        )


if __name__ == "__main__":
    main()
