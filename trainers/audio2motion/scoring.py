"""Generated motion against the true one, with the same result on any number of ranks."""

from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from anyrank import Refusal, StoredModel, World, find_model, in_chunks
from trainers.audio2motion.base import STATISTICS, Parts, on
from trainers.audio2motion.data.clips import Clips
from trainers.audio2motion.data.splits import Stretch
from trainers.audio2motion.keyframes import Guide, Keyframes
from trainers.audio2motion.metrics import motion_scores
from trainers.audio2motion.results import source_for
from trainers.audio2motion.sampling import MotionSampler
from trainers.audio2motion.settings import DiffusionSettings

_FEWEST_FRAMES = 3


def score_samples(
    settings: DiffusionSettings,
    model: StoredModel,
    parts: Parts,
    data: Clips,
    stretches: list[Stretch],
    world: World,
) -> tuple[dict[str, float], dict[str, Any]]:
    """The scores and their method. A take's samples are those that `anyrank sample` would give."""
    scores, repetitions = settings.scores, settings.scores.repetitions
    true = [data.clip(stretch, len(stretch.frames)).motion for stretch in stretches]
    if sum(int(motion.diff(dim=0)[:, 0].isfinite().sum()) for motion in true) < _FEWEST_FRAMES:
        raise Refusal("Too few frames are held out.", "Name a folder of takes with --data.")
    sampler, path = MotionSampler(parts, settings, model.facts), scores.guide
    guide = None
    if path:
        # In a live run, the ranks might each find a different checkpoint the latest.
        stored = world.on_main(lambda: find_model(Path(path)))
        guide = world.together(lambda: Guide(stored, settings, model, world.device))

    @lru_cache(maxsize=1)
    def proposed(stretch: Stretch) -> Keyframes:
        assert guide
        return guide.keyframes(data.survey.takes[stretch.take].recording, stretch.frames)

    def generate(chunk: range) -> Tensor:
        number, repetition = divmod(chunk.start, repetitions)
        stretch, source = stretches[number], source_for(scores.seed, repetition)
        clip = on(world.device, data.clip(stretch, len(stretch.frames)))
        if guide:
            return sampler.sample(
                clip.features, len(clip.motion), proposed(stretch)(source), source
            ).cpu()
        return sampler.like(clip, source).cpu()

    made = list(in_chunks(world, "sampling", len(stretches) * repetitions, 1, generate))
    generated = [torch.stack(made[n : n + repetitions]) for n in range(0, len(made), repetitions)]
    mean = parts[STATISTICS].mean.cpu()
    keyframes = "from a guide" if guide else "true" if settings.model.keyframes else "none"
    method = {"repetitions": repetitions, "keyframes": keyframes, **settings.sampling.model_dump()}
    return world.on_main(lambda: motion_scores(generated, true, mean, settings.data.window)), method
