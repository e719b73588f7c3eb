"""`anyrank sample` for motion: what is heard, and the files that are written."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from anyrank import Refusal, SampleRequest, StoredModel, seed_for, write_atomically
from common.data.cache.rows import save_array
from common.pacing import Pace
from trainers.audio2motion.base import require_same_hearing
from trainers.audio2motion.curves import draw_curves
from trainers.audio2motion.data.angles import Angles
from trainers.audio2motion.data.audio import Recording, SoundFile
from trainers.audio2motion.data.features import FeatureExtractor
from trainers.audio2motion.data.skeletons import format_bvh
from trainers.audio2motion.data.synthetic import survey_synthetic
from trainers.audio2motion.data.tables import format_motion
from trainers.audio2motion.flags import SpeechFlags
from trainers.audio2motion.video import write_video


@dataclass(frozen=True)
class Speech:
    name: str
    recording: Recording
    frames: int

    @classmethod
    def requested(cls, request: SampleRequest, model: StoredModel) -> "Speech":
        recording: Recording
        if audio := request.own(SpeechFlags).audio:
            name, recording = audio.stem, SoundFile(audio)
        elif model.facts["bundled"]:
            take = survey_synthetic("face")[0].takes[-1]
            name, recording = take.name, take.recording
        else:
            raise Refusal("This model makes motion from sound.", "Add --audio speech.wav.")
        if not (frames := math.floor(round(recording.seconds * model.facts["fps"], 6))):
            raise Refusal(f"{audio} is shorter than one frame.", "Check the file.")
        return cls(name, recording, frames)


def features_for(
    recording: Recording, settings: Any, model: StoredModel, device: torch.device
) -> Tensor:
    """As that model heard its training data."""
    extractor = FeatureExtractor(settings.features, device)
    tokens = extractor.of(recording)
    found = {"feature_width": tokens.shape[1], "features": extractor.identity}
    require_same_hearing(settings, model, found)
    return torch.from_numpy(tokens).to(device)


def write_motions(
    request: SampleRequest,
    speech: Speech,
    facts: Mapping[str, Any],
    fps: float,
    make: Callable[[torch.Generator], Tensor],
) -> None:
    """Each as .npy, as CSV and as a picture, and with a skeleton as BVH."""
    names, skeleton = facts["channel_names"], facts.get("skeleton")
    request.out.mkdir(parents=True, exist_ok=True)
    pace = Pace("Sampling", request.count)
    for index in range(request.count):
        pace.reached(index)
        motion = make(source_for(request.seed, index)).cpu().numpy()
        stem = f"{speech.name}-seed{request.seed}-{index:03d}"
        save_array(motion, request.out / f"{stem}.npy")
        write_atomically(request.out / f"{stem}.csv", format_motion(motion, names, fps).encode())
        if skeleton:
            text = format_bvh(Angles.of(facts).wrapped(motion), skeleton, fps)
            write_atomically(request.out / f"{stem}.bvh", text)
        if request.own(SpeechFlags).video:
            write_video(request.out / f"{stem}.mp4", speech.recording, motion, names, fps, skeleton)
        seconds = (0, len(motion) / fps)
        draw_curves(request.out / f"{stem}.png", speech.recording, seconds, names, motion)


def source_for(seed: int, index: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed_for(seed, "motion", index))
