"""What the README of a dataset repository says: its training files, and its figures."""

import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

import yaml

from common.errors import Refusal

_HEADER = re.compile(r"\s*---[ \t]*[\r\n](.*?)[\r\n]---", re.DOTALL)
_FIGURE_FOLDER = re.compile(r"(assets|figs|figures|docs|readme[^/]*)(/.*)?")
# These may as well be a class, or hold the data.
_FOR_SHOW = re.compile(
    r"(fig(ure)?|media|static|sample|example|preview|teaser|banner|logo|overview)s?([^a-z].*)?"
)
MOST_FIGURES = 100


class Config(NamedTuple):
    """`splits` has the patterns of each, and is empty if the files' names are to tell."""

    name: str
    is_default: bool
    folder: str
    splits: dict[str, list[str]]

    def files_among(self, names: Sequence[str]) -> list[str]:
        patterns = [pattern for own in self.splits.values() for pattern in own]
        return matching(patterns or [posixpath.join(self.folder, "**")], names)


def configs_in(card: str, origin: str) -> list[Config]:
    header = _HEADER.match(card)
    if not header or "configs" not in header[1]:
        return []
    try:
        entries = yaml.safe_load(header[1]).get("configs") or []
        # Old cards list only the names.
        return [_config(entry) for entry in entries if not isinstance(entry, str)]
    except (yaml.YAMLError, AttributeError, LookupError, TypeError, RecursionError) as error:
        raise Refusal(
            f"The configs in the header of {origin}/README.md cannot be understood "
            f"({type(error).__name__}: {' '.join(str(error).split())}).",
            "Repair them, or name the folder or pattern of the training files.",
        ) from None


def matching(patterns: Sequence[str], names: Sequence[str]) -> list[str]:
    from fsspec.utils import glob_translate

    try:
        return list(filter(re.compile("|".join(map(glob_translate, patterns))).match, names))
    except (ValueError, re.error) as error:
        raise Refusal(
            f"The README's pattern {', '.join(patterns)} cannot be understood ({error}).",
            "Repair it, or name the folder or pattern of the training files.",
        ) from None


def figures_among(pictures: Sequence[str], card: str, has_other_data: bool) -> set[str]:
    """A card may also show a few of the samples, so being shown is not enough."""
    card, folders = unquote(card), defaultdict[str, list[str]](list)
    endings = {word.rpartition("/")[2] for word in re.findall(r"[\w./+-]+\.\w+", card)}
    for name in pictures:
        folders[posixpath.dirname(name)].append(name)
    figures = set[str]()
    for folder, names in folders.items():
        # The first test spares a search of the card for each of a million names.
        likely = (n for n in names if re.split(r"[^\w.+-]", n)[-1] in endings)
        shown = [n for n in likely if re.search(rf"(?<![\w-]){re.escape(n)}", card)]
        if len(names) <= MOST_FIGURES and (
            _FIGURE_FOLDER.fullmatch(folder.lower())
            or 2 * len(shown) > len(names)
            or (has_other_data and _FOR_SHOW.fullmatch(folder.lower()))
        ):
            figures.update(names)
        elif not folder:
            # Among sample_1 to sample_900, the one that is shown is a sample.
            forms = Counter(re.sub("[0-9]+", "0", name) for name in names)
            odd = (name for name in shown if 2 * forms[re.sub("[0-9]+", "0", name)] < len(names))
            figures.update(name for name in odd if _FOR_SHOW.fullmatch(name.lower()))
    return figures


def _config(entry: dict[str, Any]) -> Config:
    name, files = str(entry["config_name"]), entry.get("data_files") or []
    folder = posixpath.normpath(str(entry.get("data_dir") or ".")).removeprefix(".")
    if isinstance(files, list) and all(isinstance(split, dict) for split in files):
        files = {split["split"]: split["path"] for split in files}
    splits = {
        str(split): [
            posixpath.normpath(posixpath.join(folder, pattern))
            for pattern in (paths if isinstance(paths, list) else [paths])
        ]
        for split, paths in (files if isinstance(files, dict) else {"train": files}).items()
    }
    return Config(name, name == "default" or bool(entry.get("default")), folder, splits)
