"""Perceptual path length: how much a picture changes for a tiny step in its latent."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from anyrank import Evaluation, World, in_chunks, seed_for, seeded
from common.pictures.scores.perceptual import PerceptualDistance
from trainers.stylegan2.sampling import StyleSampler
from trainers.stylegan2.settings import StyleSettings

_STEP = 1e-4


def perceptual_path_length(
    settings: StyleSettings, sampler: StyleSampler, world: World
) -> Evaluation:
    """Call this on every rank. It is named as the original names it, and for the network."""
    own, seed, subjects = settings.ppl, settings.scores.seed, sampler.classes()
    world.on_main(settings.perceptual.find_weights)
    distance = world.together(lambda: PerceptualDistance(settings.perceptual, sampler.device))
    known = sampler.facts.get("class_sizes") if sampler.class_names else None
    sizes = np.array(known or [1] * len(subjects))
    labels = np.random.default_rng(seed).choice(len(subjects), own.count, p=sizes / sizes.sum())

    def lengths_of(chunk: range) -> np.ndarray:
        first, second = (
            sampler.stacked([sampler.inputs(seed, 2 * n + end, subjects[labels[n]]) for n in chunk])
            for end in (0, 1)
        )
        source = torch.Generator().manual_seed(seed_for(seed, "path length", chunk.start))
        t = torch.rand(len(chunk), 1, generator=source).to(sampler.device) * (own.points == "full")
        z, conditions, G = (first[0][:, 0], second[0][:, 0]), first[1][:, 0], sampler.generator
        rows = []
        for share in (t, t + _STEP):
            if own.space == "w":
                ws = G.styles(z[0], conditions).lerp(G.styles(z[1], conditions), share[..., None])
            else:
                ws = G.styles(slerp(*z, share), conditions)
            with seeded(sampler.device, seed, "path noise", chunk.start):
                images = sampler.from_styles(ws, "random", *first[3:])
            rows.append(distance.embed(_middle(images) if own.crop else images))
        return ((rows[0] - rows[1]).square().sum(1) / _STEP**2).cpu().numpy()

    with torch.no_grad():
        lengths = np.concatenate(
            [*in_chunks(world, "path length", own.count, sampler.batch, lengths_of)]
        )
    name = f"ppl{'' if own.crop else 2}_{own.space}{own.points}_{distance.name}"
    method = {"ppl": own.model_dump() | distance.method}
    return Evaluation(scores={name: mean_without_extremes(lengths)}, method=method)


def slerp(first: Tensor, second: Tensor, share: Tensor) -> Tensor:
    first, second = F.normalize(first), F.normalize(second)
    cosine = (first * second).sum(1, keepdim=True)
    angle = share * cosine.clamp(-1, 1).acos()
    return first * angle.cos() + F.normalize(second - cosine * first) * angle.sin()


def mean_without_extremes(values: np.ndarray) -> float:
    low, high = np.percentile(values, 1, method="lower"), np.percentile(values, 99, method="higher")
    return float(values[(low <= values) & (values <= high)].mean(dtype=np.float64))


def _middle(images: Tensor) -> Tensor:
    height, width = images.shape[2:]
    return images[:, :, 3 * height // 8 : 7 * height // 8, width // 4 : 3 * width // 4]
