"""A GAN of two sharded networks, each of which the other's phase passes through."""

import torch
from torch import nn

import anyrank
from anyrank import RunSettings, Span


class Settings(RunSettings):
    steps: Span = 4
    batch: int = 6
    micro_batch: int = 2
    log_every: Span = 1


def network(outputs):
    return nn.Sequential(
        nn.Linear(5, 9), nn.Tanh(), nn.Linear(9, 7), nn.Tanh(), nn.Linear(7, outputs)
    )


class ShardedGAN(anyrank.Trainer):
    name = "sharded_gan"
    schema = Settings

    def __init__(self, settings, data, device):
        super().__init__(settings, data, device)
        self.G = self.shard(lambda: network(5), blocks=[nn.Linear])
        D = network(1).bfloat16()
        self.D = self.shard(D, blocks=[D[2]])
        self.G_ema = anyrank.frozen_copy(self.G)
        self.g = torch.optim.Adam(self.G.parameters(), 0.01, fused=True)
        self.d = torch.optim.SGD(
            self.D.parameters(), 0.01, momentum=0.5, weight_decay=0.1, foreach=True
        )

    @classmethod
    def open_data(cls, settings, world):
        return anyrank.TorchData(torch.randn(20, 5))

    def step(self, step):
        def fake(micro):
            return self.D(self.G(torch.randn_like(micro.data)).bfloat16()).mean()

        step.optimize("D", lambda micro: fake(micro) - self.D(micro.data.bfloat16()).mean(), self.d)
        step.optimize(
            "G", lambda micro: -fake(micro), self.g, before_update=lambda: step.clip_grad_norm(0.01)
        )
        anyrank.follow(self.G_ema, self.G, 0.5)

    def preview(self, stem):
        stem.write_text(repr(self.G_ema(torch.randn(2, 5, device=self.device)).tolist()))
        return stem


if __name__ == "__main__":
    anyrank.main(ShardedGAN)
