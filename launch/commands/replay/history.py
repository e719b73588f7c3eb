"""The settings with which a run took each of its steps."""

from collections.abc import Collection
from typing import Any, NamedTuple

from common.runs.checkpoints import Checkpoint
from common.runs.folder import RunFolder
from common.settings import layers
from common.settings.documents import read_document
from common.settings.layers import Layer
from common.settings.run import RunSettings


class Leg(NamedTuple):
    """The steps after `start` had these settings, until the next leg."""

    start: int
    settings: Layer


def lineage(folder: RunFolder) -> list[dict[str, Any]]:
    """The attempts, without those whose steps a later one has undone by going back."""
    kept: list[dict[str, Any]] = []
    for attempt in folder.attempts:
        kept = [earlier for earlier in kept if earlier["step"] < attempt["step"]] + [attempt]
    return kept


def other_arguments(folder: RunFolder, digest: str | None, start: int, step: int) -> int | None:
    """The first of these steps that a script took with other arguments."""
    attempts = [attempt for attempt in lineage(folder) if attempt["step"] < step]
    before = [attempt for attempt in attempts if attempt["step"] <= start]
    for attempt in attempts[max(0, len(before) - 1) :]:
        if attempt.get("arguments") not in (None, digest):
            return int(max(start, attempt["step"]) + 1)
    return None


def legs_of(
    folder: RunFolder,
    schema: type[RunSettings],
    checkpoint: Checkpoint | None,
    ignored: Collection[str],
) -> list[Leg]:
    """From that checkpoint on, or from the beginning. A change of `ignored` begins no new leg."""
    start, attempts = checkpoint.manifest.step if checkpoint else 0, lineage(folder)
    stored = checkpoint.manifest.config if checkpoint else read_document(folder.config)
    settings = layers.as_layer(layers.parse(schema, stored, folder.name))

    def values(attempt: dict[str, Any], side: int) -> Layer:
        changes = (attempt.get("changes") or {}).items()
        return {key: both[side] for key, both in changes if key in settings and key not in ignored}

    # config.yaml has the latest settings.
    for attempt in () if checkpoint else reversed(attempts):
        settings |= values(attempt, 0)
    # init_from may name a run that has gone on since.
    if not checkpoint and attempts and (origin := attempts[0].get("weights_from")):
        settings["init_from"] = origin
    legs = [Leg(start, settings)]
    for attempt in attempts:
        if attempt["step"] >= start and (changed := values(attempt, 1)):
            earlier = [leg for leg in legs if leg.start < attempt["step"]]
            legs = [*earlier, Leg(attempt["step"], legs[-1].settings | changed)]
    return legs
