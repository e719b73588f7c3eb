"""The network that predicts clean motion from noisy motion, audio and keyframes."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from trainers.audio2motion.settings import DenoiserSettings
from trainers.audio2motion.transformer import Decoder, EncoderLayer, Listener

_DILATIONS = (1, 2, 3, 1, 2, 3)
_SMOOTHING_WIDTH = 256
_TOKENS_PER_FRAME = 2
# They start at 0, and would otherwise be learned too slowly to matter.
_STYLE_GAIN = 10


@dataclass(frozen=True)
class Shapes:
    """A window's `frames` of `channels`, with `tokens` of width `features`."""

    channels: int
    features: int
    frames: int
    tokens: int
    keyframe_every: int
    styles: int = 0

    @property
    def keyframes(self) -> int:
        return math.ceil(self.frames / self.keyframe_every)


class Conditions(NamedTuple):
    """What does not change from one timestep to the next. Without keyframes, there are 0."""

    audio: Tensor
    summary: Tensor
    keyframes: Tensor


class Denoiser(Listener):
    """Motion is [N, frames, channels], and normalised."""

    def __init__(self, settings: DenoiserSettings, shapes: Shapes) -> None:
        super().__init__(settings, shapes.frames if settings.aligned_audio else shapes.tokens)
        self.settings, self.shapes = settings, shapes
        width, channels = settings.width, shapes.channels
        self.input_projection = nn.Linear(channels, width)
        if settings.aligned_audio:
            self.aligner = Aligner(shapes.features, width, settings.dropout)
        else:
            self.cond_projection = nn.Linear(shapes.features, width)
        self.cond_encoder = nn.Sequential(
            *(EncoderLayer(settings) for _ in range(settings.audio_layers))
        )
        self.time_mlp = nn.Sequential(Waves(width), nn.Linear(width, 4 * width), nn.Mish())
        self.to_time_cond = nn.Sequential(nn.Linear(4 * width, width))
        self.to_time_tokens = nn.Sequential(nn.Linear(4 * width, 2 * width))
        if settings.keyframes:
            self.frame_cond_projection = nn.Linear(channels, width)
            self.frame_norm_cond = nn.LayerNorm(width)
            self.null_pose_embed = nn.Parameter(torch.randn(1, shapes.keyframes, width))
        if settings.take_styles:
            self.styles = nn.Parameter(torch.zeros(shapes.styles, width))
        self.seqTransDecoder = Decoder(settings, settings.keyframes, causal=False)
        self.final_layer = nn.Linear(width, channels)
        self.post_pose_layers = nn.ModuleList()
        if settings.smoothing:
            widths = [channels, _SMOOTHING_WIDTH, *[channels] * 5]
            for n, dilation in enumerate(_DILATIONS):
                self.post_pose_layers.append(
                    nn.Conv1d(widths[n], widths[n + 1], 3, dilation=dilation)
                )
            self.final_conv = nn.Conv1d(channels, channels, 1)
        for part in (
            self.seqTransDecoder,
            self.cond_encoder,
            self.final_layer,
            self.post_pose_layers,
        ):
            part.apply(_initialize)

    def conditions(
        self,
        features: Tensor,
        keyframes: Tensor,
        keep_audio: Tensor,
        keep_keyframes: Tensor,
        style: Tensor | None = None,
    ) -> Conditions:
        """`keyframes` are 0 in padding. `style` numbers the training takes; -1 averages."""
        if self.settings.aligned_audio:
            tokens = self.aligner(features, self.shapes.frames)
        else:
            tokens = self.cond_projection(features)
        audio, summary = self.heard(self.cond_encoder(tokens), keep_audio)
        if self.settings.take_styles:
            vectors = torch.cat([self.styles.mean(0, keepdim=True), self.styles])
            chosen = vectors[0] if style is None else F.embedding(style + 1, vectors)
            summary = summary + _STYLE_GAIN * chosen
        if not self.settings.keyframes:
            return Conditions(audio, summary, keyframes[:, :0])
        poses = self.frame_norm_cond(self.frame_cond_projection(keyframes))
        null = self.null_pose_embed[:, : poses.shape[1]]
        return Conditions(audio, summary, torch.where(keep_keyframes[:, None, None], poses, null))

    def forward(self, x: Tensor, t: Tensor, conditions: Conditions) -> Tensor:
        x, time = self.input_projection(x), self.time_mlp(t)
        if self.settings.aligned_audio:
            x = x + conditions.audio
        time_tokens = self.to_time_tokens(time).unflatten(1, (2, -1))
        audio = self.norm_cond(torch.cat([conditions.audio, time_tokens], 1))
        summary = self.to_time_cond(time) + conditions.summary
        keyframes = conditions.keyframes if self.settings.keyframes else None
        x = self.final_layer(self.seqTransDecoder(x, summary, audio, keyframes))
        return self._smoothed(x.mT).mT if self.settings.smoothing else x

    def _smoothed(self, y: Tensor) -> Tensor:
        y = F.pad(y, (2 * sum(_DILATIONS), 0))
        for n, layer in enumerate(self.post_pose_layers):
            z = F.dropout(F.leaky_relu(layer(y), 0.2), 2 * self.settings.dropout, self.training)
            y = z if n < 2 else (z + y[..., -z.shape[2] :]) / 2
        return self.final_conv(y)


class Waves(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.count = width // 2

    def forward(self, t: Tensor) -> Tensor:
        angles = t[:, None] * 10000 ** -(
            torch.arange(self.count, device=t.device) / (self.count - 1)
        )
        return torch.cat([angles.sin(), angles.cos()], 1)


class Aligner(nn.Module):
    """A token for each frame, from the sound within three frames of it."""

    def __init__(self, features: int, width: int, dropout: float) -> None:
        super().__init__()
        self.project = nn.Linear(_TOKENS_PER_FRAME * features, width)
        self.layers = nn.ModuleList(nn.Conv1d(width, width, 3, padding=1) for _ in range(3))
        self.dropout = nn.Dropout(2 * dropout)

    def forward(self, features: Tensor, frames: int) -> Tensor:
        pooled = F.adaptive_avg_pool1d(features.mT, _TOKENS_PER_FRAME * frames).mT
        x = self.project(pooled.reshape(len(features), frames, -1)).mT
        for layer in self.layers:
            x = x + layer(self.dropout(F.gelu(x)))
        return x.mT


def _initialize(module: nn.Module) -> None:
    if isinstance(module, nn.Linear | nn.Conv1d) and module.bias is not None:
        nn.init.xavier_normal_(module.weight)
        nn.init.zeros_(module.bias)
