"""The parts of InsGen's state that every step must change."""

import torch

MOVING = (
    *("DHead.mlp.0.weight", "GHead.mlp.0.weight", "DHead.momentum_mlp.2.weight"),
    *("GHead.momentum_mlp.2.weight", "D_ema.b8.conv0.weight", "real_queue.keys", "fake_queue.keys"),
)


def assert_moved(before, after, keys=MOVING):
    assert not [key for key in keys if torch.equal(before[key], after[key])]
