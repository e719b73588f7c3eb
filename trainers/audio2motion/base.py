"""What the diffusion model, the codebook and the guide have in common."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, ClassVar, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from anyrank import (
    Evaluation,
    Goal,
    ImportRequest,
    PartReader,
    Refusal,
    StoredModel,
    Tensors,
    Trainer,
    World,
    in_chunks,
    seeded,
)
from trainers.audio2motion import originals
from trainers.audio2motion.curves import draw_curves
from trainers.audio2motion.data.angles import Angles
from trainers.audio2motion.data.clips import Clip, Clips, open_clips, tokens_in
from trainers.audio2motion.data.settings import FeatureSettings
from trainers.audio2motion.data.splits import Stretch
from trainers.audio2motion.denoiser import Shapes
from trainers.audio2motion.normalizer import Normalizer
from trainers.audio2motion.settings import MotionRunSettings

S = TypeVar("S", bound=MotionRunSettings)
# Modules by name, each of its own class.
Parts = dict[str, Any]

STATISTICS = "statistics"
VALIDATION_LOSS = "validation_loss"
_PREVIEW_SECONDS = 12


class MotionTrainer(Trainer[S, Clips]):
    """The live model and a stored one go the same way, and so get the same scores."""

    usual_count = 1
    learns_keyframes: ClassVar[bool] = False

    def __init__(self, settings: S, data: Clips, device: torch.device) -> None:
        super().__init__(settings, data, device)
        self.statistics = Normalizer(data.statistics).to(device)

    @classmethod
    @abstractmethod
    def networks(cls, settings: S, facts: Mapping[str, Any]) -> Parts:
        """Those that sampling needs, freshly made. The chief one is called `generator`."""

    @classmethod
    @abstractmethod
    def generator_part(cls, settings: S) -> str:
        """What the chief network is called in a run."""

    @classmethod
    @abstractmethod
    def held_out_loss(cls, settings: S, parts: Parts, clips: Clip) -> Tensor:
        """The mean over a batch."""

    @classmethod
    @abstractmethod
    def imitate(
        cls, settings: S, parts: Parts, clip: Clip, facts: Mapping[str, Any]
    ) -> tuple[Tensor, Tensor]:
        """For a preview of any length: what the model makes of it, and the truth."""

    @classmethod
    def feature_settings(cls, settings: S) -> FeatureSettings | None:
        return getattr(settings, "features", None)

    @classmethod
    def open_data(cls, settings: S, world: World) -> Clips:
        return open_clips(settings.data, cls.feature_settings(settings), world)

    @classmethod
    def shapes(cls, settings: S, facts: Mapping[str, Any]) -> Shapes:
        features, data = cls.feature_settings(settings), settings.data
        ratio = features.tokens_per_second / facts["fps"] if features else 0
        channels, width = len(facts["channel_names"]), facts.get("feature_width", 0)
        return Shapes(
            channels,
            width,
            data.window,
            tokens_in(data.window, ratio),
            data.keyframe_every,
            len(facts.get("takes", ())),
        )

    def keyframes_of(self, clips: Clip) -> tuple[Tensor, Tensor]:
        return self.statistics.keyframes(clips.motion, self.settings.data.keyframe_every)

    def preview(self, stem: Path) -> Path:
        split, survey = self.data.split, self.data.survey
        whole = (split.validation or split.test or split.training)[0]
        frames = whole.frames[: max(self.settings.data.window, int(_PREVIEW_SECONDS * survey.fps))]
        clip = on(self.device, self.data.clip(Stretch(whole.take, frames), len(frames)))
        made, true = (
            part.cpu().numpy()
            for part in self.imitate(self.settings, self._live(), clip, self.data.facts)
        )
        path, seconds = (
            stem.with_suffix(".png"),
            (frames.start / survey.fps, frames.stop / survey.fps),
        )
        # Training needs only the cache, so goes on if the recording has become unreadable.
        with suppress(Refusal):
            return draw_curves(
                path, survey.takes[whole.take].recording, seconds, survey.names, made, true
            )
        return draw_curves(path, None, seconds, survey.names, made, true)

    def scorer(self, world: World) -> Callable[[], Evaluation]:
        stretches = self.data.split.validation or self.data.split.test
        if not self.data.windows(stretches):
            raise Refusal(
                "No frames are held out, so there is no validation loss.",
                "Name takes in data.validation, or --set scores.every=0.",
            )
        return lambda: self.validate(self.settings, self._live(), self.data, stretches, world)

    @classmethod
    def validate(
        cls, settings: S, parts: Parts, data: Clips, stretches: list[Stretch], world: World
    ) -> Evaluation:
        """The same windows get the same timesteps and noise every time."""
        windows, scores = data.windows(stretches), settings.scores
        windows = windows[:: -(-len(windows) // scores.count)]

        stride = settings.data.keyframe_every if cls.learns_keyframes else 1

        def total(chunk: range) -> tuple[float, int]:
            with torch.no_grad(), seeded(world.device, "validation", scores.seed, chunk.start):
                clips = on(world.device, data.batch(windows[chunk.start : chunk.stop]))
                present = int(clips.motion[:, ::stride, 0].isfinite().sum())
                return present * float(cls.held_out_loss(settings, parts, clips)), present

        size, goal = settings.micro_batch, Goal(score=VALIDATION_LOSS)
        sums, counts = zip(*in_chunks(world, "validating", len(windows), size, total), strict=True)
        if not sum(counts):
            raise Refusal("Every held-out keyframe is missing.", "Name others in data.validation.")
        loss = sum(sums) / sum(counts)
        takes = [data.survey.takes[stretch.take].name for stretch in stretches]
        method = {"takes": takes, "windows": len(windows), "chunk": size, "seed": scores.seed}
        return Evaluation(scores={VALIDATION_LOSS: loss}, method=method, ranking=goal, health=goal)

    @classmethod
    def evaluate(cls, settings: S, model: StoredModel, world: World) -> Evaluation:
        if settings.scores.guide:
            raise Refusal("Only a body model is scored with a guide.", "Leave out scores.guide.")
        data, stretches = cls.held_out(settings, model, world)
        parts = cls.exported(settings, model, world.device)
        return cls.validate(settings, parts, data, stretches, world)

    @classmethod
    def held_out(cls, settings: S, model: StoredModel, world: World) -> tuple[Clips, list[Stretch]]:
        """All of `scores.reference`; or else the training data's test or validation takes."""
        remedy = "Name a folder of takes with --data."
        if other := settings.scores.reference:
            changes = {"path": other, "validation": (), "test": (), "fps": model.facts["fps"]}
            settings = settings.model_copy(
                update={"data": settings.data.model_copy(update=changes)}
            )
        elif not (settings.data.path or model.facts["bundled"]):
            raise Refusal(f"{model.path} does not say where its data is.", remedy)
        data = cls.open_data(settings, world)
        if not other and data.facts["fingerprint"] != model.facts["fingerprint"]:
            raise Refusal(f"{data.survey.origin} is not what the model was trained on.", remedy)
        data.arrange_channels(model.facts["channel_names"])
        if other:
            data.adopt_angles(Angles.of(model.facts))
        require_same_hearing(settings, model, data.facts)
        stretches = data.split.training if other else data.split.test or data.split.validation
        if not data.windows(stretches):
            raise Refusal("The run holds no frames out.", remedy)
        return data, stretches

    @classmethod
    def exported(cls, settings: S, model: StoredModel, device: torch.device) -> Parts:
        read = model.reader(cls.generator_part(settings))
        return cls._loaded(settings, model.facts, read, device)

    @classmethod
    def original_weights(cls, path: Path) -> Tensors | None:
        return originals.read_weights(path)

    @classmethod
    def import_original(cls, request: ImportRequest) -> None:
        originals.explain_import(request.path)

    def _live(self) -> Parts:
        read = self.live_reader(self.generator_part(self.settings))
        return self._loaded(self.settings, self.data.facts, read, self.device)

    @classmethod
    def _loaded(
        cls, settings: S, facts: Mapping[str, Any], read: PartReader, device: torch.device
    ) -> Parts:
        with torch.random.fork_rng([]):
            parts = cls.networks(settings, facts)
        for name, network in parts.items():
            network.load_state_dict(read(name))
        parts[STATISTICS] = Normalizer(read(STATISTICS))
        return {name: part.to(device).eval().requires_grad_(False) for name, part in parts.items()}


def on(device: torch.device, clip: Clip) -> Clip:
    return tree_map_only(Tensor, lambda tensor: tensor.to(device), clip)


def require_same_hearing(settings: Any, model: StoredModel, facts: Mapping[str, Any]) -> None:
    """`facts` describes features that are about to be given to the model."""
    if "features" not in model.facts:
        return
    if (width := facts["feature_width"]) != model.facts["feature_width"]:
        raise Refusal(
            f"These features are {width} wide, but the model's {model.facts['feature_width']}.",
            "Compute them as for training.",
        )
    if settings.features.kind != "files" and facts["features"] != model.facts["features"]:
        raise Refusal(
            f"{model.path} was trained on the features of other wav2vec2 weights.",
            "Name those with --set features.weights=FOLDER.",
        )
