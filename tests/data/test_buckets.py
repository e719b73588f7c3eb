"""A diffusion script with aspect-ratio buckets, as people write one, on real ranks."""

import pytest

from tests.support.runs import assert_same_checkpoint, saved_steps

pytestmark = pytest.mark.ranks

SCRIPT = """
import os, random, signal, torch, torch.nn.functional as F
from diffusers import DDPMScheduler, UNet2DModel
from torch.utils.data import DataLoader, Dataset, DistributedSampler
import anyrank

STOP, KILL = (int(os.environ.get(name, 0)) for name in ("STOP", "KILL"))
SHAPES = [(8, 8), (4, 12), (12, 4)]

class Pictures(Dataset):
    noise = 0.0
    def __len__(self):
        return 41
    def __getitem__(self, index):
        picture = torch.full((1, *SHAPES[index % 3]), index / 41)
        return picture + self.noise * torch.randn_like(picture)

class Buckets:
    def __init__(self, sampler, size):
        self.sampler, self.size, self.rng = sampler, size, random.Random()
    def __iter__(self):
        order, size = [*self.sampler], self.size
        buckets = [[index for index in order if index % 3 == shape] for shape in range(3)]
        batches = [b[n : n + size] for b in buckets for n in range(0, len(b), size)]
        self.rng.shuffle(batches)
        return iter(batches)

run = anyrank.Run(
    run_dir=os.environ["FOLDER"], batch=12, micro_batch=3, steps="3 epochs", deterministic=True
)
unet = UNet2DModel(
    in_channels=1, out_channels=1, block_out_channels=(8, 8), layers_per_block=1, norm_num_groups=2,
    down_block_types=["DownBlock2D"] * 2, up_block_types=["UpBlock2D"] * 2, add_attention=False,
)
optimizer, scheduler, data = torch.optim.AdamW(unet.parameters()), DDPMScheduler(), Pictures()
run.track(unet=unet, optimizer=optimizer)
loader = DataLoader(data, batch_sampler=Buckets(DistributedSampler(data), 3), num_workers=1)
for epoch in run.epochs(loader):
    data.noise = 0.1 * epoch
    for step in epoch.steps():
        for x in step.micro_batches():
            if step.index + 1 == KILL and os.environ["RANK"] == "1":
                os.kill(os.getpid(), signal.SIGKILL)
            noise, times = torch.randn_like(x), torch.randint(1000, (len(x),))
            predicted = unet(scheduler.add_noise(x, noise, times), times).sample
            step.backward(F.mse_loss(predicted, noise))
        optimizer.step()
        if step.index + 1 == STOP and run.is_main:
            (run.folder / "stop-requested").touch()
"""


def test_it_keeps_its_bits_through_a_change_of_count_and_a_takeover(processes, tmp_path):
    (script := tmp_path / "train.py").write_text(SCRIPT)
    straight, moved = tmp_path / "straight", tmp_path / "moved"

    def train(ranks, folder, **env):
        return processes.ranks(ranks, script, env={"FOLDER": str(folder), **env})

    assert "15 batches of up to 3 items" in train(1, straight)
    train(2, moved, STOP="2")
    assert "The resume is checked" in train(3, moved, KILL="5")
    assert saved_steps(moved) == [2, 5]
    assert "Finished at step 12" in train(2, moved)
    assert_same_checkpoint(moved, straight, 12)
