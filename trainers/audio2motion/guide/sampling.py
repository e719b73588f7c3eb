"""Keyframes for audio of any length."""

import torch
from torch import Tensor

from anyrank import GENERATOR
from trainers.audio2motion.base import STATISTICS, Parts
from trainers.audio2motion.guide.settings import GuideSettings
from trainers.audio2motion.sampling import rows_from, window_starts


@torch.no_grad()
def propose_keyframes(
    settings: GuideSettings,
    parts: Parts,
    fps: float,
    features: Tensor,
    frames: int,
    source: torch.Generator,
) -> Tensor:
    """[keyframes, channels], in the data's units. Each window goes on from the one before it."""
    guide, normalizer, stages = parts[GENERATOR], parts[STATISTICS], settings.vq.stages
    shapes, device, features = guide.shapes, features.device, normalizer.features(features)
    every, keep = shapes.keyframe_every, torch.ones(1, dtype=torch.bool, device=device)
    count, tokens = -(-frames // every), list[int]()
    for start in window_starts(frames, shapes, every):
        first = start // every
        audio = rows_from(
            features, round(start * settings.features.tokens_per_second / fps), shapes.tokens
        )
        heard = guide.listen(audio[None], keep)
        while len(tokens) < min(first + shapes.keyframes, count) * stages:
            earlier = torch.tensor([tokens[first * stages :]], dtype=torch.int64, device=device)
            tokens.append(from_nucleus(guide(earlier, heard)[0, -1].cpu(), settings.top_p, source))
    codes = torch.tensor(tokens, device=device).view(1, count, stages)
    return normalizer.restored(parts["vq"].decode(codes)[0])


def from_nucleus(logits: Tensor, top_p: float, source: torch.Generator) -> int:
    chances, codes = logits.softmax(0).sort(descending=True, stable=True)
    is_needed = chances.cumsum(0) - chances < top_p
    return int(codes[(chances * is_needed).multinomial(1, generator=source)])
