"""Takes as training reads them: in clips of one window."""

import logging
import math
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import default_collate

from anyrank import Dataset, Refusal, World
from common.data.cache import cache
from common.data.cache.rows import take_rows
from common.data.cache.shared_rows import shared_rows
from common.text import some_of
from trainers.audio2motion.data.agreement import columns_named, unnamed
from trainers.audio2motion.data.angles import Angles
from trainers.audio2motion.data.features import cached_features
from trainers.audio2motion.data.settings import FeatureSettings, TakeSettings
from trainers.audio2motion.data.splits import Stretch, split_takes
from trainers.audio2motion.data.statistics import feature_statistics, motion_statistics
from trainers.audio2motion.data.survey import Survey, survey_takes
from trainers.audio2motion.data.synthetic import survey_synthetic

log = logging.getLogger("anyrank")


class Clip(NamedTuple):
    """In the data's own units, with NaN for padding and for missing frames.

    `motion` is [frames, channels] and `features` [tokens, width]; a batch adds an axis in front.
    `style` is the take's position among those that are trained on, or -1.
    """

    motion: Tensor
    features: Tensor
    style: Tensor


class Clips(Dataset):
    """An epoch has one clip for each frame, so a take is chosen in proportion to its length."""

    unit = "clips"

    def __init__(self, survey: Survey, motions: list[np.ndarray], settings: TakeSettings) -> None:
        self.survey = survey
        self.motions = motions
        self.settings = settings
        self.angles = survey.angles
        self.split = split_takes(survey, settings)
        # Without features, every take has tokens of no width.
        self.features: list[np.ndarray] = [np.zeros((0, 0), np.float32)] * len(motions)
        self.feature_identity: str | None = None
        self.tokens_per_frame = 0.0
        self._styles = {stretch.take: n for n, stretch in enumerate(self.split.training)}
        self._ends = np.cumsum([len(stretch.frames) for stretch in self.split.training])

    def add_features(self, settings: FeatureSettings, world: World) -> None:
        recordings = [take.recording for take in self.survey.takes]
        self.features, self.feature_identity = cached_features(recordings, settings, world)
        self.tokens_per_frame = settings.tokens_per_second / self.survey.fps

    def arrange_channels(self, names: list[str]) -> None:
        """Put them in a model's order. Where either side has no names, the order is trusted."""
        ours = self.survey.names
        if len(ours) == len(names) and unnamed(len(names)) in (ours, names):
            return
        is_unnamed = ours == unnamed(len(ours))
        if lacking := [name for name in names if is_unnamed or name not in ours]:
            raise Refusal(
                f"The {len(ours)} channels of {self.survey.origin} do not give {some_of(lacking)}.",
                f"The model needs its own {len(names)}.",
            )
        if ours != names:
            self.motions = [columns_named(names, motion, ours) for motion in self.motions]

    def adopt_angles(self, angles: Angles) -> None:
        """Write them as a model has learned them. The channels must be in its order."""
        self.angles = angles
        if angles.joints:
            self.motions = list(map(angles.adopted, self.motions))

    def __len__(self) -> int:
        return int(self._ends[-1])

    def read(self, indices: np.ndarray, rng: np.random.Generator) -> Clip:
        return self.batch(self._drawn(indices, rng))

    def sample_names(self, indices: np.ndarray, rng: np.random.Generator) -> list[str]:
        return [
            f"{self.survey.takes[s.take].name} (frames {s.frames[0]}-{s.frames[-1]})"
            for s in self._drawn(indices, rng)
        ]

    def batch(self, stretches: list[Stretch]) -> Clip:
        """None of them is longer than the window."""
        return default_collate([self.clip(stretch, self.settings.window) for stretch in stretches])

    def clip(self, stretch: Stretch, padded_to: int) -> Clip:
        frames, ratio = stretch.frames, self.tokens_per_frame
        tokens = self.features[stretch.take][round(frames.start * ratio) :]
        return Clip(
            padded(self.angles.turned(self.motion_of(stretch)), padded_to),
            padded(
                take_rows(tokens, slice(tokens_in(len(frames), ratio))),
                tokens_in(padded_to, ratio),
            ),
            torch.tensor(self._styles.get(stretch.take, -1)),
        )

    def motion_of(self, stretch: Stretch) -> np.ndarray:
        frames = slice(stretch.frames.start, stretch.frames.stop)
        return take_rows(self.motions[stretch.take], frames)

    def windows(self, stretches: list[Stretch]) -> list[Stretch]:
        """Consecutive ones, without those in which every frame is missing."""
        size = self.settings.window
        cut = (
            Stretch(s.take, s.frames[n:][:size])
            for s in stretches
            for n in range(0, len(s.frames), size)
        )
        return [window for window in cut if not np.isnan(self.motion_of(window)).all()]

    @cached_property
    def statistics(self) -> dict[str, np.ndarray]:
        """Of the training frames."""
        training, size = self.split.training, self.settings.window
        motions = [
            self.angles.turned(motion[n : n + size])
            for motion in map(self.motion_of, training)
            for n in range(0, len(motion), size)
        ]
        found = motion_statistics(motions, self.settings, self.survey.is_original)
        if self.feature_identity:
            ends = [tokens_in(stretch.frames.stop, self.tokens_per_frame) for stretch in training]
            found |= feature_statistics(
                [self.features[s.take][:end] for s, end in zip(training, ends, strict=True)]
            )
        return found

    @property
    def facts(self) -> dict[str, Any]:
        heard = {"feature_width": self.features[0].shape[1], "features": self.feature_identity}
        return {
            "count": len(self),
            "channel_names": self.survey.names,
            "takes": [self.survey.takes[stretch.take].name for stretch in self.split.training],
            "fps": self.survey.fps,
            "bundled": not self.settings.path,
            "fingerprint": self.survey.fingerprint,
            **({"skeleton": self.survey.skeleton} if self.survey.skeleton else {}),
            **({"angles": list(map(list, self.angles.joints))} if self.angles.joints else {}),
            **(heard if self.feature_identity else {}),
        }

    @property
    def summary(self) -> str:
        return self.survey.summary

    @property
    def details(self) -> dict[str, str]:
        return self.survey.describe(self.split.names(self.survey))

    def _drawn(self, indices: np.ndarray, rng: np.random.Generator) -> list[Stretch]:
        stretches = [self.split.training[n] for n in self._ends.searchsorted(indices, "right")]
        return [self._draw(stretch, rng) for stretch in stretches]

    def _draw(self, stretch: Stretch, rng: np.random.Generator) -> Stretch:
        window, frames = self.settings.window, stretch.frames
        length = min(int(rng.integers(self.settings.shortest or window, window + 1)), len(frames))
        start = int(rng.integers(len(frames) - length + 1))
        first_channel = self.motion_of(stretch)[:, 0]
        if np.isnan(first_channel[start : start + length]).all():
            present = np.flatnonzero(~np.isnan(first_channel))
            start = min(int(rng.choice(present)) if len(present) else 0, len(frames) - length)
        return Stretch(stretch.take, frames[start : start + length])


