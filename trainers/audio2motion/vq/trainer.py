"""The codebook's trainer."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from anyrank import GENERATOR, Refusal, SampleRequest, Step, StoredModel
from trainers.audio2motion.base import STATISTICS, MotionTrainer, Parts
from trainers.audio2motion.data.clips import Clip, Clips
from trainers.audio2motion.optimizing import ScheduledAdamW
from trainers.audio2motion.vq.network import PoseVQ, train_codebook
from trainers.audio2motion.vq.settings import CodebookSettings


class PoseCodebook(MotionTrainer[CodebookSettings]):
    """Train a residual codebook of keyframe poses, for the guide to speak in."""

    name = "audio2motion.vq"
    traceable = True
    schema = CodebookSettings
    learns_keyframes = True

    def __init__(self, settings: CodebookSettings, data: Clips, device: torch.device) -> None:
        super().__init__(settings, data, device)
        self.vq = self.networks(settings, data.facts)[GENERATOR].to(device)
        self.optimizer = ScheduledAdamW(self.vq, settings.optimizer)

    def step(self, step: Step) -> None:
        train_codebook(step, self.vq, self.optimizer, self.keyframes_of)

    @classmethod
    def networks(cls, settings: CodebookSettings, facts: Mapping[str, Any]) -> Parts:
        return {GENERATOR: PoseVQ(settings.vq, len(facts["channel_names"]))}

    @classmethod
    def generator_part(cls, settings: CodebookSettings) -> str:
        return "vq"

    @classmethod
    def held_out_loss(cls, settings: CodebookSettings, parts: Parts, clips: Clip) -> Tensor:
        keyframes = parts[STATISTICS].keyframes(clips.motion, settings.data.keyframe_every)
        return parts[GENERATOR].losses(*keyframes)[0]["reconstruction"]

    @classmethod
    def imitate(
        cls, settings: CodebookSettings, parts: Parts, clip: Clip, facts: Mapping[str, Any]
    ) -> tuple[Tensor, Tensor]:
        vq, normalizer = parts[GENERATOR], parts[STATISTICS]
        true = clip.motion[:: settings.data.keyframe_every]
        return normalizer.restored(vq.decode(vq.encode(normalizer.motion(true)[None]))[0]), true

    @classmethod
    def sample(cls, settings: CodebookSettings, model: StoredModel, request: SampleRequest) -> None:
        raise Refusal(
            "A codebook makes no motion by itself; its previews show how well it reconstructs.",
            "Train audio2motion.guide with --set codebook.run=THIS_RUN, and sample that.",
        )
