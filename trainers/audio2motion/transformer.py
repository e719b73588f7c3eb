"""The transformer that the denoiser and the guide share, under the original's key names."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from common.nn.constants import constant
from trainers.audio2motion.settings import TransformerSettings


class Memory(NamedTuple):
    """Tokens to attend to: rotated by their positions for the keys, and plain for the values."""

    rotated: Tensor
    plain: Tensor

    @classmethod
    def of(cls, tokens: Tensor) -> "Memory":
        """The rotation acts on the whole vector, before any projection."""
        cos, sin = _turns(tokens.shape[1], tokens.shape[2], tokens.device)
        swapped = tokens.unflatten(-1, (-1, 2)).flip(-1).flatten(-2)
        return cls(torch.addcmul(tokens * cos, swapped, sin), tokens)


@constant
def _turns(length: int, width: int, device: torch.device) -> tuple[Tensor, Tensor]:
    angles = torch.arange(length)[:, None] * 10000 ** -(torch.arange(0, width, 2) / width)
    signed = torch.stack([-angles.sin(), angles.sin()], -1).flatten(1)
    cos = angles.cos().repeat_interleave(2, 1)
    return cos.to(device, non_blocking=True), signed.to(device, non_blocking=True)


class Attention(nn.Module):
    def __init__(self, settings: TransformerSettings) -> None:
        super().__init__()
        width, self.heads, self.dropout = settings.width, settings.heads, settings.dropout
        self.in_proj_weight = nn.Parameter(nn.init.xavier_uniform_(torch.empty(3 * width, width)))
        self.in_proj_bias = nn.Parameter(torch.zeros(3 * width))
        self.out_proj = nn.Linear(width, width)
        nn.init.zeros_(self.out_proj.bias)

    def forward(self, x: Tensor, memory: Memory | None = None, causal: bool = False) -> Tensor:
        """Without a memory, `x` attends to itself."""
        own = Memory.of(x)
        sources = (own.rotated, *(memory or own))
        projections = zip(
            sources, self.in_proj_weight.chunk(3), self.in_proj_bias.chunk(3), strict=True
        )
        q, k, v = (F.linear(*p).unflatten(2, (self.heads, -1)).transpose(1, 2) for p in projections)
        dropout = self.dropout if self.training else 0.0
        mixed = F.scaled_dot_product_attention(q, k, v, dropout_p=dropout, is_causal=causal)
        return self.out_proj(mixed.transpose(1, 2).flatten(2))


class _Layer(nn.Module):
    def __init__(self, settings: TransformerSettings) -> None:
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(settings.width), nn.LayerNorm(settings.width)
        self.self_attn = Attention(settings)
        self.linear1 = nn.Linear(settings.width, settings.feed_forward)
        self.linear2 = nn.Linear(settings.feed_forward, settings.width)
        self.dropout = nn.Dropout(settings.dropout)

    def feed_forward(self, x: Tensor) -> Tensor:
        return self.linear2(self.dropout(F.gelu(self.linear1(x))))


class EncoderLayer(_Layer):
    def forward(self, x: Tensor) -> Tensor:
        x = x + self.dropout(self.self_attn(self.norm1(x)))
        return x + self.dropout(self.feed_forward(self.norm2(x)))


class FiLM(nn.Module):
    """Scales and shifts a branch by the summary of the conditions."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.block = nn.Sequential(nn.Mish(), nn.Linear(width, 2 * width))

    def forward(self, branch: Tensor, summary: Tensor) -> Tensor:
        scale, shift = self.block(summary)[:, None].chunk(2, -1)
        return torch.addcmul(shift, 1 + scale, branch)


class DecoderLayer(_Layer):
    def __init__(self, settings: TransformerSettings, keyframes: bool) -> None:
        super().__init__(settings)
        width = settings.width
        self.multihead_attn, self.norm3 = Attention(settings), nn.LayerNorm(width)
        self.film1, self.film2, self.film3 = FiLM(width), FiLM(width), FiLM(width)
        if keyframes:
            self.multihead_attn2, self.norm2a = Attention(settings), nn.LayerNorm(width)
            self.film2a = FiLM(width)

    def forward(
        self, x: Tensor, summary: Tensor, audio: Memory, keyframes: Memory | None, causal: bool
    ) -> Tensor:
        drop = self.dropout
        x = x + self.film1(drop(self.self_attn(self.norm1(x), causal=causal)), summary)
        x = x + self.film2(drop(self.multihead_attn(self.norm2(x), audio)), summary)
        if keyframes:
            x = x + self.film2a(drop(self.multihead_attn2(self.norm2a(x), keyframes)), summary)
        return x + self.film3(drop(self.feed_forward(self.norm3(x))), summary)


class Decoder(nn.Module):
    def __init__(self, settings: TransformerSettings, keyframes: bool, causal: bool) -> None:
        super().__init__()
        self.stack = nn.ModuleList(
            DecoderLayer(settings, keyframes) for _ in range(settings.layers)
        )
        self.causal = causal

    def forward(
        self, x: Tensor, summary: Tensor, audio: Tensor, keyframes: Tensor | None = None
    ) -> Tensor:
        memories = Memory.of(audio), None if keyframes is None else Memory.of(keyframes)
        for layer in self.stack:
            x = layer(x, summary, *memories, self.causal)
        return x


class Listener(nn.Module):
    """A network that hears audio tokens, or learned ones in their place when they are dropped."""

    def __init__(self, settings: TransformerSettings, tokens: int) -> None:
        super().__init__()
        width = settings.width
        self.non_attn_cond_projection = nn.Sequential(
            nn.LayerNorm(width), nn.Linear(width, width), nn.SiLU(), nn.Linear(width, width)
        )
        self.null_cond_embed = nn.Parameter(
            torch.randn(1, max(tokens, settings.null_tokens), width)
        )
        self.null_cond_hidden = nn.Parameter(torch.randn(1, width))
        self.norm_cond = nn.LayerNorm(width)

    def heard(self, tokens: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
        """The tokens and their summary, for the samples that `keep` their audio."""
        summary = self.non_attn_cond_projection(tokens.mean(1))
        return (
            torch.where(keep[:, None, None], tokens, self.null_cond_embed[:, : tokens.shape[1]]),
            torch.where(keep[:, None], summary, self.null_cond_hidden),
        )
