"""Pictures like a stored instance, or like the user's own."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F

from anyrank import GENERATOR, PartReader
from anyrank.pictures import Inputs, Subject
from trainers.biggan.layers import Shapes
from trainers.biggan.sampling import BigGANSampler, class_names
from trainers.icgan.examples import FollowsInstances
from trainers.icgan.settings import ICGANSettings


class ICGANSampler(FollowsInstances, BigGANSampler):
    def __init__(
        self,
        settings: ICGANSettings,
        shapes: Shapes,
        facts: Mapping[str, Any],
        read: PartReader,
        device: torch.device,
        truncation: float,
    ) -> None:
        self.open_bank(settings, facts, read)
        if not self.bank:
            settings = settings.model_copy(update={"standing_batches": 0})
        names = class_names(settings, facts)
        super().__init__(settings, shapes, names, read(GENERATOR), device, truncation)
        self.method["instances"] = settings.instances.model_dump(include={"keep", "selection"})

    def conditions(self, subject: Subject, source: torch.Generator) -> Inputs:
        subject, features = self.completed(subject, source)
        return *super().conditions(subject, source), features

    def blend(self, first: Inputs, second: Inputs, share: float) -> Inputs:
        *others, features = super().blend(first, second, share)
        return *others, F.normalize(features, dim=0)
