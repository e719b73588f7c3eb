"""From latents and labels to w."""

import torch
from torch import Tensor, nn

from anyrank import report
from trainers.stylegan2.layers import Dense, normalized

_RATE = 0.01
_AVERAGE_DECAY = 0.995


class Mapping(nn.Module):
    """Any two of `latent`, `classes` and `features` may be 0."""

    def __init__(
        self, latent: int, classes: int, width: int, depth: int, features: int = 0
    ) -> None:
        super().__init__()
        self.classes = classes
        self.embed = Dense(classes, width) if classes else None
        self.embed_feats = Dense(features, width) if features else None
        inputs = latent + width * (bool(classes) + bool(features))
        self.outputs = width if depth else inputs
        self.layers = [
            Dense(width if n else inputs, width, activate=True, rate=_RATE) for n in range(depth)
        ]
        for n, layer in enumerate(self.layers):
            self.add_module(f"fc{n}", layer)

    def forward(self, z: Tensor | None, labels: Tensor | None) -> Tensor:
        """A row of `labels` is one-hot, and followed by any features."""
        parts = [] if z is None else [z]
        if labels is not None and self.embed_feats:
            of_class = [self.embed(labels[:, : self.classes])] if self.embed else []
            parts.append(torch.cat([*of_class, self.embed_feats(labels[:, self.classes :])], 1))
        elif self.embed:
            parts.append(self.embed(labels))
        x = torch.cat([normalized(part) for part in parts], 1)
        for layer in self.layers:
            x = layer(x)
        return x


class StyleMapping(Mapping):
    """A generator's mapping, which knows its average."""

    def __init__(
        self, latent: int, classes: int, width: int, depth: int, features: int = 0
    ) -> None:
        super().__init__(latent, classes, width, depth, features)
        self.w_avg = nn.Buffer(torch.zeros(width))

    def track(self, w: Tensor) -> None:
        report(self.move_average, w.mean(0, keepdim=True))

    def move_average(self, means: Tensor) -> None:
        self.w_avg.lerp_(means.mean(0), 1 - _AVERAGE_DECAY)

    def truncated(self, ws: Tensor, psi: float, cutoff: int | None = None) -> Tensor:
        """Of [N, rows, width], the rows below `cutoff` are pulled towards the average."""
        if psi == 1:
            return ws
        pulled = self.w_avg.lerp(ws[:, :cutoff], psi)
        return torch.cat([pulled, ws[:, pulled.shape[1] :]], 1)


def mapping_depth(weights: dict[str, Tensor]) -> int | None:
    """Of the network with this state dict; None if it has no mapping."""
    keys = [key for key in weights if key.startswith("mapping.")]
    return sum(key.startswith("mapping.fc") for key in keys) // 2 if keys else None
