"""For any backbone's sampler: a stored instance, or the user's own example, as the condition."""

import dataclasses
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anyrank import MissingPart, PartReader, Refusal, SampleRequest, World
from anyrank.pictures import Inputs, Sampler, Subject
from common.pictures.data.decoding import Unreadable, decode
from common.pictures.data.sources.opening import open_source
from common.pictures.data.sources.stacks import ARRAY_NAME
from common.pictures.sampling.sampler import folder_name
from common.pictures.scores.extractors import Extractor, load_extractor
from common.text import printable
from trainers.icgan.bank import Bank
from trainers.icgan.files import example_features
from trainers.icgan.settings import InstanceRunSettings

BANK = "instances"


class FollowsInstances(Sampler):
    """An imported model has no bank, and can only follow examples."""

    def open_bank(
        self, settings: InstanceRunSettings, facts: Mapping[str, Any], read: PartReader
    ) -> None:
        self.settings = settings
        self.facts = facts
        self.bank = None
        with suppress(MissingPart):
            self.bank = Bank(tensors) if (tensors := read(BANK)) else None

    def parts(self) -> dict[str, nn.Module]:
        return super().parts() | ({BANK: self.bank} if self.bank else {})

    def completed(self, subject: Subject, source: torch.Generator) -> tuple[Subject, Tensor]:
        """With the class that goes with its features, or features that go with its class."""
        if subject.features is None:
            return subject, self._require_bank("--like").features_for(subject.label, source)
        if subject.label is None and self.class_names:
            label = self._require_bank("--class").label_for(subject.features, source)
            return Subject(label), subject.features
        return subject, subject.features

    def examples(self, count: int) -> list[Inputs]:
        """Any features will do to check an export."""
        source, classes = torch.Generator().manual_seed(0), self.classes()
        rows = F.normalize(torch.randn(count, self.facts["feature_size"], generator=source))
        subjects = (
            Subject(classes[n % len(classes)].label, features=f) for n, f in enumerate(rows)
        )
        return [self.inputs(0, n, subject) for n, subject in enumerate(subjects)]

    def subjects(self, request: SampleRequest) -> list[Subject]:
        if not request.like:
            return super().subjects(request)
        classes = self.classes(request.classes) if request.classes else [Subject()]
        examples = [example for path in request.like for example in self._examples(path)]
        if len(examples) * len(classes) > request.count:
            needed = len(examples) * len(classes)
            raise Refusal(
                f"--count {request.count} leaves some examples out.", f"Use {needed} or more."
            )
        return [
            dataclasses.replace(
                example,
                label=of_class.label,
                folder=f"like-{folder_name(number, example.folder)}/{of_class.folder}",
            )
            for number, example in enumerate(examples)
            for of_class in classes
        ]

    def _examples(self, path: Path) -> Iterator[Subject]:
        if ARRAY_NAME.fullmatch(path.name):
            for row in torch.from_numpy(example_features(path)):
                yield Subject(folder=path.stem, features=self._checked(row, path))
            return
        try:
            if path.is_dir():
                source = open_source(path, self.settings.data)
                for index in range(len(source)):
                    yield self._like(source.read(index), path / source.name(index))
            else:
                yield self._like(path.read_bytes(), path)
        except (OSError, Unreadable) as error:
            raise Refusal(f"Cannot read {path}: {error}.", "Give --like pictures.") from None

    def _like(self, stored: Any, path: Path) -> Subject:
        """The example is seen as a training picture was: at the model's resolution."""
        try:
            pixels = torch.tensor(decode(stored, self.settings.data, self.facts["channels"]).pixels)
        except Unreadable as error:
            raise Refusal(f"Cannot read {path}: {error}.", "Give --like pictures.") from None
        features = self._checked(torch.from_numpy(self._extractor(pixels[None])[0]), path)
        return Subject(folder=printable(path.stem), features=features, example=pixels)

    def _checked(self, features: Tensor, path: Path) -> Tensor:
        if len(features) != (size := self.facts["feature_size"]):
            raise Refusal(
                f"{path} has {len(features)} features, but the model takes {size}.",
                "Compute them with the extractor that the model was trained with.",
            )
        return F.normalize(features, dim=0)

    @cached_property
    def _extractor(self) -> Extractor:
        if self.settings.features.extractor == "file":
            raise Refusal(
                "This model was trained on features from a file, which anyrank cannot compute.",
                "Give --like an .npy file of your pictures' features, from the same extractor.",
            )
        extractor = load_extractor(self.settings.features.choice, World(device=self.device))
        if extractor.method != self.facts["feature_source"]:
            raise Refusal(
                "The extractor's weights are not those that the model was trained with.",
                "Name those with --set features.weights=FOLDER.",
            )
        return extractor

    def _require_bank(self, flag: str) -> Bank:
        if not self.bank:
            raise Refusal(
                "This imported IC-GAN holds no instances.",
                f"Import it with --data and --set features.path=FILE, or sample with {flag}.",
            )
        return self.bank
