"""The diffusion model's training step, and what is done with it afterwards."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyrank import (
    GENERATOR,
    Evaluation,
    MicroBatch,
    SampleRequest,
    Step,
    StoredModel,
    Tensors,
    World,
    follow,
    frozen_copy,
    untraced,
)
from trainers.audio2motion.base import STATISTICS, MotionTrainer, Parts
from trainers.audio2motion.data.clips import Clip, Clips
from trainers.audio2motion.denoiser import Denoiser
from trainers.audio2motion.diffusion import STEPS, masked_error, noised
from trainers.audio2motion.flags import MotionFlags
from trainers.audio2motion.keyframes import requested_keyframes
from trainers.audio2motion.optimizing import ScheduledAdamW
from trainers.audio2motion.results import Speech, features_for, source_for, write_motions
from trainers.audio2motion.sampling import MotionSampler, style_number
from trainers.audio2motion.scoring import score_samples
from trainers.audio2motion.settings import DiffusionSettings

_PREVIEW_RESPACING = "10"
_VALIDATION_TIMESTEPS = 4


class MotionDiffusion(MotionTrainer[DiffusionSettings]):
    """Train a diffusion model that makes face or body motion from speech."""

    name = "audio2motion"
    traceable = True
    schema = DiffusionSettings
    sample_flags = MotionFlags

    def __init__(self, settings: DiffusionSettings, data: Clips, device: torch.device) -> None:
        super().__init__(settings, data, device)
        style_number(settings, data.facts)  # Refuses now what would fail at the first preview.
        self.denoiser = Denoiser(settings.model, self.shapes(settings, data.facts)).to(device)
        self.denoiser_ema = frozen_copy(self.denoiser) if settings.ema.enabled else None
        self.optimizer = ScheduledAdamW(self.denoiser, settings.optimizer)

    def step(self, step: Step) -> None:
        self.optimizer.run(step, "denoise", self.loss)
        if self.denoiser_ema:
            decay = min(self.settings.ema.decay, (1 + step.index) / (10 + step.index))
            follow(self.denoiser_ema, self.denoiser, decay)

    def loss(self, micro: MicroBatch) -> dict[str, Tensor]:
        t = untraced(self._draw_timesteps, micro.size)
        return denoising_losses(self.settings, self.denoiser, self.statistics, micro.data, t)

    def _draw_timesteps(self, count: int) -> Tensor:
        return torch.randint(STEPS, [count]).to(self.device, non_blocking=True)

    def fit_weights(self, offered: Tensors) -> Tensors:
        return {"denoiser_ema": offered.get("denoiser", {})} | offered

    @classmethod
    def networks(cls, settings: DiffusionSettings, facts: Mapping[str, Any]) -> Parts:
        return {GENERATOR: Denoiser(settings.model, cls.shapes(settings, facts))}

    @classmethod
    def generator_part(cls, settings: DiffusionSettings) -> str:
        return "denoiser_ema" if settings.ema.enabled else "denoiser"

    @classmethod
    def held_out_loss(cls, settings: DiffusionSettings, parts: Parts, clips: Clip) -> Tensor:
        """Over evenly spread timesteps, since a few random ones would mostly measure the draw."""
        count, spacing = len(clips.motion), STEPS // _VALIDATION_TIMESTEPS
        denoiser, normalizer = parts[GENERATOR], parts[STATISTICS]
        offsets = torch.randint(spacing, [count])
        passes = (
            denoising_losses(settings, denoiser, normalizer, clips, offsets + first)
            for first in range(0, STEPS, spacing)
        )
        return (
            torch.stack([term for terms in passes for term in terms.values()]).sum()
            * spacing
            / STEPS
        )

    @classmethod
    def imitate(
        cls, settings: DiffusionSettings, parts: Parts, clip: Clip, facts: Mapping[str, Any]
    ) -> tuple[Tensor, Tensor]:
        sampling = settings.sampling.model_copy(update={"respacing": _PREVIEW_RESPACING})
        sampler = MotionSampler(parts, settings.model_copy(update={"sampling": sampling}), facts)
        return sampler.like(clip, source_for(settings.seed, 0)), clip.motion

    @classmethod
    def sample(
        cls, settings: DiffusionSettings, model: StoredModel, request: SampleRequest
    ) -> None:
        request.allow_only(*cls.sample_flags.model_fields)
        given = request.own(MotionFlags).model_dump(
            include={"guidance", "style"}, exclude_none=True
        )
        sampling = settings.sampling.model_copy(update=given)
        settings = settings.model_copy(update={"sampling": sampling})
        speech, device, fps = Speech.requested(request, model), request.device, model.facts["fps"]
        keyframes = requested_keyframes(request, speech, settings, model)
        features = features_for(speech.recording, settings, model, device)
        sampler = MotionSampler(cls.exported(settings, model, device), settings, model.facts)

        def make(source: torch.Generator) -> Tensor:
            return sampler.sample(features, speech.frames, keyframes(source), source)

        write_motions(request, speech, model.facts, fps, make)

    @classmethod
    def evaluate(cls, settings: DiffusionSettings, model: StoredModel, world: World) -> Evaluation:
        data, stretches = cls.held_out(settings, model, world)
        parts = cls.exported(settings, model, world.device)
        loss = cls.validate(settings, parts, data, stretches, world)
        scores, method = score_samples(settings, model, parts, data, stretches, world)
        return loss.model_copy(
            update={"scores": scores | loss.scores, "method": loss.method | method}
        )


def denoising_losses(
    settings: DiffusionSettings, denoiser: Any, normalizer: Any, clips: Clip, t: Tensor
) -> dict[str, Tensor]:
    clean, present = normalizer.motion(clips.motion), ~clips.motion[..., 0].isnan()
    keep_audio, keep_keyframes = (
        torch.rand(len(t), device=clean.device) >= (dropout if denoiser.training else 0)
        for dropout in (settings.model.audio_dropout, settings.model.keyframe_dropout)
    )
    features, keyframes = (
        normalizer.features(clips.features),
        clean[:, :: settings.data.keyframe_every],
    )
    if denoiser.training and settings.audio_jitter:
        features = features + settings.audio_jitter * _offsets_for(features)
    conditions = denoiser.conditions(features, keyframes, keep_audio, keep_keyframes, clips.style)
    x = noised(clean, torch.randn_like(clean), t, settings.schedule)
    residual = denoiser(x, t.to(x.device, non_blocking=True), conditions) - clean
    losses = {"position": masked_error(residual, present).mean()}
    if settings.velocity_weight:
        error = masked_error(residual.diff(dim=1), present[:, 1:] & present[:, :-1])
        losses["velocity"] = settings.velocity_weight * error.mean()
    return losses


def _offsets_for(features: Tensor) -> Tensor:
    """For each clip: a common level, plus a smooth curve across the features."""
    level, *curve = torch.randn(7, len(features), 1, device=features.device)
    return level[..., None] + F.interpolate(torch.stack(curve, 2), features.shape[2], mode="linear")
