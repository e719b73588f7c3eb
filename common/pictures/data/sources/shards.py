"""Pictures as the samples of tar or Parquet shards."""

import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from common.credentials import without_credentials
from common.data.shards import parquet
from common.data.shards.index import ShardIndex
from common.data.shards.reader import ShardReader
from common.distributed.world import World
from common.errors import Refusal
from common.pictures.data.decoding import Stored, Unreadable
from common.pictures.data.settings import PictureSettings
from common.pictures.data.sources import labels
from common.pictures.data.sources.base import PictureSource
from common.pictures.data.sources.labels import CLASS_HEADING, WITHOUT_CLASSES, Labels
from common.pictures.data.sources.names import is_picture
from common.pictures.data.sources.stacks import ARRAY_NAME, read_label_array
from common.text import decode_text, printable, some_of

Sample = dict[str, Any]


class ShardPictures(PictureSource):
    """Build it on every rank. The classes are known only once `class_of` has seen each sample."""

    shards: ShardReader

    def __init__(self, path: Path, settings: PictureSettings, world: World) -> None:
        super().__init__(path, settings)
        # A column's name, or a list of all classes, speaks of the samples as they are stored.
        as_stored = "." in (settings.image_column or "") or ARRAY_NAME.fullmatch(settings.labels)
        self.index = ShardIndex(
            path, world, each_picture=not as_stored, max_expansion=settings.max_expansion
        )
        self.shards = ShardReader(self.index)
        self.origin = without_credentials(self.index.files.address)
        self.warnings = list(self.index.notices)
        self.classes: list[str] = []
        self.column, self._fields = world.on_main(self._choose_column)

    def __len__(self) -> int:
        return len(self.index)

    def name(self, index: int) -> str:
        return self.shards.name_of(index)

    def read(self, index: int) -> Stored:
        return self.readers([index])[0]()

    def readers(self, indices: Sequence[int]) -> Sequence[Callable[[], Stored]]:
        return [partial(self.picture_in, s) for s in self.shards.samples(np.array(indices))]

    def chunks(self, start: int, most: int) -> list[range]:
        """Whole blocks, so that no two ranks read the same."""
        chunks = []
        while start < len(self):
            ends, limit = self.index.ends, min(start + most, len(self))
            stop = int(ends[min(ends.searchsorted(start + self.block), len(ends) - 1)])
            fitting = int(ends[max(0, ends.searchsorted(limit, "right") - 1)])
            stop = stop if stop <= limit else fitting if start < fitting <= limit else limit
            chunks.append(range(start, stop))
            start = stop
        return chunks

    def picture_in(self, sample: Sample) -> bytes:
        found = self._pictures_of(sample)
        if len(found) > 1:
            raise Refusal(
                f"A sample of {self.origin} has several pictures: {some_of(found)}.",
                "Name one with data.image_column.",
            )
        if not found:
            raise Unreadable(f"no picture, only {some_of(list(sample))}")
        picture = sample[found[0]]
        if not isinstance(
            raw := picture.get("bytes") if isinstance(picture, dict) else picture, bytes
        ):
            raise Unreadable("no bytes; a path is not followed")
        return raw

    def class_of(self, sample: Sample, index: int) -> str:
        """Empty if it has none."""
        if self.settings.labels == "folders":
            shard = self.index.path_of(int(self.index.ends.searchsorted(index, "right")))
            inner = PurePath(sample.get("__key__", "")).parent.name
            return inner or PurePath(shard).parent.name.rpartition("=")[2]
        value = _fields_of(sample).get(self.column or "")
        if isinstance(value, bytes):
            value = decode_text(value, self.settings.encoding)
        if isinstance(value, list | dict) or (isinstance(value, float) and value % 1 > 0):
            raise Refusal(
                f"'{self.column}' in {self.origin} holds {value!s:.40}, not a class.",
                f"Set data.label_column to another field; {WITHOUT_CLASSES}",
            )
        if isinstance(value, float):
            value = int(value) if value.is_integer() else None
        return "" if value is None else str(value).strip()

    def labels(self) -> Labels:
        choice = self.settings.labels
        if choice not in ("auto", "folders"):
            return self._from_file(Path(choice))
        titles, is_chosen = self._titles(), self.settings.label_column or choice == "folders"
        # Hugging Face's mark for an unknown class.
        bare = [n for n, name in enumerate(self.classes) if not name or (titles and name == "-1")]
        if not is_chosen and (len(bare) == len(self) or labels.is_free_text(self.classes, "label")):
            others = (
                f"data.label_column could name {some_of(self._fields)}, and "
                if self._fields
                else ""
            )
            self.warnings.append(
                f"The shards give no classes. {others}data.labels=folders may help."
            )
            return Labels.absent(len(self))
        if bare:
            raise Refusal(
                f"{self.origin} gives no class for {len(bare):,} sample(s), "
                f"such as {self.name(bare[0])}.",
                f"Add them; {WITHOUT_CLASSES}",
            )
        found = Labels.named(self.classes)
        if choice == "folders" and len(found.names) == 1:
            raise Refusal(
                f"All samples of {self.origin} lie in one folder.",
                f"Give each class a folder; {WITHOUT_CLASSES}",
            )
        known = dict(zip(map(str, range(len(titles))), map(printable, titles), strict=True))
        names = [known.get(name, name) for name in found.names]
        # ImageNet has two classes called crane.
        names = names if len(set(names)) == len(names) else found.names
        return Labels(names, found.numbers, column=self.column)

    def _from_file(self, path: Path) -> Labels:
        if not ARRAY_NAME.fullmatch(path.name):
            raise Refusal(
                f"A table such as {path} cannot label shards.",
                "Store each class with its sample, or give an .npy of them all, in order.",
            )
        values = read_label_array(path, self.settings)
        return labels.from_array(values, len(self), str(path), self.settings.encoding)

    def _titles(self) -> tuple[str, ...]:
        """What the classes' numbers stand for."""
        shards = range(len(self.index.files.paths) * self.index.files.are_parquet)
        found = {
            tuple(parquet.class_names(self.index.description(n), self.column or "")) for n in shards
        }
        if len(found) > 1:
            raise Refusal(
                f"The files of {self.origin} number their classes differently.",
                f"Write them with one list of classes; {WITHOUT_CLASSES}",
            )
        return next(iter(found), ())

    @property
    def stamp(self) -> object:
        choices = self.column, self.settings.image_column, self.settings.labels == "folders"
        return [self.index.files.stamp, self.index.fingerprint, choices]

    def _pictures_of(self, sample: Sample) -> list[str]:
        if wanted := self.settings.image_column:
            return [name for name in sample if name.casefold() == wanted.casefold()]
        if self.index.files.are_parquet:
            held = {n: v.get("bytes", v) if isinstance(v, dict) else v for n, v in sample.items()}
            return [n for n, v in held.items() if _begins_a_picture(v)] or [*{"image"} & {*sample}]
        found = [name for name in sample if is_picture(f"x.{name}", bytes)]
        # Beside a jpg, a mask.png is something else.
        return [name for name in found if "." not in name] or found

    def _choose_column(self) -> tuple[str | None, list[str]]:
        """By the first sample with a picture. Also the fields that could be chosen."""
        first = self.shards.samples(np.arange(min(len(self), 8)))
        sample = next(filter(self._pictures_of, first), None)
        if sample is None:
            raise Refusal(
                f"{self.origin} has no pictures, only {some_of(list(first[0]), 20)}.",
                "If one of those holds them, name it with data.image_column.",
            )
        unfit = {"__key__", "json", *self._pictures_of(sample)}
        fields = [name for name in _fields_of(sample) if name not in unfit]
        wanted = self.settings.label_column
        headed = [n for n in fields if CLASS_HEADING.fullmatch(n.removeprefix("json.").casefold())]
        named = [n for n in fields if wanted in (n, n.removeprefix("json."))]
        found = named if wanted else [n for n in headed if not n.startswith("json.")] or headed
        if self.settings.labels != "auto":
            return None, []
        if len(found) > 1 or (wanted and not found):
            raise Refusal(
                f"Which field of {self.origin} is the class?",
                f"Set data.label_column to one of {some_of(fields, 20)}; {WITHOUT_CLASSES}",
            )
        return next(iter(found), None), fields


def _begins_a_picture(value: object) -> bool:
    return isinstance(value, bytes) and is_picture("", lambda: value[:16])


def _fields_of(sample: Sample) -> Sample:
    """With those of its JSON file, as json.NAME."""
    with suppress(LookupError, ValueError, TypeError, AttributeError):
        return sample | {f"json.{k}": v for k, v in json.loads(sample["json"]).items()}
    return sample
