"""The guide transformer, under the original's key names."""

import torch.nn.functional as F
from torch import Tensor, nn

from anyrank import Refusal
from trainers.audio2motion.denoiser import Shapes
from trainers.audio2motion.guide.settings import GuideNetworkSettings
from trainers.audio2motion.transformer import Decoder, Listener

_DILATIONS = (1, 2, 3, 1, 2, 3)


class GuideTransformer(Listener):
    """Tokens are a window's codes, keyframe by keyframe, after one that starts them."""

    def __init__(self, settings: GuideNetworkSettings, shapes: Shapes, codes: int) -> None:
        super().__init__(settings, shapes.tokens)
        self.shapes, self.start = shapes, codes
        features, dilations = shapes.features, _DILATIONS * settings.audio_blocks
        if shapes.tokens <= 2 * sum(dilations):
            raise Refusal(
                f"A window has {shapes.tokens} audio tokens, "
                f"of which model.audio_blocks uses up {2 * sum(dilations)}.",
                "Lower that, or raise data.window.",
            )
        self.token_embedding = nn.Embedding(codes + 1, settings.width)
        self.pre_audio = nn.Sequential()
        for dilation in dilations:
            convolution = nn.Conv1d(features, features, 3, dilation=dilation)
            self.pre_audio.extend(
                [convolution, nn.LeakyReLU(0.2), nn.Dropout(2 * settings.dropout)]
            )
        self.pre_audio.append(nn.Conv1d(features, features, 1))
        self.cond_projection = nn.Linear(features, settings.width)
        self.seqTransDecoder = Decoder(settings, keyframes=False, causal=True)
        self.final_layer = nn.Linear(settings.width, codes)

    def listen(self, features: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
        audio, summary = self.heard(self.cond_projection(self.pre_audio(features.mT).mT), keep)
        return summary, self.norm_cond(audio)

    def forward(self, earlier: Tensor, heard: tuple[Tensor, Tensor]) -> Tensor:
        """Logits for each of the `earlier` tokens, given those before it, and for the next."""
        tokens = self.token_embedding(F.pad(earlier, (1, 0), value=self.start))
        return self.final_layer(self.seqTransDecoder(tokens, *heard))
