"""StyleGAN2's pictures, like a stored instance or like the user's own."""

import torch
from torch import Tensor

from anyrank import seed_for
from anyrank.pictures import Subject
from trainers.icgan.examples import FollowsInstances
from trainers.stylegan2.sampling import StyleSampler


class InstanceStyleSampler(FollowsInstances, StyleSampler):
    def condition(self, seed: int, index: int, subject: Subject) -> Tensor:
        source = torch.Generator().manual_seed(seed_for(seed + index, "instance"))
        subject, features = self.completed(subject, source)
        return torch.cat([super().condition(seed, index, subject), features])
