"""A loop that asks all of sharding at once. Without --shard it is its own reference.

Its model has odd sizes, tied and scalar weights, a condition that every block uses twice, a
block that only some micro-batches use, one that is called twice, batch norm and a frozen base.
"""

import argparse
import os
import signal

import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel
from torch.utils.checkpoint import checkpoint

import anyrank

WIDTH = 37


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.base = nn.Linear(WIDTH, 500).requires_grad_(False)
        self.keys, self.values = nn.Linear(WIDTH, 500), nn.Linear(WIDTH, WIDTH)
        self.out, self.gate = nn.Linear(500, WIDTH), nn.Parameter(torch.tensor(0.5))
        self.norm = nn.BatchNorm1d(WIDTH)

    def forward(self, x, condition):
        h = (self.base(self.norm(x)) + self.keys(condition)).tanh()
        return x + self.gate * nn.functional.dropout(self.out(h), 0.1) * self.values(condition)


class Net(nn.Module):
    def __init__(self, checkpoints=None):
        super().__init__()
        self.tokens, self.condition = nn.Embedding(11, WIDTH), nn.Linear(1, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.logits, self.one_row = nn.Linear(WIDTH, 11), nn.Linear(WIDTH, 1)
        self.logits.weight, self.checkpoints = self.tokens.weight, checkpoints
        for block in self.blocks:
            nn.init.trunc_normal_(block.keys.weight, std=0.1)

    def forward(self, tokens):
        x, condition = self.tokens(tokens), self.condition(tokens[:, None].float())
        for n in (0, 1, 2) if tokens[0] % 3 else (0, 0, 2) if not self.checkpoints else (0, 2):
            if self.checkpoints:
                x = checkpoint(
                    self.blocks[n], x, condition, use_reentrant=self.checkpoints == "reentrant"
                )
            else:
                x = self.blocks[n](x, condition)
        return self.logits(x) + self.one_row(x)


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--shard", action="store_true")
    parser.add_argument("--checkpoints")
    parser.add_argument("--twist", default="")
    parser.add_argument("--rank", default="1")
    options = parser.parse_args()
    twist = options.twist
    is_chosen = os.environ.get("RANK") == options.rank
    run = anyrank.Run(
        batch=20, micro_batch=4, steps=6, log_every=1, data={"workers": 0}, save_share=0
    )
    if options.shard:
        model = run.shard(lambda: Net(options.checkpoints), blocks=[Block])
    else:
        model = Net(options.checkpoints).to(run.device)
    head = nn.Linear(11, 11).to(run.device)
    trained = [p for p in (*model.parameters(), *head.parameters()) if p.requires_grad]
    kinds = {"adafactor": torch.optim.Adafactor}
    optimizer = kinds.get(twist, torch.optim.AdamW)(trained, 0.003)
    average, stock = anyrank.frozen_copy(model), AveragedModel(model)
    by_hand = {"logits": model.logits.bias.detach().clone()}
    run.track(
        model=model, head=head, optimizer=optimizer, average=average, stock=stock, by_hand=by_hand
    )
    data = torch.randint(11, (50,))

    def losses(tokens, network=model):
        return nn.functional.cross_entropy(
            head(network(tokens)), (tokens + 1) % 11, reduction="none"
        )

    for step in run.steps(data):
        for tokens in step.micro_batches():
            if twist == "dies" and is_chosen and step.index == 3:
                os.kill(os.getpid(), signal.SIGKILL)
            counted = losses(tokens)[tokens > 3]
            if twist == "penalty":
                x = torch.randn(4, WIDTH, device=run.device, requires_grad=True)
                torch.autograd.grad(model.blocks[0](x, x).sum(), x, create_graph=True)
            if twist == "miscomputes" and is_chosen and step.index == 3:
                counted = counted * (1 + 2**-22)
            step.backward(counted.mean(), weight=len(counted))
            if twist == "twice":
                step.backward({"again": losses(tokens.flip(0)).mean()}, weight=len(counted))
        if twist == "torchs-clip":
            nn.utils.clip_grad_norm_([p for p in model.parameters() if p.ndim], 0.5)
        step.log("largest bias", model.logits.bias.abs().max())
        step.log("before clipping", step.clip_grad_norm(0.5))
        optimizer.step()
        anyrank.update_average(average, model, 0.9)
        stock.update_parameters(model)
        by_hand["logits"].lerp_(model.logits.bias.detach(), 0.1)
        if step.every(2):
            run.evaluate(data[:9], lambda tokens: {"loss": losses(tokens, average)}, best="loss")
        if step.every(3) and run.is_main:
            with run.previewing():
                if twist == "swaps":
                    model.logits.bias.data.mul_(2)
                    try:
                        model(data[:4].to(run.device))
                    finally:
                        model.logits.bias.data.div_(2)
                numbers = stock(data[:4].to(run.device)).tolist()
                (run.folder / f"preview-{step.index + 1}.txt").write_text(repr(numbers))
    run.restore("latest")
    if run.is_main:
        weights = anyrank.full_state_dict(model)
        assert weights["logits.weight"].is_set_to(weights["tokens.weight"])
        sums = {name: float(tensor.double().sum()) for name, tensor in weights.items()}
        (run.folder / "preview-end.txt").write_text(repr(sums))


if __name__ == "__main__":
    main()
