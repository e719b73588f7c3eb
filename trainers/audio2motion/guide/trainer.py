"""The guide's trainer."""

import logging
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from anyrank import (
    GENERATOR,
    Evaluation,
    Layer,
    MicroBatch,
    Refusal,
    SampleRequest,
    Step,
    StoredModel,
    World,
    as_layer,
    find_model,
)
from trainers.audio2motion import originals
from trainers.audio2motion.base import STATISTICS, MotionTrainer, Parts
from trainers.audio2motion.data.angles import Angles
from trainers.audio2motion.data.clips import Clip, Clips
from trainers.audio2motion.data.layouts import STATISTICS as STATISTICS_FILE
from trainers.audio2motion.flags import SpeechFlags
from trainers.audio2motion.guide.network import GuideTransformer
from trainers.audio2motion.guide.sampling import propose_keyframes
from trainers.audio2motion.guide.settings import GuideSettings
from trainers.audio2motion.optimizing import ScheduledAdamW
from trainers.audio2motion.results import Speech, features_for, source_for, write_motions
from trainers.audio2motion.vq.network import PoseVQ, mean_over, train_codebook
from trainers.audio2motion.vq.settings import CodebookSettings
from trainers.audio2motion.vq.trainer import PoseCodebook

_OF_THE_CODEBOOK = ("vq.", "data.part", "data.keyframe_every", "data.reader_version")

log = logging.getLogger("anyrank")


class PoseGuide(MotionTrainer[GuideSettings]):
    """Train a transformer that proposes keyframes for speech, to guide a body model."""

    name = "audio2motion.guide"
    traceable = True
    schema = GuideSettings
    sample_flags = SpeechFlags
    learns_keyframes = True

    def __init__(self, settings: GuideSettings, data: Clips, device: torch.device) -> None:
        super().__init__(settings, data, device)
        networks = self.networks(settings, data.facts)
        self.guide, self.vq = networks[GENERATOR].to(device), networks["vq"].to(device)
        self.optimizer = ScheduledAdamW(self.guide, settings.optimizer, settings.first_guide_step)
        if settings.codebook.run:
            self.vq.requires_grad_(False)
        else:
            self.vq_optimizer = ScheduledAdamW(self.vq, settings.vq_optimizer)

    def step(self, step: Step) -> None:
        if step.index < self.settings.first_guide_step:
            train_codebook(step, self.vq, self.vq_optimizer, self.keyframes_of)
        else:
            self.optimizer.run(step, "guide", self.loss)

    def loss(self, micro: MicroBatch) -> Tensor:
        parts = {GENERATOR: self.guide, "vq": self.vq, STATISTICS: self.statistics}
        loss, accuracy = _cross_entropy(self.settings, parts, micro.data)
        micro.log("guide/accuracy", accuracy)
        return loss

    def scorer(self, world: World) -> Callable[[], Evaluation]:
        score, rules = super().scorer(world), self.settings.scores
        if self.settings.first_guide_step and (rules.patience or rules.stop_on_divergence):
            raise Refusal("This run might stop before the guide has begun.", "Set codebook.run.")

        def with_stage() -> Evaluation:
            """Scores from before the guide's first step must not compete with the later ones."""
            evaluation = score()
            stage = {} if self.optimizer.state else {"stage": "codebook"}
            return evaluation.model_copy(update={"method": evaluation.method | stage})

        return with_stage

    @classmethod
    def exported(cls, settings: GuideSettings, model: StoredModel, device: torch.device) -> Parts:
        if "guide" in model.parts and model.step <= settings.first_guide_step:
            raise Refusal(
                f"Up to step {model.step}, this guide has only trained its codebook.",
                f"Train it beyond step {settings.first_guide_step}.",
            )
        return super().exported(settings, model, device)

    @classmethod
    def complete_settings(cls, layer: Layer) -> Layer:
        if not (path := layer.get("codebook.run")):
            return layer
        if weights := _original_codebook(path):
            tables = [t for key, t in weights.items() if key.endswith("._codebook.embed")]
            codes, width = tables[0].shape
            return layer | {"vq.codes": codes, "vq.width": width, "vq.stages": len(tables)}
        return layer | _decided_by(_codebook(path)[0])

    def begin(self) -> None:
        """The copy includes the statistics, by which the codebook's poses are normalised."""
        if not (path := self.settings.codebook.run):
            if self.settings.init_from:
                log.warning(
                    "Without codebook.run, training the codebook changes what its codes mean."
                )
            return
        if weights := _original_codebook(path):
            self._take_codebook(weights, path)
            return
        settings, model = _codebook(path)
        if any(model.facts[key] != self.data.facts[key] for key in ("channel_names", "fps")):
            raise Refusal(
                f"{path} is a codebook for other channels, or for another frame rate.",
                "Give the guide the --data that the codebook was trained on.",
            )
        ours = as_layer(self.settings)
        for key, value in _decided_by(settings).items():
            if ours[key] != value:
                raise Refusal(f"{key} is {ours[key]}, but {value} in {path}.", "Leave it out.")
        parts = PoseCodebook.exported(settings, model, self.device)
        apart = (parts[STATISTICS].mean - self.statistics.mean).abs()
        unwrapped = Angles.of(model.facts).unwrapped + self.data.angles.unwrapped
        if any(apart[joint.columns].max() > 90 for joint in unwrapped):
            raise Refusal(
                f"{path} is a codebook for takes whose angles were unwrapped to another range.",
                "Give the guide the --data that the codebook was trained on.",
            )
        self.vq.load_state_dict(parts[GENERATOR].state_dict())
        self.statistics.load_state_dict(parts[STATISTICS].state_dict(), strict=False)

    def _take_codebook(self, weights: Mapping[str, Tensor], path: str) -> None:
        """The original's has no statistics: they are those in its data's data_stats.pth."""
        ours = self.vq.state_dict()
        if misfits := [
            k for k, t in ours.items() if k not in weights or weights[k].shape != t.shape
        ]:
            raise Refusal(
                f"The codebook {path} does not fit in {misfits[0]}.",
                "Give the guide the --data that it was trained on, with data.part=body.",
            )
        self.vq.load_state_dict({key: weights[key] for key in ours})
        if not Path(self.settings.data.path or "", STATISTICS_FILE).is_file():
            log.warning(
                "The data has no %s, so the codebook may get poses at another scale.",
                STATISTICS_FILE,
            )

    @classmethod
    def networks(cls, settings: GuideSettings, facts: Mapping[str, Any]) -> Parts:
        shapes = cls.shapes(settings, facts)
        guide = GuideTransformer(settings.model, shapes, settings.vq.codes)
        return {GENERATOR: guide, "vq": PoseVQ(settings.vq, shapes.channels)}

    @classmethod
    def generator_part(cls, settings: GuideSettings) -> str:
        return "guide"

    @classmethod
    def held_out_loss(cls, settings: GuideSettings, parts: Parts, clips: Clip) -> Tensor:
        return _cross_entropy(settings, parts, clips)[0]

    @classmethod
    def imitate(
        cls, settings: GuideSettings, parts: Parts, clip: Clip, facts: Mapping[str, Any]
    ) -> tuple[Tensor, Tensor]:
        source, frames = source_for(settings.seed, 0), len(clip.motion)
        made = propose_keyframes(settings, parts, facts["fps"], clip.features, frames, source)
        return made, clip.motion[:: settings.data.keyframe_every]

    @classmethod
    def sample(cls, settings: GuideSettings, model: StoredModel, request: SampleRequest) -> None:
        request.allow_only(*cls.sample_flags.model_fields)
        speech, fps = Speech.requested(request, model), model.facts["fps"]
        features = features_for(speech.recording, settings, model, request.device)
        parts = cls.exported(settings, model, request.device)
        make = partial(propose_keyframes, settings, parts, fps, features, speech.frames)
        write_motions(request, speech, model.facts, fps / settings.data.keyframe_every, make)


