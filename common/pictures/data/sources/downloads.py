"""Which pictures of a downloaded dataset are the data."""

import posixpath
import re
from collections.abc import Callable, Sequence

from common.data.shards.cards import MOST_FIGURES, figures_among
from common.data.shards.listing import without_side_tables
from common.data.shards.splits import Download, is_held_out, split_of
from common.files import is_litter
from common.pictures.data.sources.labels import path_parts, shared_depth
from common.text import some_of

_OTHER_DATA = re.compile(r".*(\.(zip|7z|rar|arrow|np[yz]|h5|hdf5)|(?<!metadata)\.jsonl)")


def left_out(
    origin: str,
    pictures: Sequence[str],
    others: Sequence[str],
    read: Callable[[str], bytes],
    warnings: list[str],
) -> set[str]:
    """A repository's figures and other splits, or all its pictures if its data is in shards."""
    others = [name for name in others if not any(map(is_litter, path_parts(name)))]
    # A zip has a folder around everything.
    top = "".join(posixpath.commonprefix([*pictures, *others]).rpartition("/")[:2])
    top *= f"{top}README.md" in others
    names, beside = ([name[len(top) :] for name in group] for group in (pictures, others))
    download = Download(origin, [*names, *beside], lambda name: read(top + name))
    if not (names and download.is_repository):
        _warn_of_splits(origin, names, warnings)
        return set()
    shards, listed = without_side_tables(download.names), download.listed_files()
    has_card = download.card is not None
    packed = [*shards, *filter(_OTHER_DATA.fullmatch, beside)]
    figures = figures_among(names, download.card or "", bool(packed)) if has_card else set()
    wanted = {name for name in (*names, *packed) if listed is None or name in listed}
    # A small set may lie in assets/, or be shown whole.
    figures -= wanted if wanted <= figures else set()
    data = [name for name in names if name not in figures]
    is_in_shards = _are_beside_the_data(data, shards, listed)
    kept = [] if is_in_shards else download.training_files(data, are_shards=False)
    if figures:
        warnings.append(f"Left out the README's figures: {some_of(sorted(figures))}.")
    if rest := sorted(set(data).difference(kept)):
        warnings.append(f"Left out the pictures that are not for training: {some_of(rest)}.")
        # Or test.csv would be a second label file.
        rest += filter(is_held_out, set(beside).difference(shards))
    return {top + name for name in (*figures, *rest)}


def are_in_numbered_parts(pictures: Sequence[str], others: Sequence[str]) -> bool:
    """img2dataset fills 00000/, 00001/ and so on, and writes a table beside each."""
    depth = shared_depth(pictures)
    beside = {"/".join(path_parts(name)) for name in others}
    is_marked = False
    for parts in map(path_parts, pictures):
        if len(parts) != depth + 2 or not re.fullmatch("[0-9]{5,}", parts[depth]):
            return False
        folder, key = "/".join(parts[:-1]), parts[-1].partition(".")[0]
        # Without the tables, its keys still begin with their folder's number.
        marks = [f"{folder}/{key}.json"] * bool(re.fullmatch(f"{parts[depth]}[0-9]+", key))
        is_marked |= not beside.isdisjoint([f"{folder}.parquet", f"{folder}_stats.json", *marks])
    return is_marked


def _are_beside_the_data(pictures: list[str], shards: list[str], listed: set[str] | None) -> bool:
    if listed is not None:
        return not listed.isdisjoint(shards) and listed.isdisjoint(pictures)
    is_few = len(pictures) <= MOST_FIGURES
    return is_few and any(map(split_of, shards)) and not any(map(split_of, pictures))


def _warn_of_splits(origin: str, names: list[str], warnings: list[str]) -> None:
    """Outside a repository, people train on train/ and val/ together on purpose."""
    sample = names[:: len(names) // 1000 + 1]
    if all(map(split_of, sample)) and len(set(map(split_of, sample))) > 1:
        warnings.append(
            f"All splits of {origin} are read, {next(filter(is_held_out, sample))} too. "
            "For the training split alone, name its folder."
        )
