"""From the extractor's rows to named scores, with the record of how they came about."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from common import distances
from common.data.cache.rows import take_rows
from common.distances import Moments
from common.errors import Refusal
from common.foreign.pretrained import OFFICIAL_FILES, official_digest
from common.pictures.scores.extractors import Extractor
from common.pictures.scores.reference import PictureReference, Reference, evenly_chosen
from common.pictures.scores.settings import PictureScoreSettings
from common.runs.scores import Evaluation, Goal

_PUBLISHED_COUNT = 50000
_FEW_SAMPLES = 10000
_BLOCK = 4096


class Measures:
    def __init__(
        self, settings: PictureScoreSettings, extractor: Extractor, reference: Reference
    ) -> None:
        self.settings = settings
        self.extractor = extractor
        self.reference = reference
        obstacles = {} if extractor.has_logits else {"is": "needs an Inception extractor"}
        if not isinstance(reference, PictureReference):
            obstacles |= dict.fromkeys(["kd", "pr"], "needs real pictures, not only their moments")
        for measure in (*settings.measures, *([settings.best_by] if settings.every else [])):
            if measure in obstacles:
                raise Refusal(
                    f"The measure '{measure}' {obstacles[measure]}.",
                    "Leave it out of scores.measures and scores.best_by.",
                )
        wanted = settings.measures or ("fd", "kd", "is", "pr")
        self.chosen: list[str] = [measure for measure in wanted if measure not in obstacles]

    def name_of(self, measure: str) -> str:
        """Only the Inception that published figures use gives `fid` and `kid`."""
        extractor = self.extractor.method["extractor"]
        if extractor == "inception":
            return {"fd": "fid", "kd": "kid"}.get(measure, measure)
        return f"{measure}_{extractor.replace('-', '_')}"

    def distance(self, rows: Tensor, real: Moments | None, group: str | None) -> dict[str, float]:
        """Empty for a group with too few pictures on either side."""
        if real is None or len(rows) < 2:
            return {}
        fake = Moments.of(rows[:, : self.extractor.dimensions].split(_BLOCK))
        name = self.name_of("fd") + (f"_{group}_shot" if group else "")
        return {name: distances.frechet_distance(fake, real)}

    def others(self, rows: Tensor, features: np.ndarray | None) -> dict[str, float]:
        size, pairs = self.extractor.dimensions, dict[tuple[str, str], tuple[float, float]]()
        if "is" in self.chosen:
            name = self.name_of("is")
            pairs[name, f"{name}_std"] = distances.inception_score(rows[:, size:])
        if features is not None:
            subset = evenly_chosen(len(features), _PUBLISHED_COUNT)
            real = torch.from_numpy(take_rows(features, subset)).to(rows.device)
            fake, name = rows[:, :size].contiguous(), self.name_of("kd")
            if "kd" in self.chosen:
                pairs[name, f"{name}_std"] = distances.kernel_distance(fake, real)
            if "pr" in self.chosen:
                names = self.name_of("precision"), self.name_of("recall")
                pairs[names] = distances.precision_and_recall(fake, real)
        return {n: v for names, values in pairs.items() for n, v in zip(names, values, strict=True)}

    def evaluation(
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
        goals = {m: Goal(score=self.name_of(m), higher_is_better=m == "is") for m in self.chosen}
        ranking = goals.get(self.settings.best_by) or goals[self.chosen[0]]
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
