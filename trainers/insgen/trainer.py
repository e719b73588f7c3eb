"""InsGen: three contrastive terms on top of StyleGAN2-ADA."""

import torch
from torch import Tensor
from typing_extensions import TypeVar

from anyrank import Layer, Method, Step, Tensors, follow
from anyrank.pictures import Pictures
from trainers.insgen.heads import Head, Queue
from trainers.insgen.settings import InsGenSettings
from trainers.stylegan2.ada.pipeline import augment
from trainers.stylegan2.discriminator import Trunk
from trainers.stylegan2.importing import fitted
from trainers.stylegan2.snapshots import Snapshot
from trainers.stylegan2.trainer import Fakes, StyleGAN2, Verdict

S = TypeVar("S", bound=InsGenSettings, default=InsGenSettings)

# The original keeps each queue inside its head.
_QUEUES = {"DHead": "real_queue", "GHead": "fake_queue"}
_SMALLEST_QUEUE = 4


class InsGen(StyleGAN2[S]):
    """Train StyleGAN2-ADA on few pictures, with a discriminator that tells instances apart."""

    name = "insgen"
    traceable = True
    schema = InsGenSettings

    def __init__(self, settings: S, data: Pictures, device: torch.device) -> None:
        super().__init__(settings, data, device)
        self.contrast = contrast = settings.contrast
        self.D_ema = Trunk(settings.discriminator, self.shapes).to(device).requires_grad_(False)
        self.D_ema.load_state_dict(_of_trunk(self.D.state_dict()))
        width = settings.discriminator.width(4)
        self.DHead, self.GHead = Head(width).to(device), Head(width).to(device)
        self.DHead_optimizer = self.adam_like_d(self.DHead)
        self.GHead_optimizer = self.adam_like_g(self.GHead)
        usual = max(len(data) // 20 * (1 + settings.data.mirror), _SMALLEST_QUEUE)
        self.real_queue = Queue(contrast.real_queue or usual).to(device)
        self.fake_queue = Queue(contrast.fake_queue or usual).to(device)

    def train_generator(self, step: Step) -> None:
        follow(self.D_ema, self.D, self.contrast.momentum)
        if self.contrast.generator_weight:
            self.GHead.catch_up(self.contrast.momentum)
        super().train_generator(step)

    def train_discriminator(self, step: Step) -> None:
        self.DHead.catch_up(self.contrast.momentum)
        self.GHead.catch_up(self.contrast.momentum)
        super().train_discriminator(step)

    def methods_to_compile(self) -> list[Method]:
        return [*super().methods_to_compile(), self.D_ema.features]

    @property
    def d_optimizers(self) -> list[torch.optim.Optimizer]:
        return [*super().d_optimizers, self.DHead_optimizer, self.GHead_optimizer]

    def g_terms(self, fakes: Fakes, verdict: Verdict) -> dict[str, Tensor]:
        terms, contrast = super().g_terms(fakes, verdict), self.contrast
        if contrast.generator_weight:
            queries = self.GHead.query(self._query_features(fakes.images, verdict))
            keys = self.GHead.key(self._key_features(fakes.images))
            loss = self.fake_queue.loss(queries, keys, contrast.temperature)
            terms["contrast"] = contrast.generator_weight * loss
        return terms

    def d_terms(self, fakes: Fakes, reals: Tensor, verdict: Verdict) -> dict[str, Tensor]:
        contrast = self.contrast
        with torch.no_grad():
            nearby = fakes.z + contrast.perturbation * torch.randn_like(fakes.z)
            positives = torch.cat([self.generate(nearby, fakes.labels).images, reals])
        fake, real = self._query_features(torch.cat([fakes.images, reals]), verdict).chunk(2)
        fake_positive, real_positive = self._key_features(positives).chunk(2)
        fake_keys, real_keys = self.GHead.key(fake_positive), self.DHead.key(real_positive)
        self.real_queue.offer(real_keys)
        self.fake_queue.offer(self.GHead.key(fake))
        of_reals = self.real_queue.loss(self.DHead.query(real), real_keys, contrast.temperature)
        of_fakes = self.fake_queue.loss(self.GHead.query(fake), fake_keys, contrast.temperature)
        return super().d_terms(fakes, reals, verdict) | {
            "contrast_real": contrast.real_weight * of_reals,
            "contrast_fake": contrast.fake_weight * of_fakes,
        }

    def _query_features(self, images: Tensor, verdict: Verdict) -> Tensor:
        if self.contrast.shared_query:
            return verdict.features
        return self.D.features(self._view(images))

    @torch.no_grad()
    def _key_features(self, images: Tensor) -> Tensor:
        return self.D_ema.features(self._view(images))

    def _view(self, images: Tensor) -> Tensor:
        p = self.contrast.view_p
        return self.augment(images) if p is None else augment(images, "bgc", p)

    def fit_weights(self, offered: Tensors) -> Tensors:
        offered = super().fit_weights(offered)
        heads = {name: _of_head(offered[name]) for name in _QUEUES if name in offered}
        return offered | heads | {"D_ema": _of_trunk(offered.get("D_ema") or offered.get("D", {}))}

    @classmethod
    def continues(cls, snapshot: Snapshot) -> bool:
        return super().continues(snapshot) and "DHead" in snapshot.modules

    @classmethod
    def settings_from(cls, snapshot: Snapshot) -> Layer:
        weights = snapshot.weights()
        sizes = {f"contrast.{q}": weights[head]["queue"].shape[1] for head, q in _QUEUES.items()}
        return super().settings_from(snapshot) | sizes

    @classmethod
    def parts_from(cls, snapshot: Snapshot, settings: S) -> Tensors:
        weights, parts = snapshot.weights(), super().parts_from(snapshot, settings)
        facts = {"channels": settings.data.channels}
        with torch.device("meta"):
            trunk = Trunk(settings.discriminator, cls.shapes_of(settings, facts))
            head = Head(settings.discriminator.width(4))
        parts["D_ema"] = fitted(snapshot, "D_ema", _of_trunk(weights["D_ema"]), trunk)
        for name, queue in _QUEUES.items():
            parts[name] = fitted(snapshot, name, _of_head(weights[name]), head)
            kept = {"keys": weights[name]["queue"], "pointer": weights[name]["queue_ptr"]}
            parts[queue] = fitted(snapshot, name, kept, Queue(getattr(settings.contrast, queue)))
        return parts


def _of_trunk(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key: t for key, t in weights.items() if not key.startswith(("b4.", "mapping."))}


def _of_head(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    return {key: t for key, t in weights.items() if not key.startswith("queue")}
