"""Finding the takes in a folder, and reading their motion."""

import json
import math
import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from anyrank import Refusal
from common.files import is_litter
from common.pictures.data.sources.names import is_picture
from common.text import decode_text, printable
from trainers.audio2motion.data import audio
from trainers.audio2motion.data.settings import TakeSettings
from trainers.audio2motion.data.skeletons import parse_bvh
from trainers.audio2motion.data.tables import Motion, parse_motion

FEATURES_ENDING = ".features.npy"
DESCRIPTION = "channels.json"
STATISTICS = "data_stats.pth"
_MOTION_SUFFIXES = (".npy", ".csv", ".tsv", ".bvh")
_ORIGINAL_ENDINGS = {"face": "_face_expression.npy", "body": "_body_pose.npy"}
_ORIGINAL_SOUND, _ORIGINAL_MISSING = "_audio.wav", "_missing_face_frames.npy"
# These two people's recordings have an angle that wraps round.
_WRAPPED_PEOPLE, _WRAPPED_COLUMN = ("PXB184", "RLW104"), 3


@dataclass
class Files:
    """Those of one take. There should be one of each."""

    sounds: list[Path] = field(default_factory=list)
    motions: list[Path] = field(default_factory=list)


class Folder:
    """Of people's own takes: NAME.wav beside NAME.npy, .csv or .bvh, at any depth."""

    is_original = False

    def __init__(self, path: Path, files: list[Path], settings: TakeSettings) -> None:
        self.path = path
        self.settings = settings
        self.takes: dict[str, Files] = {}
        self.ignored: list[str] = []
        for file in files:
            self._place(file)
        self.takes = dict(sorted(self.takes.items()))

    def name_of(self, file: Path) -> str:
        return file.relative_to(self.path).as_posix()

    def read_motion(self, file: Path) -> Motion:
        """A ValueError says what is wrong."""
        return read_motion(file, self.settings)

    def described(self) -> tuple[float | None, list[str] | None]:
        """The frame rate and the channels' names, where channels.json gives them."""
        file = self.path / DESCRIPTION
        if not file.is_file():
            return None, None
        try:
            found = json.loads(decode_text(file.read_bytes(), self.settings.encoding))
            found = found if isinstance(found, dict) else {"channels": found}
            if not isinstance(channels := found.get("channels", []), list):
                raise TypeError("channels is no list")
            names = [printable(str(c["name"] if isinstance(c, dict) else c)) for c in channels]
            if len(set(names)) < len(names):
                raise ValueError("a channel is named twice")
            if (fps := found.get("fps")) is not None and not 1 <= float(fps) <= 1000:
                raise ValueError(f"fps is {fps}")
            return fps and float(fps), names or None
        except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
            raise Refusal(
                f"{file} cannot be understood ({type(error).__name__}: {error}).",
                'Write it as {"fps": 30, "channels": ["jaw", "lips"]}, or remove it.',
            ) from None

    def _place(self, file: Path) -> None:
        name, suffix = self.name_of(file.with_suffix("")), file.suffix.lower()
        if suffix in audio.SUFFIXES:
            self.takes.setdefault(name, Files()).sounds.append(file)
        elif suffix in _MOTION_SUFFIXES and not file.name.endswith(FEATURES_ENDING):
            self.takes.setdefault(name, Files()).motions.append(file)
        elif file.name != DESCRIPTION and not file.name.endswith(FEATURES_ENDING):
            self.ignored.append(self.name_of(file))


