"""Scoring pictures against a reference, with the same result on any number of ranks."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.data.order import sample_indices
from common.distributed.chunks import in_chunks
from common.distributed.world import World
from common.errors import Refusal
from common.nn.kernels import without_tf32
from common.pictures.data.dataset import Pictures, open_pictures
from common.pictures.data.settings import PictureSettings
from common.pictures.sampling.sampler import Sampler
from common.pictures.scores.extractors import ExtractorChoice, load_extractor
from common.pictures.scores.measures import Measures
from common.pictures.scores.reference import (
    MomentsFile,
    PictureReference,
    Reference,
    evenly_chosen,
    holds_moments,
)
from common.pictures.scores.settings import PictureScoreSettings
from common.runs.scores import Evaluation

_SHOTS = {"many": (100, np.inf), "medium": (21, 99), "few": (1, 20)}


def choice_of(settings: PictureScoreSettings) -> ExtractorChoice:
    return ExtractorChoice(settings.extractor, settings.weights, settings.size, "scores")


class PictureScorer:
    """Built and used on every rank. `facts` are those of the model's training data."""

    def __init__(
        self,
        settings: PictureScoreSettings,
        data: PictureSettings,
        facts: Mapping[str, Any],
        training: Callable[[], Pictures],
        world: World,
    ) -> None:
        self.settings = settings
        self.facts = facts
        self.world = world
        self.extractor = load_extractor(choice_of(settings), world)
        self.reference = self._open_reference(data, training)
        self.real = self.reference if isinstance(self.reference, PictureReference) else None
        self.measures = Measures(settings, self.extractor, self.reference)
        self.groups = self._group_classes() if settings.by_shots else {}

    def require_suits(self, sampler: Sampler) -> None:
        """Refuses now what would otherwise fail only after the reference has been extracted."""
        sampler.inputs(0, 0, sampler.classes()[0])
        if self.groups and not sampler.class_names:
            raise Refusal("This model has no classes.", "Turn off scores.by_shots.")

    def score_model(self, sampler: Sampler) -> Evaluation:
        subjects, seed = sampler.classes(), self.settings.seed
        labels, how = self._labels_to_generate(len(subjects))

        def generate(chunk: range) -> Tensor:
            inputs = (sampler.inputs(seed, index, subjects[labels[index]]) for index in chunk)
            return torch.stack(list(sampler.generate(inputs)))

        return self._score(generate, labels, {**sampler.method, "seed": seed, "classes": how})

    def score_pictures(self, pictures: Pictures) -> Evaluation:
        if len(pictures) < 2:
            raise Refusal(f"{pictures.origin} holds a single picture.", "Scores need at least two.")
        chosen = evenly_chosen(len(pictures), self.settings.count)
        return self._score(
            lambda chunk: torch.from_numpy(pictures.take(chosen[chunk.start : chunk.stop])),
            pictures.labels[chosen],
            {"fingerprint": pictures.inventory.fingerprint, **pictures.settings.appearance},
        )

    def _open_reference(self, data: PictureSettings, training: Callable[[], Pictures]) -> Reference:
        settings, path = self.settings, self.settings.reference
        if path and self.world.on_main(lambda: holds_moments(Path(path))):
            return self.world.together(
                lambda: MomentsFile(Path(path), self.extractor, settings.by_shots)
            )
        # A label file of the training data says nothing about other pictures.
        labels = data.labels if data.labels in ("folders", "none") else "auto"
        own = {"path": path, "labels": labels, "channels": self.facts.get("channels", "auto")}
        pictures = open_pictures(data.model_copy(update=own), self.world) if path else training()
        return PictureReference(pictures, self.extractor, settings, self.world)

    def _shares_classes(self) -> bool:
        """Whether the reference numbers its classes as the model does."""
        theirs = self.real.pictures.class_names if self.real else []
        ours = self.facts.get("classes")
        return theirs == ours if ours else 0 < len(theirs) == self.facts.get("class_count")

    def _group_classes(self) -> dict[str, np.ndarray]:
        if not self.facts.get("classes") or (self.real and not self._shares_classes()):
            raise Refusal(
                "scores.by_shots needs a reference with the classes of the training data.",
                "Check scores.reference; for an imported model, import it with --data.",
            )
        sizes = np.array(self.facts["class_sizes"])
        return {
            g: np.flatnonzero((low <= sizes) & (sizes <= high)) for g, (low, high) in _SHOTS.items()
        }

    def _labels_to_generate(self, classes: int) -> tuple[np.ndarray, str]:
        count = self.settings.count
        if classes > 1 and self.real and self._shares_classes():
            order = sample_indices(0, len(self.real.labels), range(count))
            return self.real.labels[order], "as in the reference"
        return np.arange(count) % classes, "evenly" if classes > 1 else "none"

    @without_tf32()  # As published scores are computed.
    def _score(
        self, pictures: Callable[[range], Tensor], labels: np.ndarray, source: dict[str, Any]
    ) -> Evaluation:
        world, measures, count = self.world, self.measures, len(labels)
        groups = [(None, None), *self.groups.items()] if "fd" in measures.chosen else []
        moments = [self.reference.moments(group, classes) for group, classes in groups]
        real = self.real.features() if self.real and {"kd", "pr"} & {*measures.chosen} else None
        chunks = in_chunks(
            world, "scoring", count, self.settings.batch, lambda c: self.extractor(pictures(c))
        )
        rows = [chunk for chunk in chunks if world.is_main]

        def conclude() -> Evaluation:
            fake = torch.from_numpy(np.concatenate(rows)).to(world.device)
            scores: dict[str, float] = {}
            for (group, classes), of_real in zip(groups, moments, strict=True):
                members = (
                    fake if classes is None else fake[np.flatnonzero(np.isin(labels, classes))]
                )
                scores |= measures.distance(members, of_real, group)
            return measures.evaluation(scores | measures.others(fake, real), count, source)

        return world.on_main(conclude)


def score_picture_set(
    settings: PictureScoreSettings, data: PictureSettings, world: World
) -> Evaluation:
    """The pictures at `data.path` against `settings.reference`. Call this on every rank."""
    world.on_main(choice_of(settings).find_weights)
    pictures = open_pictures(data, world)
    facts = pictures.facts | {"channels": data.channels}
    return PictureScorer(settings, data, facts, lambda: pictures, world).score_pictures(pictures)
