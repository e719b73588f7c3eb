"""From whatever --data names to a source of pictures."""

import stat
import zipfile
from pathlib import Path

from common.data.shards.listing import is_pattern, is_shard, without_side_tables
from common.data.shards.splits import METADATA
from common.distributed.world import World
from common.errors import Refusal
from common.files import is_litter
from common.pictures.data.settings import PictureSettings
from common.pictures.data.sources.arrays import Arrays, label_files_beside
from common.pictures.data.sources.base import PictureSource
from common.pictures.data.sources.files import Archive, Folder
from common.pictures.data.sources.label_files import TABLE_SUFFIXES
from common.pictures.data.sources.shards import ShardPictures
from common.pictures.data.sources.stacks import ARRAY_NAME, open_stacks
from common.text import some_of
from common.urls import address_of

_REMEDY = (
    "Name a folder or zip of pictures, a labels CSV, tar or Parquet shards, or an HDF5, .npy, .npz "
    "or IDX file."
)


def open_source(
    path: Path, settings: PictureSettings, names: list[str] | None = None
) -> PictureSource:
    """`names` is the `listing` of another rank's source."""
    return unless_shards(path, settings, names) or ShardPictures(path, settings, World())


def unless_shards(
    path: Path, settings: PictureSettings, names: list[str] | None = None
) -> PictureSource | None:
    """None for shards, which all ranks open together."""
    is_one_shard = is_shard(path.name) and path.name not in METADATA and not path.is_dir()
    if address_of(path) or is_pattern(path) or is_one_shard:
        return None
    try:
        source = _open(path, settings, names)
    except OSError as error:
        cause = f"Cannot read {error.filename or path}: {error.strerror or error}."
        raise Refusal(cause, _REMEDY) from None
    except zipfile.BadZipFile:
        raise Refusal(f"{path} is neither a folder nor a whole zip file.", _REMEDY) from None
    shards = list(filter(is_shard, source.ignored)) if isinstance(source, Folder) else []
    if shards and len(source) == 0:
        return None
    if shards and isinstance(source, Folder):
        shards = without_side_tables([*source.names, *source.ignored])
    if len(shards) >= len(source) > 0:
        source.warnings.append(
            f"The pictures beside {some_of(shards)} are read, not those inside. For shards, "
            f"name a pattern such as '{path}/**/*{Path(shards[0]).suffix}'."
        )
    if len(source) == 0:
        others = f", only {some_of(source.ignored)}" if source.ignored else ""
        raise Refusal(" ".join([f"{path} holds no pictures{others}.", *source.warnings]), _REMEDY)
    return source


def _open(path: Path, settings: PictureSettings, names: list[str] | None) -> PictureSource:
    if stat.S_ISDIR(path.stat().st_mode):
        folder = Folder(path, settings, names)
        arrays = None if len(folder) else _only_array_file(path)
        return _open(arrays, settings, None) if arrays else folder
    if path.suffix.lower() in TABLE_SUFFIXES or path.name == "dataset.json":
        labels = str(path) if settings.labels == "auto" else settings.labels
        # As on Kaggle, where train.csv describes train/ and says nothing of test/.
        clashing_names = (path.with_name(path.stem + ending) for ending in ("", "_images"))
        folder_of_table = next(filter(Path.is_dir, clashing_names), path.parent)
        return Folder(folder_of_table, settings.model_copy(update={"labels": labels}), names)
    if path.suffix.lower() != ".npz" and zipfile.is_zipfile(path):
        return Archive(path, settings, names)
    if path.suffix.lower() != ".zip" and (stacks := open_stacks(path, settings)):
        return Arrays(path, settings, stacks)
    raise zipfile.BadZipFile


def _only_array_file(folder: Path) -> Path | None:
    """The training pictures of a folder such as MNIST's."""
    files = {f for f in folder.iterdir() if ARRAY_NAME.fullmatch(f.name) and not is_litter(f.name)}
    files -= {sibling for file in files for sibling in label_files_beside(file)}
    files -= {file for file in files if file.suffix == ".gz" and file.with_suffix("") in files}
    chosen = sorted([file for file in files if "train" in file.name.lower()] or files)
    if len(chosen) > 1:
        names = some_of([file.name for file in chosen])
        raise Refusal(f"{folder} holds several arrays: {names}.", "Name the file itself.")
    return chosen[0] if chosen else None
