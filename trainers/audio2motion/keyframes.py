"""Where a body model's keyframes come from when it is sampled: a guide, or a file of motion."""

import logging
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from anyrank import Refusal, SampleRequest, StoredModel, find_model
from trainers.audio2motion.data.agreement import columns_named, resampled, unnamed
from trainers.audio2motion.data.angles import Angles
from trainers.audio2motion.data.audio import Recording
from trainers.audio2motion.data.layouts import read_motion
from trainers.audio2motion.flags import MotionFlags
from trainers.audio2motion.guide.sampling import propose_keyframes
from trainers.audio2motion.guide.settings import GuideSettings
from trainers.audio2motion.guide.trainer import PoseGuide
from trainers.audio2motion.results import Speech, features_for
from trainers.audio2motion.settings import DiffusionSettings

# [keyframes, channels] in the data's units, drawn from the given source if they are random.
Keyframes = Callable[[torch.Generator], Tensor | None]

log = logging.getLogger("anyrank")


class Guide:
    """A stored guide, with the codebook that it holds."""

    def __init__(
        self,
        model: StoredModel,
        settings: DiffusionSettings,
        body: StoredModel,
        device: torch.device,
    ) -> None:
        _require_takes_keyframes(settings, body)
        self.model, self.device = model, device
        if self.model.trainer != PoseGuide.name:
            raise Refusal(
                f"{model.path} is a run of {self.model.trainer}.",
                f"Name one of {PoseGuide.name}; it holds its codebook.",
            )
        self.settings = model.settings(GuideSettings)
        self.angles, self.body_angles = Angles.of(model.facts), Angles.of(body.facts)
        agree = {
            "channels": self.model.facts["channel_names"] == body.facts["channel_names"],
            "frame rate": self.model.facts["fps"] == body.facts["fps"],
            "data.keyframe_every": self.settings.data.keyframe_every
            == settings.data.keyframe_every,
        }
        if differing := [what for what, same in agree.items() if not same]:
            raise Refusal(
                f"The guide and the model differ in their {' and '.join(differing)}.",
                "Train both on the same motion.",
            )
        self.parts = PoseGuide.exported(self.settings, self.model, device)

    def keyframes(self, recording: Recording, frames: range) -> Keyframes:
        fps = self.model.facts["fps"]
        first = round(frames.start * self.settings.features.tokens_per_second / fps)
        features = features_for(recording, self.settings, self.model, self.device)[first:]

        def propose(source: torch.Generator) -> Tensor:
            poses = propose_keyframes(self.settings, self.parts, fps, features, len(frames), source)
            if self.angles == self.body_angles:
                return poses
            as_in_files = self.angles.wrapped(poses.cpu().numpy())
            return torch.from_numpy(self.body_angles.adopted(as_in_files))

        return propose


def requested_keyframes(
    request: SampleRequest, speech: Speech, settings: DiffusionSettings, model: StoredModel
) -> Keyframes:
    flags = request.own(MotionFlags)
    if flags.guide and flags.keyframes:
        raise Refusal("Both --guide and --keyframes would give the keyframes.", "Leave one out.")
    if flags.guide:
        guide = Guide(find_model(flags.guide.expanduser()), settings, model, request.device)
        return guide.keyframes(speech.recording, range(speech.frames))
    if not flags.keyframes and settings.model.keyframes:
        log.warning("Sampling without keyframes. --guide RUN or --keyframes FILE would give some.")
    path = flags.keyframes
    given = _keyframes_in(path, settings, model, speech.frames) if path else None
    return lambda _: given


def _keyframes_in(
    path: Path, settings: DiffusionSettings, body: StoredModel, frames: int
) -> Tensor:
    """From a file with a row for every frame, or for every keyframe."""
    _require_takes_keyframes(settings, body)
    names, every = body.facts["channel_names"], settings.data.keyframe_every
    count, fps = -(-frames // every), body.facts["fps"]
    try:
        motion = read_motion(path, settings.data)
        values = motion.values
        if motion.names and names != unnamed(len(names)):
            values = columns_named(names, values, motion.names)
        if values.shape[1] != len(names):
            raise ValueError(f"it has {values.shape[1]} channels")
        values, rate = Angles.of(body.facts).adopted(values), motion.fps
        is_sparse = abs(len(values) - count) <= 1
        if rate and motion.skeleton and settings.data.reader_version > 1 and not is_sparse:
            values, rate = resampled(values, rate, fps), fps
        if not is_sparse and abs(len(values) - frames) > 1 + settings.data.tolerance * fps:
            raise ValueError(f"it has {len(values)} rows")
        if rate and abs(rate * (every if is_sparse else 1) / fps - 1) > 0.01:
            raise ValueError(f"its times are at {rate:.5g} fps")
        values = values if is_sparse else values[::every]
    except (OSError, ValueError) as error:
        raise Refusal(
            f"Cannot take keyframes from {path}: {error}.",
            f"This audio needs {frames} frames at {fps:.5g} fps, "
            f"or {count} keyframes, of {len(names)} channels.",
        ) from None
    return torch.from_numpy(values[:count].astype(np.float32))


def _require_takes_keyframes(settings: DiffusionSettings, model: StoredModel) -> None:
    if not settings.model.keyframes:
        raise Refusal(
            f"{model.path} was trained without keyframes.",
            "Leave out the guide or keyframes, or train with --set model.keyframes=true.",
        )
