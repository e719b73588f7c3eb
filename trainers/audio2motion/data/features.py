"""Sound as tokens. Token s of a recording is centred on the time (s + 1/2) / rate."""

import functools
import math
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from anyrank import Refusal, World
from common.data.cache import cache
from common.data.cache.shared_rows import rows_in_chunks
from common.extras import import_extra
from common.foreign.pretrained import find_on_hub, load_pretrained
from trainers.audio2motion.data.audio import RATE, Recording
from trainers.audio2motion.data.layouts import FEATURES_ENDING, load_numbers
from trainers.audio2motion.data.settings import FeatureSettings

_WAV2VEC2 = "facebook/wav2vec2-base-960h"
# In seconds. wav2vec2 normalises over time, so the pieces are part of what its features mean.
_PIECE, _CONTEXT = 20, 1
_WINDOW, _TRANSFORM = 400, 512
_LENGTH_TOLERANCE = 0.5


class FeatureExtractor:
    """Its `identity` is equal for two extractors only if their tokens are."""

    def __init__(self, settings: FeatureSettings, device: torch.device) -> None:
        self.settings = settings
        self.device = device
        self.rate = settings.tokens_per_second
        self.weights = None
        if settings.kind.startswith("wav2vec2"):
            import_extra("transformers", "features", "wav2vec2")
            self.weights = find_on_hub(settings.weights or _WAV2VEC2, "features.weights")

    @property
    def identity(self) -> str:
        settings = self.settings
        detail = cache.digest_of(self.weights) if self.weights else settings.bands
        return cache.key_of(settings.kind, settings.channels, detail)

    def count(self, recording: Recording) -> int:
        return math.ceil(round(recording.seconds * self.rate, 6))

    def pieces(self, recording: Recording) -> range:
        return range(1 if self.settings.kind == "files" else math.ceil(recording.seconds / _PIECE))

    def of(self, recording: Recording) -> np.ndarray:
        """float32 [tokens, width]"""
        return np.concatenate([self.of_piece(recording, n) for n in self.pieces(recording)])

    @torch.no_grad()
    def of_piece(self, recording: Recording, piece: int) -> np.ndarray:
        if self.settings.kind == "files":
            return self._from_file(recording)
        start, rate = piece * _PIECE, int(self.rate)
        stop = min(start + _PIECE, math.ceil(recording.seconds))
        sound = recording.read(start - _CONTEXT, stop + _CONTEXT, self.settings.channels)
        margin = (_WINDOW - RATE // rate) // 2
        padded = F.pad(torch.from_numpy(sound).to(self.device), (margin, margin))
        tokens = self._wav2vec2(padded) if self.weights else log_mel(padded, self.settings.bands)
        wanted = min(_PIECE * rate, self.count(recording) - start * rate)
        return tokens[_CONTEXT * rate :][:wanted].cpu().numpy()

    def _wav2vec2(self, sound: Tensor) -> Tensor:
        sound = F.layer_norm(sound, sound.shape[-1:], eps=1e-7)
        convolved = self._model.feature_extractor(sound).mT
        parts = list(convolved)
        if self.settings.kind == "wav2vec2-context":
            projected = self._model.feature_projection(convolved[:1])[0]
            parts.append(self._model.encoder(projected)[0][0])
        return torch.cat(parts, 1)

    @cached_property
    def _model(self) -> Any:
        assert self.weights
        try:
            with torch.random.fork_rng([]):
                folder = self.weights.parent
                model = load_pretrained(folder, ("wav2vec2",), self.device, ("masked_spec_embed",))
            if math.prod(model.config.conv_stride) != RATE / self.rate:
                raise ValueError("it does not give 50 tokens a second")
        except (RuntimeError, ValueError, OSError) as error:
            raise Refusal(
                f"{self.weights} is not wav2vec2: {str(error)[:200]}", "Check features.weights."
            ) from None
        return model

    def _from_file(self, recording: Recording) -> np.ndarray:
        file, count = features_file(recording), self.count(recording)
        try:
            tokens = load_numbers(file).astype(np.float32)
            if tokens.ndim != 2 or not tokens.size or not np.isfinite(tokens).all():
                raise ValueError(f"its {list(tokens.shape)} are not finite [tokens, width]")
            if abs(len(tokens) - count) > _LENGTH_TOLERANCE * self.rate:
                raise ValueError(
                    f"it has {len(tokens) / recording.seconds:.4g} tokens a second, "
                    f"but features.rate is {self.rate:g}"
                )
        except (OSError, ValueError) as error:
            raise Refusal(f"Cannot use {file}: {error}.", "Compute it again.") from None
        return tokens[np.arange(count).clip(max=len(tokens) - 1)]


def features_file(recording: Recording) -> Path:
    file = recording.path and recording.path.with_suffix(FEATURES_ENDING)
    if not (file and file.is_file()):
        raise Refusal(
            f"features.kind is files, but there is no {file or 'file for the bundled takes'}.",
            f"Put NAME{FEATURES_ENDING} beside each recording, as [tokens, width].",
        )
    return file


def log_mel(sound: Tensor, bands: int) -> Tensor:
    """[tokens, channels * bands], from windows of 25 ms every 10 ms."""
    frames = sound.unfold(1, _WINDOW, RATE // 100) * torch.hann_window(_WINDOW, device=sound.device)
    power = torch.fft.rfft(frames, _TRANSFORM).abs().square()
    mels = torch.log10(1 + torch.fft.rfftfreq(_TRANSFORM, 1 / RATE).to(sound.device) / 700)
    places = mels / mels[-1] * (bands + 1) - 1
    triangles = (1 - (places[:, None] - torch.arange(bands, device=sound.device)).abs()).relu()
    return (power @ triangles + 1e-5).log().transpose(0, 1).flatten(1)


def cached_features(
    recordings: Sequence[Recording], settings: FeatureSettings, world: World
) -> tuple[list[np.ndarray], str]:
    """Each recording's tokens, mapped from the cache, and what identifies them. On every rank."""
    # Rank 0 goes first, so that weights are fetched only once.
    identity = world.on_main(lambda: _identity(recordings, settings))
    extractor = world.together(lambda: FeatureExtractor(settings, world.device))
    pieces = [(recording, n) for recording in recordings for n in extractor.pieces(recording)]

    usual_width = functools.cache(lambda: extractor.of_piece(*pieces[0]).shape[1])

    def tokens_of(chunk: range) -> np.ndarray:
        recording, piece = pieces[chunk.start]
        tokens = extractor.of_piece(recording, piece)
        if settings.kind == "files" and tokens.shape[1] != usual_width():
            raise Refusal(
                f"{features_file(recording)} is {tokens.shape[1]} wide, unlike those before it.",
                "Compute all features in the same way.",
            )
        return tokens

    entry = cache.entry("audio", identity, [recording.identity for recording in recordings])
    rows = rows_in_chunks(world, entry, "audio features", len(pieces), 1, tokens_of)
    return np.split(rows, np.cumsum(list(map(extractor.count, recordings)))[:-1]), identity


def _identity(recordings: Sequence[Recording], settings: FeatureSettings) -> str:
    if settings.kind == "files":
        return cache.key_of(
            float(settings.rate), [cache.digest_of(features_file(r)) for r in recordings]
        )
    return FeatureExtractor(settings, torch.device("cpu")).identity
