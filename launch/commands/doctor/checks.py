"""What `anyrank doctor` looks at."""

import os
import shutil
import socket
import statistics
import tempfile
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

from common.data.cache.cache import cache_root
from common.distributed import cards, cpus, network
from common.distributed.world import World
from common.files import becomes_visible, building, write_atomically
from common.identity import ProcessId
from launch.commands.doctor import software
from launch.commands.doctor.findings import Finding, by_topic, nearest_existing

_LOW_DISK_BYTES = 2 << 30
_PROBE_ELEMENTS = 8 << 20


def of_all_ranks(world: World, run_dir: Path, timeout: float) -> list[Finding]:
    """Complete on rank 0."""
    placement, member = world.placement, world.members[world.rank]
    own = [*(of_this_node() if placement.local_rank == 0 else ())]
    own += [_disk("run folder", run_dir), _disk("data cache", cache_root())]
    card = ", ".join(filter(None, [member.device, member.hardware, member.gpu_uuid]))
    own.append(Finding("devices", f"rank {world.rank} on {member.process.host}: {card}"))
    if world.size > 1:
        own.append(_shared_folder(world, run_dir, timeout))
    findings = [_launcher(world), *_agreement(world)]
    if placement.warning:
        findings.append(Finding("launch", placement.warning, "Run `anyrank doctor --ranks`."))
    return by_topic([*findings, *(f for of_rank in world.gather_objects(own) for f in of_rank)])


def of_the_sum(world: World) -> list[Finding]:
    return world.gather_objects(_all_reduce(world)) if world.size > 1 else []


def of_this_node() -> Iterator[Finding]:
    yield from software.findings()
    yield _gpus()
    yield from _interfaces()


def _gpus() -> Finding:
    count, host = torch.cuda.device_count(), _host()
    if cards.has_unseen_card():
        remedy = "Ask Slurm for GPUs, check nvidia-smi, and install a CUDA build of torch."
        return Finding("devices", f"{host} has an NVIDIA device, but torch sees none", remedy)
    memory = psutil.virtual_memory().total / 2**30
    return Finding("devices", f"{host}: {count} GPU(s), {os.cpu_count()} CPU(s), {memory:.0f} GiB")


def _interfaces() -> Iterator[Finding]:
    host, addresses = _host(), psutil.net_if_addrs()
    listed = [
        f"{name} {a.address}"
        for name, of in addresses.items()
        for a in of
        if a.family == socket.AF_INET
    ]
    loopback = (
        "; its name is loopback there, so give other nodes an address"
        if network.is_loopback(socket.gethostname())
        else ""
    )
    yield Finding("interfaces", f"{host}: {', '.join(listed)}{loopback}")
    for variable in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        value = os.environ.get(variable, "")
        wanted = tuple(value.lstrip("=").split(","))
        if not value.startswith("^") and not any(name.startswith(wanted) for name in addresses):
            yield Finding(
                "interfaces",
                f"{variable} is {value}, which {host} lacks",
                "Name one of those above, or unset it.",
            )


def _launcher(world: World) -> Finding:
    placement = world.placement
    if world.size > 1:
        place = f"{placement.master_addr}:{placement.master_port}"
        return Finding("launch", f"{placement.launcher}: {world.size} ranks met at port {place}")
    port = os.environ.get("MASTER_PORT", "")
    if placement.launcher == "none" and port.isdecimal() and not network.port_is_free(int(port)):
        return Finding(
            "launch", f"MASTER_PORT {port} is in use", "Unset it, or choose a free port."
        )
    return Finding(
        "launch",
        f"one process (launcher: {placement.launcher}); port {port or network.free_port()} is free",
    )


def _agreement(world: World) -> Iterator[Finding]:
    if len(set(world.gather_objects(software.of_python()))) > 1:
        yield Finding("versions", "the ranks differ", "Use one Python environment on all nodes.")
    if short := cpus.shortage([(member.process.host, member.cpus) for member in world.members]):
        yield Finding("devices", short, cpus.REMEDY)
    usable = cpus.usable_by([world.members[0].cpus])
    if world.size == 1 and usable < torch.cuda.device_count():
        yield Finding("devices", f"only {usable} CPU(s) for a rank on each GPU", cpus.REMEDY)
    if len({member.hardware for member in world.members}) > 1:
        yield Finding(
            "devices", "the ranks have different hardware", "Ask for one kind, with --constraint."
        )


def _disk(topic: str, folder: Path) -> Finding:
    existing, host = nearest_existing(folder), _host()
    remedy = (
        "Choose another --run-dir."
        if topic == "run folder"
        else "Set ANYRANK_CACHE to another folder."
    )
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        return Finding(topic, f"{folder} is not writable on {host}", remedy)
    try:
        _try_publishing(existing)
    except OSError as error:
        text = f"{folder} cannot write and rename a folder on {host}: {error.strerror}"
        return Finding(topic, text, f"{remedy} For a mounted bucket, give its address instead.")
    free = shutil.disk_usage(existing).free
    text = f"{folder} has {free / 2**30:.0f} GiB free on {host}"
    return Finding(topic, text, f"Free some space. {remedy}" if free < _LOW_DISK_BYTES else None)


def _try_publishing(folder: Path) -> None:
    """As a checkpoint is. Mounted buckets often cannot."""
    with (
        tempfile.TemporaryDirectory(prefix=".anyrank-", dir=folder) as scratch,
        building(Path(scratch, "probe")) as probe,
    ):
        write_atomically(probe / "file", "")


def _shared_folder(world: World, run_dir: Path, timeout: float) -> Finding:
    probe = world.on_main(lambda: nearest_existing(run_dir) / f".anyrank-doctor-{world.token}")
    if world.is_main:
        with suppress(OSError):
            probe.touch()
    world.barrier()
    seen = world.gather_objects(becomes_visible(probe, min(timeout, 5)))
    if world.is_main:
        with suppress(OSError):
            probe.unlink()
    if blind := [str(rank) for rank, saw in enumerate(seen) if not saw]:
        text = f"rank {', '.join(blind)} cannot see rank 0's {run_dir}, and will keep a copy"
        return Finding("run folder", text)
    return Finding("run folder", f"{run_dir} is shared by all ranks")


def _all_reduce(world: World) -> Finding:
    seconds, correct = [], True
    for _ in range(6):
        values = torch.full((_PROBE_ELEMENTS,), world.rank + 1.0, device=world.device)
        world.barrier()
        began = time.perf_counter()
        world.sum_(values)[0].item()
        seconds.append(time.perf_counter() - began)
        correct &= bool((values == world.size * (world.size + 1) / 2).all())
    if not correct:
        return Finding(
            "all-reduce",
            f"rank {world.rank} got a wrong sum",
            "Suspect its GPU or link; try NCCL_P2P_DISABLE=1.",
        )
    rate = values.nbytes / statistics.median(seconds[1:]) / 1e6
    return Finding(
        "all-reduce", f"rank {world.rank}: {rate:,.0f} MB/s on {values.nbytes >> 20} MiB"
    )


def _host() -> str:
    return ProcessId.of(os.getpid()).host