def tokens_in(frames: int, tokens_per_frame: float) -> int:
    return math.ceil(round(frames * tokens_per_frame, 6))


def padded(rows: np.ndarray, count: int) -> Tensor:
    full = np.full((count, rows.shape[1]), np.nan, np.float32)
    full[: len(rows)] = rows[:count]
    return torch.from_numpy(full)


def open_clips(settings: TakeSettings, features: FeatureSettings | None, world: World) -> Clips:
    """Call this on every rank. Rank 0 reads the motion, and all share the work on the features."""
    if settings.path:
        survey, motions = _shared_survey(Path(settings.path), settings, world)
    else:
        survey, motions = survey_synthetic(settings.part)
    if survey.is_original and features and features.channels == 1:
        survey.warnings.append(
            "Speaker and partner are mixed; features.channels=2 keeps them apart."
        )
    if settings.stage_to:
        survey.warnings.append("data.stage_to is for pictures. Takes are read from the cache.")
    for warning in survey.warnings:
        log.warning("%s", warning)
    clips = world.together(lambda: Clips(survey, motions, settings))
    if features:
        clips.add_features(features, world)
    # Computed once, since other nodes might round differently.
    clips.statistics = world.on_main(lambda: clips.statistics)
    return clips


def _shared_survey(
    path: Path, settings: TakeSettings, world: World
) -> tuple[Survey, list[np.ndarray]]:
    motions: list[np.ndarray] = []

    def read() -> Survey:
        survey, motions[:] = survey_takes(path, settings)
        survey.require_usable()
        return survey

    survey = world.on_main(read)
    for take in survey.takes:
        # The same folder may be mounted elsewhere on this node.
        assert take.recording.path
        take.recording.path = path / take.recording.path.relative_to(Path(survey.origin).absolute())
    entry = cache.entry("motion", survey.fingerprint)
    rows = shared_rows(world, entry, lambda: motions, jointly=False)
    return survey, np.split(rows, np.cumsum([take.frames for take in survey.takes])[:-1])
