"""The VQ-VAE on keyframes, under the original's key names, and its training step."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anyrank import MicroBatch, Step, report
from trainers.audio2motion.optimizing import ScheduledAdamW
from trainers.audio2motion.vq.quantizer import Quantizer, perplexity
from trainers.audio2motion.vq.settings import QuantizerSettings

# The dilations of the convolutions that look back; 0 stands for one that does not.
_ENCODER, _DECODER = (0, 1, 2, 3, 1), (1, 2, 3, 1, 0)


class CausalStack(nn.Sequential):
    """For [N, keyframes, channels]."""

    def __init__(self, widths: Sequence[int], dilations: Sequence[int]) -> None:
        layers: list[nn.Module] = []
        for inputs, outputs, reach in zip(widths, widths[1:], dilations, strict=False):
            layers += [
                nn.Conv1d(inputs, outputs, 2 if reach else 1, dilation=reach or 1),
                nn.LeakyReLU(0.2),
            ]
        super().__init__(*layers[:-1])
        self.reach = sum(dilations)

    def forward(self, input: Tensor) -> Tensor:
        return reduce(lambda x, layer: layer(x), self, F.pad(input.mT, (self.reach, 0))).mT


class PoseVQ(nn.Module):
    """Poses are [N, keyframes, channels], and normalised. Codes are [N, keyframes, stages]."""

    def __init__(self, settings: QuantizerSettings, channels: int) -> None:
        super().__init__()
        self.settings = settings
        inner = [settings.width] * 5
        self.encoder = nn.ModuleDict({"enc": CausalStack([channels, *inner], _ENCODER)})
        self.decoder = nn.ModuleDict({"dec": CausalStack([*inner, channels], _DECODER)})
        self.quantizer = Quantizer(settings)

    def latents(self, poses: Tensor) -> Tensor:
        return self.encoder["enc"](poses)

    def encode(self, poses: Tensor) -> Tensor:
        return self.quantizer(self.latents(poses))[1]

    def decode(self, codes: Tensor) -> Tensor:
        return self.decoder["dec"](self.quantizer.vectors(codes))

    def losses(self, poses: Tensor, present: Tensor) -> tuple[dict[str, Tensor], Tensor]:
        """Over the keyframes that are present; and the codes."""
        quantized, codes, commitment = self.quantizer(self.latents(poses), learn_from=present)
        error = self.decoder["dec"](quantized) - poses
        terms = {
            "reconstruction": mean_over(present, _huber(error)),
            "commitment": self.settings.commitment * mean_over(present, commitment),
        }
        if weight := self.settings.velocity_weight:
            pairs = present[:, 1:] & present[:, :-1]
            terms["velocity"] = weight * mean_over(pairs, _huber(error.diff(dim=1)))
        return terms, codes


def train_codebook(
    step: Step,
    vq: PoseVQ,
    optimizer: ScheduledAdamW,
    poses_of: Callable[[Any], tuple[Tensor, Tensor]],
) -> None:
    """`poses_of` gives a micro-batch's poses, and which of them are present."""

    def offer(micro: MicroBatch) -> None:
        poses, present = poses_of(micro.data)
        report(vq.quantizer.initialize, vq.latents(poses)[present].float())

    def loss(micro: MicroBatch) -> dict[str, Tensor]:
        terms, codes = vq.losses(*poses_of(micro.data))
        micro.log("vq/perplexity", perplexity(codes[..., -1], vq.settings.codes))
        return terms

    if not vq.quantizer.has_codes:
        step.gather("kmeans", offer)
    optimizer.run(step, "vq", loss)


def mean_over(counted: Tensor, values: Tensor) -> Tensor:
    return torch.where(counted, values, 0).sum() / counted.sum().clamp(min=1)


def _huber(error: Tensor) -> Tensor:
    return F.smooth_l1_loss(error, torch.zeros_like(error), reduction="none").mean(-1)
