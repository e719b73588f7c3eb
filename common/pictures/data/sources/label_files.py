"""Deciding where the classes of a folder or zip come from."""

import dataclasses
import os
import posixpath
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from itertools import repeat
from pathlib import Path
from typing import NoReturn

import numpy as np

from common.data.shards.splits import METADATA
from common.errors import Refusal
from common.files import is_litter
from common.pictures.data.decoding import Unreadable
from common.pictures.data.sources import labels
from common.pictures.data.sources.base import PictureSource
from common.pictures.data.sources.downloads import are_in_numbered_parts
from common.pictures.data.sources.labels import Labels, path_parts
from common.pictures.data.sources.matching import Matcher, labels_for, match_rows
from common.pictures.data.sources.records import RECORD_SUFFIXES
from common.pictures.data.sources.stacks import read_label_array
from common.pictures.data.sources.tables import AmbiguousColumn, Table, parse_table

TABLE_SUFFIXES = (".csv", ".tsv", ".txt", *RECORD_SUFFIXES)
_MEANT_AS_LABELS = ("dataset.json", "labels.csv", "labels.tsv")
_OTHER_TABLE = re.compile(r"(?!sample_submission).*\.[ct]sv|labels\.txt")
_SPREADSHEET = re.compile(r".*\.(xlsx?|ods|numbers)")


