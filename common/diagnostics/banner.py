"""The few lines with which an attempt introduces itself."""

import logging

import torch
from torch import nn

from common.distributed import cards, cpus
from common.distributed.bootstrap import backend_for
from common.distributed.world import World
from common.engine.session import Session
from common.settings.batch_advice import describe_layout, idle_warning
from common.settings.layers import show

_MOST_HOSTS = 4
_UNSEEN_CARD = "This machine has an NVIDIA GPU that torch does not see. Run `anyrank doctor`."

log = logging.getLogger("anyrank")


def introduce(session: Session, folder: str, of_strategy: dict[str, str]) -> None:
    settings, progress, world = session.settings, session.progress, session.world
    backend = backend_for(world.device.type, settings.cuda.share)
    ranks = f"{world.size} ranks over {backend}" if world.size > 1 else "1 rank"
    mode = ", deterministic" if settings.deterministic else ""
    start = f"resuming from step {progress.step}" if progress.step else "new"
    rows = {
        "Trainer": ", preset ".join(filter(None, [session.program.name, session.preset])),
        **({"Adapted": adapted} if (adapted := session.program.adapted) else {}),
        "Launcher": f"{world.placement.launcher}, {ranks}",
        "Devices": f"{_devices(world)}; {torch.get_num_threads()} thread(s) each",
        "Batch": f"{describe_layout(settings, world.size)}; {settings.precision}{mode}",
        "Data": session.program.data.summary,
        **session.program.data.details,
        "Parameters": _parameter_counts(session),
        **of_strategy,
        "Run folder": f"{folder} ({start})",
    }
    for name, text in rows.items():
        log.info("%-11s %s", name, text)
    for key, (old, new) in session.changes.items():
        log.info("Changed     %s: %s -> %s", key, show(old), show(new))
    shortage = cpus.shortage([(member.process.host, member.cpus) for member in world.members])
    for warning in (
        shortage and f"{shortage} {cpus.REMEDY}",
        _UNSEEN_CARD if settings.device == "auto" and cards.has_unseen_card() else None,
        idle_warning(settings, world.size, is_adapted=bool(adapted)),
        _mixed_hardware(world),
    ):
        if warning:
            log.warning("%s", warning)


def _devices(world: World) -> str:
    by_host: dict[str, list[str]] = {}
    for member in world.members:
        by_host.setdefault(member.process.host, []).append(member.device)
    described = [
        f"{len(devices)} x cpu on {host}"
        if devices[0] == "cpu"
        else f"{', '.join(devices)} on {host}"
        for host, devices in by_host.items()
    ]
    more = len(described) - _MOST_HOSTS
    return ", ".join(described[:_MOST_HOSTS]) + (f" and {more} more nodes" if more > 0 else "")


def _parameter_counts(session: Session) -> str:
    counts = {
        name: sum(parameter.numel() for parameter in part.parameters() if parameter.requires_grad)
        for name, part in session.state.parts.items()
        if isinstance(part, nn.Module)
    }
    return ", ".join(f"{name} {count:,}" for name, count in counts.items() if count)


def _mixed_hardware(world: World) -> str | None:
    kinds = sorted({member.hardware for member in world.members})
    if len(kinds) == 1:
        return None
    return (
        f"The ranks have different hardware ({', '.join(kinds)}). If it rounds differently, "
        "the replica check will end the run at its first save."
    )
