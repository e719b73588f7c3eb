"""Residual quantisation. The codes are moving averages, which every rank updates alike."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from anyrank import report
from trainers.audio2motion.vq.settings import QuantizerSettings

_KMEANS_ROUNDS = 10
_EPS = 1e-5


class Codebook(nn.Module):
    def __init__(self, settings: QuantizerSettings) -> None:
        super().__init__()
        self.settings = settings
        self.inited = nn.Buffer(torch.zeros(1))
        self.cluster_size = nn.Buffer(torch.zeros(settings.codes))
        self.embed = nn.Buffer(torch.zeros(settings.codes, settings.width))
        self.embed_avg = nn.Buffer(torch.zeros(settings.codes, settings.width))

    def nearest(self, vectors: Tensor) -> Tensor:
        # An untrained encoder's outputs lie so close together that rounding would hide the order.
        centre = self.embed.mean(0)
        codes = self.embed - centre
        return (codes.square().sum(1) - 2 * (vectors - centre) @ codes.T).argmin(-1)

    def initialize(self, vectors: Tensor) -> None:
        """By k-means, from random vectors; from some of them twice if they are too few."""
        order = torch.randperm(len(vectors))[torch.arange(len(self.embed)) % len(vectors)]
        self.embed.copy_(vectors[order.to(vectors.device)])
        for _ in range(_KMEANS_ROUNDS):
            counts, sums = self._assigned(vectors)
            means = sums / counts.clamp(min=1)[:, None]
            self.embed.copy_(torch.where(counts[:, None] > 0, means, self.embed))
        self.cluster_size.copy_(counts)
        self.embed_avg.copy_(sums)
        self.inited.fill_(1)

    def update_where_marked(self, rows: Tensor) -> None:
        """Each row ends in whether it counts. On the host, choosing them waits for nothing."""
        self.update(rows[rows[:, -1] > 0, :-1].to(self.embed.device, non_blocking=True))

    def update(self, vectors: Tensor) -> None:
        if not len(vectors):
            return
        for average, new in zip(
            (self.cluster_size, self.embed_avg), self._assigned(vectors), strict=True
        ):
            average.lerp_(new, 1 - self.settings.decay)
        self._revive(vectors)
        total, sizes = self.cluster_size.sum(), self.cluster_size + _EPS
        self.embed.copy_(self.embed_avg / (sizes / sizes.sum() * total)[:, None])

    def _assigned(self, vectors: Tensor) -> tuple[Tensor, Tensor]:
        """How many vectors each code is nearest to, and their sum."""
        members = F.one_hot(self.nearest(vectors), len(self.embed)).to(vectors.dtype)
        return members.sum(0), members.T @ vectors

    def _revive(self, vectors: Tensor) -> None:
        """Their averages move too, or the next update would take them back."""
        usual = len(vectors) / len(self.embed)
        dead = self.cluster_size < self.settings.revive_below * usual
        # Each vector revives one code at most: a second at the same place would never be chosen.
        turn = dead.cumsum(0) - 1
        dead &= turn < len(vectors)
        shuffled = vectors[torch.randperm(len(vectors)).to(vectors.device, non_blocking=True)]
        places = shuffled[turn.clamp(0, len(vectors) - 1)]
        self.cluster_size.masked_fill_(dead, usual)
        self.embed_avg.copy_(torch.where(dead[:, None], usual * places, self.embed_avg))


class Quantizer(nn.Module):
    def __init__(self, settings: QuantizerSettings) -> None:
        super().__init__()
        self.codebooks = [Codebook(settings) for _ in range(settings.stages)]
        self.layers = nn.ModuleList(nn.ModuleDict({"_codebook": book}) for book in self.codebooks)
        self._had_codes = False

    @property
    def has_codes(self) -> bool:
        """Once it has, the device is not asked again."""
        self._had_codes = self._had_codes or bool(self.codebooks[0].inited)
        return self._had_codes

    def forward(
        self, latents: Tensor, learn_from: Tensor | None = None
    ) -> tuple[Tensor, Tensor, Tensor]:
        """The sum of the codes' vectors, the codes [..., stages], and each place's commitment."""
        residual, codes, errors = latents.float(), [], []
        with torch.autocast(latents.device.type, enabled=False):
            for book in self.codebooks:
                codes.append(book.nearest(residual.detach()))
                if learn_from is not None:
                    rows = torch.cat([residual, learn_from[..., None]], -1).flatten(0, -2)
                    report(book.update_where_marked, rows, on_host=True)
                left = residual - book.embed[codes[-1]]
                errors.append(left.square().mean(-1))
                residual = left.detach()
        return latents - residual, torch.stack(codes, -1), torch.stack(errors).mean(0)

    def vectors(self, codes: Tensor) -> Tensor:
        stages = zip(self.codebooks, codes.unbind(-1), strict=True)
        return torch.stack([book.embed[chosen] for book, chosen in stages]).sum(0)

    def initialize(self, latents: Tensor) -> None:
        for book in self.codebooks if len(latents) else ():
            book.initialize(latents)
            latents = latents - book.embed[book.nearest(latents)]


def perplexity(codes: Tensor, count: int) -> Tensor:
    """How many codes are in effect being used."""
    shares = (codes.reshape(-1, 1) == torch.arange(count, device=codes.device)).float().mean(0)
    return torch.special.entr(shares).sum().exp()
