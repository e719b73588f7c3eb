"""The trainers that come with anyrank. Each runs as `python -m trainers.NAME`."""

import os
import pkgutil
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from anyrank.names import exit_if_hidden

if TYPE_CHECKING:
    import torch

    from common.runs.stored import StoredModel
    from common.training.trainer import AnyTrainer

TRAINERS = {
    "biggan": "trainers.biggan.trainer:BigGAN",
    "icgan": "trainers.icgan.trainer:ICGAN",
    "stylegan2": "trainers.stylegan2.trainer:StyleGAN2",
    "insgen": "trainers.insgen.trainer:InsGen",
    "diffusion_gan": "trainers.diffusion_gan.trainer:DiffusionGAN",
    "diffusion_insgen": "trainers.diffusion_insgen.trainer:DiffusionInsGen",
    "stylenerf": "trainers.stylenerf.trainer:StyleNeRF",
    "audio2motion": "trainers.audio2motion.trainer:MotionDiffusion",
    "audio2motion.vq": "trainers.audio2motion.vq.trainer:PoseCodebook",
    "audio2motion.guide": "trainers.audio2motion.guide.trainer:PoseGuide",
}


def train(name: str) -> NoReturn:
    exit_if_hidden("common")
    from common.training.command import main

    main(TRAINERS[name])


def trainer_of(model: "StoredModel") -> "type[AnyTrainer]":
    """A stored model never chooses which code is imported."""
    from common.errors import Refusal

    if model.trainer not in TRAINERS:
        raise Refusal(
            f"{model.path} was trained by '{model.trainer}', which this release does not have.",
            "If it is your own, name its module with --trainer. Otherwise upgrade anyrank.",
        )
    return pkgutil.resolve_name(TRAINERS[model.trainer])


def load_generator(
    path: str | os.PathLike[str],
    device: "str | torch.device" = "cpu",
    trainer: "type[AnyTrainer] | None" = None,
) -> "torch.nn.Module":
    """The averaged generator of an export, a run or a checkpoint, frozen and in eval mode.

    `trainer` is the class that trained it, where that is your own.
    """
    import torch

    from common.runs.stored import GENERATOR, find_model
    from common.settings.layers import parse

    model = find_model(Path(path).expanduser())
    trainer = trainer or trainer_of(model)
    settings = parse(trainer.schema, model.config, str(model.path))
    with torch.random.fork_rng([]):
        return trainer.exported(settings, model, torch.device(device))[GENERATOR]
