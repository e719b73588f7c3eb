"""--init-from: take the weights that fit from another run, and list the rest."""

import logging
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from common.distributed.activity import long_work
from common.distributed.slices import fitted
from common.distributed.world import World
from common.engine.start import Start
from common.errors import Refusal
from common.runs.checkpoints import Checkpoint, find_checkpoint
from common.runs.manifest import Damaged, Manifest
from common.runs.remote.fetching import fetch_model
from common.runs.stored import EXPORT_FILE, GENERATOR, StoredModel, find_model
from common.runs.tensor_files import read_parts
from common.state.state import State, Tensors
from common.urls import address_of

# Gives the weights in another project's file, or None if it is not of that project.
Reader = Callable[[Path], Tensors | None]

_MOST_LISTED = 12
_LEAST_SHARE = 0.5

log = logging.getLogger("anyrank")


class Source(NamedTuple):
    tensors: Tensors
    origin: Path
    is_export: bool = False

    def in_memory(self) -> "Source":
        """Until then, large tensors are read only as far as they are needed."""
        tensors = {p: {k: fitted(t, None) for k, t in of.items()} for p, of in self.tensors.items()}
        return self._replace(tensors=tensors)

    def offered_to(self, state: State) -> Tensors:
        """An export's generator goes to the parts that it fits best, such as G and G_ema."""
        if not (self.is_export and (generator := self.tensors.get(GENERATOR))):
            return self.tensors
        fits = {
            part: sum(
                t.numel()
                for k, t in own.items()
                if k in generator and generator[k].shape == t.shape
            )
            for part, own in state.weights().items()
        }
        best = max(fits.values(), default=0)
        return self.tensors | {part: generator for part, fit in fits.items() if fit == best > 0}


def source_for(start: Start, read_original: Reader = lambda path: None) -> Source | None:
    """What `init_from` names, unless the run has a checkpoint of its own."""
    if start.checkpoint or not (path := start.resolved.settings.init_from):
        return None
    with long_work("verifying the weights to start from"):
        return weights_to_start_from(read_original, Path(path).expanduser(), start.world)


def weights_to_start_from(read_original: Reader, path: Path, world: World) -> Source:
    """Of a run, a checkpoint, an export or an original's file. Call this on every rank."""
    path = world.on_main(lambda: fetch_model(path).absolute() if address_of(path) else path)
    if world.any([not path.exists()])[0]:
        return world.on_main(lambda: _weights_at(read_original, path))
    if (original := world.together(lambda: read_original(path))) is not None:
        return Source(original, path)
    if world.on_main(lambda: _is_export(path)):
        model = world.on_main(lambda: find_model(path))
        about = world.on_main((path / EXPORT_FILE).read_bytes)
        if world.any([not _is_export(path) or (path / EXPORT_FILE).read_bytes() != about])[0]:
            return world.on_main(lambda: _exported(model, path))
        return world.together(lambda: _exported(model, path))
    checkpoint = world.on_main(lambda: find_checkpoint(path))
    if world.any([not _is_here(checkpoint)])[0]:
        return world.on_main(lambda: Source(_read(checkpoint), checkpoint.path))
    return Source(world.together(lambda: _read(checkpoint, lazily=True)), checkpoint.path)


def _weights_at(read_original: Reader, path: Path) -> Source:
    if (original := read_original(path)) is not None:
        return Source(original, path)
    if _is_export(path):
        return _exported(find_model(path), path)
    checkpoint = find_checkpoint(path)
    return Source(_read(checkpoint), checkpoint.path)


def _exported(model: StoredModel, path: Path) -> Source:
    return Source({part: model.read(part) for part in model.parts}, path, is_export=True)


def _is_export(path: Path) -> bool:
    return (path / EXPORT_FILE).is_file() and not (path / "checkpoints").exists()


def _is_here(checkpoint: Checkpoint) -> bool:
    """A node with a disk of its own may lack it, or have another at that path."""
    with suppress(Damaged, Refusal):
        is_same = Manifest.read(checkpoint.path, verify_files=False) == checkpoint.manifest
        return is_same and all(
            (checkpoint.path / n).exists() for n in checkpoint.manifest.checksums
        )
    return False


def _read(source: Checkpoint, lazily: bool = False) -> Tensors:
    for warning in source.warnings:
        log.warning("%s Taking an earlier one.", warning)
    return read_parts(source, lazily=lazily)


@torch.no_grad()
def take_from(state: State, stored: Tensors, origin: Path, only: list[str] | None = None) -> None:
    wanted = 0
    taken, fresh, unused = [], [], []
    for part, tensors in state.weights().items():
        if getattr(state.parts[part], "follows_from_data", False) or part not in (only or [part]):
            continue
        offered = stored.get(part, {})
        wanted += sum(tensor.numel() for tensor in tensors.values()) if offered else 0
        unused += [f"{part}.{key}" for key in offered if key not in tensors]
        for key, tensor in tensors.items():
            if key not in offered:
                fresh.append(f"{part}.{key} (not there)")
            elif offered[key].shape != tensor.shape:
                fresh.append(f"{part}.{key} ({list(offered[key].shape)} -> {list(tensor.shape)})")
            else:
                taken.append(tensor.copy_(fitted(offered[key], tensor)))
    # A script may track a new part by itself.
    if not taken and only and not stored.keys() & only:
        log.warning("%s has no %s, which starts afresh.", origin, " or ".join(only))
        return
    if not taken:
        raise Refusal(
            f"Nothing in {origin} fits this model.",
            "Use the trainer and the preset that it was trained with; a run's are in config.yaml.",
        )
    log.info("Took %d tensors from %s. Optimisers and counters start afresh.", len(taken), origin)
    if (share := sum(tensor.numel() for tensor in taken) / wanted) < _LEAST_SHARE:
        log.warning(
            "Only %d%% of the weights come from %s. Is this the preset that it was trained with?",
            100 * share,
            origin,
        )
    for heading, names in (("Initialised afresh", fresh), ("Not used", unused)):
        if names:
            log.info("%s:\n  %s", heading, "\n  ".join(names[:_MOST_LISTED]))
        if rest := names[_MOST_LISTED:]:
            log.info("  and %d more, listed in logs/rank-0.log", len(rest))
            log.debug("  %s", "\n  ".join(rest))