class OriginalFolder(Folder):
    """One person's scenes, as audio2photoreal publishes them."""

    is_original = True

    def read_motion(self, file: Path) -> Motion:
        values = super().read_motion(file).values.astype(np.float64)
        if self.settings.part == "face":
            values[self._missing(file, len(values))] = np.nan
        elif len(self._missing(file, len(values))) == len(values):
            # The original leaves such a scene out for the body too, which decides its split.
            values[:] = np.nan
        elif any(person in str(self.path.absolute()) for person in _WRAPPED_PEOPLE):
            values[:, _WRAPPED_COLUMN : _WRAPPED_COLUMN + 1] %= 2 * np.pi
        return Motion(values, fps=30.0)

    def _missing(self, motion: Path, frames: int) -> np.ndarray:
        scene = motion.name.removesuffix(_ORIGINAL_ENDINGS[self.settings.part])
        file = motion.with_name(scene + _ORIGINAL_MISSING)
        listed = np.unique(load_numbers(file).astype(int)) if file.exists() else np.zeros(0, int)
        if len(listed) and not 0 <= listed[0] <= listed[-1] < frames:
            raise ValueError(f"{file.name} lists frames outside 0 to {frames - 1}")
        return listed

    def _place(self, file: Path) -> None:
        name, wanted = self.name_of(file), _ORIGINAL_ENDINGS[self.settings.part]
        known = (*_ORIGINAL_ENDINGS.values(), _ORIGINAL_MISSING, FEATURES_ENDING)
        if name.endswith(_ORIGINAL_SOUND):
            self.takes.setdefault(name.removesuffix(_ORIGINAL_SOUND), Files()).sounds.append(file)
        elif name.endswith(wanted):
            self.takes.setdefault(name.removesuffix(wanted), Files()).motions.append(file)
        elif not name.endswith((*known, STATISTICS, DESCRIPTION)):
            self.ignored.append(name)


def open_folder(path: Path, settings: TakeSettings) -> Folder:
    if not path.is_dir():
        raise Refusal(
            f"{path} is no folder." if path.exists() else f"{path} does not exist.",
            "Name a local folder in which each NAME.wav lies beside its NAME.npy, .csv or .bvh.",
        )
    files = list(_files_in(path))
    scenes = [file for file in files if file.name.endswith(tuple(_ORIGINAL_ENDINGS.values()))]
    if deeper := [file.parent for file in scenes if file.parent != path]:
        raise Refusal(
            f"{path} has audio2photoreal's scenes in subfolders, and each person needs a model.",
            f"Name one person's folder, such as {deeper[0]}.",
        )
    return (OriginalFolder if scenes else Folder)(path, files, settings)


def holds_takes(path: Path) -> bool:
    """Whether it has sound and no pictures, or any sound beside motion of the same name."""
    files = list(_files_in(path)) if path.is_dir() else [path]
    sounds = {file.with_suffix("") for file in files if file.suffix.lower() in audio.SUFFIXES}
    if not sounds:
        return False
    motions = {file.with_suffix("") for file in files if file.suffix.lower() in _MOTION_SUFFIXES}
    has_pictures = any(is_picture(file.name, bytes) for file in files)
    return bool(sounds & motions if has_pictures else sounds)


def read_motion(file: Path, settings: TakeSettings) -> Motion:
    if file.suffix.lower() == ".bvh":
        return parse_bvh(file.read_bytes(), settings.encoding)
    if file.suffix.lower() != ".npy":
        return parse_motion(
            file.read_bytes(), settings.encoding, settings.decimal, settings.reader_version
        )
    values = load_numbers(file)
    if values.ndim == 0:
        raise ValueError("it holds a single number")
    return Motion(values.reshape(len(values), math.prod(values.shape[1:])))


def load_numbers(file: Path) -> np.ndarray:
    """From an .npy file. Nothing in it is unpickled."""
    try:
        # Mapped first, so that a heading which claims more than the file holds allocates nothing.
        values = np.array(np.lib.format.open_memmap(file, "r"))
    except (ValueError, EOFError, OverflowError) as error:
        raise ValueError(f"it is no whole array of numbers ({error})") from None
    if values.dtype.kind not in "fiub":
        raise ValueError(f"it holds {values.dtype}, not numbers")
    return values


def _files_in(path: Path) -> Iterator[Path]:
    seen = set()
    for parent, folders, names in os.walk(path, followlinks=True):
        is_new = (real := os.path.realpath(parent)) not in seen
        seen.add(real)
        folders[:] = sorted(name for name in folders if is_new and not is_litter(name))
        yield from (Path(parent, name) for name in sorted(names) if is_new and not is_litter(name))
