"""Scoring pictures against a reference, with the same result on any number of ranks."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from common.data import cache
from common.data.order import sample_indices
from common.data.picture_settings import PictureSettings
from common.data.pictures import Pictures, open_pictures
from common.distributed.chunks import in_chunks
from common.distributed.world import World
from common.errors import Refusal
from common.metrics import statistics
from common.metrics.extractors import ExtractorChoice, load_extractor
from common.metrics.reference import (
    MomentsFile,
    PictureReference,
    Reference,
    evenly_chosen,
    holds_moments,
)
from common.metrics.settings import PictureScoreSettings
from common.metrics.statistics import Moments
from common.metrics.weights import OFFICIAL_FILES, official_digest
from common.runs.scores import Evaluation, Goal
from common.sampling.sampler import Sampler

_SHOTS = {"many": (100, np.inf), "medium": (21, 99), "few": (1, 20)}
_PUBLISHED_COUNT = 50000
_FEW_SAMPLES = 10000
_BLOCK = 4096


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
        self.measures = self._choose_measures()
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

    def name_of(self, measure: str) -> str:
        """Only the Inception that published figures use gives `fid` and `kid`."""
        extractor = self.extractor.method["extractor"]
        if extractor == "inception":
            return {"fd": "fid", "kd": "kid"}.get(measure, measure)
        return f"{measure}_{extractor.replace('-', '_')}"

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

    def _choose_measures(self) -> list[str]:
        obstacles = {} if self.extractor.has_logits else {"is": "needs an Inception extractor"}
        if not self.real:
            obstacles |= dict.fromkeys(["kd", "pr"], "needs real pictures, not only their moments")
        ranked = [self.settings.best_by] if self.settings.every else []
        for measure in (*self.settings.measures, *ranked):
            if measure in obstacles:
                raise Refusal(
                    f"The measure {measure} {obstacles[measure]}.",
                    "Leave it out of scores.measures and scores.best_by.",
                )
        wanted = self.settings.measures or ("fd", "kd", "is", "pr")
        return [measure for measure in wanted if measure not in obstacles]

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

    def _score(
        self, pictures: Callable[[range], Tensor], labels: np.ndarray, source: dict[str, Any]
    ) -> Evaluation:
        world, count = self.world, len(labels)
        groups = [(None, None), *self.groups.items()] if "fd" in self.measures else []
        moments = {group: self.reference.moments(group, classes) for group, classes in groups}
        real = self.real.features() if self.real and {"kd", "pr"} & {*self.measures} else None
        chunks = in_chunks(
            world, "scoring", count, self.settings.batch, lambda c: self.extractor(pictures(c))
        )
        rows = [chunk for chunk in chunks if world.is_main]

        def conclude() -> Evaluation:
            fake = torch.from_numpy(np.concatenate(rows)).to(world.device)
            scores = self._distances(fake, labels, moments) | self._other_scores(fake, real)
            return self._evaluation(scores, count, source)

        return world.on_main(conclude)

    def _distances(
        self, rows: Tensor, labels: np.ndarray, moments: dict[str | None, Moments | None]
    ) -> dict[str, float]:
        scores, features = {}, rows[:, : self.extractor.dimensions]
        for group, real in moments.items():
            fake = (
                features[np.flatnonzero(np.isin(labels, self.groups[group]))] if group else features
            )
            if real and len(fake) > 1:
                name = self.name_of("fd") + (f"_{group}_shot" if group else "")
                scores[name] = statistics.frechet_distance(Moments.of(fake.split(_BLOCK)), real)
        return scores

    def _other_scores(self, rows: Tensor, features: np.ndarray | None) -> dict[str, float]:
        scores, size = dict[str, float](), self.extractor.dimensions
        pairs: dict[tuple[str, str], tuple[float, float]] = {}
        if "is" in self.measures:
            name = self.name_of("is")
            pairs[name, f"{name}_std"] = statistics.inception_score(rows[:, size:])
        if features is not None:
            chosen = evenly_chosen(len(features), _PUBLISHED_COUNT)
            real = torch.from_numpy(cache.take_rows(features, chosen)).to(rows.device)
            fake, name = rows[:, :size].contiguous(), self.name_of("kd")
            if "kd" in self.measures:
                pairs[name, f"{name}_std"] = statistics.kernel_distance(fake, real)
            if "pr" in self.measures:
                names = self.name_of("precision"), self.name_of("recall")
                pairs[names] = statistics.precision_and_recall(fake, real)
        for names, values in pairs.items():
            scores.update(zip(names, values, strict=True))
        return scores

    def _evaluation(
        self, scores: dict[str, float], count: int, source: dict[str, Any]
    ) -> Evaluation:
        fewest = min(count, self.reference.method.get("count", count))
        warnings = list(self.reference.warnings)
        if fewest < _FEW_SAMPLES:
            warnings.append(
                f"With only {fewest:,} pictures, scores are noisy and Frechet distances too high. "
                "Compare only scores of equal counts."
            )
        caveats = self._caveats(count)
        method = {
            **self.extractor.method,
            "samples": {"count": count, **source},
            "reference": self.reference.method,
            "comparable_with_published": not caveats,
            "caveats": caveats,
        }
        goals = {m: Goal(score=self.name_of(m), higher_is_better=m == "is") for m in self.measures}
        ranking = goals.get(self.settings.best_by) or goals[self.measures[0]]
        health = goals.get("is") or goals.get("fd") or ranking
        return Evaluation(
            scores=scores, method=method, warnings=warnings, ranking=ranking, health=health
        )

    def _caveats(self, count: int) -> list[str]:
        name, digest = (self.extractor.method[key] for key in ("extractor", "weights_sha256"))
        reference = self.reference.method
        problems = {
            "the extractor is not Inception": name not in OFFICIAL_FILES,
            "the weights are not the official ones": name in OFFICIAL_FILES
            and not digest.startswith(official_digest(name)),
            f"the count is not {_PUBLISHED_COUNT:,}": count != _PUBLISHED_COUNT,
            "only part of the reference is used": reference.get("count")
            != reference.get("available"),
            "the moments may be another extractor's": bool(self.reference.warnings),
            "the samples are truncated": self.settings.truncation != 1,
        }
        return [problem for problem, applies in problems.items() if applies]


def score_picture_set(
    settings: PictureScoreSettings, data: PictureSettings, world: World
) -> Evaluation:
    """The pictures at `data.path` against `settings.reference`. Call this on every rank."""
    world.on_main(choice_of(settings).find_weights)
    pictures = open_pictures(data, world)
    facts = pictures.facts | {"channels": data.channels}
    return PictureScorer(settings, data, facts, lambda: pictures, world).score_pictures(pictures)
