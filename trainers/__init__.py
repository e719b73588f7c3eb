"""The trainers that come with anyrank. Each runs as `python -m trainers.NAME`."""

import os
import pkgutil
from typing import TYPE_CHECKING, Any, NoReturn

from anyrank.names import exit_if_hidden

if TYPE_CHECKING:
    import torch

    from anyrank import StoredModel, Trainer

TRAINERS = {
    "biggan": "trainers.biggan.trainer:BigGAN",
    "icgan": "trainers.icgan.trainer:ICGAN",
    "stylegan2": "trainers.stylegan2.trainer:StyleGAN2",
    "insgen": "trainers.insgen.trainer:InsGen",
    "diffusion_gan": "trainers.diffusion_gan.trainer:DiffusionGAN",
    "diffusion_insgen": "trainers.diffusion_insgen.trainer:DiffusionInsGen",
    "icgan_stylegan2": "trainers.icgan_stylegan2.trainer:ICGANStyleGAN2",
    "projected_gan": "trainers.projected_gan.trainer:ProjectedGAN",
    "diffusion_projected_gan": "trainers.diffusion_projected_gan.trainer:DiffusionProjectedGAN",
    "stylenerf": "trainers.stylenerf.trainer:StyleNeRF",
    "audio2motion": "trainers.audio2motion.trainer:MotionDiffusion",
    "audio2motion.vq": "trainers.audio2motion.vq.trainer:PoseCodebook",
    "audio2motion.guide": "trainers.audio2motion.guide.trainer:PoseGuide",
}


def train(name: str) -> NoReturn:
    exit_if_hidden("common")
    from anyrank import main

    main(TRAINERS[name])


def trainer_of(model: "StoredModel") -> "type[Trainer[Any, Any]]":
    """A stored model never chooses which code is imported."""
    from anyrank import Refusal

    if model.is_of_script:
        raise Refusal(
            f"{model.path} was trained by the script {model.trainer}, which alone knows its model.",
            'In Python, use anyrank.find_model(RUN, "best").load(PART, model).',
        )
    if model.trainer not in TRAINERS:
        raise Refusal(
            f"{model.path} was trained by '{model.trainer}', which this release does not have.",
            "If it is your own, name its module with --trainer. Otherwise upgrade anyrank.",
        )
    return pkgutil.resolve_name(TRAINERS[model.trainer])


def load_generator(
    path: str | os.PathLike[str],
    device: "str | torch.device" = "cpu",
    trainer: "type[Trainer[Any, Any]] | None" = None,
) -> "torch.nn.Module":
    """The averaged generator of an export, a run or a checkpoint, frozen and in eval mode.

    `trainer` is the class that trained it, where that is your own.
    """
    import torch

    from anyrank import GENERATOR, find_model

    model = find_model(path)
    trainer = trainer or trainer_of(model)
    settings = model.settings(trainer.schema)
    with torch.random.fork_rng([]):
        return trainer.exported(settings, model, torch.device(device))[GENERATOR]