def _cross_entropy(settings: GuideSettings, parts: Parts, clips: Clip) -> tuple[Tensor, Tensor]:
    """And the share of codes that it gets right."""
    guide, normalizer = parts[GENERATOR], parts[STATISTICS]
    poses, present = normalizer.keyframes(clips.motion, settings.data.keyframe_every)
    with torch.no_grad():
        targets = parts["vq"].encode(poses).flatten(1)
    dropout = settings.model.audio_dropout if guide.training else 0
    keep = torch.rand(len(poses), device=poses.device) >= dropout
    logits = guide(targets[:, :-1], guide.listen(normalizer.features(clips.features), keep))
    losses = F.cross_entropy(
        logits.flatten(0, 1),
        targets.flatten(),
        reduction="none",
        label_smoothing=settings.label_smoothing,
    )
    counted = present[..., None].expand(-1, -1, settings.vq.stages).flatten()
    is_right = (logits.argmax(-1) == targets).flatten().float()
    return mean_over(counted, losses), mean_over(counted, is_right)


def _decided_by(codebook: CodebookSettings) -> Layer:
    return {k: v for k, v in as_layer(codebook).items() if k.startswith(_OF_THE_CODEBOOK)}


def _original_codebook(path: str) -> dict[str, Tensor] | None:
    """None for a run of ours."""
    if (parts := originals.read_weights(Path(path))) is None:
        return None
    if not any(key.endswith("._codebook.embed") for key in parts.get("vq", {})):
        raise Refusal(f"codebook.run is {path}, which is no codebook.", "Name a net_*.pth file.")
    return parts["vq"]


def _codebook(path: str) -> tuple[CodebookSettings, StoredModel]:
    model = find_model(Path(path))
    if model.trainer != PoseCodebook.name:
        raise Refusal(
            f"codebook.run is {path}, a run of {model.trainer}.",
            f"Name one of {PoseCodebook.name}.",
        )
    return model.settings(CodebookSettings), model