class LabelFiles:
    def __init__(
        self,
        source: PictureSource,
        names: list[str],
        read: Callable[[str], bytes],
        left_out: Collection[str],
    ) -> None:
        self.left_out = left_out
        self.source = source
        self.names = names
        self.read = read
        self.encoding = source.settings.encoding
        self.depth = labels.shared_depth(names)

    def read_labels(self) -> tuple[Labels, list[str]]:
        """And the pictures that they are of."""
        choice = self.source.settings.labels
        if choice in ("auto", "folders"):
            listed = self._from_those_beside() if choice == "auto" else None
        else:
            listed = self._from_chosen(Path(choice).expanduser())
        if (column := self.source.settings.label_column) and not listed:
            self.source.warnings.append(f"No table names these pictures, so none has '{column}'.")
        origin, insist = str(self.source.path), choice == "folders"
        if not (listed or insist) and are_in_numbered_parts(self.names, self.source.ignored):
            listed = Labels.absent(len(self.names))
        return listed or labels.from_folders(self.names, origin, insist), self.names

    def _from_chosen(self, path: Path) -> Labels | None:
        if not path.is_file():
            raise Refusal(f"data.labels is {path}, which is no file.", "Check the path.")
        if path.suffix.lower() not in (*TABLE_SUFFIXES, ".json"):
            values = read_label_array(path, self.source.settings)
            return labels.from_array(values, len(self.names), str(path), self.encoding)
        name = os.path.relpath(path, self.source.path)
        return self._parse({name: path.read_bytes()}, str(path), is_meant=True, picks=True)

    def _from_those_beside(self) -> Labels | None:
        source, beside = self.source, self._files_at_the_top()
        meant = [name for name, own in beside.items() if own in _MEANT_AS_LABELS]
        # A table of credits or captions must not take the place of class folders.
        wary = not meant and any(len(path_parts(name)) > self.depth + 1 for name in self.names)
        found, used = dict[str, Labels](), list[str]()
        for group in [[name] for name in meant] or self._other_tables(beside):
            name, origin = group[0], f"{source.path}/{group[0]}"
            if found and name.endswith(RECORD_SUFFIXES):
                break
            try:
                listed = self._parse({n: self.read(n) for n in group}, origin, bool(meant), wary)
            except Unreadable as error:
                raise Refusal(f"Cannot read {origin}: {error}.", "Repair or remove it.") from None
            if listed:
                found[name], used = listed, group
        if len(found) > 1:
            raise Refusal(
                f"{source.path} has several label files: {', '.join(found)}.",
                "Name one with data.labels.",
            )
        source.ignored = [name for name in source.ignored if name not in used]
        for name in [] if found else filter(_SPREADSHEET.fullmatch, beside):
            source.warnings.append(f"If {name} holds the classes, save it as labels.csv.")
        return next(iter(found.values()), None)

    def _other_tables(self, beside: dict[str, str]) -> list[list[str]]:
        """Each folder may have a metadata file, and together they are one table."""
        tidy = [n for n in self.source.ignored if "metadata." in n]
        tidy = [name for name in tidy if not any(map(is_litter, path_parts(name)))]
        groups = [[name for name in tidy if path_parts(name)[-1] == own] for own in METADATA]
        singles = [
            [n] for n, own in beside.items() if _OTHER_TABLE.fullmatch(own) and n not in groups[0]
        ]
        return [*singles, *filter(None, groups)]

    def _files_at_the_top(self) -> dict[str, str]:
        """No deeper than the folder around all pictures; each with its own name in lower case."""
        parts = ((name, path_parts(name.lower())) for name in self.source.ignored)
        return {
            n: p[-1] for n, p in parts if len(p) <= self.depth + 1 and not any(map(is_litter, p))
        }

    def _parse(
        self,
        files: dict[str, bytes],
        origin: str,
        is_meant: bool,
        wary: bool = False,
        picks: bool = False,
    ) -> Labels | None:
        """None if it gives no classes. If it `picks`, unlisted pictures are left out."""
        matcher, order, warnings = Matcher(self.names), list[str](), self.source.warnings
        if origin.lower().endswith(".json"):
            pairs, order = labels.parse_dataset_json(
                b"".join(files.values()), origin, self.encoding
            )
            if not pairs:
                return Labels.absent(len(self.names))
            table: Table | None = Table([f for f, _ in pairs], [c for _, c in pairs], "", True)
        else:
            table = self._joined(files, matcher, origin, wary)
        if is_meant and not (table and (table.classes or table.column or picks)):
            self._refuse_unrelated(origin)
        if table and table.column and not table.classes and not wary:
            warnings.append(
                f"{origin} gives no classes: column {table.column} holds free text. "
                "data.label_column takes it all the same."
            )
        if not table or not (table.classes or picks) or (wary and not table.is_headed_as_classes):
            return None
        rows = zip(table.files, table.classes or [""] * len(table.files), strict=True)
        classes = match_rows(rows, matcher, origin, warnings)
        kept = sorted(classes) if picks and classes else range(len(self.names))
        if len(kept) < len(self.names):
            warnings.append(
                f"{origin} lists {len(kept):,} of {len(self.names):,} pictures. "
                "Only those are used."
            )
            self.names = [self.names[index] for index in kept]
        if not table.classes:
            return None
        found = labels_for(self.names, [classes.get(index, "") for index in kept], origin)
        if order:
            found = Labels(
                order, np.array([order.index(name) for name in found.names])[found.numbers]
            )
        return dataclasses.replace(found, file=Path(origin).name, column=table.column or None)

    def _joined(
        self, files: dict[str, bytes], matcher: Matcher, origin: str, wary: bool
    ) -> Table | None:
        """A row means the picture beside its table, where there is one of that name."""
        pictures, rows, tables = set(self.names), list[tuple[str, str]](), list[Table]()
        for name, raw in files.items():
            own = origin if len(files) == 1 else f"{self.source.path}/{name}"
            if table := self._table(raw, matcher, own, wary):
                tables.append(table)
                for file, label in zip(table.files, table.classes or repeat(""), strict=False):
                    near = posixpath.normpath(posixpath.join(posixpath.dirname(name), file))
                    if near not in self.left_out:
                        rows.append((near if near in pictures else file, label))
        if not (first := next((t for t in tables if t.classes), next(iter(tables), None))):
            return None
        classes = first.classes and [label for _, label in rows]
        return first._replace(files=[file for file, _ in rows], classes=classes)

    def _table(self, raw: bytes, matcher: Matcher, origin: str, wary: bool) -> Table | None:
        column = self.source.settings.label_column
        with suppress(*[AmbiguousColumn] * (wary and not column)):
            return parse_table(raw, matcher, origin, column, self.encoding)
        return None

    def _refuse_unrelated(self, origin: str) -> NoReturn:
        raise Refusal(
            f"{origin} has no column that names these pictures (such as {self.names[0]}) "
            "beside one of classes.",
            f"Give each row a file's name and its class; {labels.WITHOUT_CLASSES}",
        )
