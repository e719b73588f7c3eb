"""What a source holds, once its labels are read and every picture has been tried."""

import hashlib
import importlib.util
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from common.data import cache
from common.errors import Refusal
from common.pictures.data.decoding import DECODER_VERSION, Unreadable, size_of
from common.pictures.data.settings import PictureSettings
from common.pictures.data.sources.base import PictureSource
from common.pictures.data.sources.labels import Labels
from common.pictures.data.sources.opening import open_source
from common.pictures.data.survey import Identity, Survey, channels_for, decode_all, identify
from common.text import printable, some_of

PIXELS = "pixels.npy"
_SURVEY = "survey.json"


@dataclass(frozen=True)
class Inventory:
    """`labels` has those of the readable pictures. `unreadable` gives names and reasons."""

    labels: Labels
    survey: Survey
    unreadable: list[tuple[str, str]]
    ignored: list[str]
    warnings: list[str]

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
            "Classes": some_of([f"{name} {count:,}" for name, count in counts], 20),
            "Converted": ", ".join(f"{count:,} {what}" for what, count in done),
            "Ignored": some_of(self.ignored),
        }
        return {topic: line for topic, line in lines.items() if line}


def read_labels(source: PictureSource) -> Labels:
    return Labels.absent(len(source)) if source.settings.labels == "none" else source.labels()


def take_inventory(source: PictureSource) -> tuple[Inventory, Path]:
    """Also returns the cache's entry, which holds the pixels unless `data.cache` is off."""
    labels = read_labels(source)  # First, since it may refuse and takes no time.
    settings, identity = source.settings, identify(source)
    abilities = [DECODER_VERSION, settings.max_megapixels, _reads_heic()]
    form = [settings.appearance, channels_for(source, identity), settings.cache]
    folder = cache.entry("pictures", identity.contents, abilities, form)
    if not folder.exists():
        with cache.filling(folder) as new:
            survey = _decode_into(new, source, identity)
            (new / _SURVEY).write_text(survey.model_dump_json())
    with cache.reading(folder):
        survey = Survey.model_validate_json((folder / _SURVEY).read_bytes())
    return Inventory.of(source, labels, survey), folder


def first_side(settings: PictureSettings) -> int:
    """The shorter side of the first picture that can be read."""
    source = open_source(Path(str(settings.path)), settings)
    for index in range(len(source)):
        with suppress(Unreadable, OSError):
            return min(size_of(source.read(index), settings))
    return settings.resolution


def _decode_into(folder: Path, source: PictureSource, identity: Identity) -> Survey:
    if not source.settings.cache:
        return decode_all(source, identity, lambda pixels: None)
    with cache.RowWriter(folder / PIXELS) as rows:
        return decode_all(source, identity, lambda pixels: rows.append(pixels[None]))


def _reads_heic() -> bool:
    return importlib.util.find_spec("pillow_heif") is not None
