"""A diffusers UNet with its EMAModel and a warm-up schedule, on the bundled clothes.

anyrank run examples/diffusers_unet.py --nproc 2
"""

import torch
import torch.nn.functional as F
from diffusers import DDPMPipeline, DDPMScheduler, UNet2DModel
from diffusers.optimization import get_constant_schedule_with_warmup
from diffusers.training_utils import EMAModel

import anyrank
from anyrank import pictures

LEVELS = 1000

run = anyrank.Run(batch=32, micro_batch=8, steps=2000)
clothes = pictures.open_pictures(pictures.PictureSettings(), run.world)
unet = UNet2DModel(
    sample_size=32,
    in_channels=1,
    out_channels=1,
    block_out_channels=(16, 32, 32),
    down_block_types=("DownBlock2D",) * 3,
    up_block_types=("UpBlock2D",) * 3,
    layers_per_block=1,
    norm_num_groups=8,
).to(run.device)
noising = DDPMScheduler(LEVELS)
optimizer = torch.optim.AdamW(unet.parameters(), 2e-3)
schedule = get_constant_schedule_with_warmup(optimizer, num_warmup_steps=100)
ema = EMAModel(unet.parameters(), use_ema_warmup=True)
run.track(unet=unet, optimizer=optimizer, schedule=schedule, ema=ema)

for step in run.steps(clothes):
    for batch in step.micro_batches():
        noise = torch.randn_like(batch.images)
        t = torch.randint(LEVELS, [len(noise)], device=run.device)
        step.backward(F.mse_loss(unet(noising.add_noise(batch.images, noise, t), t).sample, noise))
    torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
    optimizer.step()
    schedule.step()
    ema.step(unet.parameters())
    step.log("ema_decay", ema.cur_decay_value)

if run.is_main:
    ema.copy_to(unet.parameters())
    DDPMPipeline(unet, noising).save_pretrained(run.folder / "pipeline")
