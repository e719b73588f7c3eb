"""What every contestant trains: random weights and data, the same in every process."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

Sample = dict[str, Tensor]
# Its model takes a batch as keywords and returns {"loss": ...}, which is what Trainer asks for.
Recipe = tuple[Callable[[], nn.Module], Callable[[], Sample]]


def transformer() -> Recipe:
    from transformers import GPT2Config, GPT2LMHeadModel

    shape: dict[str, Any] = {"n_layer": 4, "n_embd": 256, "n_head": 4, "n_positions": 64}
    shape |= {"vocab_size": 2048, "bos_token_id": 0, "eos_token_id": 0, "use_cache": False}
    # With dropout, the contestants' weights could not be compared.
    config = GPT2Config(**shape, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0)

    def sample() -> Sample:
        tokens = torch.randint(config.vocab_size, (config.n_positions,))
        return {"input_ids": tokens, "labels": tokens}

    return lambda: GPT2LMHeadModel(config), sample


def unet() -> Recipe:
    from diffusers import UNet2DModel

    class Denoiser(nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.unet = UNet2DModel(
                block_out_channels=(32, 64, 128),
                down_block_types=("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
                up_block_types=("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
                layers_per_block=1,
                norm_num_groups=8,
            )

        def forward(self, picture: Tensor, noise: Tensor, time: Tensor) -> dict[str, Tensor]:
            noisy = picture.lerp(noise, time.view(-1, 1, 1, 1) / 1000)
            return {"loss": nn.functional.mse_loss(self.unet(noisy, time).sample, noise)}

    def sample() -> Sample:
        picture, noise = torch.randn(2, 3, 16, 16)
        return {"picture": picture, "noise": noise, "time": torch.randint(1000, ())}

    return Denoiser, sample


MODELS = {"transformer": transformer, "unet": unet}
