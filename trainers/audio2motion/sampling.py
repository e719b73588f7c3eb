"""Motion for audio of any length."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from anyrank import GENERATOR, Refusal
from common.settings.layers import suggestion
from common.text import some_of
from trainers.audio2motion.base import STATISTICS, Parts
from trainers.audio2motion.data.angles import Angles
from trainers.audio2motion.data.clips import Clip
from trainers.audio2motion.denoiser import Conditions, Denoiser, Shapes
from trainers.audio2motion.diffusion import ddim_step, kept_steps, signal_shares
from trainers.audio2motion.normalizer import Normalizer
from trainers.audio2motion.settings import DiffusionSettings


def window_starts(frames: int, shapes: Shapes, grid: int) -> list[int]:
    """Multiples of `grid`, about half a window apart, with the last as early as it can be."""
    last = max(0, math.ceil((frames - shapes.frames) / grid)) * grid
    return [*range(0, last, max(1, shapes.frames // 2 // grid) * grid), last]


def rows_from(rows: Tensor, start: int, count: int) -> Tensor:
    """With zeros beyond the end."""
    found = rows[start : start + count]
    return F.pad(found, (0, 0, 0, count - len(found)))


def style_number(settings: DiffusionSettings, facts: Mapping[str, Any]) -> int:
    """By default the last take's. An average of styles is one that nobody has."""
    name = settings.sampling.style
    if not settings.model.take_styles:
        if name is not None:
            raise Refusal("This model has no styles.", "Leave it out, or set model.take_styles.")
        return -1
    if name is None:
        return len(facts["takes"]) - 1
    if name == "average" and name not in facts["takes"]:
        return -1
    if name not in (takes := facts["takes"]):
        raise Refusal(
            f"The model was not trained on a take called '{name}'.{suggestion(name, takes)}",
            f"Choose average, or one of {some_of(takes, 10)}.",
        )
    return takes.index(name)


class Turn(NamedTuple):
    """Takes the earlier turns off a window's normalised angles, as is done for a training clip."""

    signs: Tensor | int = 1
    shifts: Tensor | int = 0

    def apply(self, motion: Tensor, signal_share: float = 1) -> Tensor:
        return self.signs * motion + math.sqrt(signal_share) * self.shifts

    def undo(self, motion: Tensor) -> Tensor:
        return self.signs * (motion - self.shifts)


