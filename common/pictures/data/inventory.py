"""What a source holds, once its labels are read and every picture has been tried."""

import hashlib
import importlib.util
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from common.data.cache import cache
from common.data.cache.rows import discard, is_sound
from common.data.cache.shared_rows import fill
from common.errors import Refusal
from common.pictures.data.decoding import Unreadable, size_of
from common.pictures.data.settings import PictureSettings
from common.pictures.data.sources.base import PictureSource
from common.pictures.data.sources.labels import Labels
from common.pictures.data.sources.opening import open_source
from common.pictures.data.sources.shared import SharedSource
from common.pictures.data.survey import (
    Identity,
    Survey,
    channels_for,
    decoded,
    identify_jointly,
    survey_of,
)
from common.text import printable, some_of

_SURVEY = "survey.json"


@dataclass(frozen=True)
class Inventory:
    """`labels` has those of the readable pictures. `unreadable` gives names and reasons."""

    labels: Labels
    survey: Survey
    unreadable: list[tuple[str, str]]
    ignored: list[str]
    warnings: list[str]
    # Without the cache: how the digest of each of the source's pictures begins.
    digests: np.ndarray | None = None

    @classmethod
    def of(cls, source: PictureSource, labels: Labels, survey: Survey) -> "Inventory":
        warnings = list(source.warnings)
        if survey.nearly_black > len(source) / 10:
            warnings.append(
                f"{survey.nearly_black:,} pictures are nearly black. If they use only the low end "
                "of their bit depth, scale them up first."
            )
        return cls(
            replace(labels, numbers=np.delete(labels.numbers, list(survey.unreadable))),
            survey,
            [(printable(source.name(index)), why) for index, why in survey.unreadable.items()],
            list(map(printable, source.ignored)),
            warnings,
        )

    @property
    def count(self) -> int:
        return len(self.labels.numbers)

    @property
    def fingerprint(self) -> str:
        numbers = self.labels.numbers.astype("<i8").tobytes()
        return hashlib.sha256(self.survey.contents.encode() + numbers).hexdigest()

    def require_readable(self, origin: Path, skipping: bool, how_to_skip: str) -> None:
        if self.unreadable and not (skipping and self.count):
            lines = [f"  {name}: {why}" for name, why in self.unreadable]
            raise Refusal(
                "\n".join([f"{len(lines):,} file(s) in {origin} cannot be read:", *lines]),
                "Repair or remove them" + (f", or add {how_to_skip}." if self.count else "."),
            )

    def describe(self) -> dict[str, str]:
        """Lines for people, by topic; only those that have something to say."""
        counts = zip(self.labels.names, self.labels.counts, strict=False)
        done = self.survey.conversions.items()
        lines = {
            "Label file": printable(self.labels.file or ""),
            "Column": printable(self.labels.column or ""),
            "Classes": some_of([f"{name} {count:,}" for name, count in counts], 20),
            "Converted": ", ".join(f"{count:,} {what}" for what, count in done),
            "Ignored": some_of(self.ignored),
        }
        return {topic: line for topic, line in lines.items() if line}


def read_labels(source: PictureSource) -> Labels:
    return Labels.absent(len(source)) if source.settings.labels == "none" else source.labels()


def take_inventory(source: PictureSource) -> tuple[Inventory, Path]:
    """Also returns the cache's entry, which holds the pixels unless `data.cache` is off."""
    return take_inventory_jointly(SharedSource.alone(source))


def take_inventory_jointly(shared: SharedSource) -> tuple[Inventory, Path]:
    """Call this on every rank. The entry is rank 0's."""
    world, settings = shared.world, shared.settings

    def early_labels() -> Labels | None:
        """First, since they may refuse, or choose among the pictures, and take no time."""
        return None if not world.is_main or shared.source.shards else read_labels(shared.source)

    def find() -> tuple[Path, int, bool]:
        assert identity
        channels = channels_for(shared.source, identity)
        folder = _entry_for(identity, channels, settings)
        return folder, channels, _is_usable(folder, shared.source)

    def conclude(notes: list[Any]) -> dict[str, str]:
        assert identity
        survey = survey_of(notes, identity, channels)
        return {_SURVEY: survey.model_dump_json(), **cache.about(shared.source.path)}

    def inventory() -> Inventory:
        assert identity
        found = Inventory.of(
            shared.source, labels or read_labels(shared.source), _survey_in(folder)
        )
        digests = None if settings.cache else identity.digests[:, :8].copy()
        return replace(found, digests=digests)

    labels = world.together(early_labels)
    identity = identify_jointly(shared)
    folder, channels, is_there = world.on_main(find)
    if not is_there:
        fill(world, folder, partial(decoded, shared, identity, channels, settings.cache), conclude)
    return world.on_main(inventory), folder


def first_side(settings: PictureSettings, height: bool = False) -> int:
    """The shorter side, or the `height`, of the first picture that can be read."""
    source = open_source(Path(str(settings.path)), settings)
    for index in range(len(source)):
        with suppress(Unreadable, OSError):
            size = size_of(source.read(index), settings)
            return size[1] if height else min(size)
    return settings.resolution


def _entry_for(identity: Identity, channels: int, settings: PictureSettings) -> Path:
    abilities = [float(settings.max_megapixels), _reads_heic()]
    form = [settings.appearance, channels, settings.cache]
    return cache.entry("pictures", identity.contents, abilities, form)


def _is_usable(folder: Path, source: PictureSource) -> bool:
    try:
        _survey_in(folder)
    except (OSError, ValueError):
        if folder.exists():
            discard(folder)
        return False
    return is_sound(folder) if source.settings.cache else True


def _survey_in(folder: Path) -> Survey:
    return Survey.model_validate_json((folder / _SURVEY).read_bytes())


def _reads_heic() -> bool:
    return importlib.util.find_spec("pillow_heif") is not None
