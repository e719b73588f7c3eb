"""Are an IC-GAN's samples nearer to the photo they follow than to another photo?

python -m benchmarks.likeness RUN PHOTOS
"""

import sys
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F

from common.distributed.world import World
from common.pictures.scores.extractors import load_extractor
from common.training.requests import SampleRequest
from launch.models import open_model

_BATCH = 32


def main(run: Path, photos: Path) -> None:
    opened: Any = open_model(run, "latest")
    trainer, settings, model = opened
    world = World()
    sampler = trainer.stored_sampler(settings, model, world.device, 1.0)
    subjects = sampler.subjects(SampleRequest(Path(), sys.maxsize, 0, world.device, like=(photos,)))
    inputs = (sampler.inputs(0, index, subject) for index, subject in enumerate(subjects))
    samples = torch.stack(list(sampler.generate(inputs)))
    extractor = load_extractor(settings.features.choice, world)
    features = torch.cat([torch.from_numpy(extractor(part)) for part in samples.split(_BATCH)])
    spaces = {
        "features": (F.normalize(features), torch.stack([s.features for s in subjects])),
        "pixels": (samples / 255, torch.stack([s.example for s in subjects]) / 255),
    }
    for name, (made, given) in spaces.items():
        distances = torch.cdist(made.flatten(1), given.flatten(1))
        own, others = distances.diag(), ~torch.eye(len(made), dtype=torch.bool)
        nearer = (own[:, None] < distances)[others].float().mean()
        print(
            f"{name}: {own.mean():.3f} to its photo, {distances[others].mean():.3f} to another; "
            f"nearer in {nearer:.1%} of pairs ({len(made)} photos)"
        )


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
