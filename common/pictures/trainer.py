"""Previews, samples, scores and exports for any trainer whose result is a generator of pictures."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, ClassVar, TypeVar, cast

import torch
from pydantic import model_validator
from torch import nn
from typing_extensions import Self

from common.distributed.world import World
from common.errors import Refusal
from common.nn.kernels import without_tf32
from common.pictures.data.dataset import Pictures, open_pictures
from common.pictures.data.settings import PictureSettings
from common.pictures.sampling.output import write_preview, write_samples
from common.pictures.sampling.sampler import Sampler
from common.pictures.scores.scorer import PictureScorer, choice_of
from common.pictures.scores.settings import PictureScoreSettings
from common.runs.scores import Evaluation
from common.runs.stored import GENERATOR, PartReader, StoredModel
from common.settings.run import RunSettings
from common.training.requests import SampleRequest
from common.training.trainer import Trainer


class PictureRunSettings(RunSettings):
    data: PictureSettings = PictureSettings()
    scores: PictureScoreSettings = PictureScoreSettings()

    # Whether the networks can be built for pictures that are not square, or have transparency.
    takes_any_picture: ClassVar[bool] = False

    @model_validator(mode="after")
    def _check_pictures(self) -> Self:
        height, width = self.data.height_and_width
        if (height != width or self.data.channels == 4) and not self.takes_any_picture:
            raise ValueError("data.aspect and data.channels=4 are for the StyleGAN2 family")
        return self


S = TypeVar("S", bound=PictureRunSettings)


class PictureTrainer(Trainer[S, Pictures]):
    """The live model and a stored one go the same way, and so get the same scores."""

    # The attribute that is previewed, sampled, scored and exported.
    averaged_generator: ClassVar[str] = "G_ema"
    sample_options: ClassVar[tuple[str, ...]] = (
        *("truncation", "classes", "like", "grid", "interpolation"),
        *("frames", "mixing", "mixing_rows"),
    )

    @classmethod
    @abstractmethod
    def sampler(
        cls,
        settings: S,
        facts: Mapping[str, Any],
        read: PartReader,
        device: torch.device,
        truncation: float,
    ) -> Sampler:
        """Built from copies of the parts that `read` gives; the averaged one is `generator`."""

    @classmethod
    def uses_average(cls, settings: S) -> bool:
        """If not, the attribute `G` takes the place of the averaged generator."""
        return True

    @classmethod
    def further_scores(cls, settings: S, sampler: Sampler, world: World) -> Evaluation | None:
        """On every rank: any that need the generator itself, and not only its pictures."""
        return None

    @classmethod
    def open_data(cls, settings: S, world: World) -> Pictures:
        return cls.real_pictures(settings, world)

    @classmethod
    def real_pictures(cls, settings: S, world: World) -> Pictures:
        """All of them, without whatever only training needs."""
        return open_pictures(settings.data, world)

    def check_parts(self) -> None:
        if type(self).preview is PictureTrainer.preview:
            self.live_reader(self.averaged_generator)(GENERATOR)

    def preview(self, stem: Path) -> Path:
        return write_preview(self.live_sampler(1.0), self.settings.seed, stem.with_suffix(".png"))

    @classmethod
    def check_scoring(cls, settings: S) -> None:
        choice_of(settings.scores).find_weights()

    def scorer(self, world: World) -> Callable[[], Evaluation]:
        scores, data = self.settings.scores, self.data.whole
        scorer = PictureScorer(scores, self.settings.data, data.facts, lambda: data, world)
        scorer.require_suits(self.live_sampler(scores.truncation))
        return lambda: self._scored(self.settings, scorer, self.live_sampler(scores.truncation))

    @classmethod
    def evaluate(cls, settings: S, model: StoredModel, world: World) -> Evaluation:
        def training_data() -> Pictures:
            remedy = "Name real pictures, or a file of their moments, with --data."
            if not (settings.data.path or model.facts["bundled"]):
                raise Refusal(f"{model.path} does not say where its data is.", remedy)
            data = cls.real_pictures(settings, world)
            if data.facts["fingerprint"] != model.facts.get("fingerprint"):
                raise Refusal(f"{data.origin} is not what the model was trained on.", remedy)
            return data

        sampler = cls.stored_sampler(settings, model, world.device, settings.scores.truncation)
        scorer = PictureScorer(settings.scores, settings.data, model.facts, training_data, world)
        scorer.require_suits(sampler)
        return cls._scored(settings, scorer, sampler)

    @classmethod
    def _scored(cls, settings: S, scorer: PictureScorer, sampler: Sampler) -> Evaluation:
        usual = scorer.score_model(sampler)
        with without_tf32():
            further = cls.further_scores(settings, sampler, scorer.world)
        if further:
            usual.scores |= further.scores
            usual.method |= further.method
        return usual

    @classmethod
    def sample(cls, settings: S, model: StoredModel, request: SampleRequest) -> None:
        request.allow_only(*cls.sample_options, *cls.sample_flags.model_fields)
        sampler = cls.stored_sampler(settings, model, request.device, request.truncation)
        sampler.take_request(request)
        write_samples(sampler, request)

    @classmethod
    def exported(
        cls, settings: S, model: StoredModel, device: torch.device
    ) -> dict[str, nn.Module]:
        return cls.stored_sampler(settings, model, device, 1.0).parts()

    def live_sampler(self, truncation: float) -> Sampler:
        read = self.live_reader(
            self.averaged_generator if self.uses_average(self.settings) else "G"
        )
        return self.sampler(self.settings, self.data.facts, read, self.device, truncation)

    @classmethod
    def stored_sampler(
        cls, settings: S, model: StoredModel, device: torch.device, truncation: float
    ) -> Sampler:
        averaged = cls.uses_average(settings)
        if model.is_export and averaged != cls.uses_average(cast(S, model.settings(cls.schema))):
            raise Refusal(f"{model.path} holds only one generator.", "Use the run that it is from.")
        read = model.reader(cls.averaged_generator if averaged else "G")
        return cls.sampler(settings, model.facts, read, device, truncation)