class MotionSampler:
    """All windows are denoised together, and at each timestep their predictions are cross-faded.

    There is thus a single noisy motion, and no seam at which two samples could disagree.
    """

    def __init__(self, parts: Parts, settings: DiffusionSettings, facts: Mapping[str, Any]) -> None:
        self.denoiser: Denoiser = parts[GENERATOR]
        self.normalizer: Normalizer = parts[STATISTICS]
        self.shapes = self.denoiser.shapes
        self.settings = settings
        self.tokens_per_frame = settings.features.tokens_per_second / facts["fps"]
        self.style = style_number(settings, facts)
        self.angles = Angles.of(facts)

    def sample(
        self, features: Tensor, frames: int, keyframes: Tensor | None, source: torch.Generator
    ) -> Tensor:
        """[frames, channels]. All are in the data's units."""
        shapes, normalizer, device = self.shapes, self.normalizer, features.device
        starts = window_starts(frames, shapes, 1 if keyframes is None else shapes.keyframe_every)
        noise = torch.randn(starts[-1] + shapes.frames, shapes.channels, generator=source)
        noise *= self.settings.sampling.temperature
        poses = None if keyframes is None else normalizer.motion(keyframes.to(device))
        turns = self._turns(starts, keyframes)
        motion = self.denoise(noise.to(device), starts, normalizer.features(features), poses, turns)
        # Keyframes may lead a joint round and round, beyond the range of any one window.
        is_bounded = torch.ones_like(normalizer.mean, dtype=torch.bool)
        for turn in turns.values():
            is_bounded &= turn.shifts == 0
        return normalizer.restored(motion[:frames], is_bounded & self.settings.sampling.clamp)

    def like(self, clip: Clip, source: torch.Generator) -> Tensor:
        """For a clip's sound, and for its true keyframes if the model takes any."""
        keyframes = (
            clip.motion[:: self.shapes.keyframe_every] if self.settings.model.keyframes else None
        )
        return self.sample(clip.features, len(clip.motion), keyframes, source)

    @torch.no_grad()
    def denoise(
        self,
        x: Tensor,
        starts: list[int],
        features: Tensor,
        keyframes: Tensor | None,
        turns: Mapping[int, Turn] | None = None,
    ) -> Tensor:
        """All are normalised. `turns` has, by their starts, the windows that need one."""
        turn_at = {start: (turns or {}).get(start, Turn()) for start in starts}
        size, window = self.settings.micro_batch, self.shapes.frames
        groups = [starts[n : n + size] for n in range(0, len(starts), size)]
        conditions = [self._conditions(group, features, keyframes, turn_at) for group in groups]
        fade = (torch.linspace(0, math.pi, window + 2, device=x.device)[1:-1, None]).sin().square()
        steps, shares = (
            kept_steps(self.settings.sampling.respacing),
            signal_shares(self.settings.schedule),
        )
        for position in reversed(range(len(steps))):
            total, weight = torch.zeros_like(x), torch.zeros_like(x[:, :1])
            for group, given in zip(groups, conditions, strict=True):
                share = shares[steps[position]]
                windows = torch.stack([turn_at[n].apply(x[n : n + window], share) for n in group])
                for start, predicted in zip(
                    group, self._predict(windows, steps[position], given), strict=True
                ):
                    total[start : start + window] += fade * turn_at[start].undo(predicted)
                    weight[start : start + window] += fade
            next_share = shares[steps[position - 1]] if position else 1.0
            x = ddim_step(x, total / weight, shares[steps[position]], next_share)
        return x

    def _turns(self, starts: list[int], keyframes: Tensor | None) -> dict[int, Turn]:
        if keyframes is None or not self.angles.unwrapped:
            return {}
        mean, scale, turns = self.normalizer.mean, self.normalizer.scale, {}
        for start in starts:
            held = keyframes[start // self.shapes.keyframe_every :][: self.shapes.keyframes]
            signs, offsets = map(mean.new_tensor, self.angles.turn(held.cpu().numpy()))
            turns[start] = Turn(signs, ((signs - 1) * mean + offsets) / scale)
        return turns

    def _conditions(
        self, starts: list[int], features: Tensor, keyframes: Tensor | None, turns: dict[int, Turn]
    ) -> list[Conditions]:
        """With everything, and where guidance needs it also with nothing."""
        shapes, poses = self.shapes, keyframes
        if poses is None:
            poses = features.new_zeros(0, shapes.channels)
        audio = [
            rows_from(features, round(n * self.tokens_per_frame), shapes.tokens) for n in starts
        ]
        held = [rows_from(poses, n // shapes.keyframe_every, shapes.keyframes) for n in starts]
        # A missing keyframe is all zeros, and stays so.
        held = [
            turns[n].apply(rows).where(rows.any(1, keepdim=True), rows)
            for n, rows in zip(starts, held, strict=True)
        ]
        given = torch.stack(audio), torch.stack(held)
        keep = torch.ones(len(starts), dtype=torch.bool, device=features.device)
        masks = [(keep, keep & (keyframes is not None)), (~keep, ~keep)]
        guided = self.settings.sampling.guidance != 1
        style = torch.full_like(keep, self.style, dtype=torch.int64)
        return [self.denoiser.conditions(*given, *mask, style) for mask in masks[: 1 + guided]]

    def _predict(self, x: Tensor, timestep: int, conditions: list[Conditions]) -> Tensor:
        t = torch.full([len(x)], timestep, device=x.device)
        heard, *deaf = (self.denoiser(x, t, given) for given in conditions)
        return deaf[0].lerp(heard, self.settings.sampling.guidance) if deaf else heard
