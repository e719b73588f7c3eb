"""Short fingerprints of tensors, for telling whether they are the same."""

import hashlib

import torch
from torch import Tensor

from common.distributed.activity import waiting_for_peers

_COLUMNS = 251


def summary_of(tensor: Tensor) -> Tensor:
    """Sums the bits by columns on the tensor's own device, which is far faster than hashing."""
    raw = tensor.detach().contiguous().view(-1).view(torch.uint8)
    if raw.storage_offset() % 8:
        raw = raw.clone()
    whole_rows = len(raw) - len(raw) % (8 * _COLUMNS)
    columns = raw[:whole_rows].view(torch.int64).view(-1, _COLUMNS).sum(0)
    return torch.cat([columns.view(torch.uint8), raw[whole_rows:]])


def digest_of(tensor: Tensor) -> str:
    """Checkpoints keep these for frozen weights, so the result must never change."""
    summary = summary_of(tensor)
    with waiting_for_peers():
        summary = summary.cpu()
    return hashlib.blake2b(summary.numpy().tobytes(), digest_size=8).hexdigest()
