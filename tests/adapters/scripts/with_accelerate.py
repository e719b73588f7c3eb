import copy

import torch
import toy
from accelerate import Accelerator
from accelerate.utils import set_seed
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader


class Average:
    def __init__(self, model):
        self.model = copy.deepcopy(model).requires_grad_(False)

    def step(self, model):
        for own, new in zip(self.model.parameters(), model.parameters(), strict=True):
            own.lerp_(new.detach(), 0.3)

    def state_dict(self):
        return self.model.state_dict()

    def load_state_dict(self, state):
        self.model.load_state_dict(state)


class Decay:
    weight = 1.0

    def step(self):
        self.weight *= 0.9

    def state_dict(self):
        return {"weight": self.weight}

    def load_state_dict(self, state):
        self.weight = state["weight"]


def main(flags):
    accelerator = Accelerator(
        gradient_accumulation_steps=flags.accumulate, mixed_precision=flags.precision
    )
    set_seed(1, device_specific=True)
    model, items = toy.network(flags.plain), toy.pairs(flags.samples)
    average = Average(model.to(accelerator.device))
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    length = 40 * accelerator.num_processes
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda n: 1 - n / length)
    data, shuffles = (toy.Stream(items), False) if flags.stream else (items, not flags.plain)
    model, optimizer, schedule, loader, held_out = accelerator.prepare(
        model, optimizer, schedule, DataLoader(data, 2, shuffles), DataLoader(toy.pairs(11, 1), 3)
    )
    by_epoch = Decay()
    if flags.resume:
        accelerator.load_state(flags.resume)
    steps, curve, sums, scores = 0, [], [], []
    for epoch in range(flags.epochs):
        model.train()
        step_loss, late_sum = 0.0, 0.0
        for x, y in loader:
            with accelerator.accumulate(model):
                loss = cross_entropy(model(x), y) * by_epoch.weight
                step_loss += accelerator.gather(loss.repeat(2)).mean().item() / flags.accumulate
                accelerator.backward(loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
            late_sum += loss.item()
            if accelerator.sync_gradients:
                steps += 1
                average.step(model)
                curve.append(step_loss)
                step_loss = 0.0
            if steps == flags.steps:
                break
        by_epoch.step()
        sums.append(late_sum)
        model.eval()
        losses = []
        for x, y in held_out:
            with torch.no_grad():
                rows = cross_entropy(model(x), y, reduction="none")
            losses.append(accelerator.gather_for_metrics(rows))
        scores.append(torch.cat(losses).mean().item())
        # As in diffusers' scripts, the only export lies in the loop over the epochs.
        if accelerator.is_main_process:
            both = torch.nn.ModuleList([model, average.model])
            toy.write_result(both, loss=curve, sums=sums, scores=scores, steps=steps, epoch=epoch)
        if steps == flags.steps:
            break
    accelerator.end_training()


main(toy.flags())
